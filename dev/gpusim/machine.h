// Instructions, warps and blocks, and the report of a finding.
#pragma once

#include <setjmp.h>

#include "counters.h"
#include "ptx.h"

typedef struct Instruction Instruction;
typedef struct Warp Warp;

// Executes an instruction in some lanes, and gives the next. NULL sends the warp back to its scheduler.
typedef const Instruction* Handler(Warp* w, const Instruction* in, Mask mask);
#define HANDLER(name) static const Instruction* name(Warp* w, const Instruction* in, Mask mask)

// Constants and special registers are Lanes too, so that an instruction need not know what its operands are.
typedef enum { NO_FILE, REGISTERS, CONSTANTS, OF_THREAD, OF_BLOCK, SCRATCH, FILES } File;
static const char* const OF_THREAD_NAMES[] = {"%tid.x",       "%tid.y",       "%tid.z",       "%laneid",
                                              "%warpid",      "%lanemask_eq", "%lanemask_lt", "%lanemask_le",
                                              "%lanemask_gt", "%lanemask_ge"};
static const char* const OF_BLOCK_NAMES[] = {"%ctaid.x", "%ctaid.y",  "%ctaid.z",  "%ntid.x",   "%ntid.y",
                                             "%ntid.z",  "%nctaid.x", "%nctaid.y", "%nctaid.z", "%dynamic_smem_size",
                                             "%envreg1", "%envreg2"};

typedef struct {
    u32 at;  // in bytes, within its file
    u8 file;
    bool wide : 1, is_predicate : 1, never_read : 1;
    bool negated;
    s32 offset;  // of an address
} Operand;

enum { MAX_OPERANDS = 32 };

struct Instruction {
    Handler* run;
    u32 order;  // of lanes that have parted, those at the lowest go first, so that they catch up with the rest
    Operand guard, op[MAX_OPERANDS];  // as written, with {a, b} and d|p spread out
    u8 operands, outputs;
    Type type, source_type;
    u8 space, elements, rounding, mode;  // mode tells apart the variants that share a handler
    bool flush, saturate, relu, atomic;
    bool hands_over;  // it may take or release a lock; see races.h
    bool polls;       // a loop around it may be waiting for another thread
    bool constant;    // it reads .const memory
    Handler* inner;   // of a handler that only prepares the way
    const Instruction* target;
    int target_index;
    const void* details;
    const char* text;
    Token file;
    int line;
};

// A function as it is linked into one kernel. Its registers and its local memory are at fixed places.
typedef struct {
    const Function* function;
    Instruction* code;
    int length;
    u32 *parameters, result, link;  // in local memory
    u32 local_start, local_end, register_start, register_end;
    bool has_arrays;
} Routine;

typedef struct {
    Module* module;
    const void* host_function;
    Token mangled;
    char* name;
    Routine** routines;  // the kernel's own is first
    int routine_count;
    Lanes* constants;
    u32 registers, local_bytes, parameter_bytes, static_shared_bytes, dynamic_shared_start;
    u32 cell_shift;  // log2 of its narrowest store to shared memory
    int most_dynamic_bytes, machine_registers;
    bool prints;
} Kernel;

typedef struct {
    Kernel* kernel;
    u32 grid[3], block[3], threads, shared_bytes, dynamic_bytes;
    u64 blocks, taken, stride, shift, seed;  // blocks take turns; see run_launch
    u64 grid_barrier;                        // its address, in a cooperative launch
    LogEntry* entry;
    char* report;  // see finding
    u64 report_turn;
    u8 parameters[] __attribute__((aligned(16)));
} Launch;

typedef enum { READY, YIELDED, AT_COLLECTIVE, AT_BARRIER } PathState;

// Lanes of a warp that are at the same instruction.
typedef struct {
    const Instruction* at;
    Mask lanes;
    PathState state;
} Path;

// A cp.async on its way.
typedef struct {
    Lanes to, group;
    u8 data[32][16];
    Mask lanes;
    u32 bytes;
} Copy;

typedef struct Block Block;

struct Warp {
    u8* files[FILES];
    Block* block;
    u8* local;
    u32 first_thread;
    Mask live, active;
    u32 rival;  // the lowest order among the other paths that are ready
    u32 polls;  // reads that look like waiting for another thread
    Path paths[32];
    int path_count;
    Copy* copies;
    int copy_count, copy_room;
    // What its lanes have synchronised with, and when: all of the warp, lane by lane, and other warps.
    u32 synced, lanes_synced[32][32], warps_synced[32];
    Lanes of_thread[COUNT(OF_THREAD_NAMES)], scratch[4];
    Lanes posted[2], members;  // what each lane brings to a shuffle or vote: a value and a mask
    Lanes groups, carry;       // how many groups of cp.async it has committed; the flag of add.cc
};

typedef struct {
    u32 expected;           // threads, or 0 for all that have not exited
    Mask arrived, waiting;  // warps
} Barrier;

struct Block {
    Launch* launch;
    u64 turn, random;
    u8* shared;
    u32 *writer, *reader, *rival_reader;  // see races.h
    u32 cell_shift, cells, clock, synced, released[32];
    Warp* warps;
    int warp_count;
    Mask live;  // warps
    Barrier barriers[16];
    Counts counts;
    jmp_buf* abandon;
    Lanes of_block[COUNT(OF_BLOCK_NAMES)];
};

// Where the other spaces appear among generic addresses. No host pointer looks like these.
INLINE u64 window(Space space) { return space > GLOBAL ? (0x7e00ULL + space) << 48 : 0; }
INLINE Space space_of(u64 address) {
    u64 space = (address + (1ULL << 47)) / (1ULL << 48) - 0x7e00;
    return space >= SHARED && space <= PARAM ? (Space)space : GLOBAL;
}

INLINE Lanes* lanes_of(const Warp* w, const Operand* op) { return (Lanes*)(w->files[op->file] + op->at); }
INLINE Lanes* operand(const Warp* w, const Instruction* in, int i) { return lanes_of(w, &in->op[i]); }
INLINE Mask predicate(const Warp* w, const Operand* op) { return mask_of(lanes_of(w, op)) ^ truth(op->negated); }

// One lane's value, for the instructions that are too rare to need speed.
static u64 value_of(const Warp* w, const Operand* op, u32 l) {
    const Lanes* x = lanes_of(w, op);
    return x[0].lane[l] | (op->wide ? (u64)x[1].lane[l] << 32 : 0);
}

static void set_value(const Warp* w, const Operand* op, u32 l, u64 value) {
    Lanes* x = lanes_of(w, op);
    x[0].lane[l] = (u32)value;
    if (op->wide) x[1].lane[l] = value >> 32;
}

static u64 extend(u64 value, Type type) {
    int unused = 64 - 8 * type.bytes;
    return type.family == SIGNED ? (u64)((s64)(value << unused) >> unused) : value << unused >> unused;
}

static u8* local_memory(const Warp* w, u32 l) { return w->local + (size_t)l * w->block->launch->kernel->local_bytes; }

// ---- Findings

static Phrase describe_thread(const Launch* launch, u32 thread) {
    const u32* size = launch->block;
    return phrase("thread (%u,%u,%u)", thread % size[0], thread / size[0] % size[1], thread / size[0] / size[1]);
}

// Abandons the block. Of the blocks that fail, the one whose turn came first is reported, so that the report does not
// depend on how the host's threads ran.
PRINTF(4) _Noreturn static void finding(const Warp* w, const Instruction* in, u32 l, const char* format, ...) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const Block* b = w->block;
    char what[2048], text[256] = "", *report;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    for (size_t i = 0, length = 0; in->text[i] != ';' && length < sizeof text - 1; i++)
        if (!isspace(in->text[i]) || !isspace(in->text[i + 1]))
            text[length++] = (char)(isspace(in->text[i]) ? ' ' : in->text[i]);
    Phrase source =
        in->file.length ? phrase("\n  source %.*s:%d", in->file.length - 2, in->file.at + 1, in->line) : (Phrase){""};
    if (asprintf(&report, "%s\n  kernel %.300s\n  block (%u,%u,%u), %s\n  instruction %s%s", what,
                 b->launch->kernel->name, b->of_block[0].lane[0], b->of_block[1].lane[0], b->of_block[2].lane[0],
                 describe_thread(b->launch, w->first_thread + l).text, text, source.text) < 0)
        checked(NULL);
    pthread_mutex_lock(&lock);
    if (!b->launch->report || b->turn < b->launch->report_turn) {
        b->launch->report_turn = b->turn;
        __atomic_store_n(&b->launch->report, report, __ATOMIC_RELAXED);
    }
    pthread_mutex_unlock(&lock);
    longjmp(*b->abandon, 1);
}
