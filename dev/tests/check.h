// The C tests' harness. `program NAME` runs one TEST, and `program` runs them all.
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
    const char* name;
    void (*run)(void);
} tests[64];
static int num_tests;
static char context[1024];  // which case of a loop is running

#define TEST(test)                                              \
    static void test(void);                                     \
    __attribute__((constructor)) static void add_##test(void) { \
        tests[num_tests].name = #test;                          \
        tests[num_tests++].run = test;                          \
    }                                                           \
    static void test(void)

#define CONTEXT(...) (void)snprintf(context, sizeof context, __VA_ARGS__)

#define CHECK(condition)                                                               \
    do {                                                                               \
        if (!(condition)) {                                                            \
            printf("%s:%d: FAILED %s  %s\n", __FILE__, __LINE__, #condition, context); \
            exit(1);                                                                   \
        }                                                                              \
    } while (0)

#define CHECK_NEAR(actual, expected, tolerance) check_near(actual, expected, tolerance, #actual, __FILE__, __LINE__)

static inline void check_near(double actual, double expected, double tolerance, const char* what, const char* file,
                              int line) {
    if (fabs(actual - expected) <= tolerance) return;
    printf("%s:%d: FAILED %s is %.9g, not %.9g within %g  %s\n", file, line, what, actual, expected, tolerance,
           context);
    exit(1);
}

// Memory that lasts until the test ends.
static void** kept;
static size_t num_kept;

static inline void* keep(size_t bytes) {
    void** grown = (void**)realloc(kept, (num_kept + 1) * sizeof *kept);
    CHECK(grown);
    kept = grown;
    kept[num_kept] = calloc(bytes ? bytes : 1, 1);
    CHECK(kept[num_kept]);
    return kept[num_kept++];
}
#define ARRAY(type, count) ((type*)keep(sizeof(type) * (size_t)(count)))

int main(int argc, char** argv) {
    int ran = 0;
    for (int i = 0; i < num_tests; i++) {
        if (argc > 1 && strcmp(argv[1], tests[i].name) != 0) continue;
        context[0] = '\0';
        tests[i].run();
        while (num_kept > 0) free(kept[--num_kept]);
        printf("ok %s\n", tests[i].name);
        ran++;
    }
    return ran == 0;
}

#endif
