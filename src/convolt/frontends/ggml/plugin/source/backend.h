// ggml's backend: it hands graphs to the worker, and runs on the program's CPU backend what comes back.
#pragma once

#include "ggml_abi.h"

Slot *init_backend(Device *, const char *parameters);
void set_thread_count(Slot *backend, int count);
bool supports_op(Device *, const Tensor *);
