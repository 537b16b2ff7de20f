// NCCL's collectives, among processes on one machine.
//
// The ranks share a piece of memory, in which each has a slot. A collective is two items in a stream: one posts the
// rank's input in its slot, and the other, once all have posted, collects the result. Neither blocks while it waits,
// so a rank stalls only if its host wants the result. Nothing here needs MPI, or NVIDIA's nccl.h.
#pragma once

#include <fcntl.h>

#include "cublaslt.h"

enum { NCCL_SUCCESS, NCCL_CUDA_ERROR, NCCL_SYSTEM_ERROR, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE };
enum { NCCL_SUM, NCCL_PRODUCT, NCCL_MAX, NCCL_MIN };
static const char* const NCCL_TYPES[] = {"s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16"};

enum { MAX_RANKS = 256 };
#define SLOT_BYTES (1ULL << 34)  // of addresses; only what is used takes memory

typedef enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER } Pattern;
static const char* const PATTERN_NAMES[] = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather"};

// What all ranks must agree on.
typedef struct {
    u64 count, pattern, type, reduction;
} Signature;

typedef struct {
    u64 joined, posted, collected;  // the last two count collectives
    int device, ranks;
    Signature signature;
    u8 data[] __attribute__((aligned(64)));
} Slot;

typedef struct {
    u8* slots;
    int rank, ranks;
    u64 issued;
    Moment last;  // a communicator's collectives run in the order of issue, whatever their streams
    bool aborted, destroyed;
} Communicator;

typedef struct {
    Signature signature;
    const u8* send;
    u8* receive;
    Communicator* communicator;
    Stream* stream;
    u64 number;
} Collective;

static Slot* slot_of(const Communicator* c, int rank) { return (Slot*)(c->slots + rank * SLOT_BYTES); }

// Whether a counter has reached a number in every rank's slot. After an abort, nothing waits.
static bool all_reached(const Communicator* c, size_t counter, u64 number) {
    if (__atomic_load_n(&c->aborted, __ATOMIC_RELAXED)) return true;
    for (int rank = 0; rank < c->ranks; rank++)
        if (__atomic_load_n((u64*)((u8*)slot_of(c, rank) + counter), __ATOMIC_ACQUIRE) < number) return false;
    return true;
}

static Type element_type(const Collective* c) { return type_named(token_of(NCCL_TYPES[c->signature.type])); }
static u64 slice_bytes(const Collective* c) { return c->signature.count * element_type(c).bytes; }

// Of the input, which is whole for a reduce-scatter, or of the output, which is whole for an all-gather.
static u64 buffer_bytes(const Collective* c, Pattern whole_for) {
    return slice_bytes(c) * (c->signature.pattern == whole_for ? c->communicator->ranks : 1);
}

static Phrase describe_signature(const Signature* s) {
    const char* reductions[] = {" (sum)", "", " (max)", " (min)"};
    return phrase("%s of %lu %s%s", PATTERN_NAMES[s->pattern], s->count, NCCL_TYPES[s->type],
                  s->pattern == ALL_GATHER ? "" : reductions[s->reduction]);
}

// ---- In the stream

static bool can_post(const void* argument) {
    const Collective* c = argument;
    return all_reached(c->communicator, offsetof(Slot, collected), c->number - 1);
}

static bool can_collect(const void* argument) {
    const Collective* c = argument;
    return all_reached(c->communicator, offsetof(Slot, posted), c->number);
}

static void post(void* argument) {
    const Collective* c = argument;
    if (__atomic_load_n(&c->communicator->aborted, __ATOMIC_RELAXED)) return;
    Slot* own = slot_of(c->communicator, c->communicator->rank);
    u64 bytes = buffer_bytes(c, REDUCE_SCATTER);
    Phrase name = phrase("rank %d: the input of %s", c->communicator->rank, describe_signature(&c->signature).text);
    Range input = device_range(c->send, bytes, name.text);
    const u8* gap = input.written && !settings.ignore_unwritten ? memchr(input.written, 0, bytes) : NULL;
    if (gap)
        fail("%s holds memory that was never written\n  %s", name.text,
             describe_address((u64)c->send + (gap - input.written)).text);
    copy_range((Range){own->data, NULL}, input, bytes);
    own->signature = c->signature;
    __atomic_store_n(&own->posted, c->number, __ATOMIC_RELEASE);
}

// Sums are rounded to the type after each rank, as on a ring.
static void accumulate(u8* restrict total, const u8* restrict part, const Collective* c) {
    Type type = element_type(c);
    u64 count = c->signature.count, reduction = c->signature.reduction;
    if (reduction == NCCL_SUM && type.family == FLOAT && type.bytes == 4) {
        for (u64 i = 0; i < count; i++) ((f32*)total)[i] += ((const f32*)part)[i];
        return;
    }
    for (u64 at = 0; at < count * type.bytes; at += type.bytes) {
        u64 a = 0, b = 0;
        memcpy(&a, total + at, type.bytes);
        memcpy(&b, part + at, type.bytes);
        if (reduction == NCCL_SUM) a = combine(ATOM_ADD, type, a, b, 0);
        if (reduction != NCCL_SUM && (real_value(a, type) < real_value(b, type)) == (reduction == NCCL_MAX)) a = b;
        memcpy(total + at, &a, type.bytes);
    }
}

static void collect(void* argument) {
    const Collective* c = argument;
    const Communicator* all = c->communicator;
    if (__atomic_load_n(&all->aborted, __ATOMIC_RELAXED)) return;
    Pattern pattern = c->signature.pattern;
    u64 slice = slice_bytes(c), own = pattern == REDUCE_SCATTER ? all->rank * slice : 0;
    Range output = device_range(c->receive, buffer_bytes(c, ALL_GATHER), PATTERN_NAMES[pattern]);
    if (pattern == REDUCE_SCATTER && c->receive == c->send + own) {
        // In place, what becomes of the other ranks' slices is unspecified.
        Range input = device_range(c->send, all->ranks * slice, PATTERN_NAMES[pattern]);
        memset(input.data, POISON, all->ranks * slice);
        if (input.written) memset(input.written, 0, all->ranks * slice);
    }
    for (int rank = 0; rank < all->ranks; rank++) {
        const Slot* slot = slot_of(all, rank);
        if (memcmp(&slot->signature, &c->signature, sizeof c->signature) != 0)
            fail("the ranks disagree at collective %lu\n  rank %d: %s\n  rank %d: %s", c->number, all->rank,
                 describe_signature(&c->signature).text, rank, describe_signature(&slot->signature).text);
        if (pattern == ALL_GATHER || rank == 0)
            memcpy(output.data + rank * slice, slot->data + own, slice);
        else
            accumulate(output.data, slot->data + own, c);
    }
    if (output.written) memset(output.written, WRITTEN, buffer_bytes(c, ALL_GATHER));
    __atomic_store_n(&slot_of(all, all->rank)->collected, c->number, __ATOMIC_RELEASE);
}

// ---- Collectives and groups

static _Thread_local Collective* group;
static _Thread_local int group_size, group_depth;

#define NCCL_REFUSE_IF(condition, status, ...) \
    if (condition) return say("NCCL refuses: " __VA_ARGS__), NCCL_##status

EXPORT int ncclGroupStart(void) {
    group_depth++;
    return NCCL_SUCCESS;
}

// Nothing is enqueued before the outermost group ends.
EXPORT int ncclGroupEnd(void) {
    LOCK();
    NCCL_REFUSE_IF(start_error || !group_depth, INVALID_USAGE, "no group was started");
    if (--group_depth) return NCCL_SUCCESS;
    for (Collective* c = group; c < group + group_size; c++) {
        c->number = ++c->communicator->issued;
        log_event("\"type\": \"collective\", \"name\": \"%s\", \"bytes\": %lu, \"stream\": %d",
                  PATTERN_NAMES[c->signature.pattern],
                  MAX(buffer_bytes(c, REDUCE_SCATTER), buffer_bytes(c, ALL_GATHER)), c->stream->number);
        append_work(c->stream, NULL, NULL, c->communicator->last);
        enqueue(c->stream, post, c, sizeof *c)->is_ready = can_post;
        enqueue(c->stream, collect, c, sizeof *c)->is_ready = can_collect;
        c->communicator->last = end_of(c->stream);
    }
    group_size = 0;
    return NCCL_SUCCESS;
}

static int issue(Signature signature, const void* send, void* receive, Communicator* all, cudaStream_t stream) {
    LOCK();
    const char* name = PATTERN_NAMES[signature.pattern];
    NCCL_REFUSE_IF(start_error || !all || all->destroyed, INVALID_ARGUMENT, "%s has no communicator", name);
    if (signature.type >= COUNT(NCCL_TYPES) || signature.reduction > NCCL_MIN || signature.reduction == NCCL_PRODUCT)
        fail("%s is not implemented for type %lu with reduction %lu", name, signature.type, signature.reduction);
    if (!signature.count) return NCCL_SUCCESS;
    Collective c = {signature, send, receive, all, stream_of(stream), 0};
    u64 sent = buffer_bytes(&c, REDUCE_SCATTER), received = buffer_bytes(&c, ALL_GATHER);
    u64 own = all->rank * slice_bytes(&c);
    device_range(send, sent, name);
    device_range(receive, received, name);
    if (sent > SLOT_BYTES - sizeof(Slot)) fail("%s is not implemented for as many as %lu bytes", name, sent);
    bool in_place = c.send + (signature.pattern == REDUCE_SCATTER ? own : 0) ==
                    c.receive + (signature.pattern == ALL_GATHER ? own : 0);
    NCCL_REFUSE_IF(!in_place && spans_meet(send, sent, receive, received), INVALID_ARGUMENT,
                   "the buffers of %s overlap, and not as in place on rank %d", name, all->rank);
    ncclGroupStart();
    *APPEND(group, group_size) = c;
    return ncclGroupEnd();
}

EXPORT int ncclAllReduce(const void* send, void* receive, size_t count, u32 type, u32 reduction, Communicator* all,
                         cudaStream_t stream) {
    return issue((Signature){count, ALL_REDUCE, type, reduction}, send, receive, all, stream);
}

EXPORT int ncclReduceScatter(const void* send, void* receive, size_t count, u32 type, u32 reduction, Communicator* all,
                             cudaStream_t stream) {
    return issue((Signature){count, REDUCE_SCATTER, type, reduction}, send, receive, all, stream);
}

EXPORT int ncclAllGather(const void* send, void* receive, size_t count, u32 type, Communicator* all,
                         cudaStream_t stream) {
    return issue((Signature){count, ALL_GATHER, type, NCCL_SUM}, send, receive, all, stream);
}

// ---- Communicators

// Names a file in memory, by way of the process that made it. As with NCCL, that process must stay alive.
typedef struct {
    char path[128];
} UniqueId;

EXPORT int ncclGetUniqueId(UniqueId* id) {
    int file = memfd_create("gpusim-nccl", MFD_CLOEXEC);
    NCCL_REFUSE_IF(file < 0 || ftruncate(file, MAX_RANKS * SLOT_BYTES), SYSTEM_ERROR, "no memory to share: %m");
    *id = (UniqueId){""};
    (void)snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
    return NCCL_SUCCESS;
}

EXPORT int ncclCommInitRank(Communicator** result, int ranks, UniqueId id, int rank) {
    LOCK();
    NCCL_REFUSE_IF(start_error, CUDA_ERROR, "there is no device");
    NCCL_REFUSE_IF(rank < 0 || rank >= ranks || ranks > MAX_RANKS, INVALID_ARGUMENT, "rank %d of %d", rank, ranks);
    id.path[sizeof id.path - 1] = '\0';
    char target[64] = "";
    bool ours = readlink(id.path, target, sizeof target - 1) > 0 && starts(target, "/memfd:gpusim-nccl");
    int file = ours ? open(id.path, O_RDWR | O_CLOEXEC) : -1;
    NCCL_REFUSE_IF(file < 0, SYSTEM_ERROR, "the id is not from a living process on this machine");
    u8* slots = mmap(NULL, ranks * SLOT_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    close(file);
    NCCL_REFUSE_IF(slots == MAP_FAILED, SYSTEM_ERROR, "no memory to share: %m");
    Communicator all = {.slots = slots, .rank = rank, .ranks = ranks};
    Slot* own = slot_of(&all, rank);
    NCCL_REFUSE_IF(own->joined, INVALID_USAGE, "rank %d has joined with this id before", rank);
    own->device = physical_device(current_device);
    own->ranks = ranks;
    __atomic_store_n(&own->joined, 1, __ATOMIC_RELEASE);
    while (!all_reached(&all, offsetof(Slot, joined), 1)) usleep(2000);
    for (int a = 0; a < ranks; a++) {
        NCCL_REFUSE_IF(slot_of(&all, a)->ranks != ranks, INVALID_USAGE, "the ranks disagree on how many they are");
        for (int b = 0; b < a; b++)
            NCCL_REFUSE_IF(slot_of(&all, a)->device == slot_of(&all, b)->device, INVALID_USAGE,
                           "duplicate GPU: ranks %d and %d are both on device %d", b, a, slot_of(&all, a)->device);
    }
    settings.rank = rank;
    *result = duplicate(&all, sizeof all);
    return NCCL_SUCCESS;
}

// A peer that dies on the same machine raises no error: its collectives just never finish. Like the next, this takes no
// lock, since a watchdog calls it while the main thread is stuck.
EXPORT int ncclCommGetAsyncError(const Communicator* all, int* error) {
    *error = NCCL_SUCCESS;
    return all ? NCCL_SUCCESS : NCCL_INVALID_ARGUMENT;
}

EXPORT int ncclCommAbort(Communicator* all) {
    if (all) __atomic_store_n(&all->aborted, true, __ATOMIC_RELAXED);
    if (all) all->destroyed = true;
    return NCCL_SUCCESS;
}

EXPORT int ncclCommFinalize(Communicator* all) {
    LOCK();
    NCCL_REFUSE_IF(start_error || !all || all->destroyed, INVALID_ARGUMENT, "there is no such communicator");
    block_until(all->last);
    return NCCL_SUCCESS;
}

EXPORT int ncclCommDestroy(Communicator* all) {
    int status = all ? ncclCommFinalize(all) : NCCL_SUCCESS;
    if (all) all->destroyed = true;
    return status;
}
