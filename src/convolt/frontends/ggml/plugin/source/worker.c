#include "worker.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "regions.h"

Lock conversation = UNLOCKED;

static enum { NOT_STARTED, RUNNING, GONE } state;
static char why_gone[MAX_LINE];

static FILE *open_notes(void) { return open_process_file("CONVOLT_GGML_REPORTS"); }

void announce_plugin(void) {
    FILE *notes = open_notes();
    if (notes) fclose(notes);
}

static void write_line(bool is_failure, const char *format, va_list arguments) {
    static char last[MAX_LINE];
    char line[MAX_LINE];
    vsnprintf(line, sizeof line, format, arguments);
    if (!strcmp(line, last)) return;
    strcpy(last, line);
    fprintf(stderr, "convolt: %s\n", line);
    FILE *notes = is_failure ? open_notes() : NULL;
    if (!notes) return;
    fprintf(notes, "%s\n", line);
    fclose(notes);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(false, format, arguments);
    va_end(arguments);
}

void say_failure(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(true, format, arguments);
    va_end(arguments);
}

#ifndef _WIN32
// The child of a fork starts a worker of its own when it needs one.
static void after_fork(void) {
    disown_worker();
    disown_regions();
    conversation = (Lock)UNLOCKED;
    state = NOT_STARTED;
}
#endif

void start_worker(void) {
    if (state != NOT_STARTED) return;
    bool is_set_up = getenv("CONVOLT_GGML_PYTHON") && getenv("CONVOLT_GGML_WORKER");
    const char *problem = is_set_up ? spawn_worker() : "set all the variables that `convolt ggml --env` prints";
    state = problem ? GONE : RUNNING;
    if (problem) snprintf(why_gone, sizeof why_gone, "cannot start the worker: %s", problem);
#ifndef _WIN32
    static bool follows_forks;
    if (!follows_forks) follows_forks = !pthread_atfork(NULL, NULL, after_fork);
    if (!problem) accept_offers();
#endif
}

// Cuts the last line off the text, and returns it.
static const char *pop_line(char *text) {
    char *end = text + strlen(text);
    while (end > text && (unsigned char)end[-1] <= ' ') *--end = 0;
    char *start = strrchr(text, '\n');
    if (!start) return NULL;
    *start = 0;
    return start + 1;
}

static void lose_worker(void) {
    char words[MAX_LINE / 2] = "\n";
    read_last_words(words + 1, sizeof words - 1);
    const char *status = pop_line(words), *cause = pop_line(words);
    snprintf(why_gone, sizeof why_gone, "the worker ended (%s)%s%s", status ? status : "killed", cause ? ": " : "",
             cause ? cause : "");
    state = GONE;
}

void tell_worker(Request request, Handle handle) {
    start_worker();
    if (state == RUNNING && !send_bytes(&request, sizeof request, handle)) lose_worker();
}

static bool receive(void *bytes, size_t size) {
    if (state == RUNNING && !receive_bytes(bytes, size)) lose_worker();
    return state == RUNNING;
}

int ask_worker(Request request, int (*run_on_host)(void *, int, int), void *context) {
    tell_worker(request, NO_HANDLE);
    for (Reply reply; receive(&reply, sizeof reply);) {
        if (reply.kind == RUN_ON_HOST) {
            bool has_failed = run_on_host(context, reply.first, reply.amount) != STATUS_SUCCESS;
            tell_worker((Request){.kind = HOST_DONE, .amount = has_failed}, NO_HANDLE);
            continue;
        }
        char line[MAX_LINE];
        if (reply.amount && receive(line, reply.amount))
            (reply.kind == SAY ? say : say_failure)("%.*s", (int)reply.amount, line);
        if (reply.kind == DONE) return reply.first;
    }
    say_failure("%s", why_gone);
    return STATUS_FAILED;
}
