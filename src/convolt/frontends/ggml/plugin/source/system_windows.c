#ifdef _WIN32
#include <windows.h>

#include <psapi.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <winioctl.h>

#include "system.h"

enum { LONG_PATH = 4096, MAX_MODULES = 1024, PIPE_BYTES = 1 << 16, EXIT_WAIT_MS = 1000 };

// Large arrays are static, as a frame over a page would need the compiler's runtime. Callers hold a lock.
static HANDLE requests, replies, side, worker_log, worker;

void lock(Lock *it) { AcquireSRWLockExclusive((SRWLOCK *)it); }
void unlock(Lock *it) { ReleaseSRWLockExclusive((SRWLOCK *)it); }
void lock_shared(Lock *it) { AcquireSRWLockShared((SRWLOCK *)it); }
void unlock_shared(Lock *it) { ReleaseSRWLockShared((SRWLOCK *)it); }

void *find_symbol(void *close_to, const char *name) {
    (void)close_to;  // a lookup in one library does not reach those that it imports
    static HMODULE modules[MAX_MODULES];
    DWORD bytes = 0;
    K32EnumProcessModules(GetCurrentProcess(), modules, sizeof modules, &bytes);
    for (size_t i = 0; i < bytes / sizeof *modules && i < MAX_MODULES; i++) {
        FARPROC symbol = GetProcAddress(modules[i], name);
        if (symbol) return (void *)symbol;
    }
    return NULL;
}

void pin_library(void *address) {
    HMODULE module;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, address, &module);
}

FILE *open_process_file(const char *folder_variable) {
    static wchar_t name[64], folder[LONG_PATH], path[LONG_PATH + 32];
    mbstowcs(name, folder_variable, ARRAYSIZE(name));
    DWORD length = GetEnvironmentVariableW(name, folder, LONG_PATH);
    if (!length || length >= LONG_PATH) return NULL;
    swprintf(path, ARRAYSIZE(path), L"%ls\\%lu.plugin", folder, GetCurrentProcessId());
    return _wfopen(path, L"a");
}

static HANDLE temporary_file(void) {
    wchar_t folder[MAX_PATH + 1], path[MAX_PATH + 1];
    if (!GetTempPathW(ARRAYSIZE(folder), folder) || !GetTempFileNameW(folder, L"cvt", 0, path))
        return INVALID_HANDLE_VALUE;
    return CreateFileW(path, GENERIC_READ | GENERIC_WRITE, 0, NULL, CREATE_ALWAYS,
                       FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE, NULL);
}

// A sparse file, as memory backed by the page file would all be charged at once. Windows then also takes
// idle weights out of main memory by itself. The worker opens the mapping by name, as only its user may.
char *map_shared(size_t size, uint64_t id, Handle *handle) {
    HANDLE file = temporary_file();
    if (file == INVALID_HANDLE_VALUE) return NULL;
    DeviceIoControl(file, FSCTL_SET_SPARSE, NULL, 0, NULL, 0, &(DWORD){0}, NULL);
    char name[64];
    snprintf(name, sizeof name, "convolt-%lu-%llu", GetCurrentProcessId(), (unsigned long long)id);
    HANDLE mapping = CreateFileMappingA(file, NULL, PAGE_READWRITE, size >> 32, (DWORD)size, name);
    bool is_ours = mapping && GetLastError() != ERROR_ALREADY_EXISTS;
    CloseHandle(file);
    char *memory = is_ours ? MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, size) : NULL;
    if (!memory && mapping) CloseHandle(mapping);
    *handle = (Handle)mapping;
    return memory;
}

void unmap_shared(char *memory, size_t size) { (void)size, UnmapViewOfFile(memory); }
void handle_was_sent(Handle handle) { (void)handle; }  // the name lasts only as long as the handle
void handle_is_unused(Handle handle) { CloseHandle((HANDLE)handle); }
void prepare_pages(char *memory, size_t size) { (void)memory, (void)size; }

// The worker inherits these handles alone: its three pipes, and then its log.
static bool create_worker(HANDLE inherited[4]) {
    static wchar_t python[LONG_PATH], script[LONG_PATH], command[2 * LONG_PATH + 128];
    GetEnvironmentVariableW(L"CONVOLT_GGML_PYTHON", python, LONG_PATH);
    GetEnvironmentVariableW(L"CONVOLT_GGML_WORKER", script, LONG_PATH);
    swprintf(command, ARRAYSIZE(command), L"\"%ls\" -P \"%ls\" %lu %lu %lu %lu", python, script,
             GetCurrentProcessId(), HandleToULong(inherited[0]), HandleToULong(inherited[1]),
             HandleToULong(inherited[2]));
    for (int i = 0; i < 4; i++) SetHandleInformation(inherited[i], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);

    SIZE_T size = 0;
    InitializeProcThreadAttributeList(NULL, 1, 0, &size);
    STARTUPINFOEXW startup = {
        .StartupInfo = {.cb = sizeof startup, .dwFlags = STARTF_USESTDHANDLES, .hStdOutput = worker_log,
                        .hStdError = worker_log},
        .lpAttributeList = malloc(size),
    };
    PROCESS_INFORMATION process;
    // Without the program's console, the worker gets no Ctrl-C.
    bool is_created = startup.lpAttributeList &&
                      InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0, &size) &&
                      UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST,
                                                inherited, 4 * sizeof(HANDLE), NULL, NULL) &&
                      CreateProcessW(python, command, NULL, NULL, TRUE, CREATE_NO_WINDOW | EXTENDED_STARTUPINFO_PRESENT,
                                     NULL, NULL, &startup.StartupInfo, &process);
    free(startup.lpAttributeList);
    if (!is_created) return false;
    CloseHandle(process.hThread);
    SetHandleInformation(worker_log, HANDLE_FLAG_INHERIT, 0);
    worker = process.hProcess;
    return true;
}

const char *spawn_worker(void) {
    HANDLE theirs[4] = {[3] = worker_log = temporary_file()};
    bool is_started = worker_log != INVALID_HANDLE_VALUE && CreatePipe(&theirs[0], &requests, NULL, PIPE_BYTES) &&
                      CreatePipe(&replies, &theirs[1], NULL, PIPE_BYTES) && CreatePipe(&theirs[2], &side, NULL, 0) &&
                      SetNamedPipeHandleState(side, &(DWORD){PIPE_NOWAIT}, NULL, NULL) && create_worker(theirs);
    static char problem[32];
    snprintf(problem, sizeof problem, "Windows error %lu", GetLastError());
    for (int i = 0; i < 3; i++)
        if (theirs[i]) CloseHandle(theirs[i]);
    return is_started ? NULL : problem;
}

bool send_bytes(const void *bytes, size_t size, Handle handle) {
    (void)handle;
    DWORD sent;
    return WriteFile(requests, bytes, size, &sent, NULL) && sent == size;
}

bool receive_bytes(void *bytes, size_t size) {
    for (DWORD done = 0, received; done < size; done += received)
        if (!ReadFile(replies, (char *)bytes + done, size - done, &received, NULL) || !received) return false;
    return true;
}

void nudge_worker(void) { WriteFile(side, "", 1, &(DWORD){0}, NULL); }

void read_last_words(char *text, size_t size) {
    DWORD status = 0, length = 0, room = size - 32;
    WaitForSingleObject(worker, EXIT_WAIT_MS);
    GetExitCodeProcess(worker, &status);
    DWORD end = GetFileSize(worker_log, NULL);
    SetFilePointer(worker_log, end > room ? end - room : 0, NULL, FILE_BEGIN);
    ReadFile(worker_log, text, room, &length, NULL);
    snprintf(text + length, size - length, "exit status %lu\n", status);
}
#endif
