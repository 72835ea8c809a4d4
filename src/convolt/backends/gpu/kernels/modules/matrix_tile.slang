// A workgroup's tile of sums on matrix units. tile_memory.slang has its sizes; STACKED picks its kind of fragment.
module matrix_tile;

import epilogue;
import grid;
import operand;
__exported import tile_memory;
__exported import tile_share;
#ifdef STACKED
__exported import stacked_fragments;
#else
__exported import fragments;
#endif

// One copy of the epilogue serves every pass, which keeps pipelines quick to compile. A workgroup that is ALONE on its
// core has no other to hide the loop's waits.
#ifdef ALONE
#define EACH_PASS [ForceUnroll]
#else
#define EACH_PASS [loop]
#endif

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

    // Starts to bring the epilogue's operands into the cache. `Result.await` takes what this returns.
    [ForceInline]
    public uint prefetch<Place : ITilePlace>(Result result, Place place)
    {
        static const int RUN = 32, RUNS = (TILE_N + RUN - 1) / RUN;  // a cache takes in so many halves at once
        uint words = 0;
        [ForceUnroll] for (int i = 0; i < (TILE_M * RUNS + THREADS - 1) / THREADS; i++)
        {
            int index = min(thread + i * THREADS, TILE_M * RUNS - 1);
            Site site;
            if (!place.site(quotient(index, RUNS), remainder(index, RUNS) * RUN, site)) site = Site(int4(0), 0, 0);
            words |= result.prefetch(site);
        }
        return words;
    }

    // Applies the epilogue and stores the tile. Every thread must call it; it overwrites shared memory.
    [ForceInline]
    public void write<Place : ITilePlace>(Result result, Place place)
    {
        TileShare share;
        share.begin(result, place, thread);
        EACH_PASS for (int pass = 0; pass < FRAGMENTS_M / TOGETHER; pass++)
        {
            share.fetch(result, place, pass);  // no compiler would move these loads above the barriers
            GroupMemoryBarrierWithGroupSync();
            int first = remainder(warp, WARPS_M) * TOGETHER * MATRIX * stagedPitch() + firstN * MATRIX / 4;
            [ForceUnroll] for (int i = 0; i < FRAGMENTS_M; i++)
                if (i / TOGETHER == pass && ownsSums)
                    [ForceUnroll] for (int j = 0; j < FRAGMENTS_N; j++)
                        storeSums(sums[i][j], first + i % TOGETHER * MATRIX * stagedPitch() + j * MATRIX / 4, stagedPitch());
            GroupMemoryBarrierWithGroupSync();
            share.write(result);
        }
    }
}
