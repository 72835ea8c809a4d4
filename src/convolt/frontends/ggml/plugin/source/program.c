// Versions are told apart by their symbols, as ggml's version string has lagged behind its tables. Each
// conclusion is then checked against objects of ggml's own CPU backend.
#include "program.h"

#include <stdio.h>

#include "system.h"

Ggml ggml;

static const char *find_functions(void *caller) {
    if (!find_symbol(caller, "ggml_backend_buffer_init"))
        return "its ggml is linked statically; build it with BUILD_SHARED_LIBS=ON";
#define FIND(result, name, parameters)                                          \
    if (!(ggml.name = (result(*) parameters)find_symbol(caller, "ggml_" #name))) \
        return "its ggml is of an unknown version, without ggml_" #name;
    GGML_FUNCTIONS(FIND)
    return NULL;
}

static Layout layout_by_symbols(void *caller) {
    bool has_2d_copies = find_symbol(caller, "ggml_backend_tensor_set_2d");
    bool has_batched_copies = find_symbol(caller, "ggml_backend_tensor_set_n");
    bool has_batched_allocation = find_symbol(caller, "ggml_backend_buft_alloc_buffer_n");
    return (Layout){
        .api_version = ggml.backend_dev_backend_reg(ggml.cpu)->api_version,
        .buffer_type_slots = 6 + 2 * has_batched_allocation,
        .buffer_slots = 9 + 2 * has_2d_copies + 3 * has_batched_copies,
        .backend_slots = 14 + 2 * has_2d_copies,
        .has_2d_copies = has_2d_copies,
        .has_batched_allocation = has_batched_allocation,
        .has_compute_flag = find_symbol(caller, "ggml_build_forward_select"),
    };
}

static bool tensors_and_graphs_match(void) {
    Tensor tensor = {.ne = {2, 3, 1, 1}, .nb = {4, 16, 48, 48}}, *nodes[1];
    Graph graph = {.node_count = 7, .nodes = nodes};
    return ggml.get_name(&tensor) == (const char *)(&tensor + 1) && ggml.nbytes(&tensor) == 40 &&
           ggml.graph_n_nodes(&graph) == 7 && ggml.graph_nodes(&graph) == nodes;
}

static bool buffers_match(void) {
    _Alignas(64) char memory[64];
    Slot *buffer = ggml.backend_cpu_buffer_from_ptr(memory, sizeof memory);
    bool matches = fields_of(buffer)->context == memory && fields_of(buffer)->size == sizeof memory;
    ggml.backend_buffer_free(buffer);
    // The CPU's buffer type fills its last slot, `is_host`, and not the one before.
    Slot *end = ggml.backend_cpu_buffer_type() + ggml.layout.buffer_type_slots;
    return matches && end[-1] && !end[-2];
}

static bool backends_match(void) {
    Slot *backend = ggml.backend_dev_init(ggml.cpu, NULL);
    bool matches = backend && backend[1 + ggml.layout.backend_slots] == ggml.cpu;
    ggml.backend_free(backend);
    return matches && ggml.cpu->registry == ggml.backend_dev_backend_reg(ggml.cpu);
}

const char *probe_ggml(void *caller) {
    const char *problem = find_functions(caller);
    if (problem) return problem;
    if (!(ggml.cpu = ggml.backend_dev_by_type(DEVICE_CPU))) return "its ggml has loaded no CPU backend";
    ggml.layout = layout_by_symbols(caller);
    int version = ggml.layout.api_version;
    bool is_known = version == 2 || (version == 3 && ggml.layout.has_batched_allocation);
    if (is_known && tensors_and_graphs_match() && buffers_match() && backends_match()) return NULL;
    static char text[128];
    snprintf(text, sizeof text, "its ggml is of an unknown version (backend API %d); 0.9.1 to 1.0.0 are served",
             version);
    return text;
}
