// A matrix product in f32 registers, for f32 precision and for devices without matrix units.
//
// A thread sums ROWS rows of one octet of columns. Its rows lie ROW_LANES apart, so that neighbouring threads read
// different banks. Each step stages DEPTH values of both operands' rows. Variants are named by rows x columns.
//! variant 128x128: ROWS=8 ROW_LANES=16 COLUMN_OCTETS=16 DEPTH=16
//! variant 64x64: ROWS=4 ROW_LANES=16 COLUMN_OCTETS=8 DEPTH=16
import epilogue;
import grid;
import operand;
import product;
import rows;

ConstantBuffer<Product> args;

static const int THREADS = ROW_LANES * COLUMN_OCTETS;
static const int TILE_M = ROWS * ROW_LANES;
static const int TILE_N = COLUMN_OCTETS * 8;
static const int OCTETS = DEPTH / 8;
static const int PITCH = DEPTH / 4 + 1;

groupshared float4 tiles[(TILE_M + TILE_N) * PITCH];

void stage<let HEIGHT : int>(RowLoader<HEIGHT, OCTETS, THREADS> loader, int firstRow, int format)
{
    [ForceUnroll] for (int i = 0; i < loader.LOADS; i++)
    {
        Octet values = loader.loaded[i].floats(format);
        int quad = (firstRow + loader.slot(i).x) * PITCH + loader.slot(i).y * 2;
        tiles[quad] = values.low;
        tiles[quad + 1] = values.high;
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    Corner corner;
    if (!args.locate(groupIndex(group), TILE_M, TILE_N, corner)) return;
    int steps = ceilDiv(args.octets, OCTETS);
    int lane = int(thread % ROW_LANES), column = int(thread / ROW_LANES) * 8;

    StepLoader<TILE_M, TILE_N, OCTETS, THREADS> loader;
    loader.begin(args, corner, int(thread));
    loader.fetch(args, 0);
    Octet sums[ROWS];
    [ForceUnroll] for (int i = 0; i < ROWS; i++) sums[i] = Octet(0);
    [loop] for (int step = 0; step < steps; step++)
    {
        GroupMemoryBarrierWithGroupSync();
        stage(loader.input, 0, INPUT_FORMAT);
        stage(loader.weights, TILE_M, WEIGHT_FORMAT);
        GroupMemoryBarrierWithGroupSync();
        loader.fetch(args, step + 1);
        [loop] for (int quad = 0; quad < DEPTH / 4; quad++)
        {
            float4 weights[8];
            [ForceUnroll] for (int j = 0; j < 8; j++) weights[j] = tiles[(TILE_M + column + j) * PITCH + quad];
            [ForceUnroll] for (int i = 0; i < ROWS; i++)
            {
                float4 input = tiles[(lane + i * ROW_LANES) * PITCH + quad];
                [ForceUnroll] for (int k = 0; k < 4; k++)
                {
                    sums[i].low += input[k] * float4(weights[0][k], weights[1][k], weights[2][k], weights[3][k]);
                    sums[i].high += input[k] * float4(weights[4][k], weights[5][k], weights[6][k], weights[7][k]);
                }
            }
        }
    }

    // One copy of the epilogue serves every row: the sums move up a place each round.
    [loop] for (int round = 0; round < ROWS; round++)
    {
        Site site;
        if (args.site(corner, lane + round * ROW_LANES, column, site)) args.result.write(site, sums[0]);
        [ForceUnroll] for (int i = 1; i < ROWS; i++) sums[i - 1] = sums[i];
    }
}
