// The CPU as a device: its memory is the host's, and it keeps only the batch and scratch space.
#ifndef CPU_DEVICE_H
#define CPU_DEVICE_H

#include <stdio.h>
#include <sys/mman.h>

#ifdef _OPENMP
#include <omp.h>
static inline int cpu_threads(void) { return omp_get_max_threads(); }
static inline int cpu_thread(void) { return omp_get_thread_num(); }
#else
static inline int cpu_threads(void) { return 1; }
static inline int cpu_thread(void) { return 0; }
#endif

struct Device {
    Attention attention;
    Team team;
    Batch batch;
    float* scratch;
    int64_t scratch_floats;
    char name[96];
};

static inline void* device_alloc(size_t bytes) {
    const int64_t huge_page = 2 << 20;  // a matrix's column crosses a small page with every element or two
    int64_t alignment = bytes >= (size_t)huge_page ? huge_page : (int64_t)ALIGNMENT;
    size_t size = (size_t)round_up((int64_t)bytes, alignment);
    void* memory = aligned_alloc((size_t)alignment, size);
#ifdef MADV_HUGEPAGE
    if (memory && alignment == huge_page) (void)madvise(memory, size, MADV_HUGEPAGE);  // a hint: it may be refused
#endif
    return memory;
}

static inline void device_free(void* memory) { free(memory); }

static inline const char* device_problem(Config c) {
    (void)c;
    return NULL;
}

// Ours depends on the number of threads, so it grows on demand instead.
static inline size_t device_scratch_bytes(Config c, Plan plan) {
    (void)c, (void)plan;
    return 0;
}

static inline Device* device_open(Config c, Plan plan, char* scratch) {
    (void)c, (void)scratch;
    Device* device = (Device*)calloc(1, sizeof(Device));
    if (device && esm2_batch_create(&device->batch, plan.max_tokens)) {
        device->attention = plan.attention;
        device->team = plan.team;
        return device;
    }
    free(device);
    return NULL;
}

static inline void device_close(Device* device) {
    esm2_batch_free(&device->batch);
    device_free(device->scratch);
    free(device);
}

// Space for one operation. What it held before is gone.
static inline float* device_scratch(Device* device, int64_t floats) {
    if (floats > device->scratch_floats) {
        device_free(device->scratch);
        device->scratch = (float*)device_alloc(sizeof(float) * (size_t)floats);
        device->scratch_floats = floats;
    }
    if (!device->scratch) {
        (void)fputs("esm2: out of memory; use fewer threads or a smaller batch\n", stderr);
        exit(1);
    }
    return device->scratch;
}

static inline void device_wait(Device* device) { (void)device; }

static inline void device_zero(void* memory, size_t bytes, Device* device) {
    (void)device;
    memset(memory, 0, bytes);
}

static inline void copy_to_device(void* to, const void* from, size_t bytes, Device* device) {
    (void)device;
    memcpy(to, from, bytes);
}

static inline void copy_to_host(void* to, const void* from, size_t bytes, Device* device) {
    copy_to_device(to, from, bytes, device);
}

static inline void read_activations(real* to, const floatX* from, int64_t n, Device* device) {
    copy_to_host(to, from, sizeof(real) * (size_t)n, device);
}

static inline void batch_upload(Batch* to, const Batch* from, Device* device) {
    *to = device->batch;
    batch_copy(to, from);
}

#endif
