// Turns matrices of weights, of any type, into the fragments that weight_stream.slang loads: [matrix][slice][column / MATRIX].
//
// Which elements of a fragment a lane holds, only the driver knows, so the driver loads it here, and each lane stores its share as
// it got it. A workgroup takes MATRIX columns over DEPTH terms of the sum. Terms past the end are zero.
//! variant m16: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=256
//! variant m8: MATRIX=8 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=128
//! variant s16: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=64
import grid;
import matrix_tile;
import product;
import rows;
import staged_rows;

struct Arguments
{
    Rows weights;  // a row for each column of the result
    Extent grid;   // matrices, fragments of columns, and runs of DEPTH
    uint4* ordered;
    int columns;
    int slices;
    int workgroups;
}
ConstantBuffer<Arguments> args;

static const int OCTETS = DEPTH / 8;
static const int PITCH = OCTETS + 1;
static const int ABREAST = THREADS / FRAGMENT_VECTORS;  // fragments that are stored at once
export static const int SHARED_OCTETS = MATRIX * PITCH;

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    if (groupIndex(group) >= args.workgroups) return;
    int4 at = args.grid.unravel(groupIndex(group));
    int thread = int(threadId), vector = remainder(thread, FRAGMENT_VECTORS);

    RowLoader<MATRIX, OCTETS, THREADS> loader;
    loader.begin(args.weights, WEIGHT_FORMAT, int4(0, 0, at.y, at.z * MATRIX), args.columns, thread);
    loader.fetch(args.weights, at.w, WEIGHT_FORMAT);
    stageRows(loader, 0, PITCH, WEIGHT_FORMAT);
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int round = 0; round < DEPTH / MATRIX / ABREAST; round++)
    {
        int own = round * ABREAST + quotient(thread, FRAGMENT_VECTORS), slice = at.w * (DEPTH / MATRIX) + own;
        uint4 share = RawRight.stored(own * FRAGMENT_OCTETS, PITCH, vector);
        int fragment = (at.y * args.slices + slice) * args.grid.rows.value + at.z;
        if (slice < args.slices) storeAligned<16>(args.ordered + (fragment * FRAGMENT_VECTORS + vector), share);
    }
}
