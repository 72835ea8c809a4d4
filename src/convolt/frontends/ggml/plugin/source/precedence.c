#ifndef _WIN32
#define _GNU_SOURCE  // for dladdr
#endif
#include "precedence.h"

#include <stdlib.h>
#include <string.h>

#include "program.h"
#include "system.h"

enum { MAX_REGISTRIES = 32 };

static bool is_llama;

// llama.cpp spreads its text model over the GPUs, and takes integrated ones only if there is no other.
int device_type(void) { return is_llama ? DEVICE_INTEGRATED_GPU : DEVICE_GPU; }

// Where there is no other, the text model is told to stay where it would have been without the plugin.
static void keep_text_model_away(void) {
    if (getenv("LLAMA_ARG_DEVICE") || ggml.backend_dev_by_type(DEVICE_GPU)) return;
    char names[256] = "";
    for (size_t i = 0; i < ggml.backend_dev_count(); i++) {
        Device *device = ggml.backend_dev_get(i);
        if (ggml.backend_dev_type(device) != DEVICE_INTEGRATED_GPU) continue;
        size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s%s", length ? "," : "", ggml.backend_dev_name(device));
    }
    set_variable("LLAMA_ARG_DEVICE", *names ? names : "none");
}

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
    if (!is_llama) return go_first(ours);
    keep_text_model_away();
    return false;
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
