// Turns f16 weights into the fragments that weight_stream.slang loads.
//
// A fragment comes as MATRIX columns of the weight matrix, each MATRIX long. Which of its elements a lane holds, only
// the driver knows, so the driver loads it here, and each lane stores its share as it got it. A workgroup takes one.
//! variant m16: MATRIX=16 WARPS_M=1 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1
//! variant m8: MATRIX=8 WARPS_M=1 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1
//! variant s16: MATRIX=16 STACKED=1 WARPS_M=1 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1
import grid;
import matrix_tile;

struct Arguments
{
    uint4* plain;
    uint4* ordered;
    int fragments;
}
ConstantBuffer<Arguments> args;

export static const int SHARED_OCTETS = FRAGMENT_VECTORS;

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    if (groupIndex(group) >= args.fragments) return;
    int thread = int(threadId), vector = groupIndex(group) * FRAGMENT_VECTORS + thread;
    if (thread < FRAGMENT_VECTORS) tiles[thread] = loadAligned<16>(args.plain + vector);
    GroupMemoryBarrierWithGroupSync();
    if (thread < FRAGMENT_VECTORS) storeAligned<16>(args.ordered + vector, RawRight.stored(thread));
}
