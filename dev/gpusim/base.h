// Settings, failure, and threads.
#pragma once

#include <ctype.h>
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// PTX's own names for its types.
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define PRINTF(at) __attribute__((format(printf, at, (at) + 1)))
#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { EXIT_FINDING = 70, MAX_THREADS = 64 };

// dev/gpusim/run passes these in the environment.
static struct {
    int arch, devices, driver, threads, rank;
    u64 seed, memory;
    const char* counters;
    bool ignore_races, ignore_unwritten;
} settings;

static u64 setting(const char* name, u64 otherwise) {
    const char* text = getenv(name);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

__attribute__((constructor)) static void read_settings(void) {
    cpu_set_t cores;
    u64 available = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    available /= MAX(1, setting("OMPI_COMM_WORLD_LOCAL_SIZE", 1));
    settings.rank = (int)setting("OMPI_COMM_WORLD_RANK", 0);
    settings.threads = (int)MAX(1, MIN(setting("GPUSIM_THREADS", available), MAX_THREADS));
    settings.arch = (int)setting("GPUSIM_ARCH", 90);
    settings.devices = (int)setting("GPUSIM_DEVICES", 1);
    settings.driver = (int)setting("GPUSIM_DRIVER", -1);
    settings.seed = setting("GPUSIM_SEED", 0);
    settings.memory = setting("GPUSIM_MEMORY", 80ULL << 30);
    settings.ignore_races = setting("GPUSIM_IGNORE_RACES", 0);
    settings.ignore_unwritten = setting("GPUSIM_IGNORE_UNWRITTEN", 0);
    const char* counters = getenv("GPUSIM_COUNTERS");
    settings.counters = counters && *counters ? counters : NULL;
}

// ---- Failure

static void vsay(const char* format, va_list arguments) {
    char text[8192];
    (void)vsnprintf(text, sizeof text, format, arguments);
    (void)fprintf(stderr, "gpusim: %s\n", text);
}

PRINTF(1) static void say(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsay(format, arguments);
    va_end(arguments);
}

// Leaves by _exit, since the program's exit handlers would call back into the runtime.
PRINTF(1) _Noreturn static void fail(const char* format, ...) {
    (void)fflush(stdout);
    va_list arguments;
    va_start(arguments, format);
    vsay(format, arguments);
    va_end(arguments);
    _exit(EXIT_FINDING);
}

// The Makefile points here every call of NVIDIA's libraries that these headers do not define.
_Noreturn void missing_call(const char* name) { fail("%s is not implemented", name); }

// ---- Small tools

typedef struct {
    char text[256];
} Phrase;  // a string that a function can return

PRINTF(1) static Phrase phrase(const char* format, ...) {
    Phrase result;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

static void* checked(void* pointer) {
    if (!pointer) fail("the host is out of memory");
    return pointer;
}

static u64 round_up(u64 n, u64 multiple) { return (n + multiple - 1) / multiple * multiple; }

// Aligned for any vector.
static void* zeroed(size_t bytes) { return memset(checked(aligned_alloc(64, round_up(bytes + 1, 64))), 0, bytes); }

static void* duplicate(const void* data, size_t bytes) { return memcpy(checked(malloc(bytes + 1)), data, bytes); }

// Doubles the array whenever its length reaches a power of two, and clears the place after its end.
static void* grown(void* array, size_t length, size_t item_bytes) {
    if (!(length & (length - 1))) array = checked(realloc(array, MAX(2 * length, 1) * item_bytes));
    memset((char*)array + length * item_bytes, 0, item_bytes);
    return array;
}

// Gives a pointer to a new, zeroed item.
#define APPEND(array, length) ((array) = grown(array, length, sizeof *(array)), &(array)[(length)++])

static void* as_pointer(u64 address) { return (void*)address; }  // NOLINT(performance-no-int-to-ptr)

static u64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

// SplitMix64.
static u64 next_random(u64* state) {
    u64 z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// Runs `work` on several threads at once, this one among them. The work shares itself out.
static void in_parallel(void* (*work)(void*), void* argument, u64 most_threads) {
    pthread_t threads[MAX_THREADS];
    int started = 0, others = (int)MIN(most_threads, (u64)settings.threads) - 1;
    while (started < others && !pthread_create(&threads[started], NULL, work, argument)) started++;
    work(argument);
    while (started) pthread_join(threads[--started], NULL);
}
