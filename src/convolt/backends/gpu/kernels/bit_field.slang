// Reads a run of bits out of each integer. A thread takes one element. Limits: both tensors are dense.
import grid;

struct Arguments
{
    uint* input;
    uint* output;
    int start;
    int width;
    int isSigned;
    int threads;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int index = threadIndex(group, thread, THREADS);
    if (index >= args.threads) return;
    uint field = (args.input[index] >> args.start) & ((1u << args.width) - 1);
    uint sign = uint(args.isSigned) << (args.width - 1);
    args.output[index] = (field ^ sign) - sign;
}
