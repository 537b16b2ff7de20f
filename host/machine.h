// What a program needs to know of the machine that it was built for. gpu.h and self_check.h answer for a GPU.
#ifndef HOST_MACHINE_H
#define HOST_MACHINE_H

#include <unistd.h>

#include "../esm2.cuh"
#include "world.h"

// The arithmetic that a training step needs for this batch, at 2 operations a multiply-add. Each product of the
// forward pass has two in the backward pass. What is computed twice, or for rows of filling, does not count.
static inline double training_flops(Config c, const Batch* b) {
    double C = c.width, pairs = 0;
    for (int p = 0; p < b->proteins; p++) pairs += pow(b->offsets[p + 1] - b->offsets[p], 2);
    double block = b->T * (4 * C * C + 2 * C * c.ffn) + 2 * pairs * C, head = b->M * (C * C + C * (int)VOCAB);
    return 3 * 2 * (c.layers * block + head);
}

// A model's sizes, without its memory. End with esm2_free.
static inline void describe_model(Model* m, Config c, Plan plan) {
    if (!esm2_describe(m, c, plan)) DIE("out of memory");
}

static inline double model_bytes(Config c, Plan plan) {
    Model m;
    describe_model(&m, c, plan);
    double bytes = (double)m.memory.size;
    esm2_free(&m);
    return bytes;
}

#ifdef __CUDACC__
#include "gpu.h"
#include "self_check.h"
#else

#define PROGRAM(name) name
#define PHASE(name, work) ((void)(work))
enum { ON_GPU = 0, MOST_MICRO_BATCH_TOKENS = 2048 };  // larger batches fall out of the caches

static inline void machine_self_check(Model* m) { (void)m; }
static inline double machine_peak_flops(void) { return 0; }

// The system may promise memory that it does not have, and kill us when we touch it. So we ask how much there is.
#define MEMORY_OWNER "the machine has, for this process,"
static inline int machine_reserved_gib(int ranks) { return (void)ranks, 1; }
static inline double machine_total_memory(void) {
    return (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE) / world.local_ranks;
}
static inline double machine_free_memory(void) { return machine_total_memory(); }

// No two ranks of a machine may have the same, unless it is empty.
static inline Phrase machine_device_id(void) { return phrase("%s", ""); }
static inline Phrase machine_libraries(void) { return phrase("%s", ""); }
static inline void* machine_connect(void) { return WORLD_LINK; }
static inline void machine_disconnect(void* link) { (void)link; }
static inline const char* machine_link_problem(void* link) { return (void)link, (const char*)NULL; }

// Ranks that are not bound to cores of their own would each start a thread for every core.
static inline void machine_require(void) {
#ifdef _OPENMP
    int fair = (int)sysconf(_SC_NPROCESSORS_ONLN) / world.local_ranks;
    if (!getenv("OMP_NUM_THREADS") && omp_get_max_threads() > fair) omp_set_num_threads(fair > 1 ? fair : 1);
#endif
}

#endif
#endif
