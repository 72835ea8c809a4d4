// ggml's buffers, each over one region. They do not claim to be host memory, so every write passes through here.
#pragma once

#include "program.h"
#include "regions.h"

extern Slot buffer_type[MAX_SLOTS];

void fill_buffer_type(Device *);

// The region that holds a tensor, or NULL if it is empty, not yet allocated, or in another backend's buffer.
static inline Region *region_of(const Tensor *tensor) {
    Slot *buffer = tensor->owner ? tensor->owner->buffer : tensor->buffer;
    return buffer && fields_of(buffer)->type == buffer_type ? fields_of(buffer)->context : NULL;
}

static inline bool is_weight(const Tensor *tensor) {
    Slot *buffer = tensor->owner ? tensor->owner->buffer : tensor->buffer;
    return buffer && fields_of(buffer)->usage == USAGE_WEIGHTS;
}
