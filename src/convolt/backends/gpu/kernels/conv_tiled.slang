// Any convolution as an implicit matrix product in f32 registers, for f32 precision and for devices without
// matrix units.
//
// A thread sums PIXELS pixels of one output octet. Its pixels lie PIXEL_LANES apart, so that neighbouring threads
// read different banks and store neighbouring pixels. Each step stages DEPTH columns of both operands.
// Weights: f32 or with HALF_WEIGHTS f16, [group][column][output].
// Variants are named by pixels x channels. All fit 16 KiB of shared memory, and the lean ones 128 registers.
//! variant 128x128: PIXELS=8 PIXEL_LANES=16 OUTPUT_OCTETS=16 DEPTH=8
//! variant 128x64: PIXELS=8 PIXEL_LANES=16 OUTPUT_OCTETS=8 DEPTH=16
//! variant 128x32: PIXELS=4 PIXEL_LANES=32 OUTPUT_OCTETS=4 DEPTH=16
//! variant 32x32: PIXELS=1 PIXEL_LANES=32 OUTPUT_OCTETS=4 DEPTH=32
//! variant 64x64_lean: PIXELS=4 PIXEL_LANES=16 OUTPUT_OCTETS=8 DEPTH=8 LEAN=1
//! variant 64x32_lean: PIXELS=2 PIXEL_LANES=32 OUTPUT_OCTETS=4 DEPTH=16 LEAN=1
import convolution;
import epilogue;
import grid;
import operand;

[vk::constant_id(20)] const int HALF_WEIGHTS = 0;

ConstantBuffer<Convolution> args;

static const int THREADS = PIXEL_LANES * OUTPUT_OCTETS;
static const int TILE_M = PIXELS * PIXEL_LANES;
static const int OCTETS = DEPTH / 8;
static const int INPUT_PITCH = DEPTH / 4 + 1;
static const int OUTPUT_QUADS = OUTPUT_OCTETS * 2;
static const int INPUT_LOADS = (TILE_M * OCTETS + THREADS - 1) / THREADS;
static const int WEIGHT_LOADS = DEPTH * OUTPUT_QUADS / THREADS;

groupshared float4 inputTile[TILE_M * INPUT_PITCH];
groupshared float4 weightTile[DEPTH * OUTPUT_QUADS];

struct Loader
{
    int thread;
    PatchRow rows[INPUT_LOADS];
    int firstQuad;  // of the weights
    int weightPitch;
    RawOctet inputs[INPUT_LOADS];
    uint4 weights[WEIGHT_LOADS];

    property bool loadsInput { get { return TILE_M * OCTETS >= THREADS || thread < TILE_M * OCTETS; } }

    int2 inputSlot(int i) { return pixelAndOctet(thread + i * THREADS, TILE_M, OCTETS, INPUT_FORMAT); }

    [mutating] void begin(int thread, Assignment work, int steps)
    {
        this.thread = thread;
        [ForceUnroll] for (int i = 0; i < INPUT_LOADS; i++)
            rows[i] = PatchRow(args, work.pixelTile * TILE_M + inputSlot(i).x, work.group);
        weightPitch = work.paddedOutputs / 4;
        int column = work.group * steps * DEPTH + quotient(thread, OUTPUT_QUADS);
        firstQuad = column * weightPitch + work.channel / 4 + remainder(thread, OUTPUT_QUADS);
    }

    [mutating] void fetch(int step)
    {
        [ForceUnroll] for (int i = 0; i < INPUT_LOADS; i++)
            inputs[i] = loadsInput ? rows[i].fetch(args, step * OCTETS + inputSlot(i).y, OCTETS) : RawOctet.zero();
        [ForceUnroll] for (int i = 0; i < WEIGHT_LOADS; i++)
        {
            int quad = (step * DEPTH + i * (THREADS / OUTPUT_QUADS)) * weightPitch;
            if (HALF_WEIGHTS != 0) weights[i].xy = loadAligned<8>((uint2*)args.weights + firstQuad + quad);
            else weights[i] = loadAligned<16>(args.weights + firstQuad + quad);
        }
    }

    void stage()
    {
        [ForceUnroll] for (int i = 0; i < INPUT_LOADS; i++)
        {
            if (!loadsInput) break;
            Octet values = inputs[i].floats(INPUT_FORMAT);
            int quad = inputSlot(i).x * INPUT_PITCH + inputSlot(i).y * 2;
            inputTile[quad] = values.low;
            inputTile[quad + 1] = values.high;
        }
        [ForceUnroll] for (int i = 0; i < WEIGHT_LOADS; i++)
            weightTile[thread + i * THREADS] = HALF_WEIGHTS != 0 ? float4(unpackHalves(weights[i].x), unpackHalves(weights[i].y)) : asfloat(weights[i]);
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    if (groupIndex(group) >= args.workgroups) return;
    Assignment work = Assignment(groupIndex(group), OUTPUT_OCTETS * 8, OUTPUTS, GROUPS);
    int steps = ceilDiv(PatchRow.octets(), OCTETS);
    int lane = int(thread % PIXEL_LANES), octet = int(thread / PIXEL_LANES);

    Loader loader;
    loader.begin(int(thread), work, steps);
    loader.fetch(0);
    Octet sums[PIXELS];
    [ForceUnroll] for (int i = 0; i < PIXELS; i++) sums[i] = Octet(0);
    [loop] for (int step = 0; step < steps; step++)
    {
        if (step > 0) GroupMemoryBarrierWithGroupSync();
        loader.stage();
        GroupMemoryBarrierWithGroupSync();
        if (steps > 1) loader.fetch(stepAfter(step, steps));
#ifdef LEAN
        [loop]  // unrolled, compilers load the whole step ahead
#else
        [unroll]
#endif
        for (int quad = 0; quad < DEPTH / 4; quad++)
        {
            float4 inputs[PIXELS];
            [ForceUnroll] for (int i = 0; i < PIXELS; i++) inputs[i] = inputTile[(lane + i * PIXEL_LANES) * INPUT_PITCH + quad];
            [ForceUnroll] for (int k = 0; k < 4; k++)
            {
                int at = (quad * 4 + k) * OUTPUT_QUADS + octet * 2;
                float4 low = weightTile[at], high = weightTile[at + 1];
                [ForceUnroll] for (int i = 0; i < PIXELS; i++)
                {
                    sums[i].low += inputs[i][k] * low;
                    sums[i].high += inputs[i][k] * high;
                }
            }
        }
    }

    // One copy of the epilogue serves every pixel: the sums move up a place each round.
    [loop] for (int round = 0; round < PIXELS; round++)
    {
        int pixel = work.pixelTile * TILE_M + lane + round * PIXEL_LANES;
        Site site;
        if (work.site(args.grid.unravel(pixel), octet * 8, OUTPUTS, site) && pixel < args.pixels) args.result.write(site, sums[0]);
        [ForceUnroll] for (int i = 1; i < PIXELS; i++) sums[i - 1] = sums[i];
    }
}
