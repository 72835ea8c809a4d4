// Reads rows of any type an octet at a time: plain ones through operand.slang, quantised ones through blocks.slang.
//
// A format is that of operand.slang. For a quantised type it also has the type in bits 4-8, a block's octets in
// bits 9-14 and its bytes above those; the access is then VECTOR, and offsets and strides count bytes.
module rows;

import blocks;
import operand;

public bool isQuantised(int format) { return format >= 16; }

public struct RawRowOctet
{
    RawOctet plain;
    RawBlockOctet packed;
    bool exists;

    Octet loaded(int format) { return isQuantised(format) ? packed.decode(BlockFormat(format)) : plain.floats(format); }

    public Octet floats(int format)
    {
        Octet v = loaded(format);
        return Octet(select(exists, v.low, float4(0)), select(exists, v.high, float4(0)));
    }

    public uint4 halves(int format)
    {
        if (!isQuantised(format)) return select(exists, plain.halves(format), uint4(0));
        Octet v = loaded(format);
        uint4 pairs = uint4(packHalves(v.low.x, v.low.y), packHalves(v.low.z, v.low.w),
                            packHalves(v.high.x, v.high.y), packHalves(v.high.z, v.high.w));
        return select(exists, pairs, uint4(0));
    }
}

// A row is what operand.slang calls a position's channels.
public struct Rows
{
    public Operand operand;  // its address is aligned to 16 bytes
    int start;               // from there to the first element
    int length;
    int2 unused;

    public int offset(int4 at) { return start + operand.offset(at, 0, 0); }

    // A row past the end repeats the last one, whose result is dropped, and so needs no check of its own.
    public int clampedOffset(int4 at, int rows) { return offset(int4(at.xyz, min(at.w, rows - 1))); }

    // An octet that starts within the row. What it has past the row's end is zero.
    public RawRowOctet fetch(int row, int octet, int format)
    {
        RawRowOctet raw;
        raw.plain = RawOctet.zero();
        raw.packed = RawBlockOctet();
        raw.exists = true;
        if (isQuantised(format)) raw.packed = RawBlockOctet(operand.address, uint(row), uint(octet), BlockFormat(format));
        else raw.plain = operand.fetch(row + operand.channelOffset(octet * 8, format), length - octet * 8, format);
        return raw;
    }

    // Any octet. Past the end the last one is loaded and dropped, so that no branch stands around the loads.
    public RawRowOctet fetchOrZero(int row, int octet, int format)
    {
        int last = (length - 1) >> 3;
        RawRowOctet raw = fetch(row, min(octet, last), format);
        raw.exists = octet <= last;
        return raw;
    }
}
