// The index of the first value in rank, for each part of each line.
//
// `lanes` neighbouring threads share a part: a power of two, and 1 where neighbouring lines are neighbours in
// memory. They take turns at its places, and join their finds through shared memory. Limits: three axes.
import grid;
import operand;
import ranks;

struct Arguments
{
    Lines lines;
    Operand output;  // with a place for each part
    Divisor lanes;
    Divisor parts;
    int partLength;
}
ConstantBuffer<Arguments> args;

static const int THREADS = 128;

groupshared uint2 finds[THREADS];  // a rank and its index

uint2 earlier(uint2 a, uint2 b) { return b.x < a.x || (b.x == a.x && b.y < a.y) ? b : a; }

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int line = threadIndex(group, thread, THREADS), lanes = args.lanes.value;
    int lane = args.lanes.take(line);
    int part = args.parts.take(line);
    bool exists = line < args.lines.count;
    int4 at = args.lines.position(line);
    int start = part * args.partLength, length = exists ? min(args.partLength, args.lines.places - start) : 0;

    uint2 found = LAST_RANK;
    for (int place = lane; place < length; place += lanes)
    {
        int index = args.lines.index(at, start + place);
        found = earlier(found, uint2(args.lines.rank(at, index), index));
    }
    for (int distance = 1; distance < lanes; distance *= 2)
    {
        finds[thread] = found;
        GroupMemoryBarrierWithGroupSync();
        found = earlier(found, finds[thread ^ distance]);
        GroupMemoryBarrierWithGroupSync();
    }
    if (exists && lane == 0) args.output.address[args.output.offset(at, part, I32)] = found.y;
}
