// What the matrix product kernels share: result[row][column] = input[row] . weights[column], over three batch axes.
// Sizes are arguments, so a pipeline serves every shape. Uses specialisation constants 0 and 1.
module product;

import epilogue;
import grid;
import operand;
import rows;

[vk::constant_id(0)] public const int INPUT_FORMAT = 0;
[vk::constant_id(1)] public const int WEIGHT_FORMAT = 0;

// A workgroup's share of the result.
public struct Corner
{
    public int3 batch;
    public int row;
    public int column;
}

public struct Product
{
    public Rows input;
    public Rows weights;
    public Result result;
    // Tiles go down a band of rows and then across, so that those in flight share both operands in the cache.
    Divisor bandTiles;
    Divisor columnTiles;
    Extent bands;  // the two inner batch axes, and the bands of a matrix
    public int rows;
    public int columns;
    public int octets;  // along the sum
    int workgroups;

    public bool locate(int index, int tileRows, int tileColumns, out Corner corner)
    {
        bool inRange = index < workgroups;
        int rowTile = bandTiles.take(index);
        corner.column = columnTiles.take(index) * tileColumns;
        int4 at = bands.unravel(index);
        corner.batch = at.xyz;
        corner.row = (at.w * bandTiles.value + rowTile) * tileRows;
        return inRange && corner.row < rows;
    }

    public int inputRow(Corner corner, int row) { return input.clampedOffset(int4(corner.batch, corner.row + row), rows); }

    public int weightRow(Corner corner, int column) { return weights.clampedOffset(int4(corner.batch, corner.column + column), columns); }

    // The site of the octet at this row and column of a tile; false if the result has none there.
    public bool site(Corner corner, int row, int column, out Site site)
    {
        site.at = int4(corner.batch, corner.row + row);
        site.channel = corner.column + column;
        site.count = min(columns - site.channel, 8);
        return site.at.w < rows && site.count > 0;
    }
}

// A thread's share of the octets that HEIGHT rows of an operand need for one step along the sum. Neighbouring threads
// touch neighbouring bytes. The loads must divide evenly among the threads.
public struct RowLoader<let HEIGHT : int, let OCTETS : int, let THREADS : int>
{
    public static const int LOADS = HEIGHT * OCTETS / THREADS;

    int thread;
    bool transposed;
    int offsets[LOADS];
    public RawRowOctet loaded[LOADS];

    // The row and the octet of a load.
    public int2 slot(int i)
    {
        int index = thread + i * THREADS;
        if (transposed) return int2(remainder(index, HEIGHT), quotient(index, HEIGHT));
        return rowAndOctet(thread, OCTETS) + int2(i * (THREADS / OCTETS), 0);
    }

    [mutating] public void begin(Rows matrix, int format, int4 first, int rows, int thread)
    {
        this.thread = thread;
        transposed = accessOf(format) != VECTOR && matrix.operand.channelStride != 1;
        [ForceUnroll] for (int i = 0; i < LOADS; i++) offsets[i] = matrix.clampedOffset(first + int4(0, 0, 0, slot(i).x), rows);
    }

    [mutating] [ForceInline] public void fetch(Rows matrix, int step, int format, int first = 0, int end = LOADS)
    {
        [ForceUnroll] for (int i = 0; i < LOADS; i++)
            if (i >= first && i < end) loaded[i] = matrix.fetchOrZero(offsets[i], step * OCTETS + slot(i).y, format);
    }
}

// Both operands' loaders, for a tile of HEIGHT x WIDTH.
public struct StepLoader<let HEIGHT : int, let WIDTH : int, let OCTETS : int, let THREADS : int>
{
    public RowLoader<HEIGHT, OCTETS, THREADS> input;
    public RowLoader<WIDTH, OCTETS, THREADS> weights;

    [mutating] public void begin(Product product, Corner corner, int thread)
    {
        input.begin(product.input, INPUT_FORMAT, int4(corner.batch, corner.row), product.rows, thread);
        weights.begin(product.weights, WEIGHT_FORMAT, int4(corner.batch, corner.column), product.columns, thread);
    }

    // One of `shares` equal shares of the loads.
    [mutating] [ForceInline] public void fetch(Product product, int step, int share = 0, int shares = 1)
    {
        int length = ceilDiv(input.LOADS + weights.LOADS, shares), first = share * length;
        input.fetch(product.input, step, INPUT_FORMAT, first, first + length);
        weights.fetch(product.weights, step, WEIGHT_FORMAT, first - input.LOADS, first + length - input.LOADS);
    }
}
