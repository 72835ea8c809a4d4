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

// The row and the octet, among those of a pass, of a thread's share `i`; false if there is none. A thread keeps to one row
// where it can, and works out that row's addresses once.
bool slot(int thread, int i, out int row, out int octet)
{
    int index = thread + i * THREADS, ofRows = thread + i / ALONG * THREADS;
    row = isChannelsLast() ? quotient(ofRows, ABREAST) : remainder(index, STAGED_ROWS);
    octet = isChannelsLast() ? remainder(ofRows, ABREAST) + i % ALONG * ABREAST : quotient(index, STAGED_ROWS);
    return TOTAL % THREADS == 0 || (row < STAGED_ROWS && octet < OCTETS);
}

Octet stagedSums(int thread, int i)
{
    // Eight threads load at once. Half of them take their second quad first, which is on other banks.
    int row, octet, swap = isChannelsLast() ? thread >> 2 & 1 : 0;
    bool isStaged = slot(thread, i, row, octet);
    int quad = isStaged ? row * stagedPitch() + octet * 2 : 0;
    float4 first = asfloat(tiles[quad + swap]), second = asfloat(tiles[quad + 1 - swap]);
    return Octet(select(swap != 0, second, first), select(swap != 0, first, second));
}

// What lies outside the result is read at its start and dropped, so that no branch stands around the loads.
public struct TileShare
{
    int thread;
    Site sites[EACH];
    bool hasColumn[EACH];
    bool hasRow[EACH];
    StageOperands operands[EACH];

    // A thread has the same columns in every pass, so it loads the operands for those just once.
    [mutating] [ForceInline]
    public void begin<Place : ITilePlace>(Result result, Place place, int thread)
    {
        this.thread = thread;
        [ForceUnroll] for (int i = 0; i < EACH; i++)
        {
            int row, octet;
            Site site;
            bool isStaged = slot(thread, i, row, octet), isInside = place.site(0, octet * 8, site);
            sites[i] = Site(int4(0), select(isInside, site.channel, 0), select(isInside, site.count, 0));
            hasColumn[i] = isInside && isStaged;
            result.fetch<true>(sites[i], operands[i]);
        }
    }

    // Starts to load the other operands of a pass.
    [mutating] [ForceInline]
    public void fetch<Place : ITilePlace>(Result result, Place place, int pass)
    {
        [ForceUnroll] for (int i = 0; i < EACH; i++)
        {
            int row, octet;
            Site site;
            slot(thread, i, row, octet);
            int tileRow = quotient(row, TOGETHER * MATRIX) * FRAGMENTS_M * MATRIX + pass * TOGETHER * MATRIX + remainder(row, TOGETHER * MATRIX);
            hasRow[i] = place.site(tileRow, 0, site);
            sites[i].at = select(hasRow[i], site.at, int4(0));
            result.fetch<false>(sites[i], operands[i]);
        }
    }

    // Finishes and stores the pass that was fetched last, whose sums must be in shared memory.
    [mutating] [ForceInline]
    public void write(Result result)
    {
        Octet finished[EACH];
        [ForceUnroll] for (int i = 0; i < EACH; i++) finished[i] = operands[i].apply(stagedSums(thread, i));
        [ForceUnroll] for (int i = 0; i < EACH; i++)
            if (hasRow[i] && hasColumn[i]) result.store(sites[i], finished[i]);
    }
}
