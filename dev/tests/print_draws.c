// Prints the id of each protein that the loader delivers, after its epoch: print_draws DIR EPOCHS.
#include "../../host/loader.h"

int main(int argc, char** argv) {
    if (argc != 3) DIE_USAGE("usage: print_draws DIR EPOCHS");
    Error error = NO_ERROR;
    Shards shards;
    shards_open(&shards, argv[1], &error);
    die_on(&error);
    int64_t clusters = shards.splits[SPLIT_TRAIN].clusters;
    LoaderPlan plan = {&shards, SPLIT_TRAIN, 1, 64, 500, 4096, 0, clusters * strtoll(argv[2], NULL, 10), 0, 1, 64};
    Loader loader;
    Record record = {NULL, NULL, 0, 0, NULL, 0};
    loader_open(&loader, plan);
    for (const Step* step; (step = loader_next(&loader)) != NULL;) {
        for (const Drawn* d = step->drawn; d < step->drawn + step->proteins; d++) {
            if (!shards_read(&record, &shards, SPLIT_TRAIN, d->record, VOCAB, &error)) break;
            printf("%" PRId64 " %.*s\n", d->sample.number / clusters, (int)record.id_length, record.id);
        }
    }
    loader_close(&loader);
    shards_close(&shards);
    free(record.buffer);
    die_on(&error);
    return 0;
}
