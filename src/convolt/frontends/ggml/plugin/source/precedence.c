#ifndef _WIN32
#define _GNU_SOURCE  // for dladdr
#endif
#include "precedence.h"

#include "program.h"
#include "system.h"

enum { MAX_REGISTRIES = 32 };

static bool is_llama;

// llama.cpp gives its text model to GPUs, to integrated ones if there is no other, and in part to accelerators.
// It passes over a kind that it does not know, but still takes that device by name, as for its vision tower.
int device_type(void) { return is_llama ? DEVICE_OF_NO_KNOWN_KIND : DEVICE_GPU; }

static Registry *first_gpu_registry(void) {
    Device *gpu = ggml.backend_dev_by_type(DEVICE_GPU);
    if (!gpu) gpu = ggml.backend_dev_by_type(DEVICE_INTEGRATED_GPU);
    return gpu ? gpu->registry : NULL;
}

// The other programs take the first GPU. Theirs go behind ours, where they can still be asked for by name.
static bool go_first(Registry *ours) {
    Registry *others[MAX_REGISTRIES];
    size_t count = 0;
    for (; count < MAX_REGISTRIES && (others[count] = first_gpu_registry()); count++) {
        pin_library(others[count]->get_name);
        ggml.backend_unload(others[count]);
    }
    if (count) ggml.backend_register(ours);
    for (size_t i = 0; i < count; i++) ggml.backend_register(others[i]);
    return count;
}

bool take_precedence(Registry *ours) {
    is_llama = find_symbol(NULL, "llama_model_default_params");
    return !is_llama && go_first(ours);
}

#ifndef _WIN32
#include <dlfcn.h>

// stable-diffusion.cpp looks for no plugin if its CPU backend is linked in, so the plugin is also preloaded.
__attribute__((constructor)) static void load_into_stable_diffusion(void) {
    if (!dlsym(RTLD_DEFAULT, "new_sd_ctx")) return;
    Registry *(*registry_named)(const char *) = dlsym(RTLD_DEFAULT, "ggml_backend_reg_by_name");
    Registry *(*load)(const char *) = dlsym(RTLD_DEFAULT, "ggml_backend_load");
    Dl_info plugin;
    if (registry_named && load && registry_named("CPU") && dladdr(&is_llama, &plugin)) load(plugin.dli_fname);
}
#endif
