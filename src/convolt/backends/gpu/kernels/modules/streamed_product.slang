// The loop of a product whose input is staged DEPTH columns at a time, and whose weights are streamed.
//
// Shared memory holds two steps of the input: one is multiplied while the next is loaded, so a step has one barrier.
module streamed_product;

import grid;
import matrix_tile;
import weight_stream;

public static const int OCTETS = DEPTH / 8;
public static const int PITCH = OCTETS + 1;
public static const int STEP_OCTETS = TILE_M * PITCH;

// A thread's share of a step's TILE_M rows.
public interface IStagedRows
{
    [mutating] void fetch(int step);
    void stage(int first);  // puts what was fetched into shared memory, in rows PITCH apart
}

[ForceInline]
public void multiplyStreamed<Input : IStagedRows>(inout MatrixTile tile, Input input, WeightStream weights, int steps)
{
    input.fetch(0);
    input.stage(0);
    int present = 0;
    [loop] for (int step = 0; step < steps; step++)
    {
        GroupMemoryBarrierWithGroupSync();
        input.fetch(stepAfter(step, steps));
        if (tile.ownsSums) [ForceUnroll] for (int octet = 0; octet < OCTETS; octet += FRAGMENT_OCTETS)
        {
            Left lefts[FRAGMENTS_M];
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) lefts[i] = loadLeft(present + (tile.firstM + i) * MATRIX * PITCH + octet, PITCH);
            weights.multiply(tile, lefts);
        }
        present = STEP_OCTETS - present;
        input.stage(present);
    }
}
