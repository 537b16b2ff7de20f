// How many tokens a second the loader gives rank 0 of 32 under the 8m recipe, if the model takes no time.
#include "../../host/loader.h"

#include "../../host/clock.h"

enum { RANKS = 32, PROTEINS = 2048, LENGTH = 1024, MICRO_BATCH_TOKENS = 32768, STEPS = 500 };

int main(int argc, char** argv) {
    program_start("loader");
    Shards shards;
    Error error = NO_ERROR;
    Batch batch;
    if (argc != 3) DIE_USAGE("give a folder of shards and a seed");
    if (!shards_open(&shards, argv[1], &error)) DIE("%s", error.message);
    if (shards.splits[SPLIT_TRAIN].clusters == 0) DIE("%s: the training split is empty", argv[1]);
    if (!esm2_batch_create(&batch, MICRO_BATCH_TOKENS)) DIE("out of memory");
    uint64_t seed = strtoull(argv[2], NULL, 10);
    int64_t end = (int64_t)STEPS * PROTEINS, tokens = 0, proteins = 0;
    int width = esm2_config("8m").width;
    LoaderPlan plan = {&shards, SPLIT_TRAIN, seed, LENGTH, PROTEINS, MICRO_BATCH_TOKENS, 0, end, 0, RANKS, width};

    Loader loader;
    uint32_t crc = 0;  // of all that the model would see, to compare two versions of the loader
    double started = seconds_now();
    clock_t ticks = clock();
    loader_open(&loader, plan);
    for (const Step* step; (step = loader_next(&loader)) != NULL; proteins += step->proteins) {
        for (int i = 0; i < step->micro_batches; i++) {
            step_pack(&batch, step, i);
            tokens += batch.T;
            crc = checksum(crc, batch.tokens, sizeof *batch.tokens * (size_t)batch.T);
        }
    }
    loader_close(&loader);
    printf("tokens %" PRId64 "\nproteins %" PRId64 "\nchecksum %u\n", tokens, proteins, crc);
    printf("seconds %f\ncpu_seconds %f\n", seconds_now() - started, (double)(clock() - ticks) / CLOCKS_PER_SEC);
    esm2_batch_free(&batch);
    shards_close(&shards);
    finish_stdout();
    return 0;
}
