// The data loader: turns sample numbers into micro-batches, several steps ahead of the model.
//
// What a step holds follows from the seed and its sample numbers alone. So each coming step is prepared by a thread
// of its own that shares nothing with the others, and to wait for a step is to join its thread.
//
// On a network file system a read takes milliseconds, however small it is, and a GPU can use 7,000 proteins a second.
// So a step's thread has several readers fetch its proteins, and their waits overlap.
#ifndef HOST_LOADER_H
#define HOST_LOADER_H

#include <pthread.h>

#include "../esm2.cuh"
#include "shards.h"

enum { STEPS_AHEAD = 4, MAX_READERS = 16, FEWEST_READS = 4, TASK_STACK_BYTES = 1 << 20 };

// Work that goes on beside ours. If the system has no thread to spare (`ulimit -u`), it is done on the spot.
typedef struct {
    pthread_t thread;
    bool threaded;
} Task;

static inline void task_start(Task* task, void* (*work)(void*), void* argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) abort();
    (void)pthread_attr_setstacksize(&attributes, TASK_STACK_BYTES);  // the default follows `ulimit -s`, and may be vast
    task->threaded = pthread_create(&task->thread, &attributes, work, argument) == 0;
    (void)pthread_attr_destroy(&attributes);
    if (!task->threaded) work(argument);
}

static inline void task_finish(Task* task) {
    if (task->threaded && pthread_join(task->thread, NULL) != 0) abort();
    task->threaded = false;
}

typedef struct {
    const Shards* shards;
    int split;
    uint64_t seed;
    int max_length;
    int batch_size;      // proteins in a step
    int max_tokens;      // in a micro-batch; at least max_length
    int64_t first, end;  // the sample numbers to deliver
    int rank, ranks;     // of every step, this loader reads one rank's share
    int width;           // of the model, which decides what a protein costs
} LoaderPlan;

typedef struct {
    Sample sample;
    int64_t cluster, record;
    int micro_batch;
} Drawn;

typedef struct {
    const LoaderPlan* plan;
    int64_t first;               // sample number
    int all_proteins, proteins;  // of all ranks, and of this one
    int64_t all_tokens, tokens;
    int micro_batches;
    Drawn* drawn;    // (proteins) longest first
    Token* storage;  // of the samples' tokens and targets
    int64_t capacity;
    Error error;
    Task task;
    bool running;
} Step;

static inline int compare_longest_first(const void* left, const void* right) {
    const Sample *a = &((const Drawn*)left)->sample, *b = &((const Drawn*)right)->sample;
    return a->length != b->length ? b->length - a->length : (a->number > b->number) - (a->number < b->number);
}

static inline int64_t record_in_cluster(const Split* split, uint64_t seed, int64_t number, int64_t cluster) {
    const uint32_t* members = &split->cluster_starts[cluster];
    return members[0] + esm2_sample_member(seed, number, members[1] - members[0]);
}

static inline int64_t record_of_sample(const Split* split, uint64_t seed, int64_t number) {
    return record_in_cluster(split, seed, number, esm2_sample_cluster(seed, number, split->clusters));
}

// Picks the step's records. The index has their lengths, so nothing is read yet. It is far larger than any cache,
// and every rank looks up every protein: in three short loops, the processor can wait for many look-ups at once.
static inline void step_draw(Step* step) {
    const LoaderPlan* plan = step->plan;
    const Split* split = &plan->shards->splits[plan->split];
    Drawn* end = step->drawn + step->all_proteins;
    for (Drawn* d = step->drawn; d < end; d++) {
        d->sample.number = step->first + (d - step->drawn);
        d->cluster = esm2_sample_cluster(plan->seed, d->sample.number, split->clusters);
    }
    for (Drawn* d = step->drawn; d < end; d++) {
        d->record = record_in_cluster(split, plan->seed, d->sample.number, d->cluster);
    }
    step->all_tokens = 0;
    for (Drawn* d = step->drawn; d < end; d++) {
        d->sample.length = esm2_sample_length(split->lengths[d->record], plan->max_length);
        step->all_tokens += d->sample.length;
    }
    qsort(step->drawn, (size_t)step->all_proteins, sizeof(Drawn), compare_longest_first);
}

// In a block, n tokens meet 12 x width^2 weights each, and in attention 2 x width x n numbers each.
static inline int64_t protein_cost(int64_t n, int64_t width) { return 6 * width * n + n * n; }

// A step takes as long as its slowest rank. So each protein, longest first, goes to the rank with the least work so
// far. Every rank works that out for itself, and keeps its own.
static inline void step_take_share(Step* step) {
    const LoaderPlan* plan = step->plan;
    int64_t* work = NEW(int64_t, plan->ranks);
    step->tokens = step->proteins = 0;
    for (int i = 0; i < step->all_proteins; i++) {
        int rank = 0, length = step->drawn[i].sample.length;
        for (int r = 1; r < plan->ranks; r++) {
            if (work[r] < work[rank]) rank = r;
        }
        work[rank] += protein_cost(length, plan->width);
        if (rank != plan->rank) continue;
        step->drawn[step->proteins++] = step->drawn[i];
        step->tokens += length;
    }
    free(work);
}

// Deals each protein, longest first, to the emptiest of `count` micro-batches. False if one overflows.
static inline bool step_deal(Step* step, int count) {
    int* load = NEW(int, count);
    bool fits = true;
    for (Drawn* d = step->drawn; fits && d < step->drawn + step->proteins; d++) {
        d->micro_batch = 0;
        for (int m = 1; m < count; m++) {
            if (load[m] < load[d->micro_batch]) d->micro_batch = m;
        }
        load[d->micro_batch] += d->sample.length;
        fits = load[d->micro_batch] <= step->plan->max_tokens;
    }
    free(load);
    return fits;
}

// One of a step's readers. It makes the samples first, first + stride, and so on.
typedef struct {
    const Step* step;
    int first, stride;
    Error error;
    Task task;
} StepReader;

static inline void* step_read_some(void* argument) {
    StepReader* reader = (StepReader*)argument;
    const LoaderPlan* plan = reader->step->plan;
    Record record = {NULL, NULL, 0, 0, NULL, 0};
    for (int i = reader->first; i < reader->step->proteins; i += reader->stride) {
        Drawn* d = &reader->step->drawn[i];
        if (!shards_read(&record, plan->shards, plan->split, d->record, VOCAB, &reader->error)) break;
        esm2_make_sample(&d->sample, record.tokens, record.length, plan->max_length, plan->seed, d->sample.number);
    }
    free(record.buffer);
    return NULL;
}

// Each sample has its place before any is read, so it does not matter which reader is quickest.
static inline void step_read(Step* step) {
    RESERVE(Token, step->storage, step->capacity, 2 * step->tokens);
    Token* next = step->storage;
    for (Drawn* d = step->drawn; d < step->drawn + step->proteins; d++) {
        d->sample.tokens = next;
        d->sample.targets = next + d->sample.length;
        next = d->sample.targets + d->sample.length;
    }
    int count = (step->proteins + FEWEST_READS - 1) / FEWEST_READS;
    if (count > MAX_READERS) count = MAX_READERS;
    StepReader* readers = NEW(StepReader, count);
    for (int i = 0; i < count; i++) {
        readers[i].step = step, readers[i].first = i, readers[i].stride = count;
        task_start(&readers[i].task, step_read_some, &readers[i]);
    }
    for (int i = 0; i < count; i++) {
        task_finish(&readers[i].task);
        if (!step->error.set) step->error = readers[i].error;
    }
    free(readers);
}

static inline void* step_prepare(void* argument) {
    Step* step = (Step*)argument;
    const LoaderPlan* plan = step->plan;
    step_draw(step);
    step_take_share(step);
    step->micro_batches = (int)((step->tokens + plan->max_tokens - 1) / plan->max_tokens);
    while (!step_deal(step, step->micro_batches)) step->micro_batches++;
    step_read(step);
    return NULL;
}

static inline void step_pack(Batch* batch, const Step* step, int micro_batch) {
    esm2_batch_clear(batch);
    for (const Drawn* d = step->drawn; d < step->drawn + step->proteins; d++) {
        if (d->micro_batch == micro_batch && !esm2_batch_add(batch, &d->sample)) abort();  // step_deal made it fit
    }
}

// It must stay where it is between loader_open and loader_close.
typedef struct {
    LoaderPlan plan;
    int64_t next_sample;  // the first that no thread has been given
    int64_t delivered;    // steps
    Step ring[STEPS_AHEAD];
} Loader;

static inline void loader_start_step(Loader* loader, Step* step) {
    int64_t left = loader->plan.end - loader->next_sample;
    if (left <= 0) return;
    step->first = loader->next_sample;
    step->all_proteins = left < loader->plan.batch_size ? (int)left : loader->plan.batch_size;
    loader->next_sample += step->all_proteins;
    task_start(&step->task, step_prepare, step);
    step->running = true;
}

static inline bool loader_join_step(Step* step) {
    if (!step->running) return false;
    task_finish(&step->task);
    step->running = false;
    return true;
}

static inline void loader_open(Loader* loader, LoaderPlan plan) {
    memset(loader, 0, sizeof *loader);
    loader->plan = plan;
    loader->next_sample = plan.first;
    for (Step* step = loader->ring; step < loader->ring + STEPS_AHEAD; step++) {
        step->plan = &loader->plan;
        step->drawn = NEW(Drawn, plan.batch_size);
        loader_start_step(loader, step);
    }
}

// The next step, which is good until the next call, or NULL after the last. Exits if its data is damaged.
static inline const Step* loader_next(Loader* loader) {
    if (loader->delivered > 0) loader_start_step(loader, &loader->ring[(loader->delivered - 1) % STEPS_AHEAD]);
    Step* step = &loader->ring[loader->delivered++ % STEPS_AHEAD];
    if (!loader_join_step(step)) return NULL;
    die_on(&step->error);
    return step;
}

static inline void loader_close(Loader* loader) {
    for (Step* step = loader->ring; step < loader->ring + STEPS_AHEAD; step++) {
        loader_join_step(step);
        free(step->drawn);
        free(step->storage);
    }
}

#endif
