// Clamps planes of colour and alpha, and interleaves them as a picture's samples: 8 or 16-bit integers, or floats.
//
// A thread writes one word, as the baseline has no 8-bit storage. The last word may reach into the padding that
// follows every storage, and leaves that as it was. Limits: the output is dense.
import grid;
import operand;

[vk::constant_id(0)] const int COLOUR_FORMAT = 0;
[vk::constant_id(1)] const int ALPHA_FORMAT = 0;
[vk::constant_id(2)] const int SAMPLE_BITS = 8;
[vk::constant_id(3)] const int CHANNELS = 3;  // 1 and 2 are grey; 2 and 4 have alpha

struct Arguments
{
    Operand colour;
    Operand alpha;
    Divisor columns;
    float4 luma;
    uint* output;
    int samples;
    int threads;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

float clamped(Operand planes, int4 at, int channel, int format)
{
    return clamp(planes.element(planes.offset(at, channel, format), format), 0.0, 1.0);
}

float sampleAt(int index)
{
    int channel = remainder(index, CHANNELS), row = quotient(index, CHANNELS);
    int column = args.columns.take(row);
    int4 at = int4(0, 0, row, column);
    if ((CHANNELS & 1) == 0 && channel == CHANNELS - 1) return clamped(args.alpha, at, 0, ALPHA_FORMAT);
    if (CHANNELS > 2) return clamped(args.colour, at, channel, COLOUR_FORMAT);
    float grey = 0;
    [ForceUnroll] for (int i = 0; i < 3; i++) grey += args.luma[i] * clamped(args.colour, at, i, COLOUR_FORMAT);
    return min(grey, 1.0);
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int index = threadIndex(group, thread, THREADS);
    if (index >= args.threads) return;
    int perWord = 32 / SAMPLE_BITS;
    float white = SAMPLE_BITS == 8 ? 255.0 : 65535.0;
    uint word = 0;
    [ForceUnroll] for (int i = 0; i < 4; i++)
    {
        if (i >= perWord) continue;
        int position = index * perWord + i;
        float value = sampleAt(min(position, args.samples - 1));
        uint bits = SAMPLE_BITS == 32 ? asuint(value) : uint(value * white + 0.5) << (i * SAMPLE_BITS);
        if (position >= args.samples) bits = args.output[index] & (uint(white) << (i * SAMPLE_BITS));
        word |= bits;
    }
    args.output[index] = word;
}
