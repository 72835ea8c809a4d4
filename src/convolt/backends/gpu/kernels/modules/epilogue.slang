// Elementwise stages applied to a result before it is stored: bias, activation, residual and so on.
// Uses specialisation constants 100 to 107.
module epilogue;

import division;
import operand;

// A stage is its function in bits 4 and up, and its operand's format below. 0 is no stage.
[vk::constant_id(100)] const int STAGE_0 = 0;
[vk::constant_id(101)] const int STAGE_1 = 0;
[vk::constant_id(102)] const int STAGE_2 = 0;
[vk::constant_id(103)] const int STAGE_3 = 0;
[vk::constant_id(104)] const int STAGE_4 = 0;
[vk::constant_id(105)] const int STAGE_5 = 0;
[vk::constant_id(106)] public const int OUTPUT_FORMAT = 0;
[vk::constant_id(107)] const int CHANNEL_STAGES = 0;  // a bit for each stage whose operand is the same at every position

// In the order of UNARY and BINARY in graph/definitions/elementwise.py.
enum Function
{
    None,
    Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh, HardSwish, Mish, Abs, Exp, Log, Sqrt, Erf, Sin, Cos,
    Add, Sub, RSub, Mul, Div, RDiv, Max, Min, PRelu, Pow, Elu, Softplus, Reaches
}

public static const float LOG2_E = 1.44269504;

// The sigmoid of `-x * ln 2`. A power that overflows leaves 0, as it should.
float4 fallingSigmoid(float4 x) { return 1 / (1 + exp2(x)); }

float4 sigmoid(float4 x) { return fallingSigmoid(-LOG2_E * x); }

float4 geluTanh(float4 x)
{
    const float slope = -LOG2_E * 1.5957691216;
    return x * fallingSigmoid(x * (slope + slope * 0.044715 * (x * x)));
}

// Drivers' own tanh overflows to NaN on some GPUs. The series avoids the cancellation near 0.
float4 safeTanh(float4 x)
{
    float4 square = x * x;
    float4 series = x * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))));
    return select(abs(x) < 0.2, series, 2 * sigmoid(2 * x) - 1);
}

// The normal distribution function, through Abramowitz and Stegun's erfc 7.1.26 (error under 1.5e-7).
float4 normalCdf(float4 x)
{
    float4 z = abs(x) * 0.70710678, t = 1 / (1 + 0.3275911 * z);
    float4 series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    float4 tail = 0.5 * series * exp(-z * z);
    return select(x < 0, tail, 1 - tail);
}

// The series avoids the cancellation near 0.
float4 errorFunction(float4 x)
{
    float4 square = x * x;
    float4 series = 1.12837917 * x * (1 + square * (-1.0 / 3 + square * (0.1 - square * (1.0 / 42))));
    return select(abs(x) < 0.25, series, 2 * normalCdf(1.41421356 * x) - 1);
}

// Vulkan leaves a root or logarithm undefined outside its domain.
float4 nanWhere(bool4 outside, float4 value) { return select(outside, float4(asfloat(0x7FC00000)), value); }

float4 logarithm(float4 x) { return nanWhere(x < 0, select(x == 0, float4(asfloat(0xFF800000)), log(x))); }

float4 power(float4 x, float4 y)
{
    float4 size = select(y == 0, float4(1), exp(y * logarithm(abs(x))));
    bool4 whole = floor(y) == y, odd = floor(0.5 * y) != 0.5 * y;
    return select(x < 0, nanWhere(!whole, select(odd, -size, size)), size);
}

// Sines are only accurate within half a turn of 0. A turn is taken in two parts, whose first multiplies exactly.
float4 withinHalfTurn(float4 x)
{
    float4 turns = floor(x * 0.159154943 + 0.5);
    return fma(turns, float4(-1.93530718e-3), fma(turns, float4(-6.28125), x));
}

// Here and in `elu`, a series keeps the digits that adding 1 would lose.
float4 softplus(float4 x)
{
    float4 small = exp(-abs(x));
    float4 series = small * (1 + small * (-0.5 + small * (1.0 / 3 - small * 0.25)));
    return select(x < 0, float4(0), x) + select(small < 0.03, series, log(1 + small));
}

float4 elu(float4 x, float4 alpha)
{
    float4 series = x * (1 + x * (0.5 + x * (1.0 / 6 + x * (1.0 / 24))));
    return select(x < 0, alpha * select(x > -0.06, series, exp(x) - 1), x);
}

// tanh(softplus(x)) is n / (n + 2), and 1 in f32 long before x is 20.
float4 mish(float4 x)
{
    float4 grown = exp(min(x, float4(20))), n = grown * (grown + 2);
    return x * (n / (n + 2));
}

// A narrow result would lose the last bits again.
float4 ratio(float4 x, float4 y)
{
    if (isNarrow(OUTPUT_FORMAT)) return x / y;
    return divide(x, y);
}

// Comparisons stand in for min and max, which would turn a NaN into a number. NVIDIA makes a max of anything shorter.
float4 greater(float4 x, float4 y) { return select(or(x < y, isnan(y)), y, x); }

float4 lesser(float4 x, float4 y) { return select(or(x > y, isnan(y)), y, x); }

float4 evaluate(Function function, float4 x, float4 y)
{
    switch (function)
    {
    case Function.Relu: return greater(0, x);
    case Function.Gelu: return x * normalCdf(x);
    case Function.GeluTanh: return geluTanh(x);
    case Function.Silu: return x * sigmoid(x);
    case Function.Sigmoid: return sigmoid(x);
    case Function.Tanh: return safeTanh(x);
    case Function.HardSwish: return x * min(max(x * (1.0 / 6) + 0.5, float4(0)), float4(1));
    case Function.Mish: return mish(x);
    case Function.Abs: return abs(x);
    case Function.Exp: return exp(x);
    case Function.Log: return logarithm(x);
    case Function.Sqrt: return nanWhere(x < 0, sqrt(x));
    case Function.Erf: return errorFunction(x);
    case Function.Sin: return sin(withinHalfTurn(x));
    case Function.Cos: return cos(withinHalfTurn(x));
    case Function.Add: return x + y;
    case Function.Sub: return x - y;
    case Function.RSub: return y - x;
    case Function.Mul: return x * y;
    case Function.Div: return ratio(x, y);
    case Function.RDiv: return ratio(y, x);
    case Function.Max: return greater(x, y);
    case Function.Min: return lesser(x, y);
    case Function.Pow: return power(x, y);
    case Function.Elu: return elu(x, y);
    case Function.Softplus: return select(x > y, x, softplus(x));
    case Function.Reaches: return select(or(x >= y, isnan(x)), float4(1), float4(0));
    default: return select(x < 0, x * y, x);
    }
}

// Whether a stage exists and its operand is, or is not, the same at every position.
bool isOfKind(int number, int stage, bool byChannel) { return stage != 0 && (CHANNEL_STAGES >> number & 1) == (byChannel ? 1 : 0); }

RawOctet fetchOperand(int stage, Operand operand, Site site)
{
    return operand.fetch(operand.offset(site.at, site.channel, stage & 15), site.count, stage & 15);
}

Octet applyStage(int stage, RawOctet operand, Octet value)
{
    Octet other = operand.floats(stage & 15);
    return Octet(evaluate(Function(stage >> 4), value.low, other.low), evaluate(Function(stage >> 4), value.high, other.high));
}

// The stages' operands at one site, as they were loaded.
public struct StageOperands
{
    RawOctet loaded[6];

    public __init() { loaded = {}; }

    [mutating]  // or each call would copy all the operands, which slows Mesa's compilers
    public Octet apply(Octet value)
    {
        // Each stage has its own test, so that the calls of absent ones are pruned before a driver inlines them.
        if (STAGE_0 != 0) value = applyStage(STAGE_0, loaded[0], value);
        if (STAGE_1 != 0) value = applyStage(STAGE_1, loaded[1], value);
        if (STAGE_2 != 0) value = applyStage(STAGE_2, loaded[2], value);
        if (STAGE_3 != 0) value = applyStage(STAGE_3, loaded[3], value);
        if (STAGE_4 != 0) value = applyStage(STAGE_4, loaded[4], value);
        if (STAGE_5 != 0) value = applyStage(STAGE_5, loaded[5], value);
        return value;
    }
}

uint wordOfResidual(int stage, Operand operand, Site site)
{
    int format = stage & 15;
    return accessOf(format) == VECTOR && typeOf(format) == F16 ? operand.address[operand.offset(site.at, site.channel, format) >> 1] : 0;
}

// Where a kernel's result goes, and what happens to it on the way.
public struct Result
{
    public Operand output;
    Operand stages[6];

    // Loads the operands that vary BY_CHANNEL alone, or else the others.
    [ForceInline]
    public void fetch<let BY_CHANNEL : bool>(Site site, inout StageOperands operands)
    {
        if (BY_CHANNEL) site.at = 0;
        if (isOfKind(0, STAGE_0, BY_CHANNEL)) operands.loaded[0] = fetchOperand(STAGE_0, stages[0], site);
        if (isOfKind(1, STAGE_1, BY_CHANNEL)) operands.loaded[1] = fetchOperand(STAGE_1, stages[1], site);
        if (isOfKind(2, STAGE_2, BY_CHANNEL)) operands.loaded[2] = fetchOperand(STAGE_2, stages[2], site);
        if (isOfKind(3, STAGE_3, BY_CHANNEL)) operands.loaded[3] = fetchOperand(STAGE_3, stages[3], site);
        if (isOfKind(4, STAGE_4, BY_CHANNEL)) operands.loaded[4] = fetchOperand(STAGE_4, stages[4], site);
        if (isOfKind(5, STAGE_5, BY_CHANNEL)) operands.loaded[5] = fetchOperand(STAGE_5, stages[5], site);
    }

    public Octet finish(Site site, Octet value)
    {
        StageOperands operands = StageOperands();
        fetch<true>(site, operands);
        fetch<false>(site, operands);
        return operands.apply(value);
    }

    // Loads a word of each early operand that is a whole tensor of f16, as a residual is, to bring its neighbours into the cache.
    public uint prefetch(Site site)
    {
        return wordOfResidual(STAGE_0, stages[0], site) | wordOfResidual(STAGE_1, stages[1], site) | wordOfResidual(STAGE_2, stages[2], site);
    }

    // Vulkan has no prefetch, so the words must seem to be used. They are not: an output's `scalar` is 0.
    public void await(uint prefetched) { if (prefetched == 1 && output.scalar != 0) output.address[0] = 0; }

    [ForceInline] public void store(Site site, Octet finished) { output.store(site, finished, OUTPUT_FORMAT); }

    public void write(Site site, Octet value) { store(site, finish(site, value)); }
}
