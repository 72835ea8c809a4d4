// Attention in f32 registers, for f32 precision and for devices without matrix units. Limits: head sizes up to 128.
//
// PARTS threads share a query, each with every PARTS-th octet of it and of its result. A step stages eight keys and
// values, which neighbouring threads read at the same place. The parts' products meet in shared memory.
// Variants are named by the queries of a workgroup.
//! variant 32: QUERIES=32
//! variant 16_lean: QUERIES=16 LEAN=1
import grid;
import heads;
import operand;
import rows;

ConstantBuffer<Heads> args;

static const int THREADS = 128;
static const int KEYS = 8;
static const int PARTS = THREADS / QUERIES;
static const int OWN = MAX_OCTETS / PARTS;

groupshared float4 keys[2][KEYS * MAX_OCTETS];  // the low halves of the octets, and the high ones
groupshared float4 values[2][KEYS * MAX_OCTETS];
groupshared float4 products[2][THREADS];

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    int4 at;
    if (!args.locate(groupIndex(group), QUERIES, at)) return;
    int row = int(thread % QUERIES), part = int(thread / QUERIES);
    int stagedKey = int(thread / MAX_OCTETS), stagedOctet = int(thread % MAX_OCTETS);

    Octet query[OWN], sums[OWN];
    [ForceUnroll] for (int i = 0; i < OWN; i++)
    {
        query[i] = i * PARTS < KEY_OCTETS ? args.fetchQuery(at, row, i * PARTS + part).floats(QUERY_FORMAT) : Octet(0);
        sums[i] = Octet(0);
    }
    float peak = LOWEST, mass = 0;
    RawRowOctet nextKey = args.fetchKey(at, stagedKey, stagedOctet), nextValue = args.fetchValue(at, stagedKey, stagedOctet);
    [loop] for (int first = 0; first < args.keys; first += KEYS)
    {
        Octet staged = nextKey.floats(KEY_FORMAT);
        keys[0][thread] = staged.low;
        keys[1][thread] = staged.high;
        GroupMemoryBarrierWithGroupSync();
        staged = nextValue.floats(VALUE_FORMAT);
        values[0][thread] = staged.low;
        values[1][thread] = staged.high;
        nextKey = args.fetchKey(at, first + KEYS + stagedKey, stagedOctet);
        nextValue = args.fetchValue(at, first + KEYS + stagedKey, stagedOctet);
        RawRowOctet masks = args.fetchMask(at, row, first);

        Octet own;
        [ForceUnroll] for (int key = 0; key < KEYS; key++)
        {
            float4 terms = 0;
            [ForceUnroll] for (int i = 0; i < OWN; i++)
            {
                int slot = key * MAX_OCTETS + i * PARTS + part;
                if (i * PARTS < KEY_OCTETS) terms = terms + query[i].low * keys[0][slot] + query[i].high * keys[1][slot];
            }
            own[key] = (terms.x + terms.y) + (terms.z + terms.w);
        }
        products[0][thread] = own.low;
        products[1][thread] = own.high;
        GroupMemoryBarrierWithGroupSync();

        Octet joined = Octet(0);
        [ForceUnroll] for (int i = 0; i < PARTS; i++)
            joined = Octet(joined.low + products[0][i * QUERIES + row], joined.high + products[1][i * QUERIES + row]);
        Octet scores = args.scores(joined, masks, first);
        float higher = max(peak, highest(scores)), fading = exp(peak - higher);
        Octet weights = Octet(exp(scores.low - higher), exp(scores.high - higher));
        peak = higher;
        mass = mass * fading + total(weights);
        [ForceUnroll] for (int i = 0; i < OWN; i++)
        {
            if (i * PARTS >= VALUE_OCTETS) continue;
            sums[i] = Octet(sums[i].low * fading, sums[i].high * fading);
            [ForceUnroll] for (int key = 0; key < KEYS; key++)
            {
                int slot = key * MAX_OCTETS + i * PARTS + part;
                sums[i].low += weights[key] * values[0][slot];
                sums[i].high += weights[key] * values[1][slot];
            }
        }
    }
    [ForceUnroll] for (int i = 0; i < OWN; i++)
        if (i * PARTS < VALUE_OCTETS) args.write(at, row, (i * PARTS + part) * 8, sums[i], mass);
}
