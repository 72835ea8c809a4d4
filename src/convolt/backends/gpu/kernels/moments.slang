// The mean and variance of each channel at each kept position, over up to four other axes.
//
// An item is an octet of channels at a kept position. `lanes` threads share one, `near` apart, and join their moments
// through shared memory. Few items cannot fill a GPU, so their values can be cut into chunks: the first kept axis counts
// those, and a second launch reads the partial moments. Limits: three kept axes besides that one and the channels.
import epilogue;
import grid;
import operand;
import spread;

[vk::constant_id(0)] const int INPUT_FORMAT = 0;
[vk::constant_id(1)] const int READS_PARTIAL = 0;
[vk::constant_id(2)] const int WRITES = 0;
[vk::constant_id(3)] const int SPREADS = 0;      // are wanted, here or by the second launch
[vk::constant_id(4)] const int SINGLE_AXIS = 0;  // is reduced

// What the output's planes hold.
static const int PARTIAL = 0;         // sum, spread and count
static const int MEAN = 1;
static const int MEAN_AND_SCALE = 2;  // the scale gives unit variance

struct Arguments
{
    Operand input;
    Operand output;
    Extent kept;
    Extent reduced;
    int4 reducedStrides;
    Divisor near;
    Divisor lanes;
    Divisor octets;
    int items;
    int channels;
    int values;  // of one channel of an item, in all chunks together
    int chunkValues;
    int inputPlane;
    int outputPlane;
    float eps;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;
static const int VALUES_IN_FLIGHT = 8, PARTIALS_IN_FLIGHT = 4;  // that a thread starts to load before it waits for one

struct Moments
{
    Octet sum;
    Octet spread;
    float count;

    [mutating] void join(Moments other)
    {
        Junction junction = Junction(count, other.count);
        [ForceUnroll] for (int i = 0; i < 8; i++)
        {
            if (SPREADS != 0) spread[i] = spread[i] + other.spread[i] + junction.between(sum[i], other.sum[i]);
            sum[i] = sum[i] + other.sum[i];
        }
        count += other.count;
    }
}

groupshared float4 shares[5][THREADS];

int offsetOf(Site site, int index)
{
    int4 terms = (SINGLE_AXIS != 0 ? int4(0, 0, 0, index) : args.reduced.unravel(index)) * args.reducedStrides;
    return args.input.offset(site.at, site.channel, INPUT_FORMAT) + terms.x + terms.y + terms.z + terms.w;
}

Octet octetAt(Site site, int offset) { return args.input.fetch(offset, site.count, INPUT_FORMAT).floats(INPUT_FORMAT); }

// Of the values from `first` on, `lanes` apart. They are in registers, so their spread takes a second look and no joining.
Moments ofValues(Site site, int first, int end)
{
    int lanes = args.lanes.value;
    Octet values[VALUES_IN_FLIGHT];
    [ForceUnroll] for (int i = 0; i < VALUES_IN_FLIGHT; i++) values[i] = octetAt(site, offsetOf(site, min(first + i * lanes, end - 1)));
    Moments moments = { values[0], Octet(0), 1.0 };
    [ForceUnroll] for (int i = 1; i < VALUES_IN_FLIGHT; i++)
        if (first + i * lanes < end) moments = { Octet(moments.sum.low + values[i].low, moments.sum.high + values[i].high), Octet(0), i + 1 };
    Octet mean = Octet(moments.sum.low / moments.count, moments.sum.high / moments.count);
    [ForceUnroll] for (int i = 0; i < VALUES_IN_FLIGHT; i++)
    {
        float4 low = values[i].low - mean.low, high = values[i].high - mean.high;
        if (SPREADS != 0 && first + i * lanes < end) moments.spread = Octet(moments.spread.low + low * low, moments.spread.high + high * high);
    }
    return moments;
}

// Likewise, of the moments of chunks.
Moments ofPartials(Site site, int first, int end)
{
    int lanes = args.lanes.value;
    Moments chunks[PARTIALS_IN_FLIGHT];
    [ForceUnroll] for (int i = 0; i < PARTIALS_IN_FLIGHT; i++)
    {
        int offset = offsetOf(site, min(first + i * lanes, end - 1));
        chunks[i] = { octetAt(site, offset), octetAt(site, offset + args.inputPlane), args.input.element(offset + 2 * args.inputPlane, INPUT_FORMAT) };
    }
    [ForceUnroll] for (int i = 1; i < PARTIALS_IN_FLIGHT; i++)
        if (first + i * lanes < end) chunks[0].join(chunks[i]);
    return chunks[0];
}

void write(Site site, int plane, Octet values)
{
    Operand output = args.output;
    output.address = output.address + plane * args.outputPlane;  // several planes are always f32
    output.store(site, values, OUTPUT_FORMAT);
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int index = threadIndex(group, thread, THREADS), lanes = args.lanes.value;
    int item = args.near.take(index);
    int lane = args.lanes.take(index);
    item += index * args.near.value;
    bool exists = item < args.items;
    Site site;
    site.channel = args.octets.take(item) * 8;
    site.count = min(args.channels - site.channel, 8);
    site.at = args.kept.unravel(item);

    int start = site.at.x * args.chunkValues, end = exists ? min(start + args.chunkValues, args.values) : start;
    Moments moments = { Octet(0), Octet(0), 0.0 };
    if (READS_PARTIAL != 0)
        [loop] for (int next = start + lane; next < end; next += PARTIALS_IN_FLIGHT * lanes) moments.join(ofPartials(site, next, end));
    else
        [loop] for (int next = start + lane; next < end; next += VALUES_IN_FLIGHT * lanes) moments.join(ofValues(site, next, end));
    // The upper half of the lanes that are left hands its moments to the lower. Each place is written once.
    [loop] for (int left = lanes / 2; left > 0; left /= 2)
    {
        if (lane >= left && lane < 2 * left)
        {
            shares[0][thread] = moments.sum.low;
            shares[1][thread] = moments.sum.high;
            shares[2][thread] = moments.spread.low;
            shares[3][thread] = moments.spread.high;
            shares[4][thread] = moments.count;
        }
        GroupMemoryBarrierWithGroupSync();
        uint other = thread + uint(left * args.near.value);
        if (lane < left)
            moments.join(Moments(Octet(shares[0][other], shares[1][other]), Octet(shares[2][other], shares[3][other]), shares[4][other].x));
    }
    if (!exists || lane != 0) return;

    if (WRITES == PARTIAL)
    {
        write(site, 0, moments.sum);
        write(site, 1, moments.spread);
        write(site, 2, Octet(moments.count));
        return;
    }
    write(site, 0, Octet(moments.sum.low / moments.count, moments.sum.high / moments.count));
    if (WRITES == MEAN_AND_SCALE)
        write(site, 1, Octet(rsqrt(moments.spread.low / moments.count + args.eps), rsqrt(moments.spread.high / moments.count + args.eps)));
}
