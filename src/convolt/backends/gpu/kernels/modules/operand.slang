// Loads and stores for strided tensors.
//
// Kernels see a tensor as positions (batch, depth, row, column) that each have a run of channels, and move
// eight channels at a time: an octet. Channels-last data makes that one 16-byte access. In planar data it is
// eight accesses, which coalesce across threads at neighbouring positions.
//
// A `format` says how: element type in bits 0-1, access in bits 2-3. It must be a specialisation constant, so
// that only one path is left in a pipeline.
module operand;

// Set for every kernel: this driver's own conversion to f16 is known to round to nearest even.
[vk::constant_id(120)] const int PACKING_ROUNDS = 0;

public static const int F32 = 0, F16 = 1, BF16 = 2, I32 = 3;
public static const int GATHER = 0;  // any channel stride
public static const int VECTOR = 1;  // whole octets, contiguous and 16-byte aligned
public static const int SPLAT = 2;   // one value for all channels
public static const int SCALAR = 3;  // no tensor: `Operand.scalar`

public int typeOf(int format) { return format & 3; }
public int accessOf(int format) { return (format >> 2) & 3; }
public bool isNarrow(int format) { return typeOf(format) == F16 || typeOf(format) == BF16; }

public struct Octet
{
    public float4 low;
    public float4 high;

    public __init(float4 low, float4 high) { this.low = low; this.high = high; }
    public __init(float value) { low = value; high = value; }

    public __subscript(int i) -> float
    {
        get { return i < 4 ? low[i & 3] : high[i & 3]; }
        set { if (i < 4) low[i & 3] = newValue; else high[i & 3] = newValue; }
    }
}

// An octet's place in a tensor. Only the first `count` of its channels exist.
public struct Site
{
    public int4 at;
    public int channel;
    public int count;
}

// How many channels the octet at `channel` has. With a constant multiple of 8, this folds to 8.
public int octetLength(int channel, int channels) { return (channels & 7) == 0 ? 8 : min(channels - channel, 8); }

public float2 unpackHalves(uint pair) { return unpackHalf2x16ToFloat(pair); }

// Drivers may truncate here, so this is for operands on their way into a product. See `roundToHalves`.
public uint packHalves(float a, float b) { return packHalf2x16(float2(a, b)); }

// Rounds to nearest even, keeping the sign, the exponent and the top `23 - dropped` bits of the fraction.
// A value with nothing to drop keeps every bit, even a NaN.
uint roundBits(float value, uint dropped)
{
    uint bits = asuint(value);
    uint rounded = bits + ((1u << (dropped - 1)) - 1) + ((bits >> dropped) & 1);
    uint lost = (1u << dropped) - 1, stillNan = (bits & lost) != 0 ? bits | 0x400000 : bits;
    return ((bits & 0x7FFFFFFF) > 0x7F800000 ? stillNan : rounded) & ~lost;
}

// A value that f16 holds exactly, so that the driver's rounding mode has no say.
float nearestHalf(float value)
{
    const float smallestNormal = 6.103515625e-5, subnormalSteps = 16777216.0, overflow = 65520.0;
    float subnormal = asfloat(asuint(rint(value * subnormalSteps) / subnormalSteps) | (asuint(value) & 0x80000000));
    if (abs(value) >= overflow) return asfloat(asuint(value) & 0x80000000 | 0x7F800000);
    return abs(value) < smallestNormal ? subnormal : asfloat(roundBits(value, 13));
}

public uint roundToHalves(float a, float b)
{
    return PACKING_ROUNDS != 0 ? packHalves(a, b) : packHalves(nearestHalf(a), nearestHalf(b));
}

public uint narrowPair(int type, float a, float b)
{
    return type == F16 ? roundToHalves(a, b) : roundBits(a, 16) >> 16 | roundBits(b, 16);
}

float4 widen(int type, uint first, uint second)
{
    if (type == F16) return float4(unpackHalves(first), unpackHalves(second));
    return asfloat(uint4(first << 16, first & 0xFFFF0000, second << 16, second & 0xFFFF0000));
}

float4 fromWords(int type, uint4 words)
{
    if (type == F16) return float4(unpackHalves(words.x).x, unpackHalves(words.y).x, unpackHalves(words.z).x, unpackHalves(words.w).x);
    if (type == BF16) return asfloat(words << 16);
    return type == I32 ? float4(asint(words)) : asfloat(words);
}

// Truncates, saturates and turns NaN into 0. A bare conversion is undefined out of range.
int4 toIntegers(float4 values)
{
    const float limit = 2147483648.0;
    int4 inRange = int4(select(abs(values) < limit, values, float4(0)));
    return select(values >= limit, int4(0x7FFFFFFF), select(values <= -limit, asint(uint4(0x80000000)), inRange));
}

uint4 toWords(int type, float4 values) { return type == I32 ? asuint(toIntegers(values)) : asuint(values); }

// Elements in 16 bytes.
public int vectorLength(int format) { return isNarrow(format) ? 8 : 4; }

// The first 16 bytes of an octet as it is stored.
public uint4 toVector(Octet v, int format)
{
    int type = typeOf(format);
    if (!isNarrow(format)) return toWords(type, v.low);
    return uint4(narrowPair(type, v.low.x, v.low.y), narrowPair(type, v.low.z, v.low.w),
                 narrowPair(type, v.high.x, v.high.y), narrowPair(type, v.high.z, v.high.w));
}

// An octet as it was loaded. Nothing waits for the memory until it is converted, so a kernel can load the next
// tile, multiply this one, and convert afterwards.
public struct RawOctet
{
    uint4 low;   // all eight, after a vector load of a 16-bit type
    uint4 high;

    public static RawOctet zero() { RawOctet raw; raw.low = 0; raw.high = 0; return raw; }

    public Octet floats(int format)
    {
        int type = typeOf(format);
        if (accessOf(format) == VECTOR && isNarrow(format))
            return Octet(widen(type, low.x, low.y), widen(type, low.z, low.w));
        return Octet(fromWords(type, low), fromWords(type, high));
    }

    public uint4 halves(int format)
    {
        if (accessOf(format) == VECTOR && typeOf(format) == F16) return low;
        Octet v = floats(format);
        return uint4(packHalves(v.low.x, v.low.y), packHalves(v.low.z, v.low.w),
                     packHalves(v.high.x, v.high.y), packHalves(v.high.z, v.high.w));
    }
}

// Strides and offsets count elements.
public struct Operand
{
    public uint* address;
    public int channelStride;
    public float scalar;
    public int4 strides;

    public int offset(int4 at, int channel, int format)
    {
        int4 terms = at * strides;
        return terms.x + terms.y + terms.z + terms.w + channelOffset(channel, format);
    }

    public int channelOffset(int channel, int format) { return accessOf(format) == VECTOR ? channel : channel * channelStride; }

    uint word(int offset, int format) { return isNarrow(format) ? uint(((uint16_t*)address)[offset]) : address[offset]; }

    uint4* vectors(int offset, int format)
    {
        return isNarrow(format) ? (uint4*)((uint16_t*)address + offset) : (uint4*)(address + offset);
    }

    public float element(int offset, int format) { return fromWords(typeOf(format), word(offset, format)).x; }

    // Channels from `count` on are not read, and are zero unless one value stands for all.
    public RawOctet fetch(int offset, int count, int format)
    {
        RawOctet raw = RawOctet.zero();
        if (accessOf(format) == VECTOR)
        {
            raw.low = loadAligned<16>(vectors(offset, format));
            if (!isNarrow(format)) raw.high = loadAligned<16>(vectors(offset, format) + 1);
        }
        else if (accessOf(format) == GATHER)
        {
            [ForceUnroll] for (int i = 0; i < 4; i++)
            {
                if (i < count) raw.low[i] = word(offset + i * channelStride, format);
                if (i + 4 < count) raw.high[i] = word(offset + (i + 4) * channelStride, format);
            }
        }
        else
        {
            raw.low = accessOf(format) == SCALAR ? asuint(scalar) : word(offset, format);
            raw.high = raw.low;
        }
        return raw;
    }

    public Octet load(Site site, int format)
    {
        return fetch(offset(site.at, site.channel, format), site.count, format).floats(format);
    }

    public void storeElement(int offset, float value, int format)
    {
        if (isNarrow(format)) ((uint16_t*)address)[offset] = uint16_t(narrowPair(typeOf(format), value, 0));
        else address[offset] = toWords(typeOf(format), value).x;
    }

    public void store(Site site, Octet v, int format)
    {
        int first = offset(site.at, site.channel, format), type = typeOf(format);
        if (accessOf(format) != VECTOR)
        {
            [ForceUnroll] for (int i = 0; i < 8; i++)
                if (i < site.count) storeElement(first + i * channelStride, v[i], format);
        }
        else
        {
            storeAligned<16>(vectors(first, format), toVector(v, format));
            if (!isNarrow(format)) storeAligned<16>(vectors(first, format) + 1, toWords(type, v.high));
        }
    }
}
