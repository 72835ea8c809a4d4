// Any convolution as an implicit matrix product on matrix units: pixels x (taps * channels) x output channels.
//
// Each step stages DEPTH columns of the unfolded input, gathered straight from the tensor: see streamed_product.slang.
// Weights: fragments, [group][slice][output]. Variants are named by matrix size and pixels x channels.
// A short one has few registers and short steps, for short sums, where finishing a tile takes as long as making it.
//! variant m16_64x256: MATRIX=16 WARPS_M=1 WARPS_N=8 FRAGMENTS_M=4 FRAGMENTS_N=2 DEPTH=64 AHEAD=1
//! variant m16_64x192: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=3 DEPTH=64 AHEAD=3
//! variant m16_64x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=2 DEPTH=64 AHEAD=3
//! variant m16_64x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=1 DEPTH=64 AHEAD=3
//! variant m16_64x32: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=1 DEPTH=64 AHEAD=3
//! variant m16_32x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=2 FRAGMENTS_N=2 DEPTH=128 AHEAD=7
//! variant m16_32x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=2 FRAGMENTS_N=1 DEPTH=128 AHEAD=7
//! variant m16_64x128_short: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=2 DEPTH=32 AHEAD=1
//! variant m16_128x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=8 FRAGMENTS_N=2 DEPTH=64 AHEAD=3
//! variant m16_64x96: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=3 DEPTH=32 AHEAD=1
//! variant m8_64x64: MATRIX=8 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=4 DEPTH=16 AHEAD=1
//! variant m8_32x32: MATRIX=8 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=2 DEPTH=32 AHEAD=1
//! variant s16_64x64: MATRIX=16 STACKED=1 WARPS_M=2 WARPS_N=4 FRAGMENTS_M=2 FRAGMENTS_N=1 DEPTH=32 AHEAD=1
//! variant s16_64x32: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=2 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=32 AHEAD=1
import convolution;
import epilogue;
import grid;
import matrix_tile;
import operand;
import streamed_product;
import weight_stream;

ConstantBuffer<Convolution> args;

export static const int SHARED_OCTETS = 2 * STEP_OCTETS;

struct UnfoldedRows : IStagedRows
{
    static const int LOADS = TILE_M * OCTETS / THREADS;  // every variant divides evenly

    int thread;
    PatchRow rows[LOADS];
    RawOctet loaded[LOADS];

    int2 slot(int i)
    {
        if (accessOf(INPUT_FORMAT) == VECTOR) return rowAndOctet(thread, OCTETS) + int2(i * (THREADS / OCTETS), 0);
        return pixelAndOctet(thread + i * THREADS, TILE_M, OCTETS, INPUT_FORMAT);
    }

    [mutating] void begin(Assignment work, int thread)
    {
        this.thread = thread;
        [ForceUnroll] for (int i = 0; i < LOADS; i++) rows[i] = PatchRow(args, work.pixelTile * TILE_M + slot(i).x, work.group);
    }

    [mutating] [ForceInline] void fetch(int step)
    {
        [ForceUnroll] for (int i = 0; i < LOADS; i++) loaded[i] = rows[i].fetch(args, step * OCTETS + slot(i).y, OCTETS);
    }

    [ForceInline] void stage(int first)
    {
        [ForceUnroll] for (int i = 0; i < LOADS; i++) tiles[first + slot(i).x * PITCH + slot(i).y] = loaded[i].halves(INPUT_FORMAT);
    }
}

struct PixelRun : ITilePlace
{
    Assignment work;

    bool site(int row, int column, out Site site)
    {
        int pixel = work.pixelTile * TILE_M + row;
        return work.site(args.grid.unravel(pixel), column, OUTPUTS, site) && pixel < args.pixels;
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    if (groupIndex(group) >= args.workgroups) return;
    Assignment work = Assignment(groupIndex(group), TILE_N, OUTPUTS, GROUPS);
    int steps = ceilDiv(PatchRow.octets(), OCTETS);

    MatrixTile tile = MatrixTile(int(thread));
    uint prefetched = tile.prefetch(args.result, PixelRun(work));
    UnfoldedRows input;
    input.begin(work, int(thread));
    uint4* weights = args.weights + work.group * steps * work.paddedOutputs * OCTETS;
    multiplyStreamed(tile, input, WeightStream(weights, work.channel, work.paddedOutputs, tile), steps);
    args.result.await(prefetched);
    tile.write(args.result, PixelRun(work));
}
