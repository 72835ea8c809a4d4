// The loop of a product whose input is staged DEPTH columns at a time, and whose weights are streamed.
//
// Shared memory holds two steps of the input: one is multiplied while the next is loaded, so a step has one barrier.
// With EARLY, the next step is staged after this one's first slice, so that the barrier has no stores to wait for. Its loads
// then hold their registers all the time.
module streamed_product;

import grid;
import matrix_tile;
import weight_stream;

#ifndef EARLY
#define EARLY 0
#endif

public static const int OCTETS = DEPTH / 8;
public static const int PITCH = OCTETS + 1;
public static const int STEP_OCTETS = TILE_M * PITCH;

// A thread's share of a step's TILE_M rows.
public interface IStagedRows
{
    [mutating] void fetch(int step);
    void stage(int first);  // puts what was fetched into shared memory, in rows PITCH apart
}

// Multiplies the octets from FIRST to END of the rows that are staged at `present`.
[ForceInline]
void multiplySlices<let FIRST : int, let END : int>(inout MatrixTile tile, inout WeightStream weights, int present)
{
    if (tile.ownsSums) [ForceUnroll] for (int octet = FIRST; octet < END; octet += FRAGMENT_OCTETS)
    {
        Left lefts[FRAGMENTS_M];
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) lefts[i] = loadLeft(present + (tile.firstM + i) * MATRIX * PITCH + octet, PITCH);
        weights.multiply(tile, lefts);
    }
}

[ForceInline]
public void multiplyStreamed<Input : IStagedRows>(inout MatrixTile tile, Input input, WeightStream weights, int steps)
{
    Input first = input;
    first.fetch(0);
    if (EARLY != 0) input.fetch(stepAfter(0, steps));
    first.stage(0);
    int present = 0;
    [loop] for (int step = 0; step < steps; step++)
    {
        GroupMemoryBarrierWithGroupSync();
        if (EARLY != 0)
        {
            multiplySlices<0, FRAGMENT_OCTETS>(tile, weights, present);
            input.stage(STEP_OCTETS - present);
        }
        input.fetch(stepAfter(step + EARLY, steps));
        multiplySlices<EARLY * FRAGMENT_OCTETS, OCTETS>(tile, weights, present);
        present = STEP_OCTETS - present;
        if (EARLY == 0) input.stage(present);
    }
}
