// Runs the warps of a block, and the blocks of a grid. Seed 0 takes both in order; any other shuffles them.
#pragma once

#include "decode.h"

// One piece of memory holds a block with its warps, registers, shared memory and local memory.
static Block* new_block(Launch* launch, jmp_buf* abandon) {
    const Kernel* k = launch->kernel;
    size_t warps = (launch->threads + 31) / 32, shared = round_up(launch->shared_bytes, 1024);
    size_t cells = shared >> k->cell_shift, registers = k->registers * sizeof(Lanes), local = 32UL * k->local_bytes;
    Block* b = zeroed(sizeof *b + warps * (sizeof(Warp) + registers + local) + shared + 3 * cells * sizeof(u32));
    *b = (Block){.launch = launch, .cell_shift = k->cell_shift, .cells = cells, .clock = TICK, .abandon = abandon};
    b->warps = (Warp*)(b + 1);
    b->warp_count = (int)warps;
    b->writer = (u32*)(b->warps + warps);
    b->reader = b->writer + cells;
    b->rival_reader = b->reader + cells;
    b->shared = (u8*)(b->rival_reader + cells);
    const u32 *size = launch->block, *grid = launch->grid;
    // In the order of OF_BLOCK_NAMES, and below of OF_THREAD_NAMES. start_block sets the block's own index.
    const u32 of_block[] = {0,
                            0,
                            0,
                            size[0],
                            size[1],
                            size[2],
                            grid[0],
                            grid[1],
                            grid[2],
                            launch->dynamic_bytes,
                            launch->grid_barrier >> 32,
                            launch->grid_barrier};
    for (int i = 0; i < COUNT(of_block); i++) broadcast(&b->of_block[i], of_block[i]);
    for (size_t number = 0; number < warps; number++) {
        Warp* w = &b->warps[number];
        w->block = b;
        w->first_thread = 32 * number;
        w->files[REGISTERS] = b->shared + shared + number * (registers + local);
        w->files[CONSTANTS] = (u8*)k->constants;
        w->files[OF_THREAD] = (u8*)w->of_thread;
        w->files[OF_BLOCK] = (u8*)b->of_block;
        w->files[SCRATCH] = w->files[NO_FILE] = (u8*)w->scratch;
        w->local = w->files[REGISTERS] + registers;
        EACH_LANE {
            u32 t = w->first_thread + l, bit = 1U << l;
            const u32 of_thread[] = {t % size[0],
                                     t / size[0] % size[1],
                                     t / size[0] / size[1],
                                     l,
                                     number,
                                     bit,
                                     bit - 1,
                                     2 * bit - 1,
                                     -2 * bit,
                                     -bit};
            for (int i = 0; i < COUNT(of_thread); i++) w->of_thread[i].lane[l] = of_thread[i];
        }
    }
    return b;
}

static void free_block(Block* b) {
    if (b->launch->entry) add_counts(&b->launch->entry->counts, &b->counts);
    for (int i = 0; i < b->warp_count; i++) free(b->warps[i].copies);
    free(b);
}

static void start_block(Block* b, u64 turn) {
    const Launch* launch = b->launch;
    u64 number = ((unsigned __int128)turn * launch->stride + launch->shift) % launch->blocks;
    b->turn = turn;
    b->random = launch->seed + number;
    broadcast(&b->of_block[0], number % launch->grid[0]);
    broadcast(&b->of_block[1], number / launch->grid[0] % launch->grid[1]);
    broadcast(&b->of_block[2], number / launch->grid[0] / launch->grid[1]);
    memset(b->shared, POISON, launch->shared_bytes);
    memset(b->writer, UNWRITTEN, b->cells * sizeof(u32));
    memset(b->barriers, 0, sizeof b->barriers);
    b->synced = tick(b);
    b->live = low_bits(b->warp_count);
    for (Warp* w = b->warps; w < b->warps + b->warp_count; w++) {
        w->live = low_bits(launch->threads - w->first_thread);
        w->polls = w->copy_count = w->path_count = 0;
        memset(w->local, POISON, 32UL * launch->kernel->local_bytes);
        suspend(w, launch->kernel->routines[0]->code, w->live, READY);
    }
}

// Runs until the block has finished, or seems to be waiting for another block.
static void run_block(Block* b) {
    for (int rounds_waited = 0; b->live && rounds_waited < 2;) {
        int order[32];  // of the warps, shuffled as it is filled
        for (int i = 0; i < b->warp_count; i++) {
            int other = settings.seed ? (int)(next_random(&b->random) % (i + 1)) : i;
            order[i] = i;
            order[i] = order[other];
            order[other] = i;
        }
        bool ran = false, yielded = false;
        for (int i = 0; i < b->warp_count; i++) {
            Warp* w = &b->warps[order[i]];
            if (lanes_in_state(w, AT_BARRIER) == w->live) continue;
            yielded |= run_warp(w);
            ran = true;
        }
        const Warp* stuck = &b->warps[b->live ? first_lane(b->live) : 0];
        if (!ran) finding(stuck, stuck->paths[0].at, first_lane(stuck->live), "deadlock: the barrier never fills");
        rounds_waited = yielded ? rounds_waited + 1 : 0;
    }
}

// A host thread runs one block after another. If all of its blocks are waiting, it takes on one more, as a GPU would
// have: a scan with look-back, or a barrier across the grid, needs that.
static void* run_blocks(void* argument) {
    Launch* launch = argument;
    jmp_buf abandon;
    if (setjmp(abandon)) return NULL;
    Block **waiting = NULL, *spare = NULL;
    int count = 0;
    while (!__atomic_load_n(&launch->report, __ATOMIC_RELAXED)) {
        int newest = count;
        u64 turn = __atomic_fetch_add(&launch->taken, 1, __ATOMIC_RELAXED);
        if (turn >= launch->blocks && !count) break;
        if (turn < launch->blocks) {
            waiting = grown(waiting, count, sizeof(void*));
            start_block(waiting[count++] = spare ? spare : new_block(launch, &abandon), turn);
            spare = NULL;
        }
        // Those that wait are polled only while their number is small, or when there is nothing else to do.
        for (int i = count - 1; i >= (newest < count && count > 8 ? newest : 0); i--) {
            run_block(waiting[i]);
            if (waiting[i]->live) continue;
            if (spare) free_block(spare);
            spare = waiting[i];
            waiting[i] = waiting[--count];
        }
    }
    if (spare) free_block(spare);
    free(waiting);
    return NULL;
}

static u64 common_factor(u64 a, u64 b) { return b ? common_factor(b, a % b) : a; }

// The block whose turn is t is (t * stride + shift) mod blocks, which takes each once if the stride is coprime.
static void run_launch(void* argument) {
    Launch* launch = argument;
    launch->stride = 1;
    if (settings.seed) {
        launch->shift = next_random(&launch->seed) % launch->blocks;
        do launch->stride = next_random(&launch->seed) % launch->blocks;
        while (common_factor(launch->stride, launch->blocks) != 1);
    }
    in_parallel(run_blocks, launch, launch->kernel->prints ? 1 : launch->blocks);
    if (launch->report) fail("%s", launch->report);
}
