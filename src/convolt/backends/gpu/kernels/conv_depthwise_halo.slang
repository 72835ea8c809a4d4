// Convolutions with one input and one output channel in each group, on f16 channels-last data, from shared memory.
//
// A workgroup makes EDGE x EDGE pixels of CHANNELS channels. It loads their patch of the input and their weights all at once, and so
// waits for memory once. A thread then sums a row of pixels for a pair of channels, and the sums leave through shared memory as octets.
// The channels are the OUTPUTS of one group. Weights: f32, [tap][channel], with the channels padded to CHANNELS.
// Limits: MAX_TAPS and MAX_STRIDE along rows and columns, no dilation, and no filter or padding along the depth.
//! variant 3: MAX_TAPS=3 MAX_STRIDE=1
//! variant 7: MAX_TAPS=7 MAX_STRIDE=1
//! variant 5_strided: MAX_TAPS=5 MAX_STRIDE=2
import convolution;
import epilogue;
import grid;
import operand;

ConstantBuffer<Convolution> args;

static const int EDGE = 8, CHANNELS = 32;
static const int PAIRS = CHANNELS / 2, QUADS = CHANNELS / 4, OCTETS = CHANNELS / 8;
static const int THREADS = EDGE * PAIRS;
static const int MAX_SPAN = (EDGE - 1) * MAX_STRIDE + MAX_TAPS;
static const int PITCH = (MAX_SPAN + 1) / 2 * 2;  // pixels
static const int INPUT_LOADS = (MAX_SPAN * MAX_SPAN * OCTETS + THREADS - 1) / THREADS;
static const int WEIGHT_LOADS = (MAX_TAPS * MAX_TAPS * QUADS + THREADS - 1) / THREADS;
static const int PATCH_WORDS = MAX_SPAN * (PITCH + 1) * PAIRS, SUM_WORDS = EDGE * EDGE * CHANNELS;

groupshared uint words[PATCH_WORDS > SUM_WORDS ? PATCH_WORDS : SUM_WORDS];  // pairs of the input, and later the sums
groupshared float2 weightPairs[MAX_TAPS * MAX_TAPS * PAIRS];

int2 stride() { return Filter.specialised().stride.yz; }
int2 span() { return (EDGE - 1) * stride() + int2(TAPS_H, TAPS_W); }

// The rows of neighbouring threads lie an odd number of pixels apart, and so on different banks.
int pixelAt(int row, int column) { return (row * PITCH + quotient(row, stride().x) + column) * PAIRS; }

void stage(Assignment work, int4 corner, int thread)
{
    int3 origin = Filter.specialised().origin(corner);
    int channel = work.channel + remainder(thread, OCTETS) * 8, pixels = span().x * span().y, quads = TAPS_H * TAPS_W * QUADS;
    uint4 inputs[INPUT_LOADS], weights[WEIGHT_LOADS];
    [ForceUnroll] for (int i = 0; i < INPUT_LOADS; i++)
    {
        int pixel = quotient(thread + i * THREADS, OCTETS);
        int2 at = origin.yz + int2(quotient(pixel, span().y), remainder(pixel, span().y));
        inputs[i] = 0;
        if (i * THREADS < pixels * OCTETS && pixel < pixels && channel < OUTPUTS && all(uint2(at) < uint2(args.inputSize.zw)))
            inputs[i] = args.input.fetch(args.input.offset(int4(corner.x, origin.x, at), channel, INPUT_FORMAT), 8, INPUT_FORMAT).halves(INPUT_FORMAT);
    }
    [ForceUnroll] for (int i = 0; i < WEIGHT_LOADS; i++)
    {
        int quad = min(thread + i * THREADS, quads - 1), tap = quotient(quad, QUADS);
        weights[i] = loadAligned<16>(args.weights + (quotient(tap * work.paddedOutputs + work.channel, 4) + remainder(quad, QUADS)));
    }
    [ForceUnroll] for (int i = 0; i < INPUT_LOADS; i++)
    {
        int pixel = quotient(thread + i * THREADS, OCTETS);
        int first = pixelAt(quotient(pixel, span().y), remainder(pixel, span().y)) + remainder(thread, OCTETS) * 4;
        if (i * THREADS < pixels * OCTETS && pixel < pixels) [ForceUnroll] for (int j = 0; j < 4; j++) words[first + j] = inputs[i][j];
    }
    [ForceUnroll] for (int i = 0; i < WEIGHT_LOADS; i++)
    {
        int quad = thread + i * THREADS;
        if (i * THREADS >= quads || quad >= quads) continue;
        weightPairs[2 * quad] = asfloat(weights[i].xy);
        weightPairs[2 * quad + 1] = asfloat(weights[i].zw);
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint threadId: SV_GroupIndex)
{
    if (groupIndex(group) >= args.workgroups) return;
    Assignment work = Assignment(groupIndex(group), CHANNELS, OUTPUTS, 1);
    int4 corner = args.grid.unravel(work.pixelTile) * int4(1, 1, EDGE, EDGE);
    int thread = int(threadId), pair = remainder(thread, PAIRS), row = quotient(thread, PAIRS);
    stage(work, corner, thread);
    GroupMemoryBarrierWithGroupSync();

    float2 sums[EDGE];
    [ForceUnroll] for (int i = 0; i < EDGE; i++) sums[i] = 0;
    [loop] for (int line = 0; line < TAPS_H; line++)
    {
        int first = pixelAt(row * stride().x + line, 0) + pair;
        float2 inputs[MAX_SPAN];
        [ForceUnroll] for (int i = 0; i < MAX_SPAN; i++) inputs[i] = i < span().y ? unpackHalves(words[first + i * PAIRS]) : float2(0);
        [ForceUnroll] for (int tap = 0; tap < MAX_TAPS; tap++)
        {
            if (tap >= TAPS_W) break;
            float2 weight = weightPairs[(line * TAPS_W + tap) * PAIRS + pair];
            [ForceUnroll] for (int i = 0; i < EDGE; i++) sums[i] += weight * (stride().y == 1 ? inputs[i + tap] : inputs[i * MAX_STRIDE + tap]);
        }
    }

    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int i = 0; i < EDGE; i++)
        [ForceUnroll] for (int j = 0; j < 2; j++) words[(row * EDGE + i) * CHANNELS + pair * 2 + j] = asuint(sums[i][j]);
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll] for (int i = 0; i < EDGE * EDGE * OCTETS / THREADS; i++)
    {
        int octet = thread + i * THREADS, pixel = quotient(octet, OCTETS);
        int4 at = corner + int4(0, 0, quotient(pixel, EDGE), remainder(pixel, EDGE));
        Octet value;
        [ForceUnroll] for (int j = 0; j < 8; j++) value[j] = asfloat(words[octet * 8 + j]);
        Site site;
        if (work.site(at, remainder(octet, OCTETS) * 8, OUTPUTS, site) && all(at.zw < args.outputSize.zw)) args.result.write(site, value);
    }
}
