// Multiplies each pair of neighbouring channels by a 2x2 matrix of its own, as rotary embeddings do.
//
// A thread takes one octet, so four pairs. `first` has what each pair's first value adds to the two results, and
// `second` what its second adds. Limits: five axes; an even number of channels; f32, f16 and bf16.
import epilogue;
import grid;
import operand;
import sweep;

[vk::constant_id(0)] const int INPUT_FORMAT = 0;
[vk::constant_id(1)] const int FIRST_FORMAT = 0;
[vk::constant_id(2)] const int SECOND_FORMAT = 0;

struct Arguments
{
    Sweep sweep;
    Operand input;
    Operand first;
    Operand second;
    Result result;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

float4 mixed(float4 pairs, float4 first, float4 second) { return pairs.xxzz * first + pairs.yyww * second; }

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    Site site;
    if (!args.sweep.locate(threadIndex(group, thread, THREADS), site)) return;
    Octet pairs = args.input.load(site, INPUT_FORMAT);
    Octet first = args.first.load(site, FIRST_FORMAT), second = args.second.load(site, SECOND_FORMAT);
    args.result.write(site, Octet(mixed(pairs.low, first.low, second.low), mixed(pairs.high, first.high, second.high)));
}
