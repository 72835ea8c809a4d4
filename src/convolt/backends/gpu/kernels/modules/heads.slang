// What the attention kernels share. A workgroup takes a tile of one head's queries past all of its keys.
// Head sizes are constants and token counts are arguments. Uses specialisation constants 0 to 6.
module heads;

import epilogue;
import grid;
import operand;
import rows;

[vk::constant_id(0)] public const int QUERY_FORMAT = 0;
[vk::constant_id(1)] public const int KEY_FORMAT = 0;
[vk::constant_id(2)] public const int VALUE_FORMAT = 0;
[vk::constant_id(3)] public const int MASK_FORMAT = 0;
[vk::constant_id(4)] public const int MASKED = 0;
[vk::constant_id(5)] public const int KEY_OCTETS = 1;
[vk::constant_id(6)] public const int VALUE_OCTETS = 1;

public static const int MAX_OCTETS = 16;
public static const float LOWEST = -3.402823466e38;  // a finite start, as -inf minus -inf is NaN

public float highest(Octet v)
{
    float4 four = max(v.low, v.high);
    return max(max(four.x, four.y), max(four.z, four.w));
}

public float total(Octet v)
{
    float4 four = v.low + v.high;
    return (four.x + four.y) + (four.z + four.w);
}

// A token past the end repeats the last one. Such a query's result is dropped, and such a key's score is -inf.
public struct Heads
{
    Rows query;
    Rows key;
    Rows value;
    Rows mask;
    Operand output;
    Extent tiles;  // the two inner batch axes, and the tiles of a head
    int queries;
    public int keys;
    int valueSize;
    int workgroups;
    public float scale;

    // The batch indices and the first query of a workgroup.
    public bool locate(int index, int tileQueries, out int4 at)
    {
        at = tiles.unravel(index);
        at.w *= tileQueries;
        return index < workgroups;
    }

    int4 queryAt(int4 at, int row) { return int4(at.xyz, min(at.w + row, queries - 1)); }

    int4 keyAt(int4 at, int token) { return int4(at.xyz, min(token, keys - 1)); }

    public RawRowOctet fetchQuery(int4 at, int row, int octet) { return query.fetchOrZero(query.offset(queryAt(at, row)), octet, QUERY_FORMAT); }

    public RawRowOctet fetchKey(int4 at, int token, int octet) { return key.fetchOrZero(key.offset(keyAt(at, token)), octet, KEY_FORMAT); }

    public RawRowOctet fetchValue(int4 at, int token, int octet) { return value.fetchOrZero(value.offset(keyAt(at, token)), octet, VALUE_FORMAT); }

    // As those two, for an octet that the head has.
    public RawRowOctet fetchWithin(bool isKey, int4 at, int token, int octet)
    {
        if (isKey) return key.fetch(key.offset(keyAt(at, token)), octet, KEY_FORMAT);
        return value.fetch(value.offset(keyAt(at, token)), octet, VALUE_FORMAT);
    }

    public RawRowOctet fetchMask(int4 at, int row, int firstKey)
    {
        if (MASKED == 0) return RawRowOctet();
        return mask.fetchOrZero(mask.offset(queryAt(at, row)), firstKey >> 3, MASK_FORMAT);
    }

    // From a query's products with eight keys to its scores.
    public Octet scores(Octet products, RawRowOctet masks, int firstKey)
    {
        Octet v = Octet(products.low * scale, products.high * scale);
        if (MASKED != 0)
        {
            Octet added = masks.floats(MASK_FORMAT);
            v = Octet(v.low + added.low, v.high + added.high);
        }
        if (firstKey + 8 > keys)
            [ForceUnroll] for (int i = 0; i < 8; i++)
                if (firstKey + i >= keys) v[i] = asfloat(0xFF800000);
        return v;
    }

    // Stores an octet of a query's weighted sums, given the sum of its weights.
    public void write(int4 at, int row, int channel, Octet sums, float mass)
    {
        Site site = { at + int4(0, 0, 0, row), channel, min(valueSize - channel, 8) };
        float share = mass == 0 ? 0 : 1 / mass;
        if (site.at.w < queries && site.count > 0) output.store(site, Octet(sums.low * share, sums.high * share), OUTPUT_FORMAT);
    }
}
