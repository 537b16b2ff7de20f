// Allocations, and which of their bytes have been written.
//
// Every pointer that the runtime gives out lies in one reserved range, the arena, and no address is used twice. For
// device memory those pages stay inaccessible and the bytes live elsewhere, so the host faults if it reads them.
#pragma once

#include <signal.h>
#include <sys/mman.h>

#include "base.h"

typedef enum { DEVICE, PINNED, MANAGED } MemoryKind;

typedef struct {
    u64 address, bytes;
    u8* data;
    u8* written;  // WRITTEN or 0 for each byte; NULL where the host can write unseen
    MemoryKind kind;
    const char* name;  // of a variable
    int number;
    bool freed;
} Allocation;

enum { WRITTEN = 0xff, POISON = 0xff };  // bytes of POISON are a NaN in every floating-point type
#define ARENA_BYTES (1ULL << 43)
#define REGION_BYTES (1ULL << 21)

static struct {
    u64 start, used, device_bytes;
    Allocation** owner;  // of each region
    int allocations;
    struct sigaction previous_handler;
    pthread_mutex_t lock;  // kernels allocate too
} arena = {.lock = PTHREAD_MUTEX_INITIALIZER};

// The allocation at an address or near it: each owns a margin on both sides.
INLINE Allocation* allocation_near(u64 address) {
    return address - arena.start < arena.used ? arena.owner[(address - arena.start) / REGION_BYTES] : NULL;
}

INLINE bool holds(const Allocation* a, u64 address, u64 bytes) {
    return a && !a->freed && bytes <= a->bytes && address - a->address <= a->bytes - bytes;
}

static Phrase describe_address(u64 address) {
    const Allocation* a = allocation_near(address);
    if (!a) return phrase("address 0x%lx, which is in no allocation (a host pointer?)", address);
    const char* kinds[] = {"device", "pinned", "managed"};
    Phrase name = a->name ? phrase("variable %s", a->name) : phrase("%s allocation %d", kinds[a->kind], a->number);
    return phrase("address 0x%lx, byte %ld of %s (%lu bytes%s)", address, (s64)(address - a->address), name.text,
                  a->bytes, a->freed ? ", freed" : "");
}

static void on_fault(int signal, siginfo_t* info, void* context) {
    (void)context;
    if (allocation_near((u64)info->si_addr))
        fail("the host touched memory that it cannot reach\n  %s", describe_address((u64)info->si_addr).text);
    sigaction(signal, &arena.previous_handler, NULL);  // the fault is the program's own, and now happens again
    if (info->si_code <= 0) (void)raise(signal);
}

// Pages cost nothing until they are touched.
static void* map_pages(void* at, u64 bytes, int protection) {
    void* pages =
        mmap(at, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
    if (pages == MAP_FAILED) fail("the host refuses %lu bytes of address space; see ulimit -v", bytes);
    return pages;
}

static void open_arena(void) {
    arena.start = round_up((u64)map_pages(NULL, ARENA_BYTES + REGION_BYTES, PROT_NONE), REGION_BYTES);
    arena.owner = map_pages(NULL, ARENA_BYTES / REGION_BYTES * sizeof(void*), PROT_READ | PROT_WRITE);
    struct sigaction handler = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &handler, &arena.previous_handler);
}

// Gives NULL if the device is full. Variables have a name, start as zeros and do not count against the device.
static Allocation* allocate(u64 bytes, MemoryKind kind, const char* name) {
    pthread_mutex_lock(&arena.lock);
    if (!arena.start) open_arena();
    Allocation* a = NULL;
    bool counted = kind == DEVICE && !name;
    if (bytes <= (counted ? settings.memory - arena.device_bytes : ARENA_BYTES / 8)) {
        u64 span = round_up(bytes + REGION_BYTES, REGION_BYTES);
        if (span > ARENA_BYTES - arena.used) fail("the program has used up the simulator's 8 TiB of addresses");
        a = zeroed(sizeof *a);
        *a = (Allocation){.address = arena.start + arena.used + REGION_BYTES / 2, .bytes = bytes, .kind = kind};
        a->name = name;
        a->number = name ? 0 : ++arena.allocations;
        // A counted allocation takes twice its size: `written` follows `data`.
        a->data = map_pages(kind == DEVICE ? NULL : as_pointer(a->address), bytes << counted, PROT_READ | PROT_WRITE);
        if (counted) a->written = a->data + bytes;
        if (!counted && !name) memset(a->data, POISON, bytes);
        for (u64 at = 0; at < span; at += REGION_BYTES) arena.owner[(arena.used + at) / REGION_BYTES] = a;
        arena.used += span;
        arena.device_bytes += counted ? bytes : 0;
    }
    pthread_mutex_unlock(&arena.lock);
    return a;
}

static void release(Allocation* a) {
    pthread_mutex_lock(&arena.lock);
    a->freed = true;
    if (a->kind == DEVICE) {
        munmap(a->data, 2 * a->bytes);
        arena.device_bytes -= a->bytes;
    } else {
        map_pages(a->data, a->bytes, PROT_NONE);
    }
    pthread_mutex_unlock(&arena.lock);
}

// ---- Whole ranges, for copies and matrix products

typedef struct {
    u8 *data, *written;
} Range;

// Memory outside the arena is the host's own, and is taken on trust.
static Range range_at(const void* pointer, u64 bytes, const char* user) {
    u64 address = (u64)pointer;
    const Allocation* a = allocation_near(address);
    if (!a) return (Range){as_pointer(address), NULL};
    if (!holds(a, address, bytes))
        fail("%s: %lu bytes are out of bounds\n  %s", user, bytes, describe_address(address).text);
    return (Range){a->data + (address - a->address), a->written ? a->written + (address - a->address) : NULL};
}

// On the device, bytes that were never written stay so in the copy. The host gets poison for them.
static void copy_range(Range to, Range from, u64 bytes) {
    memmove(to.data, from.data, bytes);
    if (to.written && from.written) memmove(to.written, from.written, bytes);
    if (to.written && !from.written) memset(to.written, WRITTEN, bytes);
    if (!to.written && from.written)
        for (u64 i = 0; i < bytes; i++) to.data[i] |= ~from.written[i];
}
