// Attention on matrix units, in one pass over the keys. Limits: head sizes up to HEAD.
//
// A warp keeps its queries and their weighted sums in fragments. Each value has a 1 added to it as a last channel, so
// that the second product also sums the weights.
//
// Weights are exp(score - reference). The references are not kept at the highest score: they move only in the rare step
// where some weight would get near f16's limit. So most steps treat each product alike, and do it in the fragments.
// One that moves the references, or has a mask or the end of the keys, must know a product's row and column: its
// products go to shared memory, where SHARERS threads take each query.
//
// Where a device can turn sums into an operand, KEPT variants keep the weights in registers. They stage two steps of the keys and
// values, so that a step has one barrier. Variants are named by matrix size and warps x queries of a warp.
//! variant m16_4x32: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=80
//! variant m16_4x16: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=128
//! variant m16_4x16_wide: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=160
//! variant m8_8x8: MATRIX=8 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=4 HEAD=128
//! variant m16_4x32_kept: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=80 KEPT=1
//! variant m16_4x16_kept: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=128 KEPT=1
//! variant m8_8x8_kept: MATRIX=8 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=4 HEAD=72 KEPT=1
import grid;
import heads;
import matrix_tile;
import operand;
import rows;

ConstantBuffer<Heads> args;

static const int QUERIES = TILE_M;
static const int KEYS = TILE_N;
static const int SHARERS = THREADS / QUERIES;
static const int OWN = KEYS / SHARERS / 8;  // a thread's octets of scores, which must make whole fragments
static const int HEAD_OCTETS = HEAD / 8;
static const int MAX_FRAGMENTS = HEAD / MATRIX;
static const int LOADERS = THREADS / KEYS;  // threads that load one key, or one value
static const int LOADS = (HEAD_OCTETS + LOADERS - 1) / LOADERS;
static const float HEADROOM = 9;  // exp(9) is an eighth of the largest f16
static const float LOG2_E = 1.44269504;

// Shared memory holds the scores as quads, then the keys, then the values. The queries pass through all of it first.
static const int SCORE_PITCH = KEYS / 4 + 1;
static const int PITCH = HEAD_OCTETS + 1;
static const int FIRST_KEY = QUERIES * SCORE_PITCH;
#ifdef KEPT
static const int BUFFERS = 2;
#else
static const int BUFFERS = 1;
#endif
static const int FIRST_VALUE = FIRST_KEY + BUFFERS * KEYS * PITCH;
export static const int SHARED_OCTETS = FIRST_VALUE + BUFFERS * KEYS * PITCH + 1;  // the last fragment may overhang its row

groupshared float perThread[THREADS];
groupshared int overflowingStep[4];  // as found in fragments at even and odd steps, and in shared memory; Metal wants 16 bytes

// Software drivers, whose matrices are 8x8, take long to compile each product.
#if MATRIX == 8 && !defined(KEPT)
#define ACROSS_KEYS [loop]
#else
#define ACROSS_KEYS [ForceUnroll]
#endif

int wholeFragments(int octets) { return ceilDiv(octets, FRAGMENT_OCTETS) * FRAGMENT_OCTETS; }

// From the first key, or value, to that of a step.
int bufferOf(int step) { return remainder(step, BUFFERS) * KEYS * PITCH; }

bool weighsFragments() { return MASKED == 0 && reachesElements(); }

// Of KEYS channels each, in which a query's sums go through shared memory.
int passes() { return ceilDiv((VALUE_OCTETS + 1) * 8, KEYS); }

// A thread's share of one step's keys or values. It is all of one token, so that the loads share their address.
struct Staged<let IS_KEY : bool>
{
    RawRowOctet raw[LOADS];

    static int octets() { return IS_KEY ? KEY_OCTETS : VALUE_OCTETS; }

    [mutating] void fetch(int4 at, int thread, int step)
    {
        int2 slot = rowAndOctet(thread, LOADERS);
        int token = step * KEYS + slot.x;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
        {
            int octet = (i + 1) * LOADERS <= octets() ? slot.y + i * LOADERS : min(slot.y + i * LOADERS, octets() - 1);
            if (i * LOADERS < octets()) raw[i] = args.fetchWithin(IS_KEY, at, token, octet);
        }
    }

    void store(int thread, int step)
    {
        int2 slot = rowAndOctet(thread, LOADERS);
        int first = (IS_KEY ? FIRST_KEY : FIRST_VALUE) + bufferOf(step) + slot.x * PITCH + slot.y;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
            if ((i + 1) * LOADERS <= octets() || (i * LOADERS < octets() && slot.y + i * LOADERS < octets()))
                tiles[first + i * LOADERS] = raw[i].halves(IS_KEY ? KEY_FORMAT : VALUE_FORMAT);
    }
}

// A warp's fragments. Those past the head size are never touched, and vanish when a pipeline is specialised.
struct Warp
{
    Left queries[FRAGMENTS_M][MAX_FRAGMENTS];
    Sums sums[FRAGMENTS_M][MAX_FRAGMENTS + 1];
    Sums offsets[FRAGMENTS_M];  // minus the references, to base 2
    int index;
#ifdef KEPT
    Left weights[FRAGMENTS_N][FRAGMENTS_M];
#endif

    property bool ownsSums { get { return LANES == 32 || index < WARPS; } }

    int firstRow(int i) { return (index * FRAGMENTS_M + i) * MATRIX; }

    // Each thread's weights fill the first half of the place that its scores have.
    int weightsAt(int i, int j)
    {
        int octet = j * FRAGMENT_OCTETS;
        return firstRow(i) * SCORE_PITCH + quotient(octet, OWN) * OWN * 2 + remainder(octet, OWN);
    }

    [mutating] [ForceInline]
    void begin(int thread)
    {
        index = quotient(thread, LANES);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            offsets[i] = Sums(0.0);
            [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++) sums[i][d] = Sums(0.0);
            [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
                if (d * FRAGMENT_OCTETS < KEY_OCTETS)
                    queries[i][d] = loadLeft((ownsSums ? firstRow(i) : 0) * PITCH + d * FRAGMENT_OCTETS, PITCH);
        }
    }

    // Takes a value for each query, which fills the place of its scores: its offset, or a factor for its sums.
    [mutating] [ForceInline]
    void loadRows(bool areOffsets)
    {
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            Sums rows = loadSums((ownsSums ? firstRow(i) : 0) * SCORE_PITCH, SCORE_PITCH);
            if (areOffsets) offsets[i] = rows;
            else [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++)
                if (d * FRAGMENT_OCTETS <= VALUE_OCTETS) scaleSums(sums[i][d], rows);
        }
        GroupMemoryBarrierWithGroupSync();
    }

    [ForceInline]
    void multiplyKeys(int step, int j, out Sums products[FRAGMENTS_M])
    {
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) products[i] = Sums(0.0);
        [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS < KEY_OCTETS)
            {
                Right keys = loadRight(FIRST_KEY + bufferOf(step) + j * MATRIX * PITCH + d * FRAGMENT_OCTETS, PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                    products[i] = multiplyAdd(queries[i][d], keys, products[i]);
            }
    }

    [ForceInline]
    void storeProducts(int step)
    {
        if (!ownsSums) return;
        ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Sums products[FRAGMENTS_M];
            multiplyKeys(step, j, products);
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                storeSums(products[i], firstRow(i) * SCORE_PITCH + j * MATRIX / 4, SCORE_PITCH);
        }
    }

    // Loads the weights that the sharers made.
    [ForceInline]
    void loadWeights(int j, out Left loaded[FRAGMENTS_M])
    {
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) loaded[i] = loadLeft(ownsSums ? weightsAt(i, j) : 0, SCORE_PITCH);
    }

    // For one fragment's keys.
    [mutating] [ForceInline]
    void addValues(int step, int j)
    {
        Left own[FRAGMENTS_M];
#ifdef KEPT
        own = weights[j];
#else
        loadWeights(j, own);
#endif
        [ForceUnroll] for (int d = 0; d <= MAX_FRAGMENTS; d++)
            if (d * FRAGMENT_OCTETS <= VALUE_OCTETS)
            {
                Right values = loadRightAcross(FIRST_VALUE + bufferOf(step) + j * MATRIX * PITCH + d * FRAGMENT_OCTETS, PITCH);
                [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                    sums[i][d] = multiplyAdd(own[i], values, sums[i][d]);
            }
    }

    [mutating] [ForceInline]
    void addValues(int step) { if (ownsSums) ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++) addValues(step, j); }

#ifdef KEPT
    // Makes a step's weights while it adds the values of the step before, so that the matrix units work during the
    // exponentials. It says whether one of this thread's weights is past the headroom.
    [mutating] [ForceInline]
    bool weighAndAdd(int step)
    {
        half2 highest = half2(0);
        if (ownsSums) [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Sums products[FRAGMENTS_M];
            multiplyKeys(step, j, products);
            addValues(step - 1, j);
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            {
                raise(products[i], LOG2_E * args.scale, offsets[i]);
                weights[j][i] = asLeft(products[i], highest);
            }
        }
        return max(highest.x, highest.y) > half(exp(HEADROOM));
    }
#else
    // Turns a step's products into weights, and returns the highest of this thread's exponents, to base 2.
    [mutating] [ForceInline]
    float weigh(int step)
    {
        float highest = 0;
        if (ownsSums) ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Sums products[FRAGMENTS_M];
            multiplyKeys(step, j, products);
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            {
                highest = max(highest, raise(products[i], LOG2_E * args.scale, offsets[i]));
                storeHalves(products[i], weightsAt(i, j), SCORE_PITCH);
            }
        }
        return highest;
    }
#endif

    // Moves the sums of KEYS channels to the place of the scores, or back. Every thread must call it.
    [mutating] [ForceInline]
    void exchange(int pass, bool back)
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
}

Octet sharedOctet(int quad) { return Octet(asfloat(tiles[quad]), asfloat(tiles[quad + 1])); }

// One of the SHARERS threads of a query, at work on scores in shared memory.
struct Sharer
{
    int thread;
    float reference;

    property int row { get { return remainder(thread, QUERIES); } }
    property int column { get { return quotient(thread, QUERIES) * OWN * 8; } }
    property int place { get { return row * SCORE_PITCH + column / 4; } }

    void storeWeights(Octet scores[OWN])
    {
        [ForceUnroll] for (int i = 0; i < OWN; i++)
        {
            Octet v = Octet(exp(scores[i].low - reference), exp(scores[i].high - reference));
            tiles[place + i] = uint4(packHalves(v.low.x, v.low.y), packHalves(v.low.z, v.low.w),
                                     packHalves(v.high.x, v.high.y), packHalves(v.high.z, v.high.w));
        }
    }

    void fill(float value) { [ForceUnroll] for (int i = 0; i < OWN * 2; i++) tiles[place + i] = asuint(value); }

    // Raises each query's reference to the highest `peak` of its threads, and fades its sums to match.
    [mutating] [ForceInline]
    void moveReference(inout Warp warp, float peak, bool hasSums)
    {
        if (SHARERS > 1)
        {
            perThread[thread] = peak;
            GroupMemoryBarrierWithGroupSync();
            [ForceUnroll] for (int i = 0; i < SHARERS; i++) peak = max(peak, perThread[row + i * QUERIES]);
        }
        float fading = exp(reference - peak);
        reference = peak;
        if (hasSums && reachesElements())
        {
            fill(fading);
            warp.loadRows(false);
        }
        else if (hasSums) [loop] for (int pass = 0; pass < passes(); pass++)
        {
            warp.exchange(pass, false);
            [ForceUnroll] for (int i = 0; i < OWN * 2; i++) tiles[place + i] = asuint(asfloat(tiles[place + i]) * fading);
            warp.exchange(pass, true);
        }
        if (!weighsFragments()) return;
        fill(-LOG2_E * reference);
        warp.loadRows(true);
    }

    // Turns a step's products into weights, in place. Every thread must call it, and then wait for the others.
    [mutating] [ForceInline]
    void weigh(inout Warp warp, int4 at, int step)
    {
        int firstKey = step * KEYS + column;
        RawRowOctet masks[OWN];
        [ForceUnroll] for (int i = 0; i < OWN; i++) masks[i] = args.fetchMask(at, row, firstKey + i * 8);
        warp.storeProducts(step);
        GroupMemoryBarrierWithGroupSync();
        Octet scores[OWN];
        float peak = reference;
        [ForceUnroll] for (int i = 0; i < OWN; i++)
        {
            scores[i] = args.scores(sharedOctet(place + i * 2), masks[i], firstKey + i * 8);
            peak = max(peak, highest(scores[i]));
        }
        if (peak - reference > HEADROOM) overflowingStep[2] = step;
        storeWeights(scores);
        GroupMemoryBarrierWithGroupSync();
        if (overflowingStep[2] != step) return;
        moveReference(warp, peak, step > 0);
        storeWeights(scores);
    }
}

// The keys of one step and the values of the step before, on their way into shared memory.
struct Tokens
{
    Staged<true> keys;
    Staged<false> values;

    // Starts to load this step's values and the next one's keys.
    [mutating] [ForceInline]
    void fetch(int4 at, int thread, int step)
    {
        keys.fetch(at, thread, step + 1);
        values.fetch(at, thread, step);
    }

    [ForceInline]
    void store(int thread, int step)
    {
        keys.store(thread, step + 1);
        values.store(thread, step);
    }

    // Stores what was fetched, and starts to load what follows.
    [mutating] [ForceInline]
    void advance(int4 at, int thread, int step, int steps)
    {
        store(thread, step);
        keys.fetch(at, thread, stepAfter(step + 1, steps));
        values.fetch(at, thread, stepAfter(step, steps));
    }
}

// No branch in an inner loop touches the sums: a compiler would keep two sets of them, and copy at every step.
[ForceInline]
void attend(inout Warp warp, Tokens tokens, int4 at, int thread, int steps)
{
    Sharer sharer = { thread, LOWEST };
    int step = 0, wholeSteps = weighsFragments() ? quotient(args.keys, KEYS) : 0;
#ifdef KEPT
    tokens.advance(at, thread, step, steps);
    [loop] while (step < steps)
    {
        sharer.weigh(warp, at, step);
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) warp.loadWeights(j, warp.weights[j]);
        if (!weighsFragments())
        {
            warp.addValues(step);
            tokens.advance(at, thread, ++step, steps);
        }
        // The last turn weighs keys in vain, but ending the loop before it makes every turn slower.
        else [loop] while (true)
        {
            tokens.fetch(at, thread, ++step);  // loads that outlast a turn would be copied, and so waited for
            bool overflows = warp.weighAndAdd(step);
            tokens.store(thread, step);
            if (overflows || step >= wholeSteps) overflowingStep[step & 1] = step;
            GroupMemoryBarrierWithGroupSync();
            if (overflowingStep[step & 1] == step) break;
        }
    }
#else
    [loop] while (step < steps)
    {
        sharer.weigh(warp, at, step);
        [loop] while (true)
        {
            tokens.advance(at, thread, step, steps);  // no warp reads keys or values here
            GroupMemoryBarrierWithGroupSync();
            warp.addValues(step);  // no barrier follows, as a warp overwrites only the weights that it has just loaded
            if (++step >= wholeSteps) break;
            if (warp.weigh(step) > LOG2_E * HEADROOM) overflowingStep[0] = step;
            GroupMemoryBarrierWithGroupSync();
            if (overflowingStep[0] == step) break;
        }
    }
#endif
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    int4 at;
    if (!args.locate(groupIndex(group), QUERIES, at)) return;
    int thread = int(threadId), steps = ceilDiv(args.keys, KEYS);

    Tokens tokens;
    tokens.keys.fetch(at, thread, 0);
    tokens.values.fetch(at, thread, 0);
    [ForceUnroll] for (int i = 0; i < (QUERIES * HEAD_OCTETS + THREADS - 1) / THREADS; i++)
    {
        int index = thread + i * THREADS, octets = wholeFragments(KEY_OCTETS);
        int2 query = int2(quotient(index, octets), remainder(index, octets));
        if (i * THREADS < QUERIES * octets)
        {
            uint4 halves = args.fetchQuery(at, query.x, query.y).halves(QUERY_FORMAT);
            if (query.x < QUERIES) tiles[query.x * PITCH + query.y] = halves;
        }
    }
    if (thread < 4) overflowingStep[thread] = -1;
    GroupMemoryBarrierWithGroupSync();
    Warp warp;
    warp.begin(thread);
    GroupMemoryBarrierWithGroupSync();
    if (thread < BUFFERS * KEYS)
    {
        tiles[FIRST_VALUE + thread * PITCH + VALUE_OCTETS] = packHalves(1, 1);
        if (KEY_OCTETS < wholeFragments(KEY_OCTETS)) tiles[FIRST_KEY + thread * PITCH + KEY_OCTETS] = 0;
    }
    tokens.keys.store(thread, 0);
    tokens.keys.fetch(at, thread, stepAfter(0, steps));
    GroupMemoryBarrierWithGroupSync();
    attend(warp, tokens, at, thread, steps);

    Sharer sharer = { thread, 0.0 };
    // The last pass has the sums of the weights, so it comes first.
    float mass = 0;
    [loop] for (int pass = passes() - 1; pass >= 0; pass--)
    {
        warp.exchange(pass, false);
        if (pass == passes() - 1) mass = asfloat(tiles[sharer.row * SCORE_PITCH + remainder(VALUE_OCTETS * 8, KEYS) / 4].x);
        [ForceUnroll] for (int i = 0; i < OWN; i++)
            args.write(at, sharer.row, pass * KEYS + sharer.column + i * 8, sharedOctet(sharer.place + i * 2), mass);
    }
}
