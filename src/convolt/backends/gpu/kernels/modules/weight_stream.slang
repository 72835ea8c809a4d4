// Packed weights that go from memory straight into a warp's fragments, with no stop in shared memory.
//
// Staging both operands takes more of shared memory's time than their product takes of the matrix units'. This way
// only the input passes through it, and two steps of that fit.
// Weights: [slice][padded column / MATRIX] fragments, as order_fragments.slang leaves them. A slice is MATRIX long.
// A kernel sets AHEAD, the slices in flight. The stream reads that far past its end.
module weight_stream;

import grid;
import matrix_tile;

public struct WeightStream
{
    uint4* next;
    int pitch;
    RawRight queue[AHEAD][FRAGMENTS_N];

    // For the tile that starts at `column`.
    [ForceInline]
    public __init(uint4* weights, int column, int paddedColumns, MatrixTile tile)
    {
        int firstFragment = quotient(column, MATRIX) + (tile.ownsSums ? tile.firstN : 0);
        next = weights + (firstFragment * FRAGMENT_VECTORS + RawRight.offset(tile.lane));
        pitch = paddedColumns * FRAGMENT_OCTETS;
        [ForceUnroll] for (int i = 0; i < AHEAD; i++) fetch(i);
    }

    [mutating] [ForceInline]
    void fetch(int place)
    {
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) queue[place][j] = RawRight(next + j * FRAGMENT_VECTORS);
        next = next + pitch;
    }

    // Adds the product of `lefts` and the next slice. Moving the queue up costs nothing in a loop whose body takes a
    // multiple of AHEAD + 1 slices.
    [mutating] [ForceInline]
    public void multiply(inout MatrixTile tile, Left lefts[FRAGMENTS_M])
    {
        Slice slice;
        slice.lefts = lefts;
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) slice.rights[j] = queue[0][j].fragment();
        [ForceUnroll] for (int i = 1; i < AHEAD; i++) queue[i - 1] = queue[i];
        fetch(AHEAD - 1);
        tile.add(slice);
    }
}
