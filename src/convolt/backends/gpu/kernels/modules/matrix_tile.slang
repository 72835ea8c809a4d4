// A workgroup's tile of sums on matrix units, and the shared memory that feeds it.
//
// The tile is (WARPS_M * FRAGMENTS_M) x (WARPS_N * FRAGMENTS_N) fragments of MATRIX x MATRIX; a kernel sets these
// macros and exports SHARED_OCTETS. Both operands lie in shared memory as rows of f16 octets along the sum. An odd
// number of octets from row to row keeps a fragment's rows on different banks.
//
// A warp is a subgroup of up to 32 lanes. With fewer, the workgroup's later subgroups own no sums.
// Uses specialisation constant 110. Everything that differs between SPIR-V and Metal is in this file.
module matrix_tile;

import epilogue;
import grid;
import operand;

[vk::constant_id(110)] public const int LANES = 32;

public static const int WARPS = WARPS_M * WARPS_N;
public static const int THREADS = WARPS * 32;
public static const int TILE_M = WARPS_M * FRAGMENTS_M * MATRIX;
public static const int TILE_N = WARPS_N * FRAGMENTS_N * MATRIX;
public static const int FRAGMENT_OCTETS = MATRIX / 8;
public static const int FRAGMENT_VECTORS = MATRIX * FRAGMENT_OCTETS;  // the 16-byte vectors in a fragment of f16

// Sums leave through shared memory, a row of fragments for each warp at a time, as quads of f32.
static const int STAGED_ROWS = WARPS_M * MATRIX;
static const int STAGED_PITCH = TILE_N / 4 + 1;
static const int STAGED_QUADS = STAGED_ROWS * STAGED_PITCH;

extern static const int SHARED_OCTETS;
public groupshared uint4 tiles[SHARED_OCTETS > STAGED_QUADS ? SHARED_OCTETS : STAGED_QUADS];

public typealias Left = linalg.CoopMat<half, MemoryScope.Subgroup, MATRIX, MATRIX, linalg.CoopMatMatrixUse.MatrixA>;
public typealias Right = linalg.CoopMat<half, MemoryScope.Subgroup, MATRIX, MATRIX, linalg.CoopMatMatrixUse.MatrixB>;
public typealias Sums = linalg.CoopMat<float, MemoryScope.Subgroup, MATRIX, MATRIX, linalg.CoopMatMatrixUse.MatrixAccumulator>;

// Slang's own loads and stores cannot reinterpret shared memory on Metal.
void metalLoad<T>(out T fragment, __ref groupshared uint4 first, int pitch, bool transposed)
{
    __target_switch
    {
    case metal: __intrinsic_asm "simdgroup_load(*$0, (const threadgroup half*)$1, ulong($2) * 8, ulong2(0), $3)";
    }
}

void metalLoadPacked(out Right fragment, uint4* first)
{
    __target_switch
    {
    case metal: __intrinsic_asm "simdgroup_load(*$0, (const device half*)$1, 8, ulong2(0), true)";
    }
}

void metalLoadSums(out Sums fragment, __ref groupshared uint4 first, int pitch)
{
    __target_switch
    {
    case metal: __intrinsic_asm "simdgroup_load(*$0, (const threadgroup float*)$1, ulong($2) * 4)";
    }
}

void metalStore(Sums fragment, __ref groupshared uint4 first, int pitch)
{
    __target_switch
    {
    case metal: __intrinsic_asm "simdgroup_store($0, (threadgroup float*)$1, ulong($2) * 4)";
    }
}

public Left loadLeft(int first, int pitch)
{
    __target_switch
    {
    case metal:
        Left fragment;
        metalLoad(fragment, tiles[first], pitch, false);
        return fragment;
    default: return Left.Load<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
    }
}

public Right loadRight(int first, int pitch)
{
    __target_switch
    {
    case metal:
        Right fragment;
        metalLoad(fragment, tiles[first], pitch, true);
        return fragment;
    default: return Right.Load<linalg.CoopMatMatrixLayout.ColumnMajor>(tiles, first, pitch);
    }
}

// For an operand whose rows lie across the sum.
public Right loadRightAcross(int first, int pitch)
{
    __target_switch
    {
    case metal:
        Right fragment;
        metalLoad(fragment, tiles[first], pitch, false);
        return fragment;
    default: return Right.Load<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
    }
}

public Sums loadSums(int first, int pitch)
{
    __target_switch
    {
    case metal:
        Sums fragment;
        metalLoadSums(fragment, tiles[first], pitch);
        return fragment;
    default: return Sums.Load<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
    }
}

public void storeSums(Sums fragment, int first, int pitch)
{
    __target_switch
    {
    case metal: metalStore(fragment, tiles[first], pitch);
    default: fragment.Store<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
    }
}

// Whether a thread can work on its share of a fragment's elements. Which those are, only the driver knows.
public bool reachesElements()
{
    __target_switch
    {
    case metal: return false;
    default: return true;
    }
}

// Element by element. Needs `reachesElements`.
[ForceInline]
public void scaleSums(inout Sums sums, Sums factors)
{
    __target_switch
    {
    case metal: return;
    default: [unroll] for (int i = 0; i < Sums.GetLength(); i++) sums[i] *= factors[i];
    }
}

// Stores `2 ^ (sums * scale + offsets)` in f16, and returns this thread's highest exponent. Needs `reachesElements`.
[ForceInline]
public float storePowers(Sums sums, float scale, Sums offsets, int first, int pitch)
{
    __target_switch
    {
    case metal: return 0;
    default:
        float highest = 0;
        [unroll] for (int i = 0; i < Sums.GetLength(); i++)
        {
            float exponent = fma(sums[i], scale, offsets[i]);
            highest = max(highest, exponent);
            sums[i] = exp2(exponent);
        }
        let powers = linalg.CoopMat<half, MemoryScope.Subgroup, MATRIX, MATRIX, linalg.CoopMatMatrixUse.MatrixAccumulator>(sums);
        powers.Store<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
        return highest;
    }
}

// Whether each lane holds one octet of a fragment, as on NVIDIA. Others hold fewer elements, or some twice over.
bool lanesHoldOctets()
{
    __target_switch
    {
    case metal: return false;
    default: return LANES == FRAGMENT_VECTORS && Right.GetLength() == 8;
    }
}

// A fragment of packed weights as it was loaded. Where lanes hold octets, it lies in memory lane by lane, so that one
// instruction loads it. Elsewhere it lies column by column, and the driver loads it.
public struct RawRight
{
    uint4 share;
    Right whole;

    // From a fragment's first vector to the one that this lane loads from.
    public static int offset(int lane) { return lanesHoldOctets() ? lane : 0; }

    // One vector of that layout, for the fragment that starts shared memory. The first FRAGMENT_VECTORS threads call it.
    public static uint4 stored(int thread)
    {
        uint4 vector = tiles[thread];
        __target_switch
        {
        case metal: return vector;
        default:
            if (!lanesHoldOctets()) return vector;
            Right fragment = loadRight(0, FRAGMENT_OCTETS);
            [ForceUnroll] for (int i = 0; i < 4; i++) vector[i] = bit_cast<uint>(half2(fragment[2 * i], fragment[2 * i + 1]));
            return vector;
        }
    }

    public __init(uint4* address)
    {
        __target_switch
        {
        case metal: metalLoadPacked(whole, address);
        default:
            if (lanesHoldOctets()) share = loadAligned<16>(address);
            else whole = Right.Load<linalg.CoopMatMatrixLayout.ColumnMajor>((half*)address, 0, MATRIX);
        }
    }

    public Right fragment()
    {
        __target_switch
        {
        case metal: return whole;
        default:
            if (!lanesHoldOctets()) return whole;
            Right result = Right(half(0));
            [ForceUnroll] for (int i = 0; i < 8; i++) result[i] = bit_cast<half2>(share[i >> 1])[i & 1];
            return result;
        }
    }
}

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
        sums[i][j] = linalg.coopMatMulAdd<float, false>(left, right, sums[i][j]);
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
