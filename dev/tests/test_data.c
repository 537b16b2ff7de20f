// From shards to micro-batches: order, clusters, crops, masks and packing. It writes into the current folder.
#include "../../host/loader.h"
#include "../../host/meter.h"
#include "../../host/shard_writer.h"
#include "fixtures.h"

TEST(masking_has_the_published_rates) {
    enum { RESIDUES = 500, PROTEINS = 4000 };
    Token* residues = random_residues(RESIDUES, 1);
    residues[7] = esm2_token('X');
    double masked = 0, changed = 0, unchanged = 0, rare = 0, *replacements = ARRAY(double, VOCAB);
    for (int number = 0; number < PROTEINS; number++) {
        Sample s = masked_sample(residues, RESIDUES, 1024, number);
        CHECK(s.length == RESIDUES + 2 && s.tokens[0] == TOKEN_CLS && s.tokens[RESIDUES + 1] == TOKEN_EOS);
        CHECK(s.targets[0] == NO_TARGET && s.targets[RESIDUES + 1] == NO_TARGET);
        for (int i = 0; i < RESIDUES; i++) {
            Token token = s.tokens[i + 1], target = s.targets[i + 1];
            CHECK(target == NO_TARGET ? token == residues[i] : target == residues[i]);
            if (target == NO_TARGET) continue;
            rare += i == 7;
            if (token != TOKEN_MASK && token != target) changed++, replacements[token]++;
            masked += token == TOKEN_MASK, unchanged += token == target;
        }
    }
    double all = (double)RESIDUES * PROTEINS;
    CHECK_NEAR(masked / all, 0.12, 1e-3);
    CHECK_NEAR(changed / all, 0.015 * 19 / 20, 3e-4);  // one random draw in 20 is the residue itself
    CHECK_NEAR(unchanged / all, 0.015 * 21 / 20, 3e-4);
    CHECK_NEAR(rare / PROTEINS, 0.15, 0.02);
    for (int token = 0; token < VOCAB; token++) {
        bool standard = token >= 4 && token < 24;
        CHECK_NEAR(replacements[token] / changed, standard ? 0.05 : 0, standard ? 0.006 : 0);
    }
}

TEST(masks_follow_from_the_sample_number) {
    Token* residues = random_residues(300, 1);
    Sample a = masked_sample(residues, 300, 1024, 5), again = masked_sample(residues, 300, 1024, 5);
    Sample next_epoch = masked_sample(residues, 300, 1024, 5 + (1LL << 32));
    CHECK(memcmp(a.tokens, again.tokens, 302) == 0 && memcmp(a.targets, again.targets, 302) == 0);
    CHECK(memcmp(a.targets, next_epoch.targets, 302) != 0);
}

TEST(crops_are_uniform_and_reach_both_ends) {
    const Token whole[] = {TOKEN_CLS, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, TOKEN_EOS};
    double starts[5] = {0};
    for (int number = 0; number < 10000; number++) {
        Sample s = masked_sample(whole + 1, 10, 8, number);
        for (int i = 0; i < 8; i++) s.tokens[i] = s.targets[i] == NO_TARGET ? s.tokens[i] : s.targets[i];
        int start = s.tokens[1] - 4;
        CHECK(s.length == 8 && start >= 0 && start <= 4 && memcmp(s.tokens, whole + start, 8) == 0);
        starts[start]++;
    }
    for (int start = 0; start < 5; start++) CHECK_NEAR(starts[start], 2000, 150);
}

TEST(an_epoch_visits_each_cluster_once_in_a_new_order) {
    static const int64_t sizes[] = {1, 2, 3, 64, 65, 1003, 70000};
    for (int i = 0; i < COUNT(sizes); i++) {
        int64_t n = sizes[i], repeats = 0, *visits = ARRAY(int64_t, n);
        for (int64_t number = 0; number < 3 * n; number++) {
            int64_t cluster = esm2_sample_cluster(9, number, n);
            CHECK(cluster >= 0 && cluster < n && visits[cluster]++ == number / n);
            repeats += cluster == esm2_sample_cluster(9, number + n, n);
        }
        CHECK(repeats < 15);
    }
}

TEST(the_order_forgets_a_sorted_input) {
    const int64_t n = 5000000000;  // more than 32 bits
    double mean = 0, product = 0;
    for (int64_t i = 0; i < 20000; i++) {
        double x = (double)esm2_sample_cluster(1, i, n) / (double)n,
               next = (double)esm2_sample_cluster(1, i + 1, n) / (double)n;
        mean += x / 20000, product += x * next / 20000;
    }
    CHECK_NEAR(mean, 0.5, 0.01);
    CHECK_NEAR(product, 0.25, 0.01);
}

static int length_of(int64_t record) { return 1 + (int)(random_bits(3, (uint64_t)record) % 150); }

// Records 0 to 3 form one cluster, and the rest one each.
static void write_and_open(Shards* shards, int records, int64_t file_limit, int64_t hole) {
    Error error = NO_ERROR;
    ShardWriter w;
    shard_writer_open(&w, path_printf("shards"), &error);
    w.file_limit = file_limit;
    for (int r = 0; r < records; r++) {
        if (r == records / 2 && hole) CHECK(fseeko(w.tokens.stream, hole, SEEK_CUR) == 0);
        if (r == records / 2) w.tokens.size += hole;
        shard_writer_add(&w, random_residues(length_of(r), (uint64_t)r), length_of(r), phrase("p%d", r).s, (uint64_t)r);
        w.entries[r].starts_cluster = r == 0 || r > 3;
    }
    shard_writer_finish(&w, "{}");
    shard_writer_close(&w);
    CHECK(!error.set && shards_open(shards, "shards", &error));
}

static void check_records(Shards* shards, int records) {
    Error error = NO_ERROR;
    Record record = {NULL, NULL, 0, 0, NULL, 0};
    CHECK(shards->splits[SPLIT_TRAIN].records == records);
    for (int r = 0; r < records; r++) {
        CHECK(shards_read(&record, shards, SPLIT_TRAIN, r, VOCAB, &error) && record.length == length_of(r));
        CHECK(memcmp(record.tokens, random_residues(record.length, (uint64_t)r), (size_t)record.length) == 0);
        CHECK(strcmp(phrase("%.*s", (int)record.id_length, record.id).s, phrase("p%d", r).s) == 0);
    }
    free(record.buffer);
    shards_close(shards);
}

TEST(shards_span_files_and_a_smaller_set_replaces_them) {
    Shards shards;
    write_and_open(&shards, 500, 4000, 0);
    CHECK(shards.num_files > 5);
    check_records(&shards, 500);
    write_and_open(&shards, 10, 4000, 0);
    CHECK(shards.num_files == 1 && !path_exists("shards/tokens-00001.bin"));
    check_records(&shards, 10);
}

// Whole files go, and so do the first and last records of others. Some entries never had a record.
TEST(dropped_records_leave_their_files) {
    Error error = NO_ERROR;
    ShardWriter w;
    shard_writer_open(&w, path_printf("shards"), &error);
    w.file_limit = 1000;
    int64_t bytes = 0;
    for (int r = 0; r < 300; r++) {
        for (int i = 0; i < (r % 100 == 0 ? 30 : r % 3); i++) {
            shard_writer_add(&w, i % 2 ? NULL : random_residues(200, 1), 200, "dropped", 0)->dropped = 1;
        }
        shard_writer_add(&w, random_residues(length_of(r), (uint64_t)r), length_of(r), phrase("p%d", r).s, (uint64_t)r);
        bytes += (int64_t)(sizeof(RecordHeader) + strlen(phrase("p%d", r).s)) + length_of(r);
    }
    shard_writer_sweep(&w);
    shard_writer_finish(&w, "{}");
    shard_writer_close(&w);
    Shards shards;
    CHECK(!error.set && shards_open(&shards, "shards", &error));
    CHECK(shards.token_bytes == bytes + shards.num_files * (int64_t)sizeof(ShardHeader));
    check_records(&shards, 300);
}

TEST(the_progress_line_has_the_rate_and_the_time_left) {
    CHECK(strcmp(meter_line("records", 5000, 200000000, 800000000, 25).s, "5,000 records  8 MB/s  25%  1m 15s left") ==
          0);
    CHECK(strcmp(meter_line("records", 5000, 200000000, -1, 25).s, "5,000 records  8 MB/s  200 MB read") == 0);
}

// The gap is a hole in a sparse file, so this takes no time. test_prepro.py has a slow twin that writes every byte.
TEST(shards_past_4_gib_read_back) {
    Shards shards;
    write_and_open(&shards, 20, 1LL << 36, 5LL << 30);
    CHECK(shards.token_bytes > 5LL << 30);
    check_records(&shards, 20);
}

TEST(the_loader_delivers_each_sample_once_in_even_micro_batches) {
    Shards shards;
    write_and_open(&shards, 103, 1 << 20, 0);
    LoaderPlan plan = {&shards, SPLIT_TRAIN, 1, 100, 37, 500, 300, 40300, 0, 1, 64};
    Loader loader;
    Batch batch;
    loader_open(&loader, plan);
    CHECK(esm2_batch_create(&batch, plan.max_tokens));
    int *seen = ARRAY(int, plan.end), *draws = ARRAY(int, 103);
    for (const Step* step; (step = loader_next(&loader)) != NULL;) {
        for (const Drawn* d = step->drawn; d < step->drawn + step->proteins; d++) {
            int64_t number = d->sample.number;
            CHECK(number >= step->first && number < step->first + step->proteins && seen[number]++ == 0);
            draws[d->record]++;
            if (number > 1000) continue;
            int length = length_of(d->record);
            Sample expected = masked_sample(random_residues(length, (uint64_t)d->record), length, 100, number);
            CHECK(d->sample.length == expected.length);
            CHECK(memcmp(d->sample.tokens, expected.tokens, (size_t)expected.length) == 0);
            CHECK(memcmp(d->sample.targets, expected.targets, (size_t)expected.length) == 0);
        }
        int64_t tokens = 0;
        for (int i = 0; i < step->micro_batches; i++) {
            step_pack(&batch, step, i);
            tokens += batch.T;
            CHECK_NEAR(batch.T, (double)step->tokens / step->micro_batches, 50);
        }
        CHECK(tokens == step->tokens && step->micro_batches <= (tokens + 449) / 450);
    }
    for (int64_t number = 0; number < plan.end; number++) CHECK(seen[number] == (number >= plan.first));
    CHECK(draws[0] + draws[1] + draws[2] + draws[3] == 400);  // epochs
    for (int r = 0; r < 103; r++) CHECK_NEAR(draws[r], r < 4 ? 100 : 400, r < 4 ? 30 : 0);
    loader_close(&loader);
    esm2_batch_free(&batch);
    shards_close(&shards);
}

// The first 4 of the 1,006 records are one cluster, so an epoch is 1,003 proteins.
TEST(ranks_share_each_epoch_and_each_steps_work) {
    Shards shards;
    write_and_open(&shards, 1006, 1 << 20, 0);
    for (int ranks = 1; ranks <= 4; ranks++) {
        int* seen = ARRAY(int, 1006);
        int64_t work[4][3] = {{0}};
        for (int rank = 0; rank < ranks; rank++) {
            LoaderPlan plan = {&shards, SPLIT_TRAIN, 1,    100,   501, 500,
                               1003,    2006,        rank, ranks, 8};  // the last step has 1
            Loader loader;
            loader_open(&loader, plan);
            for (const Step* step; (step = loader_next(&loader)) != NULL;) {
                for (const Drawn* d = step->drawn; d < step->drawn + step->proteins; d++) {
                    seen[d->record < 4 ? 0 : d->record]++;
                    work[rank][(step->first - 1003) / 501] += protein_cost(d->sample.length, 8);
                }
                CHECK((step->micro_batches == 0) == (step->proteins == 0));
            }
            loader_close(&loader);
            for (int s = 0; s < 2; s++) CHECK_NEAR((double)work[rank][s] / (double)work[0][s], 1, 0.005);
        }
        for (int r = 0; r < 1006; r++) CHECK(seen[r] == (r == 0 || r >= 4));
    }
    shards_close(&shards);
}
