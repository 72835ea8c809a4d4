#include "backend.h"

#include <stdlib.h>

#include "description.h"
#include "hash.h"
#include "program.h"
#include "worker.h"

enum { REMEMBERED_ANSWERS = 1 << 14 };

typedef struct {
    Slot words[1 + MAX_SLOTS + 2];  // what ggml sees: a guid, the table, the device and a context
    Slot *cpu;
    const Graph *graph;  // during a compute
} Backend;

static const char *get_name(Backend *backend) { return (void)backend, "convolt"; }

static void free_backend(Backend *backend) {
    ggml.backend_free(backend->cpu);
    free(backend);
}

static int run_on_host(void *context, int first, int count) {
    const Backend *backend = context;
    struct {
        Graph graph;
        uint64_t later_fields[8];
    } slice = {.graph = *backend->graph};
    slice.graph.capacity = slice.graph.leaf_count = 0;
    slice.graph.nodes = described_nodes() + first;
    slice.graph.node_count = count;
    return ggml.backend_graph_compute(backend->cpu, &slice.graph);
}

static int graph_compute(Backend *backend, const Graph *graph) {
    lock(&conversation);
    Request request;
    int status = STATUS_SUCCESS;
    const char *problem = describe_graph(graph, &request);
    if (problem) {
        say_failure("%s", problem);
        status = STATUS_FAILED;
    } else if (request.nodes) {
        request.kind = COMPUTE;
        backend->graph = graph;
        status = ask_worker(request, run_on_host, backend);
        if (status != STATUS_SUCCESS) spoil_results();
    }
    unlock(&conversation);
    return status;
}

Slot *init_backend(Device *device, const char *parameters) {
    static uint8_t guid[16] = {'c', 'o', 'n', 'v', 'o', 'l', 't', 0x9c, 0x41, 0xe7, 0x0b, 0x5d, 0xa2, 0x36, 0xf8, 0x73};
    Backend *backend = malloc(sizeof *backend);
    if (!backend) return NULL;
    *backend = (Backend){.words = {guid, get_name, free_backend}, .cpu = ggml.backend_dev_init(ggml.cpu, parameters)};
    if (!backend->cpu) return free(backend), NULL;
    Slot *table_end = backend->words + 1 + ggml.layout.backend_slots;
    table_end[-4] = graph_compute;
    table_end[0] = device;
    return backend->words;
}

void set_thread_count(Slot *backend, int count) {
    void (*set)(Slot *, int) = ggml.backend_reg_get_proc_address(ggml.cpu->registry, "ggml_backend_set_n_threads");
    if (set) set(((Backend *)backend)->cpu, count);
}

// After a failure the answer is yes, so that the program meets the failure in a compute, where it has a status.
static bool is_selected(const Tensor *node) {
    static struct {
        Key key;
        bool is_selected;
    } answers[REMEMBERED_ANSWERS];
    Request request;
    if (describe_node(node, &request)) return true;
    size_t slot = request.key.high % REMEMBERED_ANSWERS;
    if (!are_equal(answers[slot].key, request.key)) {
        request.kind = SUPPORTS;
        answers[slot].is_selected = ask_worker(request, NULL, NULL) != 0;
        answers[slot].key = request.key;
    }
    return answers[slot].is_selected;
}

// With fallback, a no would do harm: ggml's scheduler aborts if a write into one of our buffers is declined.
bool supports_op(Device *device, const Tensor *node) {
    (void)device;
    const char *fallback = getenv("CONVOLT_GGML_FALLBACK");
    if (!fallback || strcmp(fallback, "off")) return ggml.backend_dev_supports_op(ggml.cpu, node);
    if (node->op == OP_NONE) return true;
    lock(&conversation);
    bool answer = is_selected(node);
    unlock(&conversation);
    return answer;
}
