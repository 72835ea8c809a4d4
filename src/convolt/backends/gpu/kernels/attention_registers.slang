// Attention whose weights stay in registers: see attention_tile.slang. Limits: head sizes up to HEAD, no mask, and a
// device with VK_NV_cooperative_matrix2. Uses specialisation constant 7.
//
// Weights are 2 ^ (score - reference). A warp moves its references only in the rare step where a weight nears f16's limit,
// and needs no other warp for that. It makes a step's weights while it adds the values of the step before, so that the matrix
// units work during the exponentials.
//
// Shared memory is a ring of buffers, each with a step's keys and the values of the step before. Threads fill it LEAD steps
// before they read it, and so wait for each other once in LEAD steps. MIDWAY ones do so in the middle of a step, and not at its end.
//
// A smaller head than LEAST_HEAD takes so few loads that the compiler dissolves the branch around them, and waits for them.
// Variants are named by matrix size and warps x queries of a warp.
//! variant m16_8x32: MATRIX=16 CONVERTS=1 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=80 LEAD=2 MIDWAY=0 LEAST_HEAD=65
//! variant m16_4x32: MATRIX=16 CONVERTS=1 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=80 LEAD=2 MIDWAY=1
//! variant m16_8x16: MATRIX=16 CONVERTS=1 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=128 LEAD=1 MIDWAY=0 LEAST_HEAD=65
//! variant m16_4x16: MATRIX=16 CONVERTS=1 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=2 HEAD=128 LEAD=1 MIDWAY=1
//! variant m8_8x16: MATRIX=8 CONVERTS=1 WARPS_M=8 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 HEAD=32 LEAD=2 MIDWAY=0
import attention_tile;
import epilogue;
import grid;
import heads;
import matrix_tile;
import operand;

[vk::constant_id(7)] const int IS_BASE_2 = 0;  // the scale is ln 2, so that a product is an exponent as it stands

static const int BUFFERS = 2 * LEAD;
static const int BUFFER_OCTETS = 2 * KEYS * PITCH;
static const int VALUES = KEYS * PITCH;  // from the start of a buffer
// After the ring lies a fragment of sums that holds each element's index, as only the driver knows which a thread has.
static const int INDICES = BUFFERS * BUFFER_OCTETS;
export static const int SHARED_OCTETS = INDICES + MATRIX * MATRIX / 4;

static const float INFINITE = asfloat(0x7F800000);
static const float WHOLE_HALVES = 2048;  // f16 has every whole number up to this

groupshared float references[QUERIES];  // whole numbers

int bufferOf(int step) { return remainder(step, BUFFERS) * BUFFER_OCTETS; }

int rowOf(float index) { return quotient(int(index), MATRIX); }
int columnOf(float index) { return remainder(int(index), MATRIX); }

float exponentScale() { return IS_BASE_2 != 0 ? 1 : LOG2_E * args.scale; }

// Whether the first product subtracts the references itself. Each query then has minus its reference in the first channel of
// the spare octet, and each key a 1.
bool subtractsInProduct() { return IS_BASE_2 != 0 && hasSpareOctet(); }

// A thread's share of a fragment. Past a branch, NVIDIA's compiler would give each half of a `Left` a register.
struct PackedLeft
{
    uint pairs[MATRIX * MATRIX / 8];  // enough for four lanes

    [ForceInline]
    __init(Left fragment)
    {
        [unroll] for (int e = 0; e < Left.GetLength(); e += 2) pairs[e / 2] = bit_cast<uint>(half2(fragment[e], fragment[e + 1]));
    }

    [ForceInline]
    Left fragment()
    {
        Left whole = Left(half(0));
        [unroll] for (int e = 0; e < Left.GetLength(); e++) whole[e] = bit_cast<half2>(pairs[e / 2])[e & 1];
        return whole;
    }

    // Takes the elements of `others` where `mask` is not 0.
    [mutating] [ForceInline]
    void take(PackedLeft others, PackedLeft mask)
    {
        [unroll] for (int e = 0; e < Left.GetLength() / 2; e++)
        {
            uint bits = select((mask.pairs[e] & 0xFFFF) != 0, 0xFFFFu, 0u) | select(mask.pairs[e] > 0xFFFF, 0xFFFF0000u, 0u);
            pairs[e] = pairs[e] & ~bits | others.pairs[e] & bits;
        }
    }
}

// A warp, and the weights that it has yet to use.
struct OverlappedWarp
{
    Warp warp;
    Left weights[FRAGMENTS_N][FRAGMENTS_M];
    Sums offsets[FRAGMENTS_M];  // minus the references
    PackedLeft spares[FRAGMENTS_M];  // the queries' fragments that have the spare octet

    [mutating] [ForceInline]
    void begin(int4 at, int thread)
    {
        warp.begin(at, thread);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            offsets[i] = Sums(0.0);
            [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) weights[j][i] = Left(half(0));
            [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
                if (subtractsInProduct() && d * FRAGMENT_OCTETS + 1 == KEY_OCTETS) spares[i] = PackedLeft(warp.queries[i][d]);
        }
    }

    [mutating] [ForceInline]
    void multiplyKeys(int step, int j, inout Sums products[FRAGMENTS_M])
    {
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            [ForceUnroll] for (int d = 0; d < MAX_FRAGMENTS; d++)
                if (subtractsInProduct() && d * FRAGMENT_OCTETS + 1 == KEY_OCTETS) warp.queries[i][d] = spares[i].fragment();
        warp.multiplyKeys(bufferOf(step) + j * MATRIX * PITCH, products);
    }

    // Those of the step before.
    [mutating] [ForceInline]
    void addValues(int step, int j) { warp.addValues(bufferOf(step) + VALUES + j * MATRIX * PITCH, weights[j]); }

    // Adds one fragment's values, and weighs its keys. `alarm` sums products of pairs of weights, which takes half as many
    // instructions as finding the highest. It ceases to be finite if a weight does.
    [mutating] [ForceInline]
    void advance(int step, int j, inout half2 alarm)
    {
        Sums products[FRAGMENTS_M];
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) products[i] = IS_BASE_2 != 0 && !hasSpareOctet() ? offsets[i] : Sums(0.0);
        multiplyKeys(step, j, products);
        addValues(step, j);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            [unroll] for (int e = 0; e < Sums.GetLength(); e++)
                products[i][e] = exp2(IS_BASE_2 != 0 ? products[i][e] : fma(products[i][e], exponentScale(), offsets[i][e]));
            Left made = asLeft(products[i]);
            [unroll] for (int e = 0; e < Left.GetLength(); e += 4) alarm = fma(half2(made[e], made[e + 1]), half2(made[e + 2], made[e + 3]), alarm);
            weights[j][i] = made;
        }
    }

    // Puts a number for each query into its spare octet.
    [mutating] [ForceInline]
    void fillSpare(int i, Sums rows, Sums indices)
    {
        if (!subtractsInProduct()) return;
        [unroll] for (int e = 0; e < Sums.GetLength(); e++) indices[e] = float(columnOf(indices[e]) == 8);
        spares[i].take(PackedLeft(asLeft(rows)), PackedLeft(asLeft(indices)));
    }

    // Raises the references of one fragment's queries to their highest scores, and fades their sums to match.
    [mutating] [ForceInline]
    void moveReferences(int i, Sums scores, Sums indices)
    {
        Sums before = Sums(0.0), fading = Sums(0.0), spare = Sums(0.0);
        [unroll] for (int e = 0; e < Sums.GetLength(); e++) before[e] = references[warp.firstRow(i) + rowOf(indices[e])];
        GroupMemoryBarrier();
        Sums peaks = rowPeaks(scores);
        [unroll] for (int e = 0; e < Sums.GetLength(); e++)
        {
            float reference = max(before[e], ceil(peaks[e]));
            if (columnOf(indices[e]) == 0) references[warp.firstRow(i) + rowOf(indices[e])] = reference;
            fading[e] = exp2(before[e] - reference);
            offsets[i][e] = -reference;
            spare[e] = abs(reference) > WHOLE_HALVES ? INFINITE : -reference;  // the alarm then goes off at every step
        }
        GroupMemoryBarrier();
        warp.fade(i, fading);
        fillSpare(i, spare, indices);
    }

    // Weighs a step's keys once more, from new references, and gives none past the end any weight.
    [mutating] [ForceInline]
    void reweigh(int step)
    {
        Sums scores[FRAGMENTS_N][FRAGMENTS_M], indices = loadSums(INDICES, MATRIX / 4);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) fillSpare(i, Sums(0.0), indices);
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
        {
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) scores[j][i] = Sums(0.0);
            multiplyKeys(step, j, scores[j]);
        }
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        {
            Sums highest = Sums(LOWEST);
            [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
                [unroll] for (int e = 0; e < Sums.GetLength(); e++)
                {
                    bool exists = j * MATRIX + columnOf(indices[e]) < args.keys - step * KEYS;
                    scores[j][i][e] = exists ? scores[j][i][e] * exponentScale() : -INFINITE;
                    highest[e] = max(highest[e], scores[j][i][e]);
                }
            moveReferences(i, highest, indices);
            [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
            {
                raise(scores[j][i], 1, offsets[i]);
                weights[j][i] = asLeft(scores[j][i]);
            }
        }
    }
}

// What one buffer gets.
struct Tokens
{
    Staged<true> keys;
    Staged<false> values;

    [mutating] [ForceInline]
    void fetch(int4 at, int thread, int step)
    {
        keys.fetch(at, thread, step, MIDWAY == 0);
        values.fetch(at, thread, max(step - 1, 0), MIDWAY == 0);
    }

    [ForceInline]
    void store(int thread, int step)
    {
        keys.store(thread, bufferOf(step));
        values.store(thread, bufferOf(step) + VALUES);
    }
}

// Sets the references, the indices, and the channels that keys and values have after their own.
void prepareSharedMemory(int thread)
{
    if (thread < QUERIES) references[thread] = LOWEST;
    if (thread < MATRIX * MATRIX / 4) tiles[INDICES + thread] = asuint(float4(thread * 4 + int4(0, 1, 2, 3)));
    if (thread >= BUFFERS * KEYS) return;
    int row = bufferOf(quotient(thread, KEYS)) + remainder(thread, KEYS) * PITCH;
    appendOnes(row, row + VALUES);
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    int4 at;
    if (!args.locate(groupIndex(group), QUERIES, at)) return;
    int thread = int(threadId), steps = ceilDiv(args.keys, KEYS), wholeSteps = quotient(args.keys, KEYS);

    Tokens first[LEAD];
    [ForceUnroll] for (int step = 0; step < LEAD; step++) first[step].fetch(at, thread, step);
    OverlappedWarp overlapped;
    overlapped.begin(at, thread);
    prepareSharedMemory(thread);
    [ForceUnroll] for (int step = 0; step < LEAD; step++) first[step].store(thread, step);
    Tokens tokens = first[0];
    if (MIDWAY != 0) tokens.fetch(at, thread, LEAD);

    [loop] for (int step = 0; step < steps; step++)
    {
        // Without a branch around them, the loads would be put off until just before their stores.
        if (MIDWAY == 0) [branch] if (step + LEAD <= steps) tokens.fetch(at, thread, step + LEAD);
        if (remainder(step, LEAD) == 0) GroupMemoryBarrierWithGroupSync();
        half2 alarm = half2(0);
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
        {
            if (MIDWAY != 0 && j == FRAGMENTS_N / 2) tokens.store(thread, step + LEAD);
            if (overlapped.warp.ownsSums) overlapped.advance(step, j, alarm);
        }
        if (MIDWAY != 0) tokens.fetch(at, thread, step + LEAD + 1);
        else tokens.store(thread, step + LEAD);
        bool isFinite = alarm.x + alarm.y < half(65504);
        if (overlapped.warp.ownsSums) [branch] if (WaveActiveAnyTrue(!isFinite || step == 0 || step >= wholeSteps)) overlapped.reweigh(step);
    }
    GroupMemoryBarrierWithGroupSync();
    if (overlapped.warp.ownsSums) [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) overlapped.addValues(steps, j);
    overlapped.warp.finish(at, thread);
}
