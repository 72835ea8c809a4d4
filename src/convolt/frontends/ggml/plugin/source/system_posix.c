#ifndef _WIN32
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "system.h"

extern char **environ;

// The worker finds its ends of the two sockets at these numbers.
enum { WORKER_REQUESTS = 3, WORKER_SIDE = 4, FIRST_UNRESERVED = 5 };

static int requests = -1, side = -1, worker_log = -1;

void lock(Lock *it) { pthread_rwlock_wrlock(it); }
void unlock(Lock *it) { pthread_rwlock_unlock(it); }
void lock_shared(Lock *it) { pthread_rwlock_rdlock(it); }
void unlock_shared(Lock *it) { pthread_rwlock_unlock(it); }

static void *reopen_library(void *address, int flags) {
    Dl_info found;
    return address && dladdr(address, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD | flags) : NULL;
}

void *find_symbol(void *close_to, const char *name) {
    // Bindings for other languages open ggml locally, where the global scope does not reach.
    void *library = reopen_library(close_to, 0);
    void *symbol = library ? dlsym(library, name) : NULL;
    if (library) dlclose(library);
    return symbol ? symbol : dlsym(RTLD_DEFAULT, name);
}

void pin_library(void *address) { reopen_library(address, RTLD_NODELETE); }

FILE *open_process_file(const char *folder_variable) {
    char path[4096];
    const char *folder = getenv(folder_variable);
    if (!folder) return NULL;
    snprintf(path, sizeof path, "%s/%d.plugin", folder, (int)getpid());
    return fopen(path, "a");
}

// The same file under a number that is no standard stream's, and that the program's children do not get.
static int set_aside(int descriptor) {
    if (descriptor < 0) return -1;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, FIRST_UNRESERVED);
    close(descriptor);
    return moved;
}

static int anonymous_memory(uint64_t id) {
#ifdef __linux__
    (void)id;
    return syscall(SYS_memfd_create, "convolt", 1 /* MFD_CLOEXEC */);
#else
    char name[32];
    snprintf(name, sizeof name, "/convolt%x.%x", (unsigned)id, arc4random());
    int descriptor = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (descriptor >= 0) shm_unlink(name);
    return descriptor;
#endif
}

char *map_shared(size_t size, uint64_t id, Handle *handle) {
    int descriptor = anonymous_memory(id);
    if (descriptor < 0) return NULL;
    char *memory = MAP_FAILED;
    if (ftruncate(descriptor, size) == 0)
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) {
        close(descriptor);
        return NULL;
    }
#ifdef __linux__
    madvise(memory, size, MADV_DONTDUMP);  // a core dump would touch every page
#endif
    *handle = descriptor;
    return memory;
}

void unmap_shared(char *memory, size_t size) { munmap(memory, size); }
void handle_was_sent(Handle handle) { close(handle); }
void handle_is_unused(Handle handle) { (void)handle; }

void prepare_pages(char *memory, size_t size) {
#ifdef __linux__
    size_t into_page = (uintptr_t)memory % sysconf(_SC_PAGESIZE);
    madvise(memory - into_page, size + into_page, 23 /* MADV_POPULATE_WRITE, since Linux 5.14 */);
#else
    (void)memory, (void)size;
#endif
}

static bool connect_pair(int *ours, int *theirs) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return false;
    *ours = set_aside(ends[0]), *theirs = set_aside(ends[1]);
#ifdef SO_NOSIGPIPE
    setsockopt(*ours, SOL_SOCKET, SO_NOSIGPIPE, &(int){1}, sizeof(int));
#endif
    return *ours >= 0 && *theirs >= 0;
}

static int open_log(void) {
#ifdef __linux__
    return set_aside(anonymous_memory(0));
#else
    FILE *file = tmpfile();
    if (!file) return -1;
    int descriptor = set_aside(dup(fileno(file)));
    fclose(file);
    return descriptor;
#endif
}

// A pipe of the program's that stayed open in the worker would never reach its end. Returns spawn flags.
static short close_other_files(posix_spawn_file_actions_t *actions) {
#ifdef __APPLE__
    (void)actions;
    return POSIX_SPAWN_CLOEXEC_DEFAULT;
#else
    DIR *open_files = opendir("/proc/self/fd");
    for (struct dirent *entry; open_files && (entry = readdir(open_files));)
        if (atoi(entry->d_name) >= FIRST_UNRESERVED) posix_spawn_file_actions_addclose(actions, atoi(entry->d_name));
    if (open_files) closedir(open_files);
    return 0;
#endif
}

static int spawn_shell(int their_requests, int their_side) {
    // The shell returns at once, so the worker is not among the children that the program may wait for.
    static char *arguments[] = {
        "sh", "-c", "(\"$CONVOLT_GGML_PYTHON\" -P \"$CONVOLT_GGML_WORKER\" $PPID 3 4; echo \"exit status $?\") &", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, worker_log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, worker_log, STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&actions, their_requests, WORKER_REQUESTS);
    posix_spawn_file_actions_adddup2(&actions, their_side, WORKER_SIDE);

    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    // In a process group of its own, the worker gets none of the terminal's signals.
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | close_other_files(&actions));

    pid_t shell;
    int error = posix_spawn(&shell, "/bin/sh", &actions, &attributes, arguments, environ);
    while (!error && waitpid(shell, NULL, 0) < 0 && errno == EINTR) continue;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

const char *spawn_worker(void) {
    int their_requests = -1, their_side = -1;
    bool is_ready = connect_pair(&requests, &their_requests) && connect_pair(&side, &their_side) &&
                    (worker_log = open_log()) >= 0;
    int error = is_ready ? spawn_shell(their_requests, their_side) : errno;
    close(their_requests);
    close(their_side);
    return error ? strerror(error) : NULL;
}

void disown_worker(void) {
    close(requests);
    close(side);
    close(worker_log);
    requests = side = worker_log = -1;
}

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} OneDescriptor;

bool send_bytes(const void *bytes, size_t size, Handle handle) {
    struct iovec part = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    OneDescriptor control = {.bytes = {0}};
    if (handle != NO_HANDLE) {
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &(int){handle}, sizeof(int));
        message.msg_control = &control, message.msg_controllen = sizeof control;
    }
    while (part.iov_len) {
        ssize_t sent = sendmsg(requests, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) return false;
        part = (struct iovec){(char *)part.iov_base + sent, part.iov_len - sent};
        message.msg_control = NULL, message.msg_controllen = 0;
    }
    return true;
}

bool receive_bytes(void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t received = recv(requests, (char *)bytes + done, size - done, 0);
        if (received < 0 && errno == EINTR) continue;
        if (received <= 0) return false;
        done += received;
    }
    return true;
}

void nudge_worker(void) { send(side, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }

Handle receive_offer(void *bytes, size_t size) {
    OneDescriptor control;
    struct iovec part = {bytes, size};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(side, &message, MSG_WAITALL) != (ssize_t)size || !CMSG_FIRSTHDR(&message)) return NO_HANDLE;
    int descriptor;
    memcpy(&descriptor, CMSG_DATA(&control.header), sizeof descriptor);
    return set_aside(descriptor);
}

void read_last_words(char *text, size_t size) {
    off_t end = lseek(worker_log, 0, SEEK_END), room = size - 1;
    ssize_t length = pread(worker_log, text, room, end > room ? end - room : 0);
    text[length > 0 ? length : 0] = 0;
}
#endif
