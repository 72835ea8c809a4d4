// 16x16 fragments, each made of four 8x8 ones. It takes the place of fragments.slang.
module fragments;

import tile_memory;

typealias Quarter<T : __BuiltinArithmeticType, let USE : linalg.CoopMatMatrixUse> = linalg.CoopMat<T, MemoryScope.Subgroup, 8, 8, USE>;
static const linalg.CoopMatMatrixLayout BY_ROWS = linalg.CoopMatMatrixLayout.RowMajor;

// Quarter `q` is in row `q / 2` and column `q % 2`.
public struct Fragment<T : __BuiltinArithmeticType, let USE : linalg.CoopMatMatrixUse>
{
    Quarter<T, USE> quarters[4];

    public __init(T value) { [loop] for (int q = 0; q < 4; q++) quarters[q] = Quarter<T, USE>(value); }

    public static int GetLength() { return 4 * int(Quarter<T, USE>.GetLength()); }

    public __subscript(int e) -> T
    {
        get { var quarter = quarters[e & 3]; return quarter[e >> 2]; }
        set { var quarter = quarters[e & 3]; quarter[e >> 2] = newValue; quarters[e & 3] = quarter; }
    }
}

public typealias Left = Fragment<half, linalg.CoopMatMatrixUse.MatrixA>;
public typealias Right = Fragment<half, linalg.CoopMatMatrixUse.MatrixB>;
public typealias Sums = Fragment<float, linalg.CoopMatMatrixUse.MatrixAccumulator>;

public Left loadLeft(int first, int pitch)
{
    Left fragment;
    [loop] for (int q = 0; q < 4; q++)
        fragment.quarters[q] = Quarter<half, linalg.CoopMatMatrixUse.MatrixA>.Load<BY_ROWS>(tiles, first + q / 2 * 8 * pitch + q % 2, pitch);
    return fragment;
}

public Right loadRight(int first, int pitch)
{
    Right fragment;
    [loop] for (int q = 0; q < 4; q++)
        fragment.quarters[q] = Quarter<half, linalg.CoopMatMatrixUse.MatrixB>.Load<linalg.CoopMatMatrixLayout.ColumnMajor>(tiles, first + q % 2 * 8 * pitch + q / 2, pitch);
    return fragment;
}

public Right loadRightAcross(int first, int pitch)
{
    Right fragment;
    [loop] for (int q = 0; q < 4; q++)
        fragment.quarters[q] = Quarter<half, linalg.CoopMatMatrixUse.MatrixB>.Load<BY_ROWS>(tiles, first + q / 2 * 8 * pitch + q % 2, pitch);
    return fragment;
}

public Sums loadSums(int first, int pitch)
{
    Sums fragment = Sums(0.0);
    [loop] for (int q = 0; q < 4; q++)
        fragment.quarters[q] = Quarter<float, linalg.CoopMatMatrixUse.MatrixAccumulator>.Load<BY_ROWS>(tiles, first + q / 2 * 8 * pitch + q % 2 * 2, pitch);
    return fragment;
}

public void storeSums(Sums fragment, int first, int pitch)
{
    [loop] for (int q = 0; q < 4; q++) fragment.quarters[q].Store<BY_ROWS>(tiles, first + q / 2 * 8 * pitch + q % 2 * 2, pitch);
}

public bool reachesElements() { return true; }

public void scaleSums(inout Sums sums, Sums factors)
{
    [loop] for (int q = 0; q < 4; q++) sums.quarters[q] = sums.quarters[q] * factors.quarters[q];
}

public float raise(inout Sums sums, float scale, Sums offsets)
{
    float highest = 0;
    [loop] for (int q = 0; q < 4; q++)
    {
        var quarter = sums.quarters[q];
        [loop] for (int i = 0; i < quarter.GetLength(); i++)
        {
            float exponent = fma(quarter[i], scale, offsets.quarters[q][i]);
            highest = max(highest, exponent);
            quarter[i] = exp2(exponent);
        }
        sums.quarters[q] = quarter;
    }
    return highest;
}

typealias HalfQuarter = Quarter<half, linalg.CoopMatMatrixUse.MatrixAccumulator>;

public void storeHalves(Sums sums, int first, int pitch)
{
    [loop] for (int q = 0; q < 4; q++) HalfQuarter(sums.quarters[q]).Store<BY_ROWS>(tiles, first + q / 2 * 8 * pitch + q % 2, pitch);
}

#ifdef CONVERTS
typealias LeftQuarter = Quarter<half, linalg.CoopMatMatrixUse.MatrixA>;

public Left asLeft(Sums sums)
{
    Left fragment;
    [loop] for (int q = 0; q < 4; q++)
    {
        HalfQuarter halves = HalfQuarter(sums.quarters[q]);
        fragment.quarters[q] = spirv_asm {
            OpExtension "SPV_NV_cooperative_matrix2";
            OpCapability CooperativeMatrixConversionsNV;
            result : $$LeftQuarter = OpCooperativeMatrixConvertNV $halves
        };
    }
    return fragment;
}

float higher(float a, float b) { return max(a, b); }

public Sums rowPeaks(Sums sums)
{
    Sums peaks = Sums(0.0);
    [loop] for (int q = 0; q < 4; q++) peaks.quarters[q] = sums.quarters[q].ReduceRow<8>(higher);
    [loop] for (int e = 0; e < Sums.GetLength(); e++) sums[e] = max(peaks[e], peaks[e ^ 1]);
    return sums;
}
#endif

// The driver loads each quarter from memory, as it does a whole fragment where lanes do not hold octets.
public struct RawRight
{
    Right whole;

    public static int offset(int lane) { return 0; }

    public static uint4 stored(int first, int pitch, int index) { return tiles[first + index / FRAGMENT_OCTETS * pitch + index % FRAGMENT_OCTETS]; }

    public __init(uint4* address)
    {
        [loop] for (int q = 0; q < 4; q++)
            whole.quarters[q] = Quarter<half, linalg.CoopMatMatrixUse.MatrixB>.Load<linalg.CoopMatMatrixLayout.ColumnMajor>((half*)address, q % 2 * 8 * 16 + q / 2 * 8, 16);
    }

    public Right fragment() { return whole; }
}

public Sums multiplyAdd(Left left, Right right, Sums sums)
{
    [loop] for (int product = 0; product < 8; product++)
    {
        int q = product / 2, k = product % 2;
        sums.quarters[q] = linalg.coopMatMulAdd<float, false>(left.quarters[q / 2 * 2 + k], right.quarters[k * 2 + q % 2], sums.quarters[q]);
    }
    return sums;
}
