// Measures the matrix units: independent multiply-adds of fragments that never leave their registers.
//
// Every warp adds the product of the same two operands to its sums `rounds` times. A thread then stores the total of
// its share of the sums, so none of them is dead and the host can tell that all the work was done.
//! variant m16: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=2
//! variant m8: MATRIX=8 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=2
//! variant s16: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=1
import grid;
import matrix_tile;

struct Arguments
{
    uint4* operands;  // f16 rows of MATRIX: those of the left fragments, then those of the right ones
    float* totals;  // one for each thread
    int rounds;
}
ConstantBuffer<Arguments> args;

static const int OPERAND_OCTETS = MATRIX * FRAGMENT_OCTETS;
static const int LOADED_OCTETS = (FRAGMENTS_M + FRAGMENTS_N) * OPERAND_OCTETS;
static const int SUM_QUADS = MATRIX * MATRIX / 4;
export static const int SHARED_OCTETS = LOADED_OCTETS > WARPS * SUM_QUADS ? LOADED_OCTETS : WARPS * SUM_QUADS;

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    for (int i = int(thread); i < LOADED_OCTETS; i += THREADS) tiles[i] = loadAligned<16>(args.operands + i);
    GroupMemoryBarrierWithGroupSync();

    int warp = quotient(int(thread), LANES);
    bool ownsSums = LANES == 32 || warp < WARPS;
    Sums sums[FRAGMENTS_M][FRAGMENTS_N];
    [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) sums[i][j] = Sums(0.0);
    if (ownsSums)
    {
        Left lefts[FRAGMENTS_M];
        Right rights[FRAGMENTS_N];
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) lefts[i] = loadLeft(i * OPERAND_OCTETS, FRAGMENT_OCTETS);
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
            rights[j] = loadRight((FRAGMENTS_M + j) * OPERAND_OCTETS, FRAGMENT_OCTETS);
        [loop] for (int round = 0; round < args.rounds; round++)
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
                    sums[i][j] = multiplyAdd(lefts[i], rights[j], sums[i][j]);
    }

    float4 total = 0;
    [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
        {
            GroupMemoryBarrierWithGroupSync();
            if (ownsSums) storeSums(sums[i][j], warp * SUM_QUADS, MATRIX / 4);
            GroupMemoryBarrierWithGroupSync();
            for (int quad = int(thread); quad < WARPS * SUM_QUADS; quad += THREADS) total += asfloat(tiles[quad]);
        }
    args.totals[threadIndex(group, thread, THREADS)] = total.x + total.y + total.z + total.w;
}
