// Queues work, and runs it as late as CUDA allows: when the host waits for it. Where streams leave the order open,
// seed 0 runs the newest work first, which is what a missing event least expects. Other seeds vary the choice, and
// may also run work that the host is not waiting for.
//
// Anything that must happen in stream order is a function given to `enqueue`.
#pragma once

#include "base.h"

typedef struct CUstream_st Stream;

// The moment at which a stream has finished its first `count` items.
typedef struct {
    Stream* stream;
    u64 count;
} Moment;

typedef struct Work {
    void (*run)(void*);
    bool (*is_ready)(const void*);  // for work that depends on another process
    void* argument;                 // freed afterwards
    Moment after;
    u64 issued, number;  // among all work, and in its stream
    struct Work* next;
} Work;

struct CUstream_st {
    Work *head, *tail;
    u64 enqueued, finished, needed;  // items; the host is waiting for the first `needed`
    int number;
    bool blocking, destroyed, polled;
    Stream* next;
};

static Stream legacy_stream;  // also the head of the list of streams
static u64 work_issued, busy_nanoseconds;

static Stream* new_stream(bool blocking) {
    Stream* s = zeroed(sizeof *s);
    *s = (Stream){.number = legacy_stream.next ? legacy_stream.next->number + 1 : 1,
                  .blocking = blocking,
                  .next = legacy_stream.next};
    return legacy_stream.next = s;
}

static Moment end_of(Stream* s) { return (Moment){s, s->enqueued}; }
static bool has_passed(Moment m) { return !m.stream || m.stream->finished >= m.count; }

static void append_work(Stream* s, void (*run)(void*), void* argument, Moment after) {
    Work* work = zeroed(sizeof *work);
    *work = (Work){run, NULL, argument, after, ++work_issued, ++s->enqueued, NULL};
    *(s->head ? &s->tail->next : &s->head) = work;
    s->tail = work;
}

// The legacy stream waits for every blocking stream, and they for it.
static void order_with_legacy_stream(Stream* s) {
    for (Stream* other = &legacy_stream; other; other = other->next) {
        bool waits = s == &legacy_stream ? other->blocking : s->blocking && other == &legacy_stream;
        if (waits && other->head) append_work(s, NULL, NULL, end_of(other));
    }
}

static Work* enqueue(Stream* s, void (*run)(void*), const void* argument, size_t bytes) {
    order_with_legacy_stream(s);
    append_work(s, run, duplicate(argument, bytes), (Moment){0});
    return s->tail;
}

// Marks as needed everything that must run before a moment.
static void require(Moment m) {
    if (has_passed(m) || m.stream->needed >= m.count) return;
    u64 known = m.stream->needed;
    m.stream->needed = m.count;
    for (const Work* work = m.stream->head; work && work->number <= m.count; work = work->next)
        if (work->number > known) require(work->after);
}

// Gives whether all that is needed has run. If not, the rest is waiting for another process.
static bool run_required(void) {
    u64 random = settings.seed * 1000003 + work_issued, policy = settings.seed ? next_random(&random) : 0;
    bool at_random = policy & 1, eager = policy & 2;
    while (true) {
        Stream* best = NULL;
        bool unfinished = false;
        u64 best_rank = 0;
        for (Stream* s = &legacy_stream; s; s = s->next) {
            unfinished |= s->finished < s->needed;
            if (!s->head || !has_passed(s->head->after) || (s->finished >= s->needed && !eager)) continue;
            if (s->head->is_ready && !s->head->is_ready(s->head->argument)) continue;
            u64 rank = at_random ? next_random(&random) : s->head->issued;
            if (best && rank < best_rank) continue;
            best = s;
            best_rank = rank;
        }
        if (!unfinished || !best) return !unfinished;
        Work* work = best->head;
        u64 started = nanoseconds();
        if (work->run) work->run(work->argument);
        busy_nanoseconds += nanoseconds() - started;
        best->head = work->next;
        best->finished++;
        free(work->argument);
        free(work);
    }
}

static void require_all(void) {
    for (Stream* s = &legacy_stream; s; s = s->next) require(end_of(s));
}

static void wait_for_required(void) {
    for (u32 pause = 50; !run_required(); pause = MIN(2 * pause, 2000)) usleep(pause);
}
