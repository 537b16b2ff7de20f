// machine.h for a GPU: whether it can run this program, its memory, its peak, its link to the others, and
// ranges for a profiler.
#ifndef HOST_GPU_H
#define HOST_GPU_H

#include <nvtx3/nvToolsExt.h>

#define PROGRAM(name) name "cu"
enum { ON_GPU = 1, MOST_MICRO_BATCH_TOKENS = 65536 };

static inline void require_driver_and_card(void) {
    const char* or_cpu = "or use the CPU build, without the cu in its name";
    int driver = 0, count = 0;
    (void)cudaDriverGetVersion(&driver);  // it stays 0 without one
    cudaError_t status = cudaGetDeviceCount(&count);
    if (driver == 0) DIE("found no NVIDIA driver; run on a GPU node (in Docker, with --gpus all), %s", or_cpu);
    if (status == cudaErrorInsufficientDriver) {
        DIE("the driver supports CUDA %d.%d, but this was built with CUDA %d; update the driver, or build with an "
            "older toolkit (make NVCC=...)",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
        DIE("found no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, ask the scheduler for one, %s", or_cpu);
    }
    if (status != cudaSuccess) DIE("CUDA does not start: %s; check nvidia-smi, %s", cudaGetErrorString(status), or_cpu);
}

// A scheduler shows a rank either all of the node's GPUs, or only its own.
static inline void choose_card(void) {
    int count;
    GPU(cudaGetDeviceCount(&count));
    if (count > 1 && world.local_ranks > count) {
        DIE("%d ranks were started on %s, which has %d GPUs; start one for each GPU (mpirun -N %d)", world.local_ranks,
            world.host.s, count, count);
    }
    cudaError_t status = cudaSetDevice(count > 1 ? world.local_rank : 0);
    if (status != cudaSuccess)
        DIE("cannot use the GPU: %s; see nvidia-smi, or choose another with CUDA_VISIBLE_DEVICES",
            cudaGetErrorString(status));
    if (count == 1 && world.local_ranks > 1) {
        note("warning: each rank sees only one GPU, so NCCL may not find NVLink; with srun, give --gpus-per-node and "
             "--gpu-bind=none");
    }
}

// Exits with one line and the remedy, unless there is a GPU that can run our kernels.
static inline void machine_require(void) {
    require_driver_and_card();
    choose_card();
    cudaDeviceProp card = current_card();
    int sm = 10 * card.major + card.minor;
    if (sm < 75)
        DIE("%s is sm_%d, and the oldest that works is sm_75; use a newer GPU, or the CPU build", card.name, sm);
    if (sm < 80 && BF16) {
        DIE("%s is sm_%d and has no bf16; build with make PRECISION=FP32", card.name, sm);
    }
    cudaFuncAttributes kernel;
    cudaError_t status = cudaFuncGetAttributes(&kernel, total_kernel);  // the first call that occupies the card
    if (status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable) {
        DIE("%s is taken: %s; see nvidia-smi, or choose another with CUDA_VISIBLE_DEVICES", card.name,
            cudaGetErrorString(status));
    }
    if (status != cudaSuccess) {
        DIE("%s cannot run this build: %s; build with make GPU_ARCH=%d", card.name, cudaGetErrorString(status), sm);
    }
}

// Of the total, for CUDA itself, cuBLASLt's kernels and NCCL's buffers.
static inline int machine_reserved_gib(int ranks) { return ranks > 1 ? 6 : 3; }

// CUDA loads a kernel when it is first used, cuBLASLt's too, and they need some room.
#define MEMORY_OWNER "the GPU can spare"
static inline double machine_total_memory(void) { return (double)current_card().totalGlobalMem; }
static inline double machine_free_memory(void) {
    size_t available, total, reserve = 512 << 20;
    GPU(cudaMemGetInfo(&available, &total));
    return available > reserve ? (double)(available - reserve) : 0;
}

static inline Phrase machine_device_id(void) {
    int index;
    GPU(cudaGetDevice(&index));
    cudaDeviceProp card = current_card();
    uint64_t uuid[2];
    memcpy(uuid, card.uuid.bytes, sizeof uuid);
    return phrase("GPU %d (%016" PRIx64 "%016" PRIx64 ")", index, __builtin_bswap64(uuid[0]),
                  __builtin_bswap64(uuid[1]));
}

static inline Phrase machine_libraries(void) {
    int driver, nccl = 0;
    GPU(cudaDriverGetVersion(&driver));
#ifdef ESM2_NCCL
    GPU(ncclGetVersion(&nccl));
#endif
    return phrase(", NCCL %d.%d.%d, cuBLASLt %zu, CUDA driver %d.%d", nccl / 10000, nccl / 100 % 100, nccl % 100,
                  cublasLtGetVersion(), driver / 1000, driver % 1000 / 10);
}

#ifdef ESM2_NCCL
// MPI only carries the address at which the ranks meet. From then on, NCCL finds its own ways.
static inline void* machine_connect(void) {
    ncclUniqueId id;
    ncclComm_t link;
    if (world.rank == 0) GPU(ncclGetUniqueId(&id));
    world_broadcast(&id, sizeof id);
    ncclResult_t status = ncclCommInitRank(&link, world.ranks, id, world.rank);
    if (status != ncclSuccess)
        DIE("NCCL cannot connect the GPUs: %s; run with NCCL_DEBUG=WARN to see why", ncclGetErrorString(status));
    return link;
}

static inline void machine_disconnect(void* link) { GPU(ncclCommDestroy((ncclComm_t)link)); }

// A collective that meets a network fault never ends. Another thread can ask for the reason.
static inline const char* machine_link_problem(void* link) {
    ncclResult_t status = ncclSuccess;
    (void)ncclCommGetAsyncError((ncclComm_t)link, &status);
    return status == ncclInProgress ? NULL : failure_of(status);
}
#else
static inline void* machine_connect(void) {
    DIE("started as one of %d ranks, but built without NCCL; install it and make again, or start one process",
        world.ranks);
    return NULL;
}
static inline void machine_disconnect(void*) {}
static inline const char* machine_link_problem(void*) { return NULL; }
#endif

// TFLOP/s of dense bf16 with fp32 sums, from NVIDIA's data sheets; 0 for a card that is not listed.
static inline double bf16_peak_of(const char* card_name) {
    static const struct {
        const char* name;  // the first that occurs in the card's name counts
        double peak;
    } cards[] = {{"MIG", 0},          {"Laptop", 0},       {"GB200", 2500},    {"B200", 2250},    {"H200 NVL", 835},
                 {"H200", 989},       {"H100 NVL", 835},   {"H100 PCIe", 756}, {"H100", 989},     {"RTX A1000", 0},
                 {"A100", 312},       {"NVIDIA A40", 150}, {"A10G", 70},       {"A10", 125},      {"L40S", 362},
                 {"L40", 181},        {"L4", 121},         {"RTX A6000", 155}, {"RTX 5090", 210}, {"RTX 4090", 165},
                 {"RTX 3090 Ti", 80}, {"RTX 3090", 71}};
    for (const auto& card : cards) {
        if (strstr(card_name, card.name)) return card.peak;
    }
    return 0;
}

// In FLOP/s, at this build's precision; 0 if unknown. fp32 does not use the tensor cores.
static inline double machine_peak_flops(void) {
    cudaDeviceProp card = current_card();
    if (BF16) return 1e12 * bf16_peak_of(card.name);
    int index, kilohertz, lanes = 10 * card.major + card.minor <= 80 ? 64 : 128;
    GPU(cudaGetDevice(&index));
    GPU(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, index));
    return 2e3 * kilohertz * lanes * card.multiProcessorCount;
}

// Nsight Systems shows these ranges, with the kernels that were launched in each. Without it they cost nothing.
#define PHASE(name, work) (nvtxRangePushA(name), (void)(work), (void)nvtxRangePop())

#endif
