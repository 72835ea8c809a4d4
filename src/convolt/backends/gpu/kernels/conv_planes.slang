// Depthwise convolutions of planar data, whose rows load as whole octets.
//
// A thread sums an octet of columns in each of ROWS rows. It loads every input row under them once, with the octets
// on either side, and adds it to all the rows that it reaches. Both tensors come with columns as their channels, so a
// position is (batch, depth, channel, row).
// Weights: f32, [channel][tap], with the taps padded to whole quads.
// Limits: one slice of MAX_TAPS x MAX_TAPS, strides up to MAX_STRIDE, no dilation, and padding of up to one octet.
//! variant 4x8: ROWS=4 THREADS=64 MAX_TAPS=7 MAX_STRIDE=1
//! variant 2x8: ROWS=2 THREADS=128 MAX_TAPS=7 MAX_STRIDE=2
import convolution;
import epilogue;
import grid;
import operand;
import sweep;

struct Arguments
{
    Sweep sweep;  // over the threads' shares of the result
    Operand input;
    Result result;
    int4 inputSize;  // batch, depth, rows, columns
    float4* weights;
    int outputRows;
    int zero;  // which the compiler cannot know
}
ConstantBuffer<Arguments> args;

static const int WINDOW = MAX_STRIDE + 2;  // octets; a pipeline loads only the parts that its filter reads

// The part of an input row that a thread's columns read, from one octet before the first.
struct Line
{
    float values[WINDOW * 8];

    // Outside the input the nearest octet is loaded and dropped, so that no branch stands around the loads.
    [ForceInline] __init(int4 at, int firstColumn)
    {
        int2 size = args.inputSize.zw;
        int row = args.input.offset(int4(at.xyz, clamp(at.w, 0, size.x - 1)), 0, INPUT_FORMAT);
        [ForceUnroll] for (int octet = 0; octet < WINDOW; octet++)
        {
            int column = firstColumn + (octet - 1) * 8;
            Octet loaded = args.input.fetch(row + clamp(column, 0, size.y - 8), 8, INPUT_FORMAT).floats(INPUT_FORMAT);
            bool inside = all(uint2(at.w, column) < uint2(size));
            [ForceUnroll] for (int i = 0; i < 8; i++) values[octet * 8 + i] = select(inside, loaded[i], 0.0);
        }
    }

    // The inputs under a tap, for four columns from `first`.
    [ForceInline] float4 under(int tap, int first)
    {
        Filter filter = Filter.specialised();
        int4 at = (first + int4(0, 1, 2, 3)) * filter.stride.z + tap - filter.padding.z + 8;
        return float4(values[at.x], values[at.y], values[at.z], values[at.w]);
    }
}

int weightQuads() { return ceilDiv(TAPS_H * TAPS_W, 4); }

// Brings the weights, and the inputs under this thread's results, into the cache at once, and returns 0 when they are
// there. A large filter leaves so few registers that a compiler loads a little at a time, and waits for memory after each.
int prefetch(int4 at, int firstColumn, int thread)
{
    if (TAPS_H * TAPS_W <= 25 || any(Filter.specialised().stride.yz > 1)) return 0;
    int column = min(firstColumn, args.inputSize.w - 8);
    uint bits = asuint(args.weights[at.z * weightQuads() + min(remainder(thread, 8) * 2, weightQuads() - 1)].x);
    [ForceUnroll] for (int i = 0; i < ROWS; i++)
    {
        int row = clamp(at.w + (TAPS_H - 1) / 2 + i, 0, args.inputSize.z - 1);
        bits ^= asuint(args.input.element(args.input.offset(int4(at.xyz, row), column, INPUT_FORMAT), INPUT_FORMAT));
    }
    return int(bits) & args.zero;
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    Site site;
    if (!args.sweep.locate(threadIndex(group, thread, THREADS), site)) return;
    Filter filter = Filter.specialised();
    int firstRow = site.at.w * ROWS, channel = site.at.z;
    int3 origin = filter.origin(int4(site.at.xy, firstRow, 0));
    int firstColumn = site.channel * filter.stride.z;
    int zero = prefetch(int4(site.at.x, origin.x, channel, origin.y), firstColumn, int(thread));
    firstColumn += zero;
    float4* weights = args.weights + (channel * weightQuads() + zero);

    Octet sums[ROWS];
    [ForceUnroll] for (int row = 0; row < ROWS; row++) sums[row] = Octet(0);
    [ForceUnroll] for (int i = 0; i < (ROWS - 1) * MAX_STRIDE + MAX_TAPS; i++)
    {
        if (i >= (ROWS - 1) * filter.stride.y + TAPS_H) continue;
        Line line = Line(int4(site.at.x, origin.x, channel, origin.y + i), firstColumn);
        [ForceUnroll] for (int tap = 0; tap < MAX_TAPS; tap++)
        {
            if (tap >= TAPS_W) continue;
            Octet inputs = Octet(line.under(tap, 0), line.under(tap, 4));
            [ForceUnroll] for (int row = 0; row < ROWS; row++)
            {
                int tapRow = i - row * filter.stride.y;
                if (uint(tapRow) >= uint(TAPS_H)) continue;
                int index = tapRow * TAPS_W + tap;
                float weight = loadAligned<16>(weights + quotient(index, 4))[index & 3];
                sums[row] = Octet(sums[row].low + weight * inputs.low, sums[row].high + weight * inputs.high);
            }
        }
    }

    [ForceUnroll] for (int row = 0; row < ROWS; row++)
    {
        site.at.w = firstRow + row;
        if (site.at.w < args.outputRows) args.result.write(site, sums[row]);
    }
}
