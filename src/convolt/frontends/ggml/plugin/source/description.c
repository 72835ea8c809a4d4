#include "description.h"

#include <stdlib.h>

#include "buffers.h"
#include "hash.h"

enum { NONE = -1, MAX_NEW_TENSORS_PER_NODE = 2 * MAX_SOURCES + 2, PREFETCH_DISTANCE = 8 };

static const char NO_MEMORY[] = "there is not enough memory to describe a graph";

// What the plugin keeps about a tensor, beside its record.
typedef struct {
    const Tensor *tensor;
    uint64_t fingerprint;
    int32_t readers;
    bool is_node, is_read_by_others;
} Entry;

static Region *shared;
static const char *names[NAME_SLOTS];  // ggml's own strings, by the slots that their copies have in `shared`
static Record *records;
static Entry *entries;
static int32_t *index_table, *node_indices, *leaf_indices;
static uint64_t *node_fingerprints;
static Tensor **nodes;
static size_t capacity, table_mask, tensor_count, node_count, leaf_count;
static Key structure;
static uint64_t described_at;  // `region_changes` when a whole graph was last described, else 0

static bool reserve(size_t tensors) {
    if (tensors <= capacity && !shared->is_inherited) return true;
    if (shared) free_region(shared, false);
    memset(names, 0, sizeof names);
    for (capacity = 256; capacity < tensors;) capacity *= 2;
    shared = new_region(NAME_SLOTS * NAME_BYTES + capacity * (sizeof(Record) + sizeof(int32_t)));
#define RENEW(array, length) (free(array), array = malloc((length) * sizeof *array))
    if (shared && RENEW(entries, capacity) && RENEW(index_table, 2 * capacity) && RENEW(node_indices, capacity) &&
        RENEW(leaf_indices, capacity) && RENEW(node_fingerprints, capacity) && RENEW(nodes, capacity)) {
        records = (Record *)(shared->bytes + NAME_SLOTS * NAME_BYTES);
        return true;
    }
    capacity = 0;
    return false;
}

static uint16_t slot_of_name(const char *name) {
    size_t slot = (uintptr_t)name % NAME_SLOTS;
    while (names[slot] && names[slot] != name) slot = (slot + 1) % NAME_SLOTS;
    if (!names[slot]) strncpy(shared->bytes + slot * NAME_BYTES, names[slot] = name, NAME_BYTES);
    return slot;
}

// Neighbouring tensors get neighbouring places, which keeps a large table's accesses in the cache.
static int32_t *place_of(const Tensor *tensor) {
    uintptr_t address = (uintptr_t)tensor;
    size_t place = (address >> 7) + scrambled(address >> 14);
    while (index_table[place &= table_mask] != NONE && entries[index_table[place]].tensor != tensor) place++;
    return &index_table[place];
}

// A tensor that is new starts as one that the graph only reads.
static int32_t index_of(const Tensor *tensor) {
    if (*place_of(tensor) != NONE) return *place_of(tensor);
    int32_t owner = tensor->owner ? index_of(tensor->owner) : NONE;
    int32_t index = *place_of(tensor) = tensor_count++;
    entries[index] = (Entry){.tensor = tensor};
    const Region *region = tensor->data ? region_of(tensor) : NULL;
    Record *record = &records[index];
    *record = (Record){
        .op = slot_of_name("NONE"),
        .type = slot_of_name(ggml.type_name(tensor->type)),
        .is_weight = is_weight(tensor),
        .owner = owner,
        .owner_offset = tensor->owner_offset,
        .region = region && !region->is_inherited ? region->id : 0,
        .offset = region ? tensor->data - region->bytes : 0,
        .nbytes = ggml.nbytes(tensor),
    };
    memset(record->sources, NONE, sizeof record->sources);
    memcpy(record->ne, tensor->ne, sizeof record->ne);
    memcpy(record->nb, tensor->nb, sizeof record->nb);
    return index;
}

// Sources come before their readers.
static void add_node(const Tensor *node) {
    int32_t sources[MAX_SOURCES];
    for (int i = 0; i < MAX_SOURCES; i++)
        sources[i] = node->sources[i] && node->sources[i] != node ? index_of(node->sources[i]) : NONE;
    int32_t index = index_of(node);
    for (int i = 0; i < MAX_SOURCES; i++) {
        if (sources[i] != NONE) entries[sources[i]].is_read_by_others = true;
        if (node->sources[i] == node) sources[i] = index;  // a cast is a copy into itself
        if (sources[i] != NONE) entries[sources[i]].readers++;
    }
    entries[index].is_node = true;
    records[index].op = slot_of_name(ggml.op_desc(node));
    memcpy(records[index].sources, sources, sizeof sources);
    memcpy(records[index].params, node->params, sizeof node->params);
    nodes[node_count] = (Tensor *)node;
    node_indices[node_count++] = index;
}

static bool is_computed(const Tensor *node) {
    return node->op != OP_NONE && (!ggml.layout.has_compute_flag || node->flags & FLAG_COMPUTE);
}

// How many readers a node has in the whole graph of which this is a slice.
static int32_t readers_in_whole(const Graph *graph, const Tensor *node) {
    if (graph->capacity || !graph->use_counts || !graph->table_size) return 0;
    size_t place = ((uintptr_t)node >> 4) % graph->table_size;
    for (size_t tries = graph->table_size; tries && graph->table_bits[place / 32] >> place % 32 & 1; tries--) {
        if (graph->table_keys[place] == node) return graph->use_counts[place];
        if (++place == graph->table_size) place = 0;
    }
    return 0;
}

// Covers the whole struct, with its addresses, and one more fact that lies outside it.
static inline uint64_t fingerprint_of(const Tensor *tensor, uint64_t fact) {
    Key hash = hash_of(tensor, sizeof *tensor);
    return (hash.low ^ hash.high) + fact;
}

static void begin(size_t tensors) {
    described_at = tensor_count = node_count = leaf_count = 0;
    for (table_mask = 63; table_mask + 1 < 2 * tensors;) table_mask = 2 * table_mask + 1;
    memset(index_table, NONE, (table_mask + 1) * sizeof *index_table);
}

static void finish(void) {
    records[node_indices[node_count - 1]].is_visible = true;
    memcpy(records + tensor_count, node_indices, node_count * sizeof *node_indices);
    structure = (Key){tensor_count, node_count};
    for (size_t i = 0; i < tensor_count; i++)
        structure = extended(structure, hash_of(&records[i], offsetof(Record, region)));
}

// Returns false if the graph may have more tensors than that.
static bool describe_within(const Graph *graph, size_t tensors) {
    begin(tensors);
    for (int32_t i = 0; i < graph->node_count; i++) {
        if (tensor_count + MAX_NEW_TENSORS_PER_NODE > tensors) return false;
        if (is_computed(graph->nodes[i])) add_node(graph->nodes[i]);
    }
    for (size_t i = 0; i < node_count; i++) {
        const Entry *entry = &entries[node_indices[i]];
        int32_t readers = readers_in_whole(graph, nodes[i]);
        node_fingerprints[i] = fingerprint_of(nodes[i], readers);
        records[node_indices[i]].is_visible =
            nodes[i]->flags & FLAG_OUTPUT || !entry->is_read_by_others || readers > entry->readers;
    }
    for (size_t i = 0; i < tensor_count; i++) {
        if (entries[i].is_node) continue;
        entries[i].fingerprint = fingerprint_of(entries[i].tensor, records[i].is_weight);
        leaf_indices[leaf_count++] = i;
    }
    if (node_count) finish();
    return true;
}

// Whether the description is of this very graph, which takes one pass over it and no table.
static bool is_described(const Graph *graph) {
    if (!described_at || described_at != region_changes) return false;
    size_t position = 0;
    for (int32_t i = 0; i < graph->node_count; i++) {
        if (i + PREFETCH_DISTANCE < graph->node_count)
            for (size_t line = 0; line <= sizeof(Tensor); line += 64)
                __builtin_prefetch((char *)graph->nodes[i + PREFETCH_DISTANCE] + line);
        const Tensor *node = graph->nodes[i];
        if (!is_computed(node)) continue;
        if (position == node_count || node != nodes[position] ||
            node_fingerprints[position++] != fingerprint_of(node, readers_in_whole(graph, node)))
            return false;
    }
    if (position != node_count) return false;
    // Backwards, as only an unchanged view shows that its owner still exists.
    for (size_t i = leaf_count; i--;) {
        const Entry *leaf = &entries[leaf_indices[i]];
        if (leaf->fingerprint != fingerprint_of(leaf->tensor, is_weight(leaf->tensor))) return false;
    }
    return true;
}

static Key with_weights(Key key) {
    for (size_t i = 0; i < leaf_count; i++) {
        const Record *leaf = &records[leaf_indices[i]];
        if (!leaf->is_weight || !leaf->region) continue;
        uint64_t writes = count_writes(region_of(entries[leaf_indices[i]].tensor), leaf->offset, leaf->nbytes);
        uint64_t version[4] = {leaf->region, leaf->offset, writes};
        key = extended(key, hash_of(version, sizeof version));
    }
    return key;
}

static const char *misplaced_tensor(void) {
    for (size_t i = 0; i < tensor_count; i++) {
        if (records[i].region || !records[i].nbytes) continue;
        const Region *region = region_of(entries[i].tensor);
        return region && region->is_inherited
                   ? "a forked process cannot compute with its parent's buffers; load the model after the fork"
                   : "a graph has a tensor that is not in one of convolt's buffers";
    }
    return NULL;
}

static Request request_for(Key key) {
    return (Request){.region = shared->id, .amount = tensor_count, .nodes = node_count, .key = key};
}

const char *describe_graph(const Graph *graph, Request *request) {
    if (!is_described(graph)) {
        described_at = 0;
        for (size_t tensors = 2 * ((size_t)graph->node_count + MAX_NEW_TENSORS_PER_NODE);; tensors *= 2) {
            if (!reserve(tensors)) return NO_MEMORY;
            if (describe_within(graph, tensors)) break;
        }
        const char *problem = misplaced_tensor();
        if (problem) return problem;
        described_at = region_changes;
    }
    *request = request_for(with_weights(structure));
    return NULL;
}

const char *describe_node(const Tensor *node, Request *request) {
    described_at = 0;
    if (!reserve(MAX_NEW_TENSORS_PER_NODE)) return NO_MEMORY;
    begin(MAX_NEW_TENSORS_PER_NODE);
    add_node(node);
    finish();
    *request = request_for(structure);
    return NULL;
}

Tensor **described_nodes(void) { return nodes; }

void spoil_results(void) {
    for (size_t i = 0; i < node_count; i++) {
        const Record *node = &records[node_indices[i]];
        bool is_ours = node->owner == NONE || entries[node->owner].is_node;  // and not a cache or a weight
        if (node->is_visible && is_ours && node->region)
            write_region(region_of(nodes[i]), nodes[i]->data, NULL, 0xff, node->nbytes);
    }
}
