// 16 x 16 fragments for matrix units whose left operand and sums have 8 rows, as on Intel's Xe2.
//
// It stands in for fragments.slang, with only what products need: attention's sums would not fit in registers.
// A fragment is a grid of the hardware's blocks. Mesa's compiler for Intel crashes on a matrix inside a struct, so a
// lane holds its share of each block as plain numbers, which are a matrix only while an instruction uses them.
// Limits: subgroups of WIDTH lanes.
module stacked_fragments;

import tile_memory;

static const int ROWS = 8, WIDTH = 16;  // a block of the left operand or of sums; one of the right is WIDTH x WIDTH
static const int DOWN = MATRIX / ROWS, ACROSS = MATRIX / WIDTH;

typealias Use = linalg.CoopMatMatrixUse;
typealias Layout = linalg.CoopMatMatrixLayout;
typealias Block<T : __BuiltinArithmeticType, let HEIGHT : int, let USE : Use> = linalg.CoopMat<T, MemoryScope.Subgroup, HEIGHT, WIDTH, USE>;
typealias SumsBlock = Block<float, ROWS, Use.MatrixAccumulator>;

struct OperandShare<let HEIGHT : int, let USE : Use>
{
    uint pairs[HEIGHT / 2];

    [ForceInline] __init(Block<half, HEIGHT, USE> block)
    {
        [ForceUnroll] for (int i = 0; i < HEIGHT / 2; i++) pairs[i] = bit_cast<uint>(half2(block[2 * i], block[2 * i + 1]));
    }

    [ForceInline] Block<half, HEIGHT, USE> block()
    {
        var block = Block<half, HEIGHT, USE>(half(0));
        [ForceUnroll] for (int i = 0; i < HEIGHT; i++) block[i] = bit_cast<half2>(pairs[i >> 1])[i & 1];
        return block;
    }
}

struct SumsShare
{
    float values[ROWS];

    [ForceInline] __init(SumsBlock block)
    {
        [ForceUnroll] for (int i = 0; i < ROWS; i++) values[i] = block[i];
    }

    [ForceInline] SumsBlock block()
    {
        var block = SumsBlock(0.0);
        [ForceUnroll] for (int i = 0; i < ROWS; i++) block[i] = values[i];
        return block;
    }
}

public struct Left { OperandShare<ROWS, Use.MatrixA> shares[DOWN][ACROSS]; }

public struct Right { OperandShare<WIDTH, Use.MatrixB> shares[ACROSS][ACROSS]; }

public struct Sums
{
    SumsShare shares[DOWN][ACROSS];

    public __init(float value)
    {
        [ForceUnroll] for (int i = 0; i < DOWN * ACROSS; i++) shares[i / ACROSS][i % ACROSS] = SumsShare(SumsBlock(value));
    }
}

public Left loadLeft(int first, int pitch)
{
    Left fragment;
    [ForceUnroll] for (int i = 0; i < DOWN; i++)
        [ForceUnroll] for (int k = 0; k < ACROSS; k++)
            fragment.shares[i][k] = { Block<half, ROWS, Use.MatrixA>.Load<Layout.RowMajor>(tiles, first + i * ROWS * pitch + k * WIDTH / 8, pitch) };
    return fragment;
}

public Right loadRight(int first, int pitch)
{
    Right fragment;
    [ForceUnroll] for (int k = 0; k < ACROSS; k++)
        [ForceUnroll] for (int j = 0; j < ACROSS; j++)
            fragment.shares[k][j] = { Block<half, WIDTH, Use.MatrixB>.Load<Layout.ColumnMajor>(tiles, first + j * WIDTH * pitch + k * WIDTH / 8, pitch) };
    return fragment;
}

public void storeSums(Sums fragment, int first, int pitch)
{
    [ForceUnroll] for (int i = 0; i < DOWN; i++)
        [ForceUnroll] for (int j = 0; j < ACROSS; j++)
            fragment.shares[i][j].block().Store<Layout.RowMajor>(tiles, first + i * ROWS * pitch + j * WIDTH / 4, pitch);
}

public Sums multiplyAdd(Left left, Right right, Sums sums)
{
    [ForceUnroll] for (int i = 0; i < DOWN; i++)
        [ForceUnroll] for (int j = 0; j < ACROSS; j++)
            [ForceUnroll] for (int k = 0; k < ACROSS; k++)
                sums.shares[i][j] = { linalg.coopMatMulAdd<float, false>(left.shares[i][k].block(), right.shares[k][j].block(), sums.shares[i][j].block()) };
    return sums;
}

static const int BLOCK_VECTORS = WIDTH / 8;  // that a lane holds of a block of the right operand
static const int LANE_VECTORS = ACROSS * ACROSS * BLOCK_VECTORS;

// A fragment of packed weights. It lies in memory as the lanes hold it: each one's first vector, then each one's second.
public struct RawRight
{
    uint4 vectors[LANE_VECTORS];

    // From a fragment's first vector to the one that this lane loads from.
    public static int offset(int lane) { return lane; }

    // One vector of that layout, for a fragment in shared memory. FRAGMENT_VECTORS neighbouring threads call it together.
    public static uint4 stored(int first, int pitch, int index)
    {
        Right fragment = loadRight(first, pitch);
        uint4 vector = 0;
        [ForceUnroll] for (int v = 0; v < LANE_VECTORS; v++)
            [ForceUnroll] for (int i = 0; i < 4; i++)
                if (v == index / WIDTH) vector[i] = fragment.shares[v / BLOCK_VECTORS / ACROSS][v / BLOCK_VECTORS % ACROSS].pairs[v % BLOCK_VECTORS * 4 + i];
        return vector;
    }

    public __init(uint4* address)
    {
        [ForceUnroll] for (int v = 0; v < LANE_VECTORS; v++) vectors[v] = loadAligned<16>(address + v * WIDTH);
    }

    public Right fragment()
    {
        Right result;
        [ForceUnroll] for (int v = 0; v < LANE_VECTORS; v++)
            [ForceUnroll] for (int i = 0; i < 4; i++)
                result.shares[v / BLOCK_VECTORS / ACROSS][v / BLOCK_VECTORS % ACROSS].pairs[v % BLOCK_VECTORS * 4 + i] = vectors[v][i];
        return result;
    }
}
