// Combines updates with the rows of a table that their ascending places name.
//
// A thread takes one element of the result, and finds its updates by binary search. So there are no atomics, and
// a sum comes out the same on every run. Integers come as f32, which moves their bits untouched.
// Limits: two axes, as the batch and the channels.
import epilogue;
import grid;
import operand;

[vk::constant_id(0)] const int COMBINATION = 0;
[vk::constant_id(1)] const int ARE_INTEGERS = 0;
[vk::constant_id(2)] const int TABLE_FORMAT = 0;
[vk::constant_id(3)] const int UPDATES_FORMAT = 0;

// In the order of COMBINATIONS in graph/definitions/ordering.py.
enum Combination { Replace, Add, Multiply, Max, Min }

struct Arguments
{
    Operand table;
    Operand places;
    Operand updates;
    Operand output;
    Divisor width;
    int rows;
    int count;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

int placeOf(int update) { return asint(args.places.address[update * args.places.strides.x]); }

int offsetIn(Operand matrix, int row, int column) { return row * matrix.strides.x + column * matrix.channelStride; }

float combined(float a, float b)
{
    int x = asint(a), y = asint(b);
    bool isNan = (y & 0x7FFFFFFF) > 0x7F800000;
    switch (Combination(COMBINATION))
    {
    case Combination.Add: return ARE_INTEGERS != 0 ? asfloat(asuint(a) + asuint(b)) : a + b;
    case Combination.Multiply: return ARE_INTEGERS != 0 ? asfloat(asuint(a) * asuint(b)) : a * b;
    case Combination.Max: return (ARE_INTEGERS != 0 ? y > x : b > a || isNan) ? b : a;
    case Combination.Min: return (ARE_INTEGERS != 0 ? y < x : b < a || isNan) ? b : a;
    default: return b;
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int row = threadIndex(group, thread, THREADS);
    int column = args.width.take(row);
    if (row >= args.rows) return;
    int update = 0, high = args.count;
    while (update < high)
    {
        int middle = update + ((high - update) >> 1);
        if (placeOf(middle) < row) update = middle + 1;
        else high = middle;
    }
    float value = args.table.element(offsetIn(args.table, row, column), TABLE_FORMAT);
    for (; update < args.count && placeOf(update) == row; update++)
        value = combined(value, args.updates.element(offsetIn(args.updates, update, column), UPDATES_FORMAT));
    if (placeOf(0) < 0 || placeOf(args.count - 1) >= args.rows) value = asfloat(0xFFFFFFFF);
    args.output.storeElement(offsetIn(args.output, row, column), value, OUTPUT_FORMAT);
}
