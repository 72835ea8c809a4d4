// 16x16 fragments, each made of four 8x8 ones. It takes the place of fragments.slang.
module fragments;

import tile_memory;

typealias Quarter<T : __BuiltinArithmeticType, let USE : linalg.CoopMatMatrixUse> = linalg.CoopMat<T, MemoryScope.Subgroup, 8, 8, USE>;
static const linalg.CoopMatMatrixLayout BY_ROWS = linalg.CoopMatMatrixLayout.RowMajor;

// Quarter `q` is in row `q / 2` and column `q % 2`.
public struct Left { Quarter<half, linalg.CoopMatMatrixUse.MatrixA> quarters[4]; }
public struct Right { Quarter<half, linalg.CoopMatMatrixUse.MatrixB> quarters[4]; }
public struct Sums
{
    Quarter<float, linalg.CoopMatMatrixUse.MatrixAccumulator> quarters[4];

    public __init(float value)
    {
        [loop] for (int q = 0; q < 4; q++) quarters[q] = Quarter<float, linalg.CoopMatMatrixUse.MatrixAccumulator>(value);
    }
}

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

#ifdef KEPT
typealias LeftQuarter = Quarter<half, linalg.CoopMatMatrixUse.MatrixA>;

public Left asLeft(Sums sums, inout half2 highest)
{
    Left fragment;
    [loop] for (int q = 0; q < 4; q++)
    {
        HalfQuarter halves = HalfQuarter(sums.quarters[q]);
        [loop] for (int i = 0; i < halves.GetLength(); i += 2) highest = max(highest, half2(halves[i], halves[i + 1]));
        fragment.quarters[q] = spirv_asm {
            OpExtension "SPV_NV_cooperative_matrix2";
            OpCapability CooperativeMatrixConversionsNV;
            result : $$LeftQuarter = OpCooperativeMatrixConvertNV $halves
        };
    }
    return fragment;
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
