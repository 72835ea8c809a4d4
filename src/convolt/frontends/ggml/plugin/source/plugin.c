// The entry point that ggml calls, and the registry and device that it gets.
#include <string.h>

#include "backend.h"
#include "buffers.h"
#include "precedence.h"
#include "worker.h"

static Registry registry;
static Device device;

static const char *get_name(void *object) { return (void)object, "convolt"; }

static const char *get_description(Device *it) { return (void)it, "whole graphs, compiled by convolt"; }

// Buffers lie in main memory, and to ask about the GPU would mean waiting for the worker.
static void get_memory(Device *it, size_t *free, size_t *total) {
    (void)it;
    ggml.backend_dev_memory(ggml.cpu, free, total);
}

static int get_type(Device *it) { return (void)it, device_type(); }

static void get_props(Device *it, DeviceProperties *properties) {
    properties->name = get_name(it);
    properties->description = get_description(it);
    properties->type = get_type(it);
    get_memory(it, &properties->free, &properties->total);
}

static Slot *get_buffer_type(Device *it) { return (void)it, buffer_type; }

static bool supports_buft(Device *it, Slot *type) { return (void)it, type == buffer_type; }

static size_t get_device_count(Registry *it) { return it == &registry; }

static Device *get_device(Registry *it, size_t index) { return (void)it, (void)index, &device; }

static void *get_proc_address(Registry *it, const char *name) {
    (void)it;
    return strcmp(name, "ggml_backend_set_n_threads") ? NULL : (void *)set_thread_count;
}

// The oldest ggml would list a device again each time that it is given its registry.
static Registry *registry_again(void) {
    static Registry without_devices;
    without_devices = registry;
    return ggml.layout.has_2d_copies ? &registry : &without_devices;
}

static Registry *initialise(void *caller) {
    if (registry.api_version) return registry_again();
    announce_plugin();
    const char *problem = probe_ggml(caller);
    if (problem) {
        say_failure("cannot serve this program: %s", problem);
        return NULL;
    }
    pin_library(&registry);  // our thread and our handler of forks outlive an unload
    registry = (Registry){ggml.layout.api_version, get_name, get_device_count, get_device, get_proc_address, NULL};
    device = (Device){
        .get_name = get_name,
        .get_description = get_description,
        .get_memory = get_memory,
        .get_type = get_type,
        .get_props = get_props,
        .init_backend = init_backend,
        .get_buffer_type = get_buffer_type,
        .supports_op = supports_op,
        .supports_buft = supports_buft,
        .registry = &registry,
    };
    fill_buffer_type(&device);
    start_worker();
    return take_precedence(&registry) ? registry_again() : &registry;
}

EXPORTED Registry *ggml_backend_init(void) {
    lock(&conversation);
    Registry *result = initialise(__builtin_return_address(0));
    unlock(&conversation);
    return result;
}
