// The loader's threads, with a system under it that is slow or short of threads. It writes into the current folder.
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

#include "../../host/clock.h"

static atomic_int reads_begun, reads_to_gather, threads_asked, refuse_every;
static atomic_bool waited_in_vain;

// No read ends until `reads_to_gather` have begun.
static ssize_t gathering_pread(int fd, void* to, size_t count, off_t offset) {
    reads_begun++;
    for (double deadline = seconds_now() + 30; reads_begun < reads_to_gather && !waited_in_vain; sleep_for(0.001)) {
        if (seconds_now() > deadline) waited_in_vain = true;
    }
    return pread(fd, to, count, offset);
}

static int scarce_pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*work)(void*),
                                 void* data) {
    return refuse_every && threads_asked++ % refuse_every == 0 ? EAGAIN
                                                               : pthread_create(thread, attributes, work, data);
}

#define pread gathering_pread
#define pthread_create scarce_pthread_create
#include "../../host/loader.h"
#include "../../host/shard_writer.h"
#include "fixtures.h"

enum { RECORDS = 64, STEPS = 6, LENGTH = 40 };

static LoaderPlan write_and_plan(Shards* shards) {
    Error error = NO_ERROR;
    ShardWriter w;
    shard_writer_open(&w, path_printf("shards"), &error);
    for (int r = 0; r < RECORDS; r++)
        shard_writer_add(&w, random_residues(1 + r, (uint64_t)r), 1 + r, "p", (uint64_t)r);
    shard_writer_finish(&w, "{}");
    shard_writer_close(&w);
    CHECK(!error.set && shards_open(shards, "shards", &error));
    LoaderPlan plan = {shards, SPLIT_TRAIN, 1, LENGTH, RECORDS, 500, 0, (int64_t)STEPS * RECORDS, 0, 1, 64};
    return plan;
}

static void check_samples(LoaderPlan plan) {
    Loader loader;
    int64_t seen = 0;
    loader_open(&loader, plan);
    for (const Step* step; (step = loader_next(&loader)) != NULL;) {
        for (const Drawn* d = step->drawn; d < step->drawn + step->proteins; d++, seen++) {
            int residues = 1 + (int)d->record;
            Sample s =
                masked_sample(random_residues(residues, (uint64_t)d->record), residues, LENGTH, d->sample.number);
            CHECK(d->sample.length == s.length && memcmp(d->sample.tokens, s.tokens, (size_t)s.length) == 0);
            CHECK(memcmp(d->sample.targets, s.targets, (size_t)s.length) == 0);
        }
    }
    loader_close(&loader);
    CHECK(seen == plan.end);
}

// 64 proteins are a rank's share of 2,048 among 32. At 2 ms a read, 2 million tokens a second take 14 reads at once.
TEST(reads_overlap) {
    Shards shards;
    LoaderPlan plan = write_and_plan(&shards);
    reads_to_gather = reads_begun + 2 * 14;
    check_samples(plan);
    CHECK(!waited_in_vain);
    shards_close(&shards);
}

TEST(samples_are_the_same_with_few_threads_or_none) {
    Shards shards;
    LoaderPlan plan = write_and_plan(&shards);
    for (refuse_every = 3; refuse_every > 0; refuse_every--) check_samples(plan);
    CHECK(threads_asked > 0);
    shards_close(&shards);
}

TEST(damage_is_reported_whichever_reader_meets_it) {
    Shards shards;
    LoaderPlan plan = write_and_plan(&shards);
    plan.end = RECORDS;
    int fd = open("shards/tokens-00000.bin", O_RDWR);
    for (int r = 0; r < RECORDS; r++) {
        off_t address = (off_t)shards.splits[SPLIT_TRAIN].addresses[r];
        uint32_t crc = 0, wrong = 1;
        CHECK(pread(fd, &crc, 4, address) == 4 && pwrite(fd, &wrong, 4, address) == 4);
        Loader loader;
        loader_open(&loader, plan);
        loader_close(&loader);  // loader_next would exit
        CHECK(strstr(loader.ring[0].error.message, phrase("at byte %ld is damaged", (long)address).s));
        CHECK(pwrite(fd, &crc, 4, address) == 4);
    }
    CHECK(close(fd) == 0);
    shards_close(&shards);
}
