// What the plugin and its worker say to each other. worker/protocol.py is the other half. Both come from one
// installation, and nothing here is stored.
#pragma once

#include "ggml_abi.h"

typedef struct {
    uint64_t low, high;
} Key;

enum { MAP, UNMAP, COMPUTE, SUPPORTS, HOST_DONE };

typedef struct {
    uint64_t kind;
    uint64_t region;  // the one to map or unmap, or the one that holds the graph's description
    uint64_t amount;  // MAP: bytes. UNMAP: whether it held weights. HOST_DONE: whether it failed. Else tensors.
    uint64_t nodes;
    Key key;
} Request;

// DONE ends a request. Before it, the worker may ask for any number of the others.
enum { DONE, RUN_ON_HOST, SAY };

typedef struct {
    int64_t kind;
    int64_t first;   // DONE: ggml's status, or whether it supports the node. RUN_ON_HOST: a node's position.
    int64_t amount;  // RUN_ON_HOST: nodes. Else the bytes of a line for the user, which follow.
} Reply;

enum { MAX_LINE = 1024 };

// Comes with a file, which held the region's bytes when its write counts had this sum.
typedef struct {
    uint64_t region, writes;
} Offer;

// A region is its bytes, rounded up to whole granules, and then a uint64_t for each: how often it was written.
enum { GRANULE = 1 << 16 };

// A description is the names, a Record for each tensor, and then each node's index as an int32_t.
enum { NAME_SLOTS = 512, NAME_BYTES = 32 };

typedef struct {
    uint16_t op, type;  // slots among the names
    uint16_t is_visible, is_weight;
    int32_t sources[MAX_SOURCES];  // indices, or -1
    int64_t owner;
    int64_t ne[4];
    uint64_t nb[4], owner_offset;
    int32_t params[16];
    // Where the tensor lies, which is no part of what the graph computes. Region 0 is none.
    uint64_t region, offset, nbytes;
} Record;
