// A matrix product on matrix units, with any weights. Both operands are read where they lie, in any type and with any strides, and
// become f16 on their way into shared memory.
//
// The next step of DEPTH columns is loaded into registers while this one is multiplied. The largest tile spreads those
// loads over the step, in SHARES. Variants are named by matrix size and rows x columns.
//! variant m16_128x128: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=4 DEPTH=64 SHARES=2
//! variant m16_128x64: MATRIX=16 WARPS_M=4 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=2 DEPTH=64 SHARES=1
//! variant m16_64x64: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=2 DEPTH=64 SHARES=1
//! variant m16_32x32: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=128 SHARES=1
//! variant m8_64x64: MATRIX=8 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=4 DEPTH=32 SHARES=1
//! variant s16_64x64: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=4 FRAGMENTS_M=1 FRAGMENTS_N=1 DEPTH=64 SHARES=1
import epilogue;
import grid;
import matrix_tile;
import operand;
import product;
import staged_rows;

ConstantBuffer<Product> args;

static const int OCTETS = DEPTH / 8;
static const int PITCH = OCTETS + 1;
export static const int SHARED_OCTETS = (TILE_M + TILE_N) * PITCH;

// Octets multiplied without a loop. Software drivers, whose matrices are 8x8, take long to compile each product.
static const int UNROLLED = MATRIX == 8 ? 1 : OCTETS;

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
    int steps = ceilDiv(args.octets, OCTETS);

    StepLoader<TILE_M, TILE_N, OCTETS, THREADS> loader;
    loader.begin(args, corner, int(thread));
    loader.fetch(args, 0);
    MatrixTile tile = MatrixTile(int(thread));
    [loop] for (int step = 0; step < steps; step++)
    {
        GroupMemoryBarrierWithGroupSync();
        stageRows(loader.input, 0, PITCH, INPUT_FORMAT);
        stageRows(loader.weights, TILE_M * PITCH, PITCH, WEIGHT_FORMAT);
        GroupMemoryBarrierWithGroupSync();
#if SHARES == 1
        loader.fetch(args, step + 1);
        [loop] for (int k = 0; k < OCTETS; k += UNROLLED) tile.multiply<UNROLLED>(k, k + TILE_M * PITCH, PITCH);
#else
        [ForceUnroll] for (int k = 0; k < OCTETS; k += FRAGMENT_OCTETS)
        {
            Slice slice = tile.load(k, k + TILE_M * PITCH, PITCH);
            loader.fetch(args, step + 1, k / FRAGMENT_OCTETS, SHARES);
            GroupMemoryBarrierWithWaveSync();  // only to keep the compiler from gathering the loads again
            tile.add(slice);
        }
#endif
    }
    tile.write(args.result, Place(corner));
}
