// A thread's share of a tile's sums, on their way from shared memory to the result: see tile_memory.slang for the passes.
module tile_share;

import epilogue;
import grid;
import operand;
import tile_memory;

bool isChannelsLast() { return accessOf(OUTPUT_FORMAT) == VECTOR; }

// In quads. Fragments are stored without bank conflicts at an even pitch, but threads that go down a column need an odd one.
public int stagedPitch() { return TILE_N / 4 + (isChannelsLast() ? 2 : 1); }

// Says where a tile's sums belong in the result.
public interface ITilePlace
{
    // The site of the octet at this row and column of the tile; false if the result has none there.
    bool site(int row, int column, out Site site);
}

static const int OCTETS = TILE_N / 8, TOTAL = STAGED_ROWS * OCTETS, EACH = (TOTAL + THREADS - 1) / THREADS;
static const int SHARERS = THREADS / STAGED_ROWS, FEWEST = OCTETS < 4 ? OCTETS : 4;  // that fill the cache's 64 bytes
static const int ABREAST = SHARERS > OCTETS ? OCTETS : SHARERS > FEWEST ? SHARERS : FEWEST, ALONG = OCTETS / ABREAST;

// A thread keeps to one row where it can, and works out that row's addresses once. It has the same columns in every pass.
public struct TileShare
{
    int thread;
    Site sites[EACH];
    bool exists[EACH];
    StageOperands operands[EACH];

    public __init(int thread) { this.thread = thread; }

    // The row and the octet among those of a pass; false if there is none.
    bool slot(int i, out int row, out int octet)
    {
        int index = thread + i * THREADS, ofRows = thread + i / ALONG * THREADS;
        row = isChannelsLast() ? quotient(ofRows, ABREAST) : remainder(index, STAGED_ROWS);
        octet = isChannelsLast() ? remainder(ofRows, ABREAST) + i % ALONG * ABREAST : quotient(index, STAGED_ROWS);
        return TOTAL % THREADS == 0 || (row < STAGED_ROWS && octet < OCTETS);
    }

    // Starts to load some of the epilogue's operands for a pass.
    [mutating]
    public void fetch<Place : ITilePlace>(Result result, Place place, int pass, Stages which)
    {
        [ForceUnroll] for (int i = 0; i < EACH; i++)
        {
            int row, octet;
            bool isStaged = slot(i, row, octet);
            int tileRow = quotient(row, TOGETHER * MATRIX) * FRAGMENTS_M * MATRIX + pass * TOGETHER * MATRIX + remainder(row, TOGETHER * MATRIX);

            // What lies outside the result is read at its start and dropped, so that no branch stands around the loads.
            Site ofRow, ofColumn;
            bool hasRow = place.site(tileRow, 0, ofRow), hasColumn = place.site(0, octet * 8, ofColumn);
            sites[i] = Site(select(hasRow, ofRow.at, int4(0)), select(hasColumn, ofColumn.channel, 0), select(hasColumn, ofColumn.count, 0));
            exists[i] = hasRow && hasColumn && isStaged;
            result.fetch(sites[i], which, operands[i]);
        }
    }

    Octet stagedSums(int i)
    {
        // Eight threads load at once. Half of them take their second quad first, which is on other banks.
        int row, octet, swap = isChannelsLast() ? thread >> 2 & 1 : 0;
        bool isStaged = slot(i, row, octet);
        int quad = isStaged ? row * stagedPitch() + octet * 2 : 0;
        float4 first = asfloat(tiles[quad + swap]), second = asfloat(tiles[quad + 1 - swap]);
        return Octet(select(swap != 0, second, first), select(swap != 0, first, second));
    }

    // Finishes and stores the pass that was fetched last, whose sums must be in shared memory.
    public void write(Result result)
    {
        Octet finished[EACH];
        [ForceUnroll] for (int i = 0; i < EACH; i++) finished[i] = operands[i].apply(stagedSums(i));
        [ForceUnroll] for (int i = 0; i < EACH; i++)
            if (exists[i]) result.store(sites[i], finished[i]);
    }
}
