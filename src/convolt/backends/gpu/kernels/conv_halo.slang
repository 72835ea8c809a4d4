// Small filters with stride and dilation 1 along rows and columns, on matrix units.
//
// A workgroup makes a tile of ROWS x MATRIX pixels. Each step stages MATRIX channels of the input patch under it,
// halo included, just once: every tap is then a shifted fragment of that patch. A fragment is a row of pixels, so
// one load also serves every tap in its column of the filter. A filter's depth is taken as further steps.
// Shared memory holds two patches: one is multiplied while the next is loaded.
// Weights: fragments, [group][step][filter column][filter row][output]; see weight_stream.slang.
// Limits: MAX_TAPS along rows and columns. Variants are named by matrix size and rows x columns x channels,
// and by their warps if those are not four. An `s` is for STACKED matrices. LEAN ones are for GPUs with fewer registers than NVIDIA's.
//! variant m16_8x16x128: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=8 FRAGMENTS_N=2 AHEAD=2 MAX_TAPS=7
//! variant m16_8x16x96: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=3 AHEAD=2 MAX_TAPS=7
//! variant m16_8x16x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=8 FRAGMENTS_N=1 AHEAD=8 MAX_TAPS=5
//! variant m16_8x16x64_w2: MATRIX=16 WARPS_M=1 WARPS_N=2 FRAGMENTS_M=8 FRAGMENTS_N=2 AHEAD=2 MAX_TAPS=3
//! variant m16_4x16x64: MATRIX=16 WARPS_M=1 WARPS_N=4 FRAGMENTS_M=4 FRAGMENTS_N=1 AHEAD=8 MAX_TAPS=3
//! variant m16_16x16x32: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=2 AHEAD=8 MAX_TAPS=3
//! variant m16_8x16x32: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=1 AHEAD=8 MAX_TAPS=7
//! variant m16_4x16x32: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=2 FRAGMENTS_N=1 AHEAD=8 MAX_TAPS=3
//! variant m16_16x16x16: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=1 AHEAD=8 MAX_TAPS=5
//! variant m8_16x8x32: MATRIX=8 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=4 AHEAD=1 MAX_TAPS=3
//! variant m8_8x8x16: MATRIX=8 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=2 FRAGMENTS_N=2 AHEAD=1 MAX_TAPS=5
//! variant m16_8x16x64_lean: MATRIX=16 WARPS_M=2 WARPS_N=2 FRAGMENTS_M=4 FRAGMENTS_N=2 AHEAD=2 MAX_TAPS=3 LEAN=1
//! variant m16_16x16x32_lean: MATRIX=16 WARPS_M=4 WARPS_N=1 FRAGMENTS_M=4 FRAGMENTS_N=2 AHEAD=2 MAX_TAPS=3 LEAN=1
//! variant s16_4x16x32_w8: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=2 FRAGMENTS_M=1 FRAGMENTS_N=1 AHEAD=1 MAX_TAPS=7
//! variant s16_4x16x64_w16: MATRIX=16 STACKED=1 WARPS_M=4 WARPS_N=4 FRAGMENTS_M=1 FRAGMENTS_N=1 AHEAD=1 MAX_TAPS=3
import convolution;
import epilogue;
import grid;
import matrix_tile;
import operand;
import weight_stream;

ConstantBuffer<Convolution> args;

static const int ROWS = WARPS_M * FRAGMENTS_M;
static const int OCTETS = FRAGMENT_OCTETS;
static const int PIXEL_PITCH = OCTETS | 1;
static const int MAX_PATCH = (ROWS + MAX_TAPS - 1) * (MATRIX + MAX_TAPS - 1);
static const int PATCH_OCTETS = MAX_PATCH * PIXEL_PITCH;
export static const int SHARED_OCTETS = 2 * PATCH_OCTETS;

int patchWidth() { return MATRIX + TAPS_W - 1; }
int patchPixels() { return (ROWS + TAPS_H - 1) * patchWidth(); }
int slices() { return ceilDiv(INPUTS, MATRIX); }

// A thread's share of one step's patch.
struct Patch
{
    static const int LOADS = (MAX_PATCH * OCTETS + THREADS - 1) / THREADS;  // for a smaller filter the last ones fold away

    int thread;
    int firstSlice;  // of the input's depth
    int offsets[LOADS];
    uint inside;  // a bit for each load that falls within the image
    RawOctet loaded[LOADS];

    // Whether this thread has a load number `i`. Only the last round needs a run-time check.
    bool has(int i)
    {
        int total = patchPixels() * OCTETS;
        return (i + 1) * THREADS <= total || (i * THREADS < total && thread + i * THREADS < total);
    }

    int2 slot(int i) { return pixelAndOctet(thread + i * THREADS, patchPixels(), OCTETS, INPUT_FORMAT); }

    [mutating] void begin(Assignment work, int4 corner, int thread)
    {
        this.thread = thread;
        int3 origin = Filter.specialised().origin(corner);
        firstSlice = origin.x;
        inside = 0;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
        {
            int2 pixel = origin.yz + int2(quotient(slot(i).x, patchWidth()), remainder(slot(i).x, patchWidth()));
            offsets[i] = args.input.offset(int4(corner.x, origin.x, pixel), work.group * INPUTS + slot(i).y * 8, INPUT_FORMAT);
            if (has(i) && all(uint2(pixel) < uint2(args.inputSize.zw))) inside |= 1u << i;
        }
    }

    [mutating] [ForceInline] void fetch(int step)
    {
        int depth = TAPS_D == 1 ? 0 : quotient(step, slices()) * Filter.specialised().dilation.x;
        int firstChannel = (TAPS_D == 1 ? step : remainder(step, slices())) * MATRIX;
        int shift = args.input.offset(int4(0, depth, 0, 0), firstChannel, INPUT_FORMAT);
        uint wanted = Filter.specialised().covers(int3(firstSlice + depth, 0, 0), int3(args.inputSize.y, 1, 1)) ? inside : 0;
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
        {
            int channel = firstChannel + slot(i).y * 8;
            loaded[i] = RawOctet.zero();
            if (i * THREADS < patchPixels() * OCTETS && (wanted & (1u << i)) != 0 && (remainder(INPUTS, MATRIX) == 0 || channel < INPUTS))
                loaded[i] = args.input.fetch(offsets[i] + shift, octetLength(channel, INPUTS), INPUT_FORMAT);
        }
    }

    // Into shared memory from `first`.
    void stage(int first)
    {
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
            if (has(i)) tiles[first + slot(i).x * PIXEL_PITCH + slot(i).y] = loaded[i].halves(INPUT_FORMAT);
    }
}

// Adds one column of the filter, over the patch that was staged at `patch`.
[ForceInline]
void multiplyColumn(inout MatrixTile tile, inout WeightStream weights, int patch, int column)
{
    int first = patch + (tile.firstM * patchWidth() + column) * PIXEL_PITCH, rowPitch = patchWidth() * PIXEL_PITCH;
    Left rows[FRAGMENTS_M];
    [ForceUnroll] for (int i = 1; i < FRAGMENTS_M; i++) rows[i] = loadLeft(first + (i - 1) * rowPitch, PIXEL_PITCH);
    [ForceUnroll] for (int tap = 0; tap < MAX_TAPS; tap++)
    {
        if (tap >= TAPS_H) break;
        [ForceUnroll] for (int i = 1; i < FRAGMENTS_M; i++) rows[i - 1] = rows[i];
        rows[FRAGMENTS_M - 1] = loadLeft(first + (FRAGMENTS_M - 1 + tap) * rowPitch, PIXEL_PITCH);
        weights.multiply(tile, rows);
    }
}

struct PixelBlock : ITilePlace
{
    Assignment work;
    int4 corner;

    bool site(int row, int column, out Site site)
    {
        int4 at = corner + int4(0, 0, quotient(row, MATRIX), remainder(row, MATRIX));
        return work.site(at, column, OUTPUTS, site) && all(at.zw < args.outputSize.zw);
    }
}

[numthreads(THREADS, 1, 1)]
void run(uint3 group: SV_GroupID, uint thread: SV_GroupIndex)
{
    if (groupIndex(group) >= args.workgroups) return;
    Assignment work = Assignment(groupIndex(group), TILE_N, OUTPUTS, GROUPS);
    int4 corner = args.grid.unravel(work.pixelTile) * int4(1, 1, ROWS, MATRIX);
    int steps = TAPS_D * slices();

    MatrixTile tile = MatrixTile(int(thread));
    uint prefetched = tile.prefetch(args.result, PixelBlock(work, corner));
    Patch patch;
    patch.begin(work, corner, int(thread));
    patch.fetch(0);
    uint4* first = args.weights + work.group * steps * TAPS_H * TAPS_W * work.paddedOutputs * OCTETS;
    WeightStream weights = WeightStream(first, work.channel, work.paddedOutputs, tile);
    patch.stage(0);
    int present = 0;
    [loop] for (int step = 0; step < steps; step++)
    {
        GroupMemoryBarrierWithGroupSync();
        if (steps > 1) patch.fetch(stepAfter(step, steps));
        if (tile.ownsSums)
#if MATRIX == 16 && !defined(STACKED)
            [unroll]
#else
            [loop]  // software drivers take long to compile each product, and Intel's would load too far ahead
#endif
            for (int column = 0; column < TAPS_W; column++) multiplyColumn(tile, weights, present, column);
        present = PATCH_OCTETS - present;
        if (steps > 1) patch.stage(present);
    }
    args.result.await(prefetched);
    tile.write(args.result, PixelBlock(work, corner));
}
