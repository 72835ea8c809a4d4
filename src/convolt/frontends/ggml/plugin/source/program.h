// The program's own ggml: its functions, and where its version keeps each slot.
#pragma once

#include "ggml_abi.h"

typedef struct {
    int api_version, buffer_type_slots, buffer_slots, backend_slots;
    bool has_2d_copies, has_batched_allocation, has_compute_flag;
} Layout;

// Each is `ggml_` and its name: result, name, parameters.
#define GGML_FUNCTIONS(F)                                                   \
    F(const char *, op_desc, (const Tensor *))                              \
    F(const char *, type_name, (int))                                       \
    F(size_t, nbytes, (const Tensor *))                                     \
    F(const char *, get_name, (const Tensor *))                             \
    F(int, graph_n_nodes, (Graph *))                                        \
    F(Tensor **, graph_nodes, (Graph *))                                    \
    F(Slot *, backend_buffer_init, (Slot *, BufferTable, void *, size_t))   \
    F(void, backend_buffer_free, (Slot *))                                  \
    F(Slot *, backend_cpu_buffer_type, (void))                              \
    F(Slot *, backend_cpu_buffer_from_ptr, (void *, size_t))                \
    F(size_t, backend_dev_count, (void))                                    \
    F(Device *, backend_dev_get, (size_t))                                  \
    F(Device *, backend_dev_by_type, (int))                                 \
    F(int, backend_dev_type, (Device *))                                    \
    F(const char *, backend_dev_name, (Device *))                           \
    F(void, backend_dev_memory, (Device *, size_t *, size_t *))             \
    F(bool, backend_dev_supports_op, (Device *, const Tensor *))            \
    F(Registry *, backend_dev_backend_reg, (Device *))                      \
    F(Slot *, backend_dev_init, (Device *, const char *))                   \
    F(void *, backend_reg_get_proc_address, (Registry *, const char *))     \
    F(void, backend_register, (Registry *))                                 \
    F(void, backend_unload, (Registry *))                                   \
    F(int, backend_graph_compute, (Slot *, Graph *))                        \
    F(void, backend_free, (Slot *))

#define DECLARE(result, name, parameters) result(*name) parameters;
typedef struct {
    GGML_FUNCTIONS(DECLARE)
    Device *cpu;
    Layout layout;
} Ggml;
#undef DECLARE

extern Ggml ggml;

// Fills `ggml` from the library that holds `caller`. Returns why that ggml cannot be served, or NULL.
const char *probe_ggml(void *caller);

static inline BufferFields *fields_of(Slot *buffer) {
    return (BufferFields *)(buffer + ggml.layout.buffer_slots);
}
