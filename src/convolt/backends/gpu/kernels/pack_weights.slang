// Lays a convolution's weights out as its kernel reads them: [group][chunk][padded output][length], zero-padded.
//
// A chunk is `length` columns of the weight matrix. Columns run over the filter's depth, slices of input channels,
// the taps of a plane, and the channels of a slice. A thread packs two neighbouring elements.
import grid;
import operand;

[vk::constant_id(0)] const int INPUT_FORMAT = 0;
[vk::constant_id(1)] const int TO_HALVES = 0;

struct Arguments
{
    Operand weights;  // positions are (output, depth, row, column); channels are inputs
    Divisor length;
    Divisor paddedOutputs;
    Divisor chunks;
    Divisor slice;
    Divisor columns;
    Divisor rows;
    Divisor slices;
    uint* packed;
    int pairs;
    int depth;
    int inputs;
    int outputs;
    int groupStride;
    int origin;  // of the first weight: a reversed filter starts further up than its lowest address
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

float element(int index)
{
    int within = args.length.take(index);
    int output = args.paddedOutputs.take(index);
    int column = args.chunks.take(index) * args.length.value + within;
    int input = args.slice.take(column);
    int x = args.columns.take(column);
    int y = args.rows.take(column);
    input += args.slices.take(column) * args.slice.value;
    if (output >= args.outputs || input >= args.inputs || column >= args.depth) return 0;
    int offset = args.origin + index * args.groupStride + args.weights.offset(int4(output, column, y, x), input, INPUT_FORMAT);
    return args.weights.element(offset, INPUT_FORMAT);
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int pair = threadIndex(group, thread, THREADS);
    if (pair >= args.pairs) return;
    float first = element(2 * pair), second = element(2 * pair + 1);
    if (TO_HALVES != 0)
    {
        args.packed[pair] = roundToHalves(first, second);
    }
    else
    {
        args.packed[2 * pair] = asuint(first);
        args.packed[2 * pair + 1] = asuint(second);
    }
}
