#include "buffers.h"

#include <string.h>

#include "worker.h"

enum { ALIGNMENT = 64 };

Slot buffer_type[MAX_SLOTS];

static BufferTable buffer_table;

static Region *region_in(Slot *buffer) { return fields_of(buffer)->context; }

static void free_buffer(Slot *buffer) {
    lock(&conversation);
    free_region(region_in(buffer), fields_of(buffer)->usage == USAGE_WEIGHTS);
    unlock(&conversation);
}

static void *get_base(Slot *buffer) { return region_in(buffer)->bytes; }

static void memset_tensor(Slot *buffer, Tensor *tensor, uint8_t byte, size_t offset, size_t size) {
    write_region(region_in(buffer), tensor->data + offset, NULL, byte, size);
}

static void set_tensor(Slot *buffer, Tensor *tensor, const void *source, size_t offset, size_t size) {
    write_region(region_in(buffer), tensor->data + offset, source, 0, size);
}

static void get_tensor(Slot *buffer, const Tensor *tensor, void *target, size_t offset, size_t size) {
    (void)buffer;
    memcpy(target, tensor->data + offset, size);
}

static bool copy_tensor(Slot *buffer, const Tensor *source, Tensor *target) {
    if (!region_of(source)) return false;
    set_tensor(buffer, target, source->data, 0, ggml.nbytes(source));
    return true;
}

static void clear(Slot *buffer, uint8_t byte) {
    Region *region = region_in(buffer);
    write_region(region, region->bytes, NULL, byte, region->size);
}

static const char *get_name(Slot *type) { return (void)type, "convolt"; }

static size_t get_alignment(Slot *type) { return (void)type, ALIGNMENT; }

static Slot *alloc_buffer(Slot *type, size_t size) {
    lock(&conversation);
    Region *region = new_region(size ? size : 1);
    if (!region) say_failure("there is no room for a buffer of %zu MiB", size >> 20);
    unlock(&conversation);
    return region ? ggml.backend_buffer_init(type, buffer_table, region, size) : NULL;
}

void fill_buffer_type(Device *device) {
    buffer_type[0] = get_name;
    buffer_type[1] = alloc_buffer;
    buffer_type[2 + ggml.layout.has_batched_allocation] = get_alignment;
    buffer_type[ggml.layout.buffer_type_slots] = device;

    buffer_table = (BufferTable){{free_buffer, get_base, NULL, memset_tensor, set_tensor, get_tensor}};
    Slot *after_2d_copies = buffer_table.slots + 6 + 2 * ggml.layout.has_2d_copies;
    after_2d_copies[0] = copy_tensor;
    after_2d_copies[1] = clear;
}
