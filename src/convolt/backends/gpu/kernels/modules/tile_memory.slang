// The sizes of a workgroup's tile on matrix units, and the shared memory that feeds it.
//
// The tile is (WARPS_M * FRAGMENTS_M) x (WARPS_N * FRAGMENTS_N) fragments of MATRIX x MATRIX; a kernel sets these
// macros and exports SHARED_OCTETS. Both operands lie in shared memory as rows of f16 octets along the sum. An odd
// number of octets from row to row keeps a fragment's rows on different banks.
//
// A warp is a subgroup of up to 32 lanes. With fewer, the workgroup's later subgroups own no sums.
// Uses specialisation constant 110.
module tile_memory;

[vk::constant_id(110)] public const int LANES = 32;

public static const int WARPS = WARPS_M * WARPS_N;
public static const int THREADS = WARPS * 32;
public static const int TILE_M = WARPS_M * FRAGMENTS_M * MATRIX;
public static const int TILE_N = WARPS_N * FRAGMENTS_N * MATRIX;
public static const int FRAGMENT_OCTETS = MATRIX / 8;
public static const int FRAGMENT_VECTORS = MATRIX * FRAGMENT_OCTETS;  // the 16-byte vectors in a fragment of f16

// Sums leave through shared memory as quads of f32, in passes. Each takes TOGETHER rows of fragments from each warp.
public static const int TOGETHER = FRAGMENTS_M >= 8 ? 2 : 1;
public static const int STAGED_ROWS = WARPS_M * TOGETHER * MATRIX;
static const int STAGED_QUADS = STAGED_ROWS * (TILE_N / 4 + 2);

extern static const int SHARED_OCTETS;
public groupshared uint4 tiles[SHARED_OCTETS > STAGED_QUADS ? SHARED_OCTETS : STAGED_QUADS];
