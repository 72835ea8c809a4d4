// What the convolution kernels share. All of them have three spatial axes; unused ones are 1 and fold away.
// Triples are (depth, row, column). Uses specialisation constants 0 to 19.
module convolution;

import epilogue;
import grid;
import operand;

[vk::constant_id(0)] public const int INPUT_FORMAT = 0;
[vk::constant_id(1)] public const int INPUTS = 1;   // channels in a group
[vk::constant_id(2)] public const int OUTPUTS = 1;  // likewise
[vk::constant_id(3)] public const int GROUPS = 1;
[vk::constant_id(4)] public const int TAPS_D = 1;
[vk::constant_id(5)] public const int TAPS_H = 1;
[vk::constant_id(6)] public const int TAPS_W = 1;
[vk::constant_id(7)] const int STRIDE_D = 1;
[vk::constant_id(8)] const int STRIDE_H = 1;
[vk::constant_id(9)] const int STRIDE_W = 1;
[vk::constant_id(10)] const int DILATION_D = 1;
[vk::constant_id(11)] const int DILATION_H = 1;
[vk::constant_id(12)] const int DILATION_W = 1;
[vk::constant_id(13)] const int PADDING_D = 0;  // before the input
[vk::constant_id(14)] const int PADDING_H = 0;
[vk::constant_id(15)] const int PADDING_W = 0;
[vk::constant_id(16)] const int PADDED_AXES = 7;  // a bit for each axis on which a tap can miss the input

public struct Filter
{
    public int4 taps;  // and the number of groups in w
    public int4 stride;  // and input channels in w
    public int4 dilation;  // and output channels in w
    public int4 padding;  // and the padded axes in w

    public static Filter specialised()
    {
        Filter filter;
        filter.taps = int4(TAPS_D, TAPS_H, TAPS_W, GROUPS);
        filter.stride = int4(STRIDE_D, STRIDE_H, STRIDE_W, INPUTS);
        filter.dilation = int4(DILATION_D, DILATION_H, DILATION_W, OUTPUTS);
        filter.padding = int4(PADDING_D, PADDING_H, PADDING_W, PADDED_AXES);
        return filter;
    }

    public property int groups { get { return taps.w; } }
    public property int inputs { get { return stride.w; } }
    public property int outputs { get { return dilation.w; } }

    // The input position under the first tap.
    public int3 origin(int4 output) { return output.yzw * stride.xyz - padding.xyz; }

    public bool covers(int3 position, int3 size)
    {
        bool3 inside = uint3(position) < uint3(size);
        return ((padding.w & 1) == 0 || inside.x) && ((padding.w & 2) == 0 || inside.y) && ((padding.w & 4) == 0 || inside.z);
    }
}

public struct Convolution
{
    public Operand input;
    public Result result;
    public Extent grid;  // of output pixels, or of tiles
    public int4 inputSize;  // batch, depth, rows, columns
    public int4 outputSize;
    public uint4* weights;  // packed, as each kernel's header says
    public int pixels;  // of the output, over the whole batch
    public int workgroups;
}

// A workgroup's share of the result. Channel tiles come first, so that neighbours share their input in the cache.
public struct Assignment
{
    public int group;
    public int channel;  // the first one, within the group
    public int paddedOutputs;  // in a group of the packed weights
    public int pixelTile;

    public __init(int index, int tileChannels, int outputs, int groups)
    {
        int tiles = ceilDiv(outputs, tileChannels);
        channel = remainder(index, tiles) * tileChannels;
        group = remainder(quotient(index, tiles), groups);
        pixelTile = quotient(index, tiles * groups);
        paddedOutputs = tiles * tileChannels;
    }

    // The site of the octet that starts `offset` channels into this tile; false if there is none.
    public bool site(int4 at, int offset, int outputs, out Site site)
    {
        site.at = at;
        site.channel = group * outputs + channel + offset;
        site.count = octetLength(channel + offset, outputs);
        return channel + offset < outputs;
    }
}

// One row of the unfolded input, which never exists in memory. It runs over the taps and, within a tap, over
// the channels padded to whole octets.
public struct PatchRow
{
    int3 origin;
    int offset;

    // A pixel past the end repeats the last one, whose result is dropped, and so needs no check of its own.
    public __init(Convolution conv, int pixel, int group)
    {
        int4 at = conv.grid.unravel(min(pixel, conv.pixels - 1));
        origin = Filter.specialised().origin(at);
        offset = conv.input.offset(int4(at.x, origin), group * INPUTS, INPUT_FORMAT);
    }

    public static int octets() { return TAPS_D * TAPS_H * TAPS_W * ceilDiv(INPUTS, 8); }

    public RawOctet fetch(Convolution conv, int octet, int octetsPerStep)
    {
        Filter filter = Filter.specialised();
        int tap = quotient(octet, ceilDiv(INPUTS, 8)), channel = remainder(octet, ceilDiv(INPUTS, 8)) * 8;
        int3 shift = int3(TAPS_D == 1 ? 0 : quotient(tap, TAPS_H * TAPS_W), remainder(quotient(tap, TAPS_W), TAPS_H), remainder(tap, TAPS_W));
        shift *= filter.dilation.xyz;
        bool inRow = remainder(octets(), octetsPerStep) == 0 || octet < octets();
        if (!inRow || !filter.covers(origin + shift, conv.inputSize.yzw)) return RawOctet.zero();
        int at = offset + conv.input.offset(int4(0, shift), channel, INPUT_FORMAT);
        return conv.input.fetch(at, octetLength(channel, INPUTS), INPUT_FORMAT);
    }
}

// Splits an index over (pixel, octet) so that neighbouring threads touch neighbouring bytes of a tensor.
public int2 pixelAndOctet(int index, int pixels, int octets, int format)
{
    if (accessOf(format) == VECTOR) return int2(quotient(index, octets), remainder(index, octets));
    return int2(remainder(index, pixels), quotient(index, pixels));
}
