// A workgroup's tile of sums on matrix units. tile_memory.slang has its sizes; STACKED picks its kind of fragment.
module matrix_tile;

import epilogue;
import grid;
import operand;
__exported import tile_memory;
#ifdef STACKED
__exported import stacked_fragments;
#else
__exported import fragments;
#endif

// Says where a tile's sums belong in the result.
public interface ITilePlace
{
    // The site of the octet at this row and column of the tile; false if the result has none there.
    bool site(int row, int column, out Site site);
}

// A warp's operands for one fragment's length of the sum.
public struct Slice
{
    public Left lefts[FRAGMENTS_M];
    public Right rights[FRAGMENTS_N];
}

public struct MatrixTile
{
    Sums sums[FRAGMENTS_M][FRAGMENTS_N];
    int thread;
    int warp;

    public __init(int thread)
    {
        this.thread = thread;
        warp = quotient(thread, LANES);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) sums[i][j] = Sums(0.0);
    }

    public property bool ownsSums { get { return LANES == 32 || warp < WARPS; } }

    public property int lane { get { return remainder(thread, LANES); } }

    // This warp's first fragment along each side.
    public property int firstM { get { return remainder(warp, WARPS_M) * FRAGMENTS_M; } }
    public property int firstN { get { return quotient(warp, WARPS_M) * FRAGMENTS_N; } }

    [mutating] [ForceInline]
    public void add(int i, int j, Left left, Right right)
    {
        sums[i][j] = multiplyAdd(left, right, sums[i][j]);
    }

    // From TILE_M rows at `left` and TILE_N rows at `right`, which are `pitch` apart.
    [ForceInline]
    public Slice load(int left, int right, int pitch)
    {
        Slice slice;
        int column = ownsSums ? firstN : 0;
        [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) slice.rights[j] = loadRight(right + (column + j) * MATRIX * pitch, pitch);
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++) slice.lefts[i] = loadLeft(left + (firstM + i) * MATRIX * pitch, pitch);
        return slice;
    }

    [mutating] [ForceInline]
    public void add(Slice slice)
    {
        [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
            [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) add(i, j, slice.lefts[i], slice.rights[j]);
    }

    // Adds the product of such rows that are OCTETS long.
    [mutating] [ForceInline]
    public void multiply<let OCTETS : int>(int left, int right, int pitch)
    {
        if (!ownsSums) return;
        [ForceUnroll] for (int k = 0; k < OCTETS; k += FRAGMENT_OCTETS) add(load(left + k, right + k, pitch));
    }

    // Applies the epilogue and stores the tile. Every thread must call it; it overwrites shared memory.
    [ForceInline]
    public void write<Place : ITilePlace>(Result result, Place place)
    {
        // One copy of the epilogue serves every pass, which keeps pipelines quick to compile.
        [loop] for (int pass = 0; pass < FRAGMENTS_M; pass++)
        {
            GroupMemoryBarrierWithGroupSync();
            int first = remainder(warp, WARPS_M) * MATRIX * STAGED_PITCH + firstN * MATRIX / 4;
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                if (i == pass && ownsSums)
                    [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++) storeSums(sums[i][j], first + j * MATRIX / 4, STAGED_PITCH);
            GroupMemoryBarrierWithGroupSync();
            writeStaged(result, place, thread, pass);
        }
    }
}

void writeStaged<Place : ITilePlace>(Result result, Place place, int thread, int pass)
{
    static const int OCTETS = TILE_N / 8, TOTAL = STAGED_ROWS * OCTETS, EACH = (TOTAL + THREADS - 1) / THREADS;
    Site sites[EACH];
    Octet values[EACH];
    bool exists[EACH];
    // All loads come before any store, so that their latencies overlap.
    [ForceUnroll] for (int i = 0; i < EACH; i++)
    {
        int index = thread + i * THREADS;
        bool channelsLast = accessOf(OUTPUT_FORMAT) == VECTOR;
        int row = channelsLast ? quotient(index, OCTETS) : remainder(index, STAGED_ROWS);
        int octet = channelsLast ? remainder(index, OCTETS) : quotient(index, STAGED_ROWS);
        int tileRow = (quotient(row, MATRIX) * FRAGMENTS_M + pass) * MATRIX + remainder(row, MATRIX);
        exists[i] = place.site(tileRow, octet * 8, sites[i]) && (TOTAL % THREADS == 0 || index < TOTAL);
        if (!exists[i]) sites[i] = Site(int4(0), 0, 0);  // safe to read, with no branch around the loads
        int quad = TOTAL % THREADS == 0 || index < TOTAL ? row * STAGED_PITCH + octet * 2 : 0;
        values[i] = result.finish(sites[i], Octet(asfloat(tiles[quad]), asfloat(tiles[quad + 1])));
    }
    [ForceUnroll] for (int i = 0; i < EACH; i++)
        if (exists[i]) result.store(sites[i], values[i]);
}
