// Division that gives the CPU's result. A GPU's own quotient is a few units off, so it can miss a whole number or a half.
module division;

// a / b rounded to nearest, by way of the exact remainder of the significands. Where an operand or the quotient is
// no normal number, it is the GPU's own.
public float divide(float a, float b)
{
    uint2 bits = asuint(float2(a, b)), significands = (bits & 0x7FFFFF) | 0x800000;
    int2 exponents = int2(bits >> 23 & 255);
    int below = int(significands.x < significands.y), divisor = int(significands.y);
    float inverse = 1 / float(divisor);
    int whole = int(float(significands.x << below) * inverse * 8388608.0);
    int rest = int((significands.x << (23 + below)) - uint(whole) * significands.y);
    int step = int(round(float(rest) * inverse));
    rest -= step * divisor;
    whole += step + int(2 * rest > divisor) - int(2 * rest < -divisor);
    int exponent = exponents.x - exponents.y + 127 - below;
    bool normal = all(uint3(int3(exponents, exponent) - 1) < 254);
    uint size = select(normal, uint(((exponent - 1) << 23) + whole), asuint(a / b) & 0x7FFFFFFF);
    return asfloat(size | ((bits.x ^ bits.y) & 0x80000000));
}

public float4 divide(float4 a, float4 b) { return float4(divide(a.x, b.x), divide(a.y, b.y), divide(a.z, b.z), divide(a.w, b.w)); }
