// Comparisons, choices, rounding and integer arithmetic, element by element.
//
// A thread takes one octet. Integers are loaded and stored as f32, which moves their bits untouched.
// Limits: five axes; f32, f16, bf16 and i32.
import epilogue;
import grid;
import operand;
import sweep;

[vk::constant_id(0)] const int FUNCTION = 0;
[vk::constant_id(1)] const int ARE_INTEGERS = 0;
[vk::constant_id(2)] const int FIRST_FORMAT = 0;
[vk::constant_id(3)] const int SECOND_FORMAT = 0;
[vk::constant_id(4)] const int THIRD_FORMAT = 0;

// In the order of FUNCTIONS in graph/definitions/exact.py.
enum Exact
{
    Where, Equal, Less, LessEqual, Floor, Ceil, Round,
    Add, Subtract, Multiply, Divide, And, Or, Xor, ShiftLeft, ShiftRight
}

struct Arguments
{
    Sweep sweep;
    Operand first;
    Operand second;  // the first again, for a function without one; so is the third
    Operand third;
    Operand output;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

uint4 truth(bool4 holds) { return select(holds, uint4(1), uint4(0)); }

// A GPU's own division is undefined by 0, and of the lowest integer by -1.
uint4 divided(uint4 x, uint4 y)
{
    uint4 xSign = asuint(asint(x) >> 31), ySign = asuint(asint(y) >> 31);
    uint4 size = ((x ^ xSign) - xSign) / max((y ^ ySign) - ySign, uint4(1));
    return select(y == 0, uint4(0), (size ^ xSign ^ ySign) - (xSign ^ ySign));
}

uint4 compute(float4 a, float4 b, float4 c)
{
    uint4 x = asuint(a), y = asuint(b);
    switch (Exact(FUNCTION))
    {
    case Exact.Where: return select(asuint(c) != 0, x, y);
    case Exact.Equal: return truth(ARE_INTEGERS != 0 ? x == y : a == b);
    case Exact.Less: return truth(ARE_INTEGERS != 0 ? asint(x) < asint(y) : a < b);
    case Exact.LessEqual: return truth(ARE_INTEGERS != 0 ? asint(x) <= asint(y) : a <= b);
    case Exact.Floor: return asuint(floor(a));
    case Exact.Ceil: return asuint(ceil(a));
    case Exact.Round: return asuint(rint(a));
    case Exact.Add: return x + y;
    case Exact.Subtract: return x - y;
    case Exact.Multiply: return x * y;
    case Exact.Divide: return divided(x, y);
    case Exact.And: return x & y;
    case Exact.Or: return x | y;
    case Exact.Xor: return x ^ y;
    case Exact.ShiftLeft: return x << (y & 31);
    default: return asuint(asint(x) >> asint(y & 31));
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    Site site;
    if (!args.sweep.locate(threadIndex(group, thread, THREADS), site)) return;
    Octet a = args.first.load(site, FIRST_FORMAT), b = args.second.load(site, SECOND_FORMAT), c = args.third.load(site, THIRD_FORMAT);
    args.output.store(site, Octet(asfloat(compute(a.low, b.low, c.low)), asfloat(compute(a.high, b.high, c.high))), OUTPUT_FORMAT);
}
