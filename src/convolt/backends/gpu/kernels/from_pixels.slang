// Turns 8 or 16-bit samples into floats from 0 to 1. A thread takes one sample.
//
// It reads whole words, as the baseline has no 8-bit storage. Limits: both tensors are dense.
import grid;
import operand;

[vk::constant_id(0)] const int OUTPUT_FORMAT = 0;
[vk::constant_id(1)] const int SAMPLE_BITS = 8;

struct Arguments
{
    Operand output;
    uint* input;
    int threads;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int index = threadIndex(group, thread, THREADS);
    if (index >= args.threads) return;
    int perWord = 32 / SAMPLE_BITS;
    uint white = (1u << SAMPLE_BITS) - 1;
    uint level = (args.input[quotient(index, perWord)] >> (remainder(index, perWord) * SAMPLE_BITS)) & white;
    args.output.storeElement(index, float(level) / float(white), OUTPUT_FORMAT);
}
