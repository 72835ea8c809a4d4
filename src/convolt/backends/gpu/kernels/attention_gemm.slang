// Attention on matrix units, in one pass over the keys: see attention_tile.slang. Limits: head sizes up to HEAD.
//
// Weights are exp(score - reference), and reach the second product through shared memory. The references are not kept at
// the highest score: they move only in the rare step where some weight would get near f16's limit. So most steps treat each
// product alike, and do it in the fragments. One that moves the references, or has a mask or the end of the keys, must know a
// product's row and column: its products go to shared memory, where SHARERS threads take each query.
//
// Variants are named by matrix size and warps x queries of a warp.
//! variant m16_4x32: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=80
//! variant m16_4x16: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=128
//! variant m16_4x16_wide: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=160
//! variant m8_8x8: MATRIX=8 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=4 HEAD=128
import attention_tile;
import epilogue;
import grid;
import heads;
import matrix_tile;
import operand;
import rows;

static const int SHARERS = THREADS / QUERIES;
static const int OWN = KEYS / SHARERS / 8;  // a thread's octets of scores, which must make whole fragments
static const float HEADROOM = 9;  // exp(9) is an eighth of the largest f16

// Shared memory holds the scores, then the keys, then the values. The queries pass through all of it first.
static const int FIRST_KEY = QUERIES * SCORE_PITCH;
static const int FIRST_VALUE = FIRST_KEY + KEYS * PITCH;
export static const int SHARED_OCTETS = FIRST_VALUE + KEYS * PITCH + 1;  // the last fragment may overhang its row

groupshared float perThread[THREADS];
groupshared int overflowingStep[4];  // as found in fragments, and in shared memory; Metal wants 16 bytes

// Software drivers, whose matrices are 8x8, take long to compile each product.
#if MATRIX == 8
#define ACROSS_KEYS [loop]
#else
#define ACROSS_KEYS [ForceUnroll]
#endif

bool weighsFragments() { return MASKED == 0 && reachesElements(); }

// A warp, and the way of its weights through shared memory.
struct Weigher
{
    Warp warp;
    Sums offsets[FRAGMENTS_M];  // minus the references, to base 2

    // Each thread's weights fill the first half of the place that its scores have.
    int weightsAt(int i, int j)
    {
        int octet = j * FRAGMENT_OCTETS;
        return warp.firstRow(i) * SCORE_PITCH + quotient(octet, OWN) * OWN * 2 + remainder(octet, OWN);
    }

    // Takes a value for each query, which fills the place of its scores: its offset, or a factor for its sums.
    [mutating] [ForceInline]
    void loadRows(bool areOffsets)
    {
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            Sums rows = loadSums(warp.firstRow(i) * SCORE_PITCH, SCORE_PITCH);
            if (areOffsets) offsets[i] = rows;
            else warp.fade(i, rows);
        }
        GroupMemoryBarrierWithGroupSync();
    }

    [ForceInline]
    void multiplyKeys(int j, out Sums products[FRAGMENTS_M])
    {
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) products[i] = Sums(0.0);
        warp.multiplyKeys(FIRST_KEY + j * MATRIX * PITCH, products);
    }

    [ForceInline]
    void storeProducts()
    {
        if (warp.ownsSums) ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Sums products[FRAGMENTS_M];
            multiplyKeys(j, products);
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                storeSums(products[i], warp.firstRow(i) * SCORE_PITCH + j * MATRIX / 4, SCORE_PITCH);
        }
    }

    // Turns a step's products into weights, and returns the highest of this thread's exponents, to base 2.
    [ForceInline]
    float weigh()
    {
        float highest = 0;
        if (warp.ownsSums) ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Sums products[FRAGMENTS_M];
            multiplyKeys(j, products);
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            {
                highest = max(highest, raise(products[i], LOG2_E * args.scale, offsets[i]));
                storeHalves(products[i], weightsAt(i, j), SCORE_PITCH);
            }
        }
        return highest;
    }

    [mutating] [ForceInline]
    void addValues()
    {
        if (warp.ownsSums) ACROSS_KEYS for (int j = 0; j < FRAGMENTS_N; j++)
        {
            Left weights[FRAGMENTS_M];
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) weights[i] = loadLeft(weightsAt(i, j), SCORE_PITCH);
            warp.addValues(FIRST_VALUE + j * MATRIX * PITCH, weights);
        }
    }
}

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
    void moveReference(inout Weigher weigher, float peak, bool hasSums)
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
            weigher.loadRows(false);
        }
        else if (hasSums) [loop] for (int pass = 0; pass < passes(); pass++)
        {
            weigher.warp.exchange(pass, false);
            [ForceUnroll] for (int i = 0; i < OWN * 2; i++) tiles[place + i] = asuint(asfloat(tiles[place + i]) * fading);
            weigher.warp.exchange(pass, true);
        }
        if (!weighsFragments()) return;
        fill(-LOG2_E * reference);
        weigher.loadRows(true);
    }

    // Turns a step's products into weights, in place. Every thread must call it, and then wait for the others.
    [mutating] [ForceInline]
    void weigh(inout Weigher weigher, int4 at, int step)
    {
        int firstKey = step * KEYS + column;
        RawRowOctet masks[OWN];
        [ForceUnroll] for (int i = 0; i < OWN; i++) masks[i] = args.fetchMask(at, row, firstKey + i * 8);
        weigher.storeProducts();
        GroupMemoryBarrierWithGroupSync();
        Octet scores[OWN];
        float peak = reference;
        [ForceUnroll] for (int i = 0; i < OWN; i++)
        {
            scores[i] = args.scores(sharedOctet(place + i * 2), masks[i], firstKey + i * 8);
            peak = max(peak, highest(scores[i]));
        }
        if (peak - reference > HEADROOM) overflowingStep[1] = step;
        storeWeights(scores);
        GroupMemoryBarrierWithGroupSync();
        if (overflowingStep[1] != step) return;
        moveReference(weigher, peak, step > 0);
        storeWeights(scores);
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    int4 at;
    if (!args.locate(groupIndex(group), QUERIES, at)) return;
    int thread = int(threadId), steps = ceilDiv(args.keys, KEYS);

    Staged<true> keys;
    Staged<false> values;
    keys.fetch(at, thread, 0);
    values.fetch(at, thread, 0);
    if (thread < 4) overflowingStep[thread] = -1;
    Weigher weigher;
    weigher.warp.begin(at, thread);
    [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) weigher.offsets[i] = Sums(0.0);
    if (thread < KEYS) appendOnes(FIRST_KEY + thread * PITCH, FIRST_VALUE + thread * PITCH);
    keys.store(thread, FIRST_KEY);
    keys.fetch(at, thread, stepAfter(0, steps));
    GroupMemoryBarrierWithGroupSync();

    // No branch in the inner loop touches the sums: a compiler would keep two sets of them, and copy at every step.
    Sharer sharer = { thread, LOWEST };
    int step = 0, wholeSteps = weighsFragments() ? quotient(args.keys, KEYS) : 0;
    [loop] while (step < steps)
    {
        sharer.weigh(weigher, at, step);
        [loop] while (true)
        {
            // No warp reads keys or values here. These are the next step's keys and this one's values.
            keys.store(thread, FIRST_KEY);
            values.store(thread, FIRST_VALUE);
            keys.fetch(at, thread, stepAfter(step + 1, steps));
            values.fetch(at, thread, stepAfter(step, steps));
            GroupMemoryBarrierWithGroupSync();
            weigher.addValues();  // no barrier follows, as a warp overwrites only the weights that it has just loaded
            if (++step >= wholeSteps) break;
            if (weigher.weigh() > LOG2_E * HEADROOM) overflowingStep[0] = step;
            GroupMemoryBarrierWithGroupSync();
            if (overflowingStep[0] == step) break;
        }
    }
    weigher.warp.finish(at, thread);
}
