// How programs report trouble: one line on stderr that says what, where and what to do.
//
// Readers and writers fill in an Error and return false, so that the caller can fall back or clean up first.
#ifndef HOST_ERROR_H
#define HOST_ERROR_H

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, EXIT_RESUMABLE = 75 };

static const char* program_name = "esm2";
static int program_rank;  // among several processes, only the first speaks

static inline void program_start(const char* name) {
    program_name = name;
    (void)signal(SIGXFSZ, SIG_IGN);  // a limit on file size should fail a write like a full disk, not kill us
}

typedef struct {
    bool set;
    bool may_pass;  // the system would not let us read: permissions, or a network that is down
    char message[2048];
} Error;

#define NO_ERROR \
    { false, false, "" }

static inline void error_format(Error* error, const char* format, va_list arguments) {
    if (error->set) return;  // the first is the cause, and the rest follow from it
    error->set = true;
    (void)vsnprintf(error->message, sizeof error->message, format, arguments);
    for (char* c = error->message; *c; c++) {
        if ((unsigned char)*c < ' ') *c = '?';  // messages quote input, which must not break the line
    }
}

PRINTF_LIKE(2) static inline void error_set(Error* error, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    error_format(error, format, arguments);
    va_end(arguments);
}

// For `return FAIL(error, ...)`.
#define FAIL(error, ...) (error_set(error, __VA_ARGS__), false)

static inline void print_message(const char* format, va_list arguments) {
    Error line = NO_ERROR;
    error_format(&line, format, arguments);
    if (program_rank == 0) (void)fprintf(stderr, "%s: %s\n", program_name, line.message);
    if (program_rank > 0) (void)fprintf(stderr, "%s: rank %d: %s\n", program_name, program_rank, line.message);
}

PRINTF_LIKE(1) static inline void note(const char* format, ...) {
    if (program_rank > 0) return;
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
}

// Most errors strike all ranks alike. So the others give the first a moment to say it, and the launcher to end them.
__attribute__((noreturn)) PRINTF_LIKE(2) static inline void die_with(int status, const char* format, ...) {
    if (program_rank > 0) {
        (void)signal(SIGTERM, SIG_DFL);
        for (unsigned left = 4; left > 0;) left = sleep(left);
    }
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    exit(status);
}

#define DIE(...) die_with(EXIT_FAILED, __VA_ARGS__)
#define DIE_USAGE(...) die_with(EXIT_USAGE, __VA_ARGS__)

static inline void die_on(const Error* error) {
    if (error->set) DIE("%s", error->message);
}

// Results go to stdout, and a result that did not arrive is a failure.
static inline void finish_stdout(void) {
    if (fflush(stdout) != 0 || ferror(stdout)) DIE("cannot write to standard output; is the disk full?");
}

static inline void* checked(void* memory) {
    if (!memory) DIE("out of memory");
    return memory;
}

// Zeroed. Asking calloc for nothing may give NULL, so an empty array takes one item.
#define NEW(type, count) ((type*)checked(calloc((count) > 0 ? (size_t)(count) : 1, sizeof(type))))

// Makes room for at least `count` items in a growing array.
#define RESERVE(type, array, capacity, count)                                            \
    do {                                                                                 \
        if ((count) > (capacity)) {                                                      \
            (capacity) = (count) + (count) / 2 + 16;                                     \
            (array) = (type*)checked(realloc(array, sizeof(type) * (size_t)(capacity))); \
        }                                                                                \
    } while (0)

#endif
