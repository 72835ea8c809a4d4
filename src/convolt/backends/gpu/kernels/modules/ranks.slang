// Reads the lines of `[outer, length, inner]` as ranks: unsigned numbers of which the lowest comes first.
//
// A line's places hold its indices in order or, if REORDERED, as an earlier launch left them.
// Integers come as f32, which moves their bits untouched.
module ranks;

import grid;
import operand;

[vk::constant_id(50)] const int VALUES_FORMAT = 0;
[vk::constant_id(51)] const int ARE_INTEGERS = 0;
[vk::constant_id(52)] const int DESCENDING = 0;
[vk::constant_id(53)] const int NAN_IS_FIRST = 0;
[vk::constant_id(54)] const int REORDERED = 0;

static const uint SIGN = 0x80000000;
public static const uint LAST_RANK = 0xFFFFFFFF;

public struct Lines
{
    Operand values;
    Operand order;
    Divisor inner;
    public int count;
    public int places;  // in each line
    int2 unused;

    public int4 position(int line)
    {
        int column = inner.take(line);
        return int4(line, 0, 0, column);
    }

    public int index(int4 at, int place) { return REORDERED != 0 ? int(order.address[order.offset(at, place, I32)]) : place; }

    public uint rank(int4 at, int index)
    {
        uint bits = asuint(values.element(values.offset(at, index, VALUES_FORMAT), VALUES_FORMAT));
        uint size = bits & ~SIGN;
        if (ARE_INTEGERS == 0 && size > 0x7F800000) return NAN_IS_FIRST != 0 ? 0 : LAST_RANK;
        uint ascending = ARE_INTEGERS != 0 ? bits ^ SIGN : bits == size ? SIGN + size : SIGN - size;  // -0 ties with 0
        return DESCENDING != 0 ? ~ascending : ascending;
    }
}
