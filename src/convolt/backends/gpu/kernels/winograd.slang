// The three transforms of Winograd's F(4x4, 3x3), with the matrices of Lavin and Gray. Between them, 36 matrix products in f32
// do the work of 144.
//
// A thread takes one channel of one block: 3x3 weights, 6x6 inputs, or the 6x6 products that make 4x4 outputs. Its spectrum is 36
// values of f32. Threads go along the channels first, or with PLANAR along the blocks. Variants are named by what they transform.
//
// Where planar rows of the output are whole octets, a thread takes its blocks IN_PAIRS and stores octets. The result then comes with
// columns as its channels, so a position is (batch, depth, channel, row).
//! variant weights: FROM=3 TO=6
//! variant input: FROM=6 TO=6
//! variant output: FROM=6 TO=4
import epilogue;
import grid;
import operand;

[vk::constant_id(0)] const int INPUT_FORMAT = 0;
[vk::constant_id(1)] const int PLANAR = 0;
[vk::constant_id(2)] const int IN_PAIRS = 0;

struct Arguments
{
    Operand input;  // weights or pixels
    Result result;
    Extent blocks;
    Divisor inner;  // the channels, or with PLANAR the threads of one channel
    int2 size;      // rows and columns of the pixels
    int2 padding;
    float* spectra;
    int valueStride;  // within a spectrum
    int blockStride;
    int channelStride;
    int firstBlock;
    int threads;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128, BLOCK = 4;

void transform(float x[FROM], out float y[TO])
{
#if FROM == 3
    float ends = x[0] + x[2], weighted = x[0] + 4 * x[2];
    y = { x[0] / 4, (ends + x[1]) / -6, (ends - x[1]) / -6, (weighted + 2 * x[1]) / 24, (weighted - 2 * x[1]) / 24, x[2] };
#elif TO == 6
    float2 even = x[4] - float2(4, 1) * x[2], odd = float2(x[3] - 4 * x[1], 2 * (x[3] - x[1]));
    y = { 4 * x[0] - 5 * x[2] + x[4], even.x + odd.x, even.x - odd.x, even.y + odd.y, even.y - odd.y, 4 * x[1] - 5 * x[3] + x[5] };
#else
    float2 even = float2(x[1] + x[2], x[3] + x[4]), odd = float2(x[1] - x[2], x[3] - x[4]);
    y = { x[0] + even.x + even.y, odd.x + 2 * odd.y, even.x + 4 * even.y, odd.x + 8 * odd.y + x[5] };
#endif
}

bool exists(int4 at) { return all(uint2(at.zw) < uint2(args.size)); }

float load(int spectrum, int4 corner, int channel, int row, int column)
{
#if TO == 4
    return args.spectra[spectrum + (row * FROM + column) * args.valueStride];
#else
    // Outside the input its first element is loaded and dropped, so that no branch stands around the loads.
    int4 at = corner + int4(0, 0, int2(row, column) - args.padding);
    float value = args.input.element(select(exists(at), args.input.offset(at, channel, INPUT_FORMAT), 0), INPUT_FORMAT);
    return select(exists(at), value, 0.0);
#endif
}

// Transforms a block along both axes. `both` has the columns first.
[ForceInline]
void transformBlock(int spectrum, int4 corner, int channel, out float both[TO][TO])
{
    float across[FROM][TO];
    [ForceUnroll] for (int row = 0; row < FROM; row++)
    {
        float line[FROM];
        [ForceUnroll] for (int column = 0; column < FROM; column++) line[column] = load(spectrum, corner, channel, row, column);
        transform(line, across[row]);
    }
    [ForceUnroll] for (int column = 0; column < TO; column++)
    {
        float line[FROM];
        [ForceUnroll] for (int row = 0; row < FROM; row++) line[row] = across[row][column];
        transform(line, both[column]);
    }
}

#if TO == 4
// Takes the top row of a block's outputs and moves the others up, so that one copy of the epilogue serves them all.
[ForceInline]
float4 takeRow(inout float both[TO][TO])
{
    float4 top = float4(both[0][0], both[1][0], both[2][0], both[3][0]);
    [ForceUnroll] for (int column = 0; column < TO; column++)
        [ForceUnroll] for (int row = 1; row < TO; row++) both[column][row - 1] = both[column][row];
    return top;
}

[ForceInline]
void writeElements(int4 corner, int channel, float both[TO][TO])
{
    [loop] for (int row = 0; row < TO; row++)
    {
        float4 values = takeRow(both);
        [ForceUnroll] for (int column = 0; column < TO; column++)
        {
            Site site = { corner + int4(0, 0, row, column), channel, 1 };
            if (exists(site.at)) args.result.write(site, Octet(values[column]));
        }
    }
}

[ForceInline]
void writeOctets(int4 corner, int channel, float left[TO][TO], float right[TO][TO])
{
    [loop] for (int row = corner.z; row < min(corner.z + TO, args.size.x); row++)
        args.result.write(Site(int4(corner.xy, channel, row), corner.w, 8), Octet(takeRow(left), takeRow(right)));
}
#endif

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int outer = threadIndex(group, thread, THREADS);
    if (outer >= args.threads) return;
    int inner = args.inner.take(outer), channel = PLANAR != 0 ? outer : inner, block = (PLANAR != 0 ? inner : outer) << IN_PAIRS;
    int4 corner = args.blocks.unravel(args.firstBlock + block) * int4(1, 1, BLOCK, BLOCK);
    int spectrum = block * args.blockStride + channel * args.channelStride;
    float both[TO][TO];
    transformBlock(spectrum, corner, channel, both);
#if TO == 4
    if (IN_PAIRS == 0) return writeElements(corner, channel, both);
    float beside[TO][TO];
    transformBlock(spectrum + 1, corner, channel, beside);
    writeOctets(corner, channel, both, beside);
#else
    [ForceUnroll] for (int i = 0; i < TO * TO; i++) args.spectra[spectrum + i * args.valueStride] = both[i % TO][i / TO];
#endif
}
