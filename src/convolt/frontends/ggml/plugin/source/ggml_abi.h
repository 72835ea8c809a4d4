// The parts of ggml's binary interface that the plugin uses. Only what is the same in every version that
// we serve is a struct here. The tables whose slots moved are arrays, which `Layout` measures.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_SOURCES = 10, MAX_SLOTS = 16, OP_NONE = 0, USAGE_WEIGHTS = 1 };
enum { FLAG_OUTPUT = 2, FLAG_COMPUTE = 16 };
enum { DEVICE_CPU, DEVICE_GPU, DEVICE_INTEGRATED_GPU, DEVICE_OF_NO_KNOWN_KIND = 7 };
enum { STATUS_SUCCESS = 0, STATUS_FAILED = -1 };

// A function pointer in one of ggml's tables, or a word that follows the table.
typedef void *Slot;

typedef struct Tensor {
    int32_t type;
    Slot *buffer;
    int64_t ne[4];
    uint64_t nb[4];
    int32_t op, params[16], flags;
    struct Tensor *sources[MAX_SOURCES], *owner;
    uint64_t owner_offset;
    char *data;
    // A name follows, whose length differs between programs.
} Tensor;

typedef struct {
    int32_t capacity;  // 0 in a slice of a larger graph
    int32_t node_count, leaf_count;
    Tensor **nodes, **gradients, **gradient_sums, **leaves;
    int32_t *use_counts;  // of the whole graph, by a tensor's place in the hash table that follows
    size_t table_size;
    uint32_t *table_bits;
    Tensor **table_keys;
    int32_t order;
} Graph;

typedef struct {
    int api_version;
    Slot get_name, get_device_count, get_device, get_proc_address, context;
} Registry;

typedef struct {
    Slot get_name, get_description, get_memory, get_type, get_props, init_backend, get_buffer_type,
        get_host_buffer_type, buffer_from_host_ptr, supports_op, supports_buft, offload_op, events[3];
    Registry *registry;
    void *context;
} Device;

typedef struct {
    const char *name, *description;
    size_t free, total;
    int type;
} DeviceProperties;

typedef struct {
    Slot slots[14];  // as many as the longest layout has; ggml copies those that it knows
} BufferTable;

// What follows a buffer's table.
typedef struct {
    Slot *type;
    void *context;
    size_t size;
    int usage;
} BufferFields;
