// Sums stretches of a pass's vectors where they lie. A protein's mean is a few hundred times smaller than its vectors,
// and a GPU would spend longer on sending those to the host than on computing them.
#ifndef HOST_POOLING_H
#define HOST_POOLING_H

#include "../esm2.cuh"
#include "error.h"

typedef struct {
    int first, end;  // rows
} Stretch;

// On the device.
typedef struct {
    Stretch* stretches;  // (most)
    real* sums;          // (most, C)
} Pool;

ANYWHERE static inline real sum_of_stretch(const floatX* x, Stretch s, int64_t c, int64_t C) {
    real sum = 0;
    for (int64_t t = s.first; t < s.end; t++) sum += (real)x[t * C + c];
    return sum;
}

#ifdef __CUDACC__
// A thread owns one channel of one stretch, so a warp reads neighbours.
__global__ static void pool_kernel(Pool pool, const floatX* x, int64_t count, int64_t C) {
    int64_t i = thread_index();
    if (i < count * C) pool.sums[i] = sum_of_stretch(x, pool.stretches[i / C], i % C, C);
}

static inline void pool_forward(Pool pool, const floatX* x, int64_t count, int64_t C, Device* device) {
    LAUNCH(pool_kernel, blocks_for(count * C, 256), 256, device, pool, x, count, C);
}
#else
static inline void pool_forward(Pool pool, const floatX* x, int64_t count, int64_t C, Device* device) {
    (void)device;
#pragma omp parallel for
    for (int64_t i = 0; i < count * C; i++) pool.sums[i] = sum_of_stretch(x, pool.stretches[i / C], i % C, C);
}
#endif

static inline Pool pool_create(const Model* m, int most) {
    Pool pool = {(Stretch*)checked(device_alloc(sizeof(Stretch) * (size_t)most)),
                 (real*)checked(device_alloc(sizeof(real) * (size_t)most * (size_t)m->config.width))};
    return pool;
}

static inline void pool_free(Pool pool) { device_free(pool.stretches), device_free(pool.sums); }

// After esm2_encode. It does not wait.
static inline void pool_start(Pool pool, const Model* m, const Stretch* stretches, int count) {
    copy_to_device(pool.stretches, stretches, sizeof(Stretch) * (size_t)count, m->device);
    pool_forward(pool, m->encoded, count, m->config.width, m->device);
}

// (count, C)
static inline void pool_read(real* to, Pool pool, const Model* m, int count) {
    copy_to_host(to, pool.sums, sizeof(real) * (size_t)count * (size_t)m->config.width, m->device);
}

#endif
