// What the attention kernels on matrix units share. A kernel sets HEAD, its largest head size.
//
// A warp keeps its queries and their weighted sums in fragments. Each value has a 1 added to it as a last channel, so
// that the second product also sums the weights. Queries, keys and values pass through shared memory in rows PITCH apart.
module attention_tile;

import grid;
import heads;
import matrix_tile;
import operand;
import rows;

public ConstantBuffer<Heads> args;

public static const int QUERIES = TILE_M;
public static const int KEYS = TILE_N;  // in a step
public static const int MAX_FRAGMENTS = HEAD / MATRIX;
public static const int PITCH = HEAD / 8 + 1;
public static const int SCORE_PITCH = KEYS / 4 + 1;  // of a query's KEYS scores or sums, as quads from the start of shared memory

static const int LOADERS = THREADS / KEYS;  // threads that load one key, or one value
static const int LOADS = (HEAD / 8 + LOADERS - 1) / LOADERS;

int wholeFragments(int octets) { return ceilDiv(octets, FRAGMENT_OCTETS) * FRAGMENT_OCTETS; }

// Whether the keys' last fragment has an octet to spare after their channels.
public bool hasSpareOctet() { return KEY_OCTETS < wholeFragments(KEY_OCTETS); }

// Gives a staged key and value a 1 after their own channels. Queries have zeros there, unless a kernel puts something else.
public void appendOnes(int keyRow, int valueRow)
{
    uint4 one = uint4(packHalves(1, 0), 0, 0, 0);  // zeros draw less power, which limits a large GPU's clock
    tiles[valueRow + VALUE_OCTETS] = one;
    if (hasSpareOctet()) tiles[keyRow + KEY_OCTETS] = one;
}

// Of KEYS channels each, in which a query's sums go through shared memory.
public int passes() { return ceilDiv((VALUE_OCTETS + 1) * 8, KEYS); }

public Octet sharedOctet(int quad) { return Octet(asfloat(tiles[quad]), asfloat(tiles[quad + 1])); }

// A thread's share of one step's keys or values. It is all of one token, so that the loads share their address.
public struct Staged<let IS_KEY : bool>
{
    RawRowOctet raw[LOADS];

    static int octets() { return IS_KEY ? KEY_OCTETS : VALUE_OCTETS; }

    // Whether the head has the octet of a load. For most loads that is known for all threads at once.
    static bool has(int2 slot, int i) { return (i + 1) * LOADERS <= octets() || (i * LOADERS < octets() && slot.y + i * LOADERS < octets()); }

    // Unless it `mayBranch` around a load, a thread that has no octet for it takes the last one again.
    [mutating] public void fetch(int4 at, int thread, int step, bool mayBranch = false)
    {
        int2 slot = rowAndOctet(thread, LOADERS);
        int token = step * KEYS + slot.x;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
        {
            int octet = mayBranch || (i + 1) * LOADERS <= octets() ? slot.y + i * LOADERS : min(slot.y + i * LOADERS, octets() - 1);
            if (mayBranch ? has(slot, i) : i * LOADERS < octets()) raw[i] = args.fetchWithin(IS_KEY, at, token, octet);
        }
    }

    public void store(int thread, int first)
    {
        int2 slot = rowAndOctet(thread, LOADERS);
        first += slot.x * PITCH + slot.y;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
            if (has(slot, i)) tiles[first + i * LOADERS] = raw[i].halves(IS_KEY ? KEY_FORMAT : VALUE_FORMAT);
    }
}

// A warp's fragments. Those past the head size are never touched, and vanish when a pipeline is specialised.
public struct Warp
{
    public Left queries[FRAGMENTS_M][MAX_FRAGMENTS];
    Sums sums[FRAGMENTS_M][MAX_FRAGMENTS + 1];
    int index;

    public property bool ownsSums { get { return LANES == 32 || index < WARPS; } }

    // Among the workgroup's queries.
    public int firstRow(int i) { return ownsSums ? (index * FRAGMENTS_M + i) * MATRIX : 0; }

    // Loads the queries. Every thread must call it; it overwrites shared memory.
    [mutating] [ForceInline]
    public void begin(int4 at, int thread)
    {
        [ForceUnroll] for (int i = 0; i < (QUERIES * HEAD / 8 + THREADS - 1) / THREADS; i++)
        {
            int octets = wholeFragments(KEY_OCTETS);
            int2 query = int2(quotient(thread + i * THREADS, octets), remainder(thread + i * THREADS, octets));
            if (i * THREADS < QUERIES * octets)
            {
                uint4 halves = args.fetchQuery(at, query.x, query.y).halves(QUERY_FORMAT);
                if (query.x < QUERIES) tiles[query.x * PITCH + query.y] = halves;
            }
        }
        GroupMemoryBarrierWithGroupSync();
        index = quotient(thread, LANES);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++) sums[i][d] = Sums(0.0);
            [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
                if (d * FRAGMENT_OCTETS < KEY_OCTETS) queries[i][d] = loadLeft(firstRow(i) * PITCH + d * FRAGMENT_OCTETS, PITCH);
        }
        GroupMemoryBarrierWithGroupSync();
    }

    // Adds the queries' products with one fragment's keys, which start at `first`.
    [ForceInline]
    public void multiplyKeys(int first, inout Sums products[FRAGMENTS_M])
    {
        [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS < KEY_OCTETS)
            {
                Right keys = loadRight(first + d * FRAGMENT_OCTETS, PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) products[i] = multiplyAdd(queries[i][d], keys, products[i]);
            }
    }

    // Adds one fragment's values, which start at `first`.
    [mutating] [ForceInline]
    public void addValues(int first, Left weights[FRAGMENTS_M])
    {
        [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS <= VALUE_OCTETS)
            {
                Right values = loadRightAcross(first + d * FRAGMENT_OCTETS, PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) sums[i][d] = multiplyAdd(weights[i], values, sums[i][d]);
            }
    }

    // Scales the sums of one fragment's queries. Needs `reachesElements`.
    [mutating] [ForceInline]
    public void fade(int i, Sums factors)
    {
        [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS <= VALUE_OCTETS) scaleSums(sums[i][d], factors);
    }

    // Moves the sums of KEYS channels to shared memory, or back. Every thread must call it.
    [mutating] [ForceInline]
    public void exchange(int pass, bool back)
    {
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS <= VALUE_OCTETS && d / FRAGMENTS_N == pass && ownsSums)
                [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                {
                    int first = firstRow(i) * SCORE_PITCH + d % FRAGMENTS_N * MATRIX / 4;
                    if (back) sums[i][d] = loadSums(first, SCORE_PITCH);
                    else storeSums(sums[i][d], first, SCORE_PITCH);
                }
        GroupMemoryBarrierWithGroupSync();
    }

    // Stores the result. Every thread must call it; it overwrites shared memory.
    [mutating] [ForceInline]
    public void finish(int4 at, int thread)
    {
        static const int ABREAST = KEYS / 8, APART = THREADS / ABREAST, ROWS = QUERIES / APART;
        int firstQuery = quotient(thread, ABREAST), octet = remainder(thread, ABREAST);
        float masses[ROWS];
        // The last pass has the sums of the weights, so it comes first.
        [loop] for (int pass = passes() - 1; pass >= 0; pass--)
        {
            exchange(pass, false);
            [ForceUnroll] for (int i = 0; i < ROWS; i++)
            {
                int query = firstQuery + i * APART;
                if (pass == passes() - 1) masses[i] = asfloat(tiles[query * SCORE_PITCH + remainder(VALUE_OCTETS * 8, KEYS) / 4].x);
                args.write(at, query, pass * KEYS + octet * 8, sharedOctet(query * SCORE_PITCH + octet * 2), masses[i]);
            }
        }
    }
}
