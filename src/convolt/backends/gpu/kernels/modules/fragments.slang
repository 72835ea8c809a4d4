// Square fragments of MATRIX x MATRIX, with their loads, stores and product.
// Everything that differs between SPIR-V and Metal is in this file.
module fragments;

import tile_memory;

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

// Turns sums into `2 ^ (sums * scale + offsets)`, and returns this thread's highest exponent. Needs `reachesElements`.
[ForceInline]
public float raise(inout Sums sums, float scale, Sums offsets)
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
        return highest;
    }
}

typealias HalfSums = linalg.CoopMat<half, MemoryScope.Subgroup, MATRIX, MATRIX, linalg.CoopMatMatrixUse.MatrixAccumulator>;

// Needs `reachesElements`.
[ForceInline]
public void storeHalves(Sums sums, int first, int pitch)
{
    __target_switch
    {
    case metal: return;
    default: HalfSums(sums).Store<linalg.CoopMatMatrixLayout.RowMajor>(tiles, first, pitch);
    }
}

#ifdef CONVERTS
// These need VK_NV_cooperative_matrix2. Slang's own `convertUse` does not declare that extension.
[ForceInline]
public Left asLeft(Sums sums)
{
    HalfSums halves = HalfSums(sums);
    return spirv_asm {
        OpExtension "SPV_NV_cooperative_matrix2";
        OpCapability CooperativeMatrixConversionsNV;
        result : $$Left = OpCooperativeMatrixConvertNV $halves
    };
}

float higher(float a, float b) { return max(a, b); }

// Fills each row with its highest element.
[ForceInline]
public Sums rowPeaks(Sums sums) { return sums.ReduceRow<MATRIX>(higher); }
#endif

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

    // One vector of that layout, for a fragment in shared memory. FRAGMENT_VECTORS neighbouring threads call it together.
    public static uint4 stored(int first, int pitch, int index)
    {
        uint4 vector = tiles[first + index / FRAGMENT_OCTETS * pitch + index % FRAGMENT_OCTETS];
        __target_switch
        {
        case metal: return vector;
        default:
            if (!lanesHoldOctets()) return vector;
            Right fragment = loadRight(first, pitch);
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

[ForceInline]
public Sums multiplyAdd(Left left, Right right, Sums sums) { return linalg.coopMatMulAdd<float, false>(left, right, sums); }
