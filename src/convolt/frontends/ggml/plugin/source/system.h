// What the plugin needs from the operating system: system_posix.c or system_windows.c.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
typedef struct {
    void *state;
} Lock;
#define UNLOCKED {0}
#else
#include <pthread.h>
#define EXPORTED __attribute__((visibility("default")))
typedef pthread_rwlock_t Lock;
#define UNLOCKED PTHREAD_RWLOCK_INITIALIZER
#endif

void lock(Lock *);
void unlock(Lock *);
void lock_shared(Lock *);
void unlock_shared(Lock *);

// Looks in the library that holds `close_to`, if that is not NULL, and then in the whole program.
void *find_symbol(void *close_to, const char *name);
// Keeps the library that holds this address loaded, whoever closes it.
void pin_library(void *address);
// Opens the file `PID.plugin` to append to it, in the folder that this variable names.
FILE *open_process_file(const char *folder_variable);

// A file descriptor or a Windows handle.
typedef intptr_t Handle;
enum { NO_HANDLE = -1 };

// Zeroed memory that the worker can map too, and whose pages exist only once they are touched.
char *map_shared(size_t size, uint64_t id, Handle *handle);
void unmap_shared(char *memory, size_t size);
// Ends the plugin's need of the handle once the worker has been sent it.
void handle_was_sent(Handle);
void handle_is_unused(Handle);
// A hint that these bytes are about to be written for the first time.
void prepare_pages(char *memory, size_t size);

// Starts the worker without waiting for it. Returns why it could not, or NULL.
const char *spawn_worker(void);
// These two return false once the worker is gone. A handle may travel with a message.
bool send_bytes(const void *bytes, size_t size, Handle);
bool receive_bytes(void *bytes, size_t size);
// Tells the worker that new pages have been written. It never waits, and needs no lock.
void nudge_worker(void);
// The end of what a worker that is gone wrote to its stderr, and then a line with its exit status.
void read_last_words(char *text, size_t size);

#ifndef _WIN32
// Waits for the worker's next offer of a file. Returns NO_HANDLE once the worker is gone.
Handle receive_offer(void *bytes, size_t size);
// In the child of a fork: lets go of the parent's worker.
void disown_worker(void);
#endif
