// Quantises rows of floats into q4_0, q4_1, q5_0, q5_1, q8_0, pq2_0 or ptq1_0, with the bytes of formats/codecs.
//
// A thread loads one octet. The 4 or 16 threads of a block agree on its scale through shared memory, trade their
// codes there, and each store a part of the block, 16 bits at a time. Sizes are arguments.
// Limits: four axes before the rows; finite values, whose scale and its inverse are normal in f32.
import blocks;
import division;
import grid;
import operand;
import rows;
import sweep;

[vk::constant_id(0)] const int INPUT_FORMAT = 0;
[vk::constant_id(1)] const int BLOCK_FORMAT = 0;

struct Arguments
{
    Sweep sweep;  // along the rows first
    Operand input;
    Rows output;
    uint zero;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;
static const uint SIGN = 0x80000000;

groupshared float2 ranges[THREADS];
groupshared uint2 codes[THREADS];  // a byte each

// 0 for 0, as ggml has it.
float reciprocal(float x) { return select(x == 0, 0.0, divide(1, x)); }

// The same value, but no driver can see through the `|` to fuse or reorder the arithmetic around it.
vector<float, N> opaque<let N : int>(vector<float, N> value) { return asfloat(asuint(value) | args.zero); }

float4 product(float4 a, float b) { return opaque(opaque(a) * b); }

uint packBytes(int4 values) { return uint(values.x | values.y << 8 | values.z << 16 | values.w << 24); }

bool hasMinimum(BlockType type) { return type == BlockType.Q4_1 || type == BlockType.Q5_1; }
bool hasFiveBits(BlockType type) { return type == BlockType.Q5_0 || type == BlockType.Q5_1; }
bool hasSignedScale(BlockType type) { return type == BlockType.Q4_0 || type == BlockType.Q5_0; }

// A range is the least and the greatest value, or else the one furthest from zero. Of equals, the first stays.
float2 join(BlockType type, float2 range, float2 later)
{
    // Left to itself, a driver makes this a min and a max, which tell the two zeros apart.
    if (hasMinimum(type)) return select(bool2(later.x < range.x, later.y > range.y), opaque(later), opaque(range));
    if (hasSignedScale(type)) return select(abs(later.x) > abs(range.x), later.x, range.x);
    return max(abs(range.x), abs(later.x));
}

float scaleOf(BlockType type, float2 range)
{
    float top = hasFiveBits(type) ? 31 : 15;
    if (hasMinimum(type)) return divide(range.y - range.x, top);
    if (hasSignedScale(type)) return asfloat(select(range.x == 0, 0u, asuint(range.x * (hasFiveBits(type) ? 0.0625 : 0.125))) ^ SIGN);
    return type == BlockType.Q8_0 ? divide(range.x, 127) : range.x;
}

uint encode(BlockType type, float4 values, float least, float inverse)
{
    int top = hasFiveBits(type) ? 31 : 15;
    if (hasMinimum(type)) return packBytes(clamp(int4(product(values - least, inverse) + 0.5), 0, top));
    float4 scaled = product(values, inverse);
    if (hasSignedScale(type)) return packBytes(clamp(int4(scaled + (top * 0.5 + 1)), 0, top));
    if (type != BlockType.Q8_0) return packBytes(1 + int4(scaled >= 0.5) - int4(scaled <= -0.5));
    int4 halves = int4(scaled * 2);  // ties go away from zero
    return packBytes((halves + 1 + (halves >> 31)) >> 1 & 255);
}

// Bit 4 of each of eight codes.
uint fifthBits(uint2 eight)
{
    uint2 four = (eight >> 4 & 0x01010101) * 0x01020408 >> 24;
    return four.x | four.y << 4;
}

// The two low bits of each of eight codes.
uint pairBits(uint2 eight)
{
    uint2 four = eight * 0x01041040 >> 24;
    return four.x | four.y << 8;
}

// Four of a block's codes, counted in fours.
uint fourCodes(uint first, uint index)
{
    uint2 eight = codes[first + index / 2];
    return select((index & 1) == 0, eight.x, eight.y);
}

// Bytes 2 * `lane` and the next of a ptq1_0 block. Runs of 16, 8 and 2 bytes hold 5, 5 and 4 digits a byte.
uint ternaryBytes(uint first, uint lane)
{
    uint element = select(lane < 8, 2 * lane, select(lane < 12, 64 + 2 * lane, 120u));
    uint width = select(lane < 8, 16u, select(lane < 12, 8u, 2u));
    uint numbers = 0;  // a byte each: they stay under 243
    [ForceUnroll] for (uint digit = 0; digit < 5; digit++)
    {
        uint at = element + digit * width;
        numbers = numbers * 3 + select(at < 128, fourCodes(first, min(at, 127u) / 4) >> (at & 2) * 8 & 0xFFFF, 0u);
    }
    uint2 fractions = (uint2(numbers & 255, numbers >> 8) * 256 + 242) / 243;
    return fractions.x | fractions.y << 8;
}

// `block` is where the block starts, and `first` its first thread.
void storePart(BlockType type, uint16_t* block, uint first, uint lane, uint header)
{
    if (type == BlockType.PTQ1_0)
    {
        if (lane < 14) block[lane] = uint16_t(select(lane < 13, ternaryBytes(first, lane), header));
        return;
    }
    uint at = hasMinimum(type) ? 2 : 1;
    if (lane < at) block[lane] = uint16_t(header >> lane * 16);
    uint2 own = codes[first + lane];
    if (type == BlockType.PQ2_0)
    {
        block[at + lane] = uint16_t(pairBits(own));
    }
    else if (type == BlockType.Q8_0)
    {
        [ForceUnroll] for (uint i = 0; i < 4; i++) block[at + lane * 4 + i] = uint16_t(own[i / 2] >> i % 2 * 16);
    }
    else
    {
        if (hasFiveBits(type))
        {
            if ((lane & 1) == 0) block[at + lane / 2] = uint16_t(fifthBits(own) | fifthBits(codes[first + lane + 1]) << 8);
            at += 2;
        }
        uint nibbles = (fourCodes(first, lane) & 0x0F0F0F0F) | (fourCodes(first, lane + 4) & 0x0F0F0F0F) << 4;
        block[at + lane * 2] = uint16_t(nibbles);
        block[at + lane * 2 + 1] = uint16_t(nibbles >> 16);
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    BlockFormat format = BlockFormat(BLOCK_FORMAT);
    uint lane = thread % format.octets, first = thread - lane;
    Site site;
    bool exists = args.sweep.locate(threadIndex(group, thread, THREADS), site);
    site.count = 8;
    Octet values = Octet(0);
    if (exists) values = args.input.load(site, INPUT_FORMAT);

    float2 range = values[0];
    [ForceUnroll] for (int i = 1; i < 8; i++) range = join(format.type, range, values[i]);
    ranges[thread] = range;
    GroupMemoryBarrierWithGroupSync();
    range = ranges[first];
    [unroll] for (uint i = 1; i < format.octets; i++) range = join(format.type, range, ranges[first + i]);

    float scale = scaleOf(format.type, range), inverse = reciprocal(scale);
    codes[thread] = uint2(encode(format.type, values.low, range.x, inverse), encode(format.type, values.high, range.x, inverse));
    GroupMemoryBarrierWithGroupSync();

    uint byte = uint(args.output.offset(site.at)) + uint(site.channel) / (format.octets * 8) * format.bytes;
    uint16_t* block = (uint16_t*)args.output.operand.address + byte / 2;
    if (exists) storePart(format.type, block, first, lane, roundToHalves(scale, hasMinimum(format.type) ? range.x : 0));
}
