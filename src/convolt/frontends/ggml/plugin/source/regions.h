// Memory that the program and the worker share, with counts of writes by which both know a changed weight.
#pragma once

#include "system.h"

typedef struct Region {
    struct Region *next;
    uint64_t id;
    char *bytes;
    size_t size, mapped_size;
    uint64_t *write_counts;
    Handle handle;
    bool is_inherited;  // through a fork, so that its bytes are still the parent's
} Region;

// Changes whenever a region comes or goes.
extern uint64_t region_changes;

// These two need `conversation`. The first returns NULL if there is no room.
Region *new_region(size_t size);
void free_region(Region *, bool held_weights);

// Copies `source` there, or with no source fills it with `byte`.
void write_region(Region *, char *target, const void *source, uint8_t byte, size_t size);
// A number that grows whenever one of these bytes is written.
uint64_t count_writes(const Region *, size_t offset, size_t size);

#ifndef _WIN32
// Starts the thread that swaps a region's memory for a file, when the worker offers one.
void accept_offers(void);
// In the child of a fork.
void disown_regions(void);
#endif
