// Loads, stores, atomics and cp.async. Every access is checked for bounds and alignment.
#pragma once

#include "arithmetic.h"
#include "races.h"

// The lanes of an instruction that fall in one piece of memory. Nearly always that is all of them.
typedef struct {
    Lanes at;  // signed offsets from `data`; a lane that takes no part repeats the first that does
    u8 *data, *written;
    u64 base;  // the address of `data`, in its space
    Space space;
    Mask lanes;
    bool consecutive, uniform;  // the lanes' bytes lie end to end; the lanes all have one address
} Request;

static Phrase describe_place(const Warp* w, Space space, u64 address) {
    const Launch* launch = w->block->launch;
    if (space == SHARED) return phrase("byte %d of shared memory (%u bytes)", (s32)address, launch->shared_bytes);
    if (space == LOCAL) return phrase("byte %d of local memory (%u bytes)", (s32)address, launch->kernel->local_bytes);
    if (space == PARAM) return phrase("byte %d of the parameters", (s32)address);
    return describe_address(address);
}

INLINE u8* place(const Request* r, u32 l) { return r->data + (s32)r->at.lane[l]; }

_Noreturn static void bad_access(const Warp* w, const Instruction* in, const Request* r, u32 l, const char* problem,
                                 u32 bytes) {
    finding(w, in, l, "%s of %u bytes\n  %s", problem, bytes,
            describe_place(w, r->space, r->base + (s32)r->at.lane[l]).text);
}

// Takes the memory that the first lane of `mask` points to, and every other lane that points there too.
INLINE void resolve(Request* r, const Warp* w, const Instruction* in, const Operand* op, Space space, u32 bytes,
                    u32 alignment, Mask mask) {
    const Launch* launch = w->block->launch;
    const Lanes* address = lanes_of(w, op);
    int first = first_lane(mask);
    bool wide = space <= GLOBAL;
    u32 low = address[0].lane[first], high = wide ? address[1].lane[first] : 0;
    u64 start = ((u64)high << 32 | low) + op->offset;
    if (space == GENERIC) start -= window(space = space_of(start));
    if (!wide) start = (u32)start;

    s64 before = (s64)start, size = 0;  // bytes before the first lane's, and in all
    r->space = space;
    r->written = NULL;
    if (space == GLOBAL) {
        const Allocation* a = allocation_near(start);
        if (holds(a, start, bytes)) {
            before = (s64)(start - a->address);
            size = (s64)a->bytes;
            r->data = a->data + before;
            r->written = a->written ? a->written + before : NULL;
        }
    } else {
        size = space == SHARED  ? launch->shared_bytes
               : space == LOCAL ? launch->kernel->local_bytes
                                : launch->kernel->parameter_bytes;
        r->data = space == SHARED ? w->block->shared : space == LOCAL ? w->local : (u8*)launch->parameters;
    }
    if (before < 0 || before > size - bytes)
        finding(w, in, first, "out-of-bounds access of %u bytes\n  %s", bytes, describe_place(w, space, start).text);

    // Distances from the first lane, in 32 bits. A lane that is further off gets a request of its own.
    u32 back = MIN(before, 1 << 30), span = back + MIN(size - bytes - before, 1 << 30);
    u32 origin = space == GLOBAL ? 0 : (u32)start;
    Lanes inside, misaligned, in_step, equal;
    EACH_VECTOR {
        Bits distance = address[0].vector[v] - low;
        inside.vector[v] = (Bits)(distance + back <= span);
        if (wide) {
            Bits borrow = (Bits)(address[0].vector[v] < low);
            inside.vector[v] &= (Bits)(address[1].vector[v] - high + borrow == -(distance >> 31));
        }
        inside.vector[v] &= -(mask >> LANE.vector[v] & 1);
        distance &= inside.vector[v];
        misaligned.vector[v] = (Bits)(((distance + (u32)start) & (alignment - 1)) != 0);
        in_step.vector[v] = (Bits)(distance == LANE.vector[v] * bytes);
        equal.vector[v] = (Bits)(distance == 0);
        r->at.vector[v] = distance + origin;
    }
    r->base = start - origin;
    r->lanes = mask_of(&inside);
    r->consecutive = space != LOCAL && r->lanes == ALL && mask_of(&in_step) == ALL;
    r->uniform = space != LOCAL && mask_of(&equal) == ALL;
    Mask wrong = mask_of(&misaligned) & r->lanes;
    if (wrong) bad_access(w, in, r, first_lane(wrong), "misaligned access", alignment);
    if (space == LOCAL) EACH_VECTOR r->at.vector[v] += LANE.vector[v] * (u32)size;
}

// The same, not inlined, for callers that gain little from a copy fitted to their size of access.
static void resolve_any(Request* r, const Warp* w, const Instruction* in, const Operand* op, Space space, u32 bytes,
                        u32 alignment, Mask mask) {
    resolve(r, w, in, op, space, bytes, alignment, mask);
}

INLINE void note_hand_over(Warp* w, const Instruction* in, const Request* r) {
    if (in->hands_over && r->space == SHARED) hand_over(w);
}

// `continued` is whether the instruction has been counted already, for lanes that went elsewhere.
static void count_request(const Warp* w, const Instruction* in, const Request* r, u32 bytes, bool continued) {
    Counts* counts = &w->block->counts;
    if (r->space == SHARED) count_conflicts(counts, &r->at, bytes, r->lanes);
    if (r->space != GLOBAL || in->constant) return;  // constant memory has a cache of its own
    Lanes sizes;
    broadcast(&sizes, bytes);
    count_sectors(counts, r->base, &r->at, &sizes, r->lanes);
    counts->global_requests += !continued;
}

// ---- Loads and stores. A lane's bytes move as `parts` pieces of 1, 2 or 4 bytes, one for each Lanes.

INLINE u32 read_part(const u8* at, u32 bytes) {
    return bytes == 1 ? *at : bytes == 2 ? *(const u16*)at : *(const u32*)at;
}

static bool is_written(const Warp* w, const Request* r, s64 at) {
    return r->space == SHARED ? w->block->writer[at >> w->block->cell_shift] != UNWRITTEN : r->written[at];
}

// Compilers load the padding of a struct along with its members, and whole vectors for some of their elements. So an
// element is reported only if it is used and none of it was written. Other unwritten bytes read as poison.
static void check_unwritten(const Warp* w, const Instruction* in, const Request* r, Mask lanes, u32 element_bytes,
                            u32 elements, const Operand* results) {
    EACH_LANE_OF(lanes) {
        for (u32 e = 0; e < elements; e++) {
            if (results && results[e].never_read) continue;
            s64 start = (s32)r->at.lane[l] + (s64)e * element_bytes;
            u32 missing = 0;
            for (s64 at = start; at < start + element_bytes; at++) {
                if (is_written(w, r, at)) continue;
                missing++;
                if (r->space == GLOBAL) __atomic_store_n(r->data + at, POISON, __ATOMIC_RELAXED);
            }
            if (missing == element_bytes && !settings.ignore_unwritten)
                finding(w, in, l,
                        "read of memory that was never written: is a %s missing? (--ignore unwritten allows it)\n  %s",
                        r->space == SHARED ? "barrier" : "memset or an event",
                        describe_place(w, r->space, r->base + start).text);
        }
    }
}

INLINE bool all_written(const Request* r, u32 bytes) {
    u32 part = MIN(bytes, 4), all = ALL;
    if (r->consecutive) {
        for (size_t i = 0; i < 8 * (size_t)bytes; i++) all &= ((const u32*)r->written)[i];
        return all == ALL;
    }
    if (bytes == 16 && !r->uniform) {
        Cells each = ~(Cells){0};
        EACH_LANE each &= *(const Cells*)(r->written + (s32)r->at.lane[l]);
        return !any(~each, 4);
    }
    for (int l = 0; l < (r->uniform ? 1 : 32); l++)
        for (u32 i = 0; i < bytes; i += part) all &= read_part(r->written + (s32)r->at.lane[l] + i, part);
    return all == low_bits(8 * part);
}

// Of lanes that all read one place, two are enough to race with any writer.
INLINE Mask readers(const Request* r) {
    return r->uniform ? (r->lanes & -r->lanes) | 0x80000000U >> __builtin_clz(r->lanes) : r->lanes;
}

// The commonest load of all: 16 bytes for each lane, into four registers. It transposes four lanes at a time.
INLINE void load_quads(Lanes* to, const Request* r) {
    for (int l = 0; l < 32; l += 4) {
        Cells x[4];
        for (int i = 0; i < 4; i++) x[i] = *(const Cells*)place(r, l + i);
        for (int riffle = 0; riffle < 2; riffle++) {
            Cells next[4];
            for (size_t i = 0; i < 2; i++) {
                next[2 * i] = __builtin_shufflevector(x[i], x[i + 2], 0, 4, 1, 5);
                next[2 * i + 1] = __builtin_shufflevector(x[i], x[i + 2], 2, 6, 3, 7);
            }
            for (int i = 0; i < 4; i++) x[i] = next[i];
        }
        for (int i = 0; i < 4; i++) *(Cells*)&to[i].lane[l] = x[i];
    }
}

INLINE void load_parts(Warp* w, const Instruction* in, Mask mask, u32 part_bytes, u32 parts) {
    u32 bytes = part_bytes * parts;
    Request r;
    for (Mask left = mask; left; left &= ~r.lanes) {
        resolve(&r, w, in, &in->op[in->elements], in->space, bytes, bytes, left);
        if (settings.counters) count_request(w, in, &r, bytes, left != mask);
        note_hand_over(w, in, &r);
        Mask doubtful = r.space == SHARED ? shared_read(w, in, &r.at, bytes, readers(&r)) : 0;
        if (r.written && !all_written(&r, bytes)) doubtful = r.lanes;
        if (doubtful) check_unwritten(w, in, &r, doubtful, in->type.bytes, in->elements, in->op);

        Lanes values[8];
        const u8* start = place(&r, 0);
        if (r.uniform) {
            for (size_t i = 0; i < parts; i++) broadcast(&values[i], read_part(start + i * part_bytes, part_bytes));
        } else if (bytes == 16) {
            load_quads(values, &r);
        } else if (r.consecutive) {
            EACH_LANE {
                for (size_t i = 0; i < parts; i++)
                    values[i].lane[l] = read_part(start + ((size_t)l * parts + i) * part_bytes, part_bytes);
            }
        } else {
            EACH_LANE {
                for (size_t i = 0; i < parts; i++)
                    values[i].lane[l] = read_part(place(&r, l) + i * part_bytes, part_bytes);
            }
        }
        bool halves = in->type.bytes == 8, is_signed = in->type.family == SIGNED;
        u32 sign = is_signed ? 1U << (8 * part_bytes - 1) : 0;
        for (u32 i = 0; i < parts; i++) {
            const Operand* to = &in->op[i >> halves];
            if (part_bytes < 4) EACH_VECTOR values[i].vector[v] = (values[i].vector[v] ^ sign) - sign;
            assign(lanes_of(w, to) + (i & halves), &values[i], r.lanes);
            if (halves || !to->wide) continue;
            EACH_VECTOR values[i].vector[v] = -(values[i].vector[v] >> 31 & (u32)is_signed);
            assign(lanes_of(w, to) + 1, &values[i], r.lanes);
        }
    }
}

INLINE void store_parts(Warp* w, const Instruction* in, Mask mask, u32 part_bytes, u32 parts) {
    u32 bytes = part_bytes * parts;
    bool halves = in->type.bytes == 8;
    Lanes values[8];
    u8 packed[32 * 32] __attribute__((aligned(64)));
    for (u32 i = 0; i < parts; i++) assign(&values[i], operand(w, in, 1 + (int)(i >> halves)) + (i & halves), ALL);
    EACH_LANE for (size_t i = 0; i < parts; i++) {
        size_t at = (size_t)l * parts + i;
        if (part_bytes == 1) packed[at] = values[i].lane[l];
        if (part_bytes == 2) ((u16*)packed)[at] = values[i].lane[l];
        if (part_bytes == 4) ((u32*)packed)[at] = values[i].lane[l];
    }
    Request r;
    for (Mask rest = mask; rest; rest &= ~r.lanes) {
        resolve(&r, w, in, &in->op[0], in->space, bytes, bytes, rest);
        if (settings.counters) count_request(w, in, &r, bytes, rest != mask);
        note_hand_over(w, in, &r);
        if (r.space == SHARED) {
            shared_write(w, in, &r.at, bytes, r.lanes, packed, w->block->clock);
        } else if (r.consecutive) {
            memcpy(r.data, packed, 32 * (size_t)bytes);
            if (r.written) memset(r.written, WRITTEN, 32 * (size_t)bytes);
        } else {
            EACH_LANE_OF(r.lanes) memcpy(place(&r, l), packed + (size_t)l * bytes, bytes);
            if (r.written)
                EACH_LANE_OF(r.lanes) memset(r.written + (s32)r.at.lane[l], WRITTEN, bytes);
        }
    }
}

#define TRANSFER(part_bytes, parts)                  \
    HANDLER(load_##parts##x##part_bytes) {           \
        load_parts(w, in, mask, part_bytes, parts);  \
        w->polls += in->polls;                       \
        return in + 1;                               \
    }                                                \
    HANDLER(store_##parts##x##part_bytes) {          \
        store_parts(w, in, mask, part_bytes, parts); \
        return in + 1;                               \
    }
// clang-format off
TRANSFER(1, 1) TRANSFER(1, 2) TRANSFER(1, 4)
TRANSFER(2, 1) TRANSFER(2, 2) TRANSFER(2, 4)
TRANSFER(4, 1) TRANSFER(4, 2) TRANSFER(4, 4) TRANSFER(4, 8)

// By the logarithms of a part's bytes and of the number of parts.
static Handler* const LOADS[3][4] = {
    {load_1x1, load_2x1, load_4x1}, {load_1x2, load_2x2, load_4x2}, {load_1x4, load_2x4, load_4x4, load_8x4}};
static Handler* const STORES[3][4] = {
    {store_1x1, store_2x1, store_4x1}, {store_1x2, store_2x2, store_4x2}, {store_1x4, store_2x4, store_4x4, store_8x4}};
// clang-format on

// A parameter that the instruction names, which the compiler has checked. Short kernels do little else.
HANDLER(load_parameter) {
    const u32* words = (const u32*)(w->block->launch->parameters + operand(w, in, 1)->lane[0]);
    for (int i = 0; i < in->type.bytes / 4; i++) {
        Lanes value;
        broadcast(&value, words[i]);
        assign(operand(w, in, 0) + i, &value, mask);
    }
    return in + 1;
}

// ---- Atomics

static const char ATOMICS[] = "add min max inc dec and or xor exch cas";
enum { ATOM_ADD, ATOM_MIN, ATOM_MAX, ATOM_INC, ATOM_DEC, ATOM_AND, ATOM_OR, ATOM_XOR, ATOM_EXCH, ATOM_CAS };

static u64 float_sum(u64 a, u64 b, Type type) {
    Type half = {type.family, 2, false};
    if (type.pair) return float_sum(a & 0xffff, b & 0xffff, half) | float_sum(a >> 16, b >> 16, half) << 16;
    if (type.bytes == 8) return f64_bits(as_f64(a) + as_f64(b));
    if (type.bytes == 4) return f32_bits(as_f32(a) + as_f32(b));
    return float_bits(real_value(a, type) + real_value(b, type), type, NEAREST);
}

static u64 combine(int operation, Type type, u64 a, u64 b, u64 c) {
    a = extend(a, type);
    b = extend(b, type);
    bool less = type.family == SIGNED ? (s64)a < (s64)b : a < b;
    switch (operation) {
        case ATOM_ADD: return type.family > SIGNED ? float_sum(a, b, type) : a + b;
        case ATOM_MIN: return less ? a : b;
        case ATOM_MAX: return less ? b : a;
        case ATOM_INC: return less ? a + 1 : 0;
        case ATOM_DEC: return a == 0 || a > b ? b : a - 1;
        case ATOM_AND: return a & b;
        case ATOM_OR: return a | b;
        case ATOM_XOR: return a ^ b;
        case ATOM_EXCH: return b;
        default: return a == b ? c : a;
    }
}

// Gives the old value. Blocks run on several of the host's threads, so this must be atomic there too.
static u64 update(const Instruction* in, u8* at, u64 b, u64 c) {
#define UPDATE(T)                                                                                                 \
    for (T old = __atomic_load_n((T*)at, __ATOMIC_RELAXED);;) /* NOLINT(bugprone-macro-parentheses) */            \
        if (__atomic_compare_exchange_n((T*)at, &old, combine(in->mode, in->type, old, b, c), false, /* NOLINT */ \
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))                                      \
    return old
    if (in->type.bytes == 2) UPDATE(u16);
    if (in->type.bytes == 4) UPDATE(u32);
    UPDATE(u64);
}

// atom, and red, which has no result.
HANDLER(atomic) {
    const Operand* op = &in->op[in->outputs];
    u32 bytes = in->type.bytes;
    Request r;
    for (Mask rest = mask; rest; rest &= ~r.lanes) {
        resolve_any(&r, w, in, op, in->space, bytes, bytes, rest);
        if (settings.counters) count_request(w, in, &r, bytes, rest != mask);
        note_hand_over(w, in, &r);
        bool reads = (in->mode != ATOM_EXCH && in->mode != ATOM_AND) || (in->outputs && !in->op[0].never_read);
        if (reads && (r.written || r.space == SHARED)) check_unwritten(w, in, &r, r.lanes, bytes, 1, NULL);
        if (r.space == SHARED) shared_write(w, in, &r.at, bytes, r.lanes, NULL, w->block->clock);
        EACH_LANE_OF(r.lanes) {
            u64 b = value_of(w, op + 1, l), old = update(in, place(&r, l), b, value_of(w, op + 2, l));
            if (r.written) memset(r.written + (s32)r.at.lane[l], WRITTEN, bytes);
            if (in->outputs) set_value(w, &in->op[0], l, old);
        }
    }
    w->polls += in->outputs && (in->mode >= ATOM_EXCH || !value_of(w, op + 1, first_lane(mask)));
    return in + 1;
}

HANDLER(fence) {
    (void)w, (void)mask;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return in + 1;
}

// ---- cp.async. The source is read at once, and the copy lands only when its thread waits for it.

static void fetch(Warp* w, const Instruction* in, Copy* copy, Mask lanes, u32 bytes) {
    Request r;
    for (Mask rest = lanes; rest; rest &= ~r.lanes) {
        resolve_any(&r, w, in, &in->op[1], GLOBAL, bytes, copy->bytes, rest);
        if (settings.counters) count_request(w, in, &r, bytes, true);
        if (r.written && !(bytes == 16 && all_written(&r, 16)))
            check_unwritten(w, in, &r, r.lanes, bytes % 4 ? 1 : 4, bytes % 4 ? bytes : bytes / 4, NULL);
        if (bytes == 16)  // a memcpy of constant size is inlined
            EACH_LANE_OF(r.lanes) memcpy(copy->data[l], place(&r, l), 16);
        else
            EACH_LANE_OF(r.lanes) memcpy(copy->data[l], place(&r, l), bytes);
    }
}

HANDLER(copy_async) {
    if (w->copy_count == w->copy_room) {
        Copy* larger = zeroed((w->copy_room = MAX(16, 2 * w->copy_count)) * sizeof(Copy));
        if (w->copies) memcpy(larger, w->copies, w->copy_count * sizeof(Copy));
        free(w->copies);
        w->copies = larger;
    }
    Copy* copy = &w->copies[w->copy_count++];
    *copy = (Copy){.group = w->groups, .lanes = mask, .bytes = operand(w, in, 2)->lane[0]};

    // The fourth operand is how much to read, or a predicate that says to read nothing. Zeros fill the rest.
    Lanes sizes = *operand(w, in, in->operands > 3 ? 3 : 2), alike;
    if (in->source_type.family == PREDICATE) EACH_LANE sizes.lane[l] = sizes.lane[l] ? 0 : copy->bytes;
    bool reads = false;
    for (Mask rest = mask; rest; rest &= ~mask_of(&alike)) {
        u32 bytes = sizes.lane[first_lane(rest)];
        if (bytes > copy->bytes) finding(w, in, first_lane(rest), "source size %u in a copy of %u", bytes, copy->bytes);
        EACH_LANE alike.lane[l] = truth(sizes.lane[l] == bytes);
        if (bytes) fetch(w, in, copy, rest & mask_of(&alike), bytes);
        reads |= bytes > 0;
    }
    w->block->counts.global_requests += reads;

    Request r;
    for (Mask rest = mask; rest; rest &= ~r.lanes) {
        resolve_any(&r, w, in, &in->op[0], SHARED, copy->bytes, copy->bytes, rest);
        if (settings.counters) count_request(w, in, &r, copy->bytes, false);
        assign(&copy->to, &r.at, r.lanes);
        shared_write(w, in, &r.at, copy->bytes, r.lanes, NULL, IN_FLIGHT);
    }
    return in + 1;
}

HANDLER(commit_copies) {
    EACH_LANE w->groups.lane[l] += mask >> l & 1;
    return in + 1;
}

INLINE void land(const Block* b, const Copy* copy, Mask lanes, u32 stamp, u32 bytes) {
    u32 shift = b->cell_shift, cells = bytes >> shift;
    EACH_LANE_OF(lanes) {
        u32 to = copy->to.lane[l], *writer = b->writer + (to >> shift);
        memcpy(b->shared + to, copy->data[l], bytes);
        for (u32 i = 0; i < cells; i += 4) set_cells(writer + i, (Cells){0} + (stamp + l), cells < 4 ? 1 : 4);
        if (cells == 2) writer[1] = writer[0];
    }
}

// wait_group, or without an operand wait_all.
HANDLER(wait_for_copies) {
    const Block* b = w->block;
    if (!in->operands) commit_copies(w, in, mask);
    u32 may_remain = in->operands ? operand(w, in, 0)->lane[0] : 0, stamp = stamp_of(w, in);
    int kept = 0;
    for (Copy* copy = w->copies; copy < w->copies + w->copy_count; copy++) {
        Lanes old;
        EACH_LANE old.lane[l] = truth(w->groups.lane[l] - copy->group.lane[l] > may_remain);
        Mask landing = mask_of(&old) & mask & copy->lanes;
        if (copy->bytes == 16) land(b, copy, landing, stamp, 16);
        if (copy->bytes == 8) land(b, copy, landing, stamp, 8);
        if (copy->bytes == 4) land(b, copy, landing, stamp, 4);
        copy->lanes &= ~landing;
        if (copy->lanes && copy != &w->copies[kept++]) w->copies[kept - 1] = *copy;
    }
    w->copy_count = kept;
    return in + 1;
}
