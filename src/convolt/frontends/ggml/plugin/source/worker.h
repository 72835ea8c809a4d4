// The conversation with this process's worker.
#pragma once

#include "protocol.h"
#include "system.h"

// Held for a whole request and its replies. It also guards the list of regions, and the one description.
extern Lock conversation;

// Writes one line for the user, unless it is the same as the last.
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Says why something failed, and leaves that for the report of `convolt ggml` too.
void say_failure(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Lets `convolt ggml` know that this process has loaded the plugin.
void announce_plugin(void);

// The rest need `conversation`.
void start_worker(void);
void tell_worker(Request, Handle);
// Returns the worker's answer, or STATUS_FAILED if it is gone. `run_on_host` returns ggml's status.
int ask_worker(Request, int (*run_on_host)(void *context, int first, int count), void *context);
