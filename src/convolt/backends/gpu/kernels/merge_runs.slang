// One round of a stable merge sort of indices: neighbouring sorted runs become one.
//
// A thread takes one place. It counts, by binary search, the values in each other run that come before its own,
// and so knows where its index goes. No thread waits for another. Limits: three axes.
import grid;
import operand;
import ranks;

struct Arguments
{
    Lines lines;
    Operand output;
    Divisor places;
    Divisor runLength;
    Divisor mergedLength;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

int countBefore(int4 at, int start, int length, uint rank, bool tiesAreBefore)
{
    int low = 0, high = length;
    while (low < high)
    {
        int middle = low + ((high - low) >> 1);
        uint other = args.lines.rank(at, args.lines.index(at, start + middle));
        if (other < rank || (other == rank && tiesAreBefore)) low = middle + 1;
        else high = middle;
    }
    return low;
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int line = threadIndex(group, thread, THREADS);
    int place = args.places.take(line);
    if (line >= args.lines.count) return;
    int4 at = args.lines.position(line);
    int index = args.lines.index(at, place), runNumber = place, mergedNumber = place;
    uint rank = args.lines.rank(at, index);
    int inRun = args.runLength.take(runNumber), start = place - args.mergedLength.take(mergedNumber);

    int target = start + inRun, left = min(args.mergedLength.value, args.lines.places - start);
    while (left > 0)
    {
        int length = min(args.runLength.value, left);
        if (start != place - inRun) target += countBefore(at, start, length, rank, start < place);
        start += length;
        left -= length;
    }
    args.output.address[args.output.offset(at, target, I32)] = index;
}
