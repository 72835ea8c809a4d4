// A matrix product on matrix units with one matrix of weights, which is packed and then streamed: see weight_stream.slang.
// The input is read where it lies, in any type and with any strides. Variants are named by matrix size and rows x columns,
// and a short one is as in conv_gemm.slang.
//! variant m16_64x256: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=4 DEPTH=64 AHEAD=3
//! variant m16_96x192: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=6 FRAGMENTS_N=3 DEPTH=64 AHEAD=3 EARLY=1
//! variant m16_96x384: MATRIX=16 WARPS_M=1 WARPS_N=8 FRAGMENTS_M=6 FRAGMENTS_N=3 DEPTH=64 AHEAD=3 EARLY=1 ALONE=1
//! variant m16_64x192: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=3 DEPTH=64 AHEAD=3
//! variant m16_64x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=2 DEPTH=64 AHEAD=3
//! variant m16_64x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=1 DEPTH=64 AHEAD=3
//! variant m16_32x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=2 FRAGMENTS_N=2 DEPTH=128 AHEAD=7
//! variant m16_32x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=2 FRAGMENTS_N=1 DEPTH=128 AHEAD=7
//! variant m16_64x128_short: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=2 DEPTH=32 AHEAD=1
//! variant m8_64x64: MATRIX=8 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=4 DEPTH=16 AHEAD=1
//! variant s16_64x64: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=4 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=64 AHEAD=1
import epilogue;
import grid;
import matrix_tile;
import operand;
import product;
import staged_rows;
import streamed_product;
import weight_stream;

ConstantBuffer<Product> args;

export static const int SHARED_OCTETS = 2 * STEP_OCTETS;

struct Input : IStagedRows
{
    RowLoader<TILE_M, OCTETS, THREADS> loader;

    [mutating] [ForceInline] void fetch(int step) { loader.fetch(args.input, step, INPUT_FORMAT); }

    [ForceInline] void stage(int first) { stageRows(loader, first, PITCH, INPUT_FORMAT); }
}

struct Place : ITilePlace
{
    Corner corner;

    bool site(int row, int column, out Site site) { return args.site(corner, row, column, site); }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    Corner corner;
    if (!args.locate(groupIndex(group), TILE_M, TILE_N, corner)) return;
    MatrixTile tile = MatrixTile(int(thread));
    Input input;
    input.loader.begin(args.input, INPUT_FORMAT, int4(corner.batch, corner.row), args.rows, int(thread));
    let weights = WeightStream((uint4*)args.weights.operand.address, corner.column, ceilDiv(args.columns, TILE_N) * TILE_N, tile);
    multiplyStreamed(tile, input, weights, ceilDiv(args.octets, OCTETS));
    tile.write(args.result, Place(corner));
}
