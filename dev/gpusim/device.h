// The runtime API: errors, and the device with its limits.
#pragma once

#include <cuda_runtime_api.h>

#include "launch.h"
#include "streams.h"

// ---- What every call does first

static pthread_mutex_t api_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Thread_local cudaError_t last_error;
static _Thread_local int current_device;
static bool unseen_launch_error;
static pid_t owner;  // the process that uses the device

static cudaError_t refuse(cudaError_t error) { return last_error = error; }

// At the program's exit: runs what is still queued, and writes the log.
static void finish(void) {
    if (getpid() != owner || pthread_mutex_trylock(&api_lock)) return;
    require_all();
    run_required();
    if (settings.counters) write_log();
    if (unseen_launch_error) fail("a launch failed, and the program never asked: see cudaGetLastError");
    pthread_mutex_unlock(&api_lock);
}

static int driver_version(void) { return settings.driver < 0 ? CUDART_VERSION : settings.driver; }

// The machine's number for a device that the program sees, or -1. CUDA_VISIBLE_DEVICES ends at its first bad entry.
static int physical_device(int device) {
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return device >= 0 && device < settings.devices ? device : -1;
    for (char* end; isdigit(*list); list = end + (*end == ',')) {
        long number = strtol(list, &end, 10);
        if (number >= settings.devices) break;
        if (device-- == 0) return (int)number;
    }
    return -1;
}

static bool is_device(int device) { return physical_device(device) >= 0; }

static cudaError_t enter(void) {
    pthread_mutex_lock(&api_lock);
    if (!owner) {
        owner = getpid();
        int version = CUDART_VERSION;
        cudaError_t (*real_version)(int*) = dlsym(RTLD_NEXT, "cudaRuntimeGetVersion");
        if (real_version && !real_version(&version) && version / 1000 != CUDART_VERSION / 1000)
            fail("the program uses CUDA %d, and the simulator was built for CUDA %d; set CUDA_HOME", version / 1000,
                 CUDART_VERSION / 1000);
        if (atexit(finish)) checked(NULL);
    }
    if (driver_version() / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    return is_device(0) ? cudaSuccess : cudaErrorNoDevice;
}

static void unlock_api(const cudaError_t* unused) {
    (void)unused;
    pthread_mutex_unlock(&api_lock);
}

// Holds the lock until the function returns.
#define LOCK() __attribute__((cleanup(unlock_api))) const cudaError_t start_error = enter()
#define ENTER() \
    LOCK();     \
    if (start_error) return refuse(start_error)
#define API EXPORT cudaError_t

API cudaPeekAtLastError(void) {
    if (last_error) unseen_launch_error = false;
    return last_error;
}

API cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

// ---- The device

// Those of a V100, T4, A100, A10, L40S, H100, B200 and RTX 5090.
typedef struct {
    int arch, multiprocessors, threads_per_sm, blocks_per_sm, kib_per_sm, kib_per_block;
} Limits;
static const Limits LIMITS[] = {
    {70, 80, 2048, 32, 96, 96},     {75, 40, 1024, 16, 64, 64},    {80, 108, 2048, 32, 164, 163},
    {86, 72, 1536, 16, 100, 99},    {89, 142, 1536, 24, 100, 99},  {90, 132, 2048, 32, 228, 227},
    {100, 148, 2048, 32, 228, 227}, {120, 170, 1536, 24, 100, 99},
};

static const Limits* limits(void) {
    for (int i = 0; i < COUNT(LIMITS); i++)
        if (LIMITS[i].arch == settings.arch) return &LIMITS[i];
    fail("sm_%d is not an architecture that the simulator knows", settings.arch);
}

static struct cudaDeviceProp properties(int device) {
    const Limits* a = limits();
    struct cudaDeviceProp p = {
        .totalGlobalMem = settings.memory,
        .major = a->arch / 10,
        .minor = a->arch % 10,
        .multiProcessorCount = a->multiprocessors,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .maxThreadsPerMultiProcessor = a->threads_per_sm,
        .maxBlocksPerMultiProcessor = a->blocks_per_sm,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48UL * 1024,
        .sharedMemPerBlockOptin = a->kib_per_block * 1024UL,
        .sharedMemPerMultiprocessor = a->kib_per_sm * 1024UL,
        .reservedSharedMemPerBlock = (a->kib_per_sm - a->kib_per_block) * 1024UL,
        .totalConstMem = 65536,
        .l2CacheSize = 50 << 20,
        .memoryBusWidth = 5120,
        .pciBusID = physical_device(device) + 1,
        .asyncEngineCount = 2,
        .concurrentKernels = 1,
        .unifiedAddressing = 1,
        .canMapHostMemory = 1,
        .managedMemory = 1,
        .concurrentManagedAccess = 1,
        .cooperativeLaunch = 1,
    };
    (void)snprintf(p.name, sizeof p.name, "gpusim sm_%d", a->arch);
    (void)snprintf(p.uuid.bytes, sizeof p.uuid.bytes, "gpusim %u", (u16)p.pciBusID);
    return p;
}

API cudaGetDeviceProperties(struct cudaDeviceProp* prop, int device) {
    ENTER();
    if (!is_device(device)) return refuse(cudaErrorInvalidDevice);
    *prop = properties(device);
    return cudaSuccess;
}

API cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attr, int device) {
    ENTER();
    if (!is_device(device)) return refuse(cudaErrorInvalidDevice);
    struct cudaDeviceProp p = properties(device);
    const s64 answers[][2] = {
        {cudaDevAttrComputeCapabilityMajor, p.major},
        {cudaDevAttrComputeCapabilityMinor, p.minor},
        {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
        {cudaDevAttrWarpSize, p.warpSize},
        {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
        {cudaDevAttrMaxBlockDimX, p.maxThreadsDim[0]},
        {cudaDevAttrMaxBlockDimY, p.maxThreadsDim[1]},
        {cudaDevAttrMaxBlockDimZ, p.maxThreadsDim[2]},
        {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
        {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
        {cudaDevAttrMaxGridDimZ, p.maxGridSize[2]},
        {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
        {cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor},
        {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
        {cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor},
        {cudaDevAttrMaxSharedMemoryPerBlock, (s64)p.sharedMemPerBlock},
        {cudaDevAttrMaxSharedMemoryPerBlockOptin, (s64)p.sharedMemPerBlockOptin},
        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, (s64)p.sharedMemPerMultiprocessor},
        {cudaDevAttrReservedSharedMemoryPerBlock, (s64)p.reservedSharedMemPerBlock},
        {cudaDevAttrTotalConstantMemory, (s64)p.totalConstMem},
        {cudaDevAttrL2CacheSize, p.l2CacheSize},
        {cudaDevAttrGlobalMemoryBusWidth, p.memoryBusWidth},
        {cudaDevAttrClockRate, 1980000},
        {cudaDevAttrMemoryClockRate, 2619000},
        {cudaDevAttrComputeMode, cudaComputeModeDefault},
        {cudaDevAttrPciBusId, p.pciBusID},
        {cudaDevAttrAsyncEngineCount, p.asyncEngineCount},
        {cudaDevAttrConcurrentKernels, p.concurrentKernels},
        {cudaDevAttrUnifiedAddressing, p.unifiedAddressing},
        {cudaDevAttrCanMapHostMemory, p.canMapHostMemory},
        {cudaDevAttrManagedMemory, p.managedMemory},
        {cudaDevAttrConcurrentManagedAccess, p.concurrentManagedAccess},
        {cudaDevAttrCooperativeLaunch, p.cooperativeLaunch},
    };
    for (int i = 0; i < COUNT(answers); i++) {
        if (answers[i][0] != attr) continue;
        *value = (int)answers[i][1];
        return cudaSuccess;
    }
    fail("cudaDeviceGetAttribute is not implemented for attribute %d", attr);
}

API cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
    ENTER();
    if (!is_device(device)) return refuse(cudaErrorInvalidDevice);
    (void)snprintf(pciBusId, len, "0000:%02X:00.0", properties(device).pciBusID);
    return cudaSuccess;
}

API cudaDriverGetVersion(int* driverVersion) {
    *driverVersion = driver_version();
    return cudaSuccess;
}

API cudaRuntimeGetVersion(int* runtimeVersion) {
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}

API cudaGetDeviceCount(int* count) {
    *count = 0;
    ENTER();
    while (is_device(*count)) ++*count;
    return cudaSuccess;
}

API cudaGetDevice(int* device) {
    ENTER();
    *device = current_device;
    return cudaSuccess;
}

// The devices are one device under several numbers: they share their memory and their streams.
API cudaSetDevice(int device) {
    ENTER();
    if (!is_device(device)) return refuse(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

API cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER();
    *total = settings.memory;
    *free = settings.memory - arena.device_bytes;
    return cudaSuccess;
}

API cudaDeviceSynchronize(void) {
    ENTER();
    log_event("\"type\": \"wait\"");
    require_all();
    wait_for_required();
    return cudaSuccess;
}

API cudaDeviceReset(void) { return cudaDeviceSynchronize(); }

// ---- Calls that only tune the hardware

#define IGNORED(name, ...)  \
    API name(__VA_ARGS__) { \
        ENTER();            \
        return cudaSuccess; \
    }
IGNORED(cudaSetDeviceFlags, UNUSED unsigned flags)
IGNORED(cudaDeviceSetLimit, UNUSED enum cudaLimit limit, UNUSED size_t value)
IGNORED(cudaDeviceSetCacheConfig, UNUSED enum cudaFuncCache cacheConfig)
IGNORED(cudaFuncSetCacheConfig, UNUSED const void* func, UNUSED enum cudaFuncCache cacheConfig)
IGNORED(cudaProfilerStart, void)
IGNORED(cudaProfilerStop, void)
#if CUDART_VERSION >= 13000
IGNORED(cudaMemPrefetchAsync, UNUSED const void* devPtr, UNUSED size_t count, UNUSED struct cudaMemLocation location,
        UNUSED unsigned flags, UNUSED cudaStream_t stream)
#else
IGNORED(cudaMemPrefetchAsync, UNUSED const void* devPtr, UNUSED size_t count, UNUSED int dstDevice,
        UNUSED cudaStream_t stream)
#endif
