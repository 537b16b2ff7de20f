// Branches, calls and barriers, and the lanes of a warp that part and meet again.
//
// A warp is a set of paths. The one that is furthest behind runs, until it catches up with another and they merge.
#pragma once

#include "races.h"

enum { PATIENCE = 256 };  // polls, after which a loop is taken to be waiting for another thread

static void suspend(Warp* w, const Instruction* at, Mask lanes, PathState state) {
    if (!lanes) return;
    Path* path = w->paths;
    while (path < w->paths + w->path_count && (path->at != at || path->state != state)) path++;
    if (path == w->paths + w->path_count) w->paths[w->path_count++] = (Path){at, 0, state};
    path->lanes |= lanes;
}

// Ends the running path. Lanes that its guard switched off go on to the next instruction.
static const Instruction* leave(Warp* w, const Instruction* in, Mask mask) {
    suspend(w, in + 1, w->active & ~mask, READY);
    return NULL;
}

static Mask lanes_in_state(const Warp* w, PathState state) {
    Mask lanes = 0;
    for (int i = 0; i < w->path_count; i++) lanes |= w->paths[i].state == state ? w->paths[i].lanes : 0;
    return lanes;
}

// Lets lanes that were waiting at an instruction go past it.
static void move_on(Warp* w, Mask lanes) {
    Path before[32];
    int count = w->path_count;
    memcpy(before, w->paths, count * sizeof(Path));
    w->path_count = 0;
    for (const Path* path = before; path < before + count; path++) {
        suspend(w, path->at, path->lanes & ~lanes, path->state);
        suspend(w, path->at + 1, path->lanes & lanes, READY);
    }
}

HANDLER(nothing) {
    (void)mask;
    w->polls += in->polls;
    return in + 1;
}

HANDLER(unimplemented) { finding(w, in, first_lane(mask), "this instruction is not implemented"); }
HANDLER(trap) { finding(w, in, first_lane(mask), "the kernel trapped"); }

HANDLER(branch) {
    bool yields = w->polls > PATIENCE && in->target <= in;
    if (mask == w->active && !yields) return in->target;
    if (yields) w->polls = 0;
    suspend(w, in->target, mask, yields ? YIELDED : READY);
    return leave(w, in, mask);
}

// The table of a switch lies among the instructions: this one, which holds its length, and a branch for each entry.
HANDLER(skip_table) {
    (void)w, (void)mask;
    return in + 1 + in->op[0].at;
}

HANDLER(branch_by_index) {
    EACH_LANE_OF(mask) {
        u32 index = operand(w, in, 0)->lane[l];
        if (index >= in->target->op[0].at) finding(w, in, l, "index %u is past the end of the branch table", index);
        suspend(w, in->target[index + 1].target, 1U << l, READY);
    }
    return leave(w, in, mask);
}

HANDLER(exit_thread) {
    w->live &= ~mask;
    return leave(w, in, mask);
}

// ---- Calls. Arguments and results are variables in local memory, copied between caller and callee.

typedef struct {
    const Routine* routine;  // NULL for a call through a pointer
    u32 *arguments, result, result_bytes;
    int argument_count;
} Call;

// At a routine's `link`. It is all POISON while the thread is not inside the routine.
typedef struct {
    const Instruction* call;
    u8* saved;  // the registers and local memory of the outer call, in a recursion
} Link;

static void swap_frame(Warp* w, u32 l, const Routine* r, u8* saved, bool saving) {
    u8* local = local_memory(w, l) + r->local_start;
    size_t bytes = r->local_end - r->local_start;
    memcpy(saving ? saved : local, saving ? local : saved, bytes);
    for (u32 i = r->register_start; i < r->register_end; i++, bytes += 4) {
        u8* word = (u8*)&((Lanes*)w->files[REGISTERS])[i].lane[l];
        memcpy(saving ? saved + bytes : word, saving ? word : saved + bytes, 4);
    }
}

static const Routine* routine_at(const Warp* w, const Instruction* in, u32 l) {
    const Kernel* k = w->block->launch->kernel;
    for (int i = 1; i < k->routine_count; i++)
        if ((u64)k->routines[i]->function == value_of(w, &in->op[0], l)) return k->routines[i];
    finding(w, in, l, "call through a pointer that is not to a device function");
}

HANDLER(call) {
    const Call* c = in->details;
    EACH_LANE_OF(mask) {
        const Routine* r = c->routine ? c->routine : routine_at(w, in, l);
        u8 *local = local_memory(w, l), *saved = NULL;
        Link* link = (Link*)(local + r->link);
        if ((u64)link->call != UINT64_MAX) {
            if (r->has_arrays) finding(w, in, l, "recursion is not implemented for functions with local arrays");
            saved = checked(malloc(r->local_end - r->local_start + 4UL * (r->register_end - r->register_start)));
            swap_frame(w, l, r, saved, true);
        }
        *link = (Link){in, saved};
        for (int i = 0; i < MIN(c->argument_count, r->function->parameter_count); i++)
            memcpy(local + r->parameters[i], local + c->arguments[i], r->function->parameters[i].bytes);
        suspend(w, r->code, 1U << l, READY);
    }
    return leave(w, in, mask);
}

HANDLER(return_to_caller) {
    const Routine* r = in->details;
    EACH_LANE_OF(mask) {
        u8* local = local_memory(w, l);
        Link link = *(Link*)(local + r->link);
        const Call* c = link.call->details;
        u8 result[c->result_bytes + 1];
        memcpy(result, local + r->result, c->result_bytes);
        memset(local + r->link, POISON, sizeof link);
        if (link.saved) swap_frame(w, l, r, link.saved, false);
        free(link.saved);
        memcpy(local + c->result, result, c->result_bytes);
        suspend(w, link.call + 1, 1U << l, READY);
    }
    return leave(w, in, mask);
}

// ---- Instructions that wait for other lanes. in->inner runs once they have all come.

// The last operand names the lanes, which may be at different instructions of the same kind. So each posts its value.
HANDLER(collective) {
    const Lanes* members = operand(w, in, in->operands - 1);
    const Operand* value = &in->op[in->outputs];
    assign(&w->members, members, mask);
    for (int i = 0; i <= value->wide; i++) assign(&w->posted[i], lanes_of(w, value) + i, mask);
    Lanes outsider, content;
    EACH_VECTOR {
        outsider.vector[v] = (members->vector[v] >> LANE.vector[v] & 1) - 1;
        content.vector[v] = (Bits)((members->vector[v] & w->live & ~mask) == 0);
    }
    Mask outside = mask_of(&outsider) & mask;
    if (outside) finding(w, in, first_lane(outside), "the thread is not in its own member mask");
    if (!(mask & ~mask_of(&content))) return in->inner(w, in, mask);
    suspend(w, in, mask, AT_COLLECTIVE);
    return leave(w, in, mask);
}

// For .aligned instructions, which take all 32 lanes.
HANDLER(whole_warp) {
    if (mask == ALL) return in->inner(w, in, mask);
    if (w->live != ALL) finding(w, in, first_lane(mask), "this needs a whole warp, which has only lanes 0x%x", w->live);
    EACH_LANE_OF(mask) w->members.lane[l] = ALL;
    suspend(w, in, mask, AT_COLLECTIVE);
    return leave(w, in, mask);
}

// Runs each instruction for which all the lanes have now come.
static void complete_collectives(Warp* w) {
    Mask parked = lanes_in_state(w, AT_COLLECTIVE);
    if (!parked) return;
    const Instruction* at[32];
    for (int i = 0; i < w->path_count; i++)
        EACH_LANE_OF(w->paths[i].lanes) at[l] = w->paths[i].at;
    while (parked) {
        const Instruction* in = at[first_lane(parked)];
        Mask members = w->members.lane[first_lane(parked)], group = 0;
        EACH_LANE_OF(parked) {
            bool alike = in->run == collective && at[l]->inner == in->inner && at[l]->mode == in->mode;
            group |= (Mask)((alike || at[l] == in) && w->members.lane[l] == members) << l;
        }
        parked &= ~group;
        if (members & w->live & ~group || (in->run == whole_warp && group != ALL)) continue;
        for (const Path* path = w->paths; path < w->paths + w->path_count; path++)
            if (path->lanes & group) path->at->inner(w, path->at, path->lanes & group);
        move_on(w, group);
    }
}

// ---- Barriers of the block

enum { BAR_SYNC, BAR_ARRIVE, BAR_COUNT, BAR_AND, BAR_OR };

HANDLER(barrier) {
    suspend(w, in, mask, AT_BARRIER);
    return leave(w, in, mask);
}

// __syncthreads_count and its like. One pass counts the votes, and the next gives out the result.
static void reduce_at_barrier(Block* b, Mask warps) {
    u32 yes = 0, all = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (Warp* w = b->warps; w < b->warps + b->warp_count; w++) {
            for (const Path* p = w->paths; warps >> (w - b->warps) & 1 && p < w->paths + w->path_count; p++) {
                const Instruction* in = p->at;
                if (!in->outputs) return;
                if (pass == 0) {
                    yes += __builtin_popcount(predicate(w, &in->op[in->operands - 1]) & p->lanes);
                    all += __builtin_popcount(p->lanes);
                } else {
                    u32 result = in->mode == BAR_COUNT ? yes : truth(in->mode == BAR_AND ? yes == all : yes > 0);
                    EACH_LANE_OF(p->lanes) set_value(w, &in->op[0], l, result);
                }
            }
        }
    }
}

static void open_if_complete(Block* b, Barrier* bar) {
    if (!bar->arrived ||
        (b->live & ~bar->arrived && (!bar->expected || 32U * __builtin_popcount(bar->arrived) < bar->expected)))
        return;
    reduce_at_barrier(b, bar->waiting);
    if (bar->waiting == b->live)
        b->synced = tick(b);
    else
        synchronize_warps(b, bar->arrived, bar->waiting);
    EACH_LANE_OF(bar->waiting) move_on(&b->warps[l], ALL);
    *bar = (Barrier){0};
}

// For a warp all of whose lanes are at a barrier.
static void arrive(Warp* w) {
    const Instruction* in = w->paths[0].at;
    int l = first_lane(w->paths[0].lanes), inputs = in->operands - 2 * in->outputs;
    if (w->path_count > 1 && (starts(in->text, "bar.") || strstr(phrase("%.24s", in->text).text, ".aligned")))
        finding(w, in, l, "divergent barrier: %s, of the same warp, waits at another",
                describe_thread(w->block->launch, w->first_thread + first_lane(w->paths[1].lanes)).text);
    Barrier* bar = &w->block->barriers[operand(w, in, in->outputs)->lane[l] % 16];
    bar->expected = inputs > 1 ? operand(w, in, in->outputs + 1)->lane[l] : 0;
    bar->arrived |= 1U << w->first_thread / 32;
    if (in->mode == BAR_ARRIVE) move_on(w, ALL);
    if (in->mode != BAR_ARRIVE) bar->waiting |= 1U << w->first_thread / 32;
    open_if_complete(w->block, bar);
}

// ---- Running a warp

// Takes the ready path that is furthest behind out of the set.
static const Instruction* next_path(Warp* w) {
    complete_collectives(w);
    Path* best = NULL;
    w->rival = UINT32_MAX;
    for (Path* path = w->paths; path < w->paths + w->path_count; path++) {
        if (path->state != READY) continue;
        if (best) w->rival = MIN(w->rival, MAX(best->at->order, path->at->order));
        if (!best || path->at->order < best->at->order) best = path;
    }
    if (!best) return NULL;
    const Instruction* in = best->at;
    w->active = best->lanes;
    *best = w->paths[--w->path_count];
    return in;
}

// Runs until every lane has exited, yielded or reached a barrier. Gives whether any has yielded.
static bool run_warp(Warp* w) {
    u64 executed = 0;
    for (int i = 0; i < w->path_count; i++)
        if (w->paths[i].state == YIELDED) w->paths[i].state = READY;
    for (const Instruction* in; (in = next_path(w));) {
        const Mask active = w->active;
        const u32 rival = w->rival;
        do {
            Mask mask = in->guard.file ? active & predicate(w, &in->guard) : active;
            in = mask ? in->run(w, in, mask) : in + 1;
            executed++;
        } while (in && in->order < rival);
        if (in) suspend(w, in, active, READY);
    }
    w->block->counts.instructions += executed;
    if (lanes_in_state(w, YIELDED)) return true;
    for (const Path* path = w->paths; path < w->paths + w->path_count; path++)
        if (path->state == AT_COLLECTIVE)
            finding(w, path->at, first_lane(path->lanes),
                    "deadlock: waits for lanes 0x%x of its warp, which never come",
                    w->members.lane[first_lane(path->lanes)] & w->live & ~path->lanes);
    if (w->live) {
        arrive(w);
    } else {
        w->block->live &= ~(1U << w->first_thread / 32);
        for (int i = 0; i < COUNT(w->block->barriers); i++) open_if_complete(w->block, &w->block->barriers[i]);
    }
    return false;
}
