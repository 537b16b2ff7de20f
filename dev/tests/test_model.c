// What the model, the batch and the optimizer promise. It is built for the CPU, and with nvcc for a GPU.
#include "../../host/machine.h"
#include "fixtures.h"
// After the engine, whose types it uses.
#include "../../cpu/plain.h"

// How far two ways to the same number may lie apart. In bf16 one different rounding sets off others.
#define ROUNDING (BF16 ? 1e-2 : 1e-6)

static const Config SMALL = ESM2_SHAPE(3, 48, 2, 80, 200);

TEST(vocabulary_is_esm2s) {
    const char* letters = "LAGVSERTIDPKQNFYMHWCXBUZO.-";
    for (int i = 0; letters[i]; i++) CHECK(esm2_token(letters[i]) == 4 + i);
    CHECK(esm2_token('J') == TOKEN_UNK && esm2_token('<') == TOKEN_UNK);
    CHECK(strcmp(esm2_token_name(TOKEN_MASK), "<mask>") == 0);
}

TEST(all_six_sizes_have_the_published_parameter_counts) {
    static const char* const names[] = {"8m", "35m", "150m", "650m", "3b", "15b"};
    static const int64_t counts[] = {7512353, 33501153, 148139553, 651042593, 2839004193, 15129098273};
    static const int head_sizes[] = {16, 24, 32, 64, 64, 128};
    for (int i = 0; i < COUNT(names); i++) {
        Model m;
        Plan plan = esm2_plan(1 << 20);
        CHECK(esm2_describe(&m, esm2_config(names[i]), plan));
        CHECK(m.params.count == counts[i] && m.config.width / m.config.heads == head_sizes[i]);
        CHECK(m.params.decoder.bias->offset > counts[i] - VOCAB);
        double activations = (16.0 * m.config.layers + 12) * m.config.width * plan.max_tokens;
        double bytes = (BF16 ? 18 : 16) * (double)counts[i] + sizeof(floatX) * activations;
        CHECK_NEAR((double)m.memory.size / bytes, 1.02, 0.02);
        esm2_free(&m);
    }
}

TEST(impossible_shapes_and_batches_are_refused) {
    Model m;
    Plan plan = esm2_plan(16);
    Config uneven = ESM2_SHAPE(1, 30, 4, 8, 8), odd = ESM2_SHAPE(1, 30, 2, 8, 8), fine = ESM2_SHAPE(1, 16, 2, 8, 8);
    CHECK(!esm2_create(&m, uneven, plan) && !esm2_create(&m, odd, plan) && !esm2_create(&m, esm2_config("9m"), plan));
    Batch batch;
    Sample eight = sample_of_length(8), nine = sample_of_length(9);
    CHECK(esm2_create(&m, fine, plan) && esm2_batch_create(&batch, 24));
    run_lengths(&m, &eight.length, 1);
    double norm = esm2_summarize(&m).grad_norm;
    CHECK(esm2_batch_add(&batch, &nine) && !esm2_forward(&m, &batch));
    esm2_backward(&m);
    CHECK(norm > 0 && esm2_summarize(&m).grad_norm == norm);
    esm2_batch_clear(&batch);
    for (int i = 0; i < 3; i++) CHECK(esm2_batch_add(&batch, &eight));
    CHECK(!esm2_batch_add(&batch, &eight) && batch.T == 24 && batch.proteins == 3 && !esm2_forward(&m, &batch));
    esm2_batch_free(&batch);
    esm2_free(&m);
}

TEST(token_dropout_scales_each_protein_by_its_own_masks) {
    Token plain[12] = {0, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 2}, masked[12], none[12];
    memcpy(masked, plain, sizeof plain);
    masked[4] = TOKEN_MASK;
    memset(none, NO_TARGET, sizeof none);
    Sample samples[] = {{0, 12, plain, none}, {1, 12, masked, none}, {2, 1, masked + 4, none}};
    Model m;
    Batch batch;
    create_varied_model(&m, SMALL, 100, KEEP_ALL);
    CHECK(esm2_batch_create(&batch, 100));
    for (int i = 0; i < 3; i++) CHECK(esm2_batch_add(&batch, &samples[i]));
    CHECK(esm2_forward(&m, &batch));
    float x[25], alanine = fetch_one(&m, m.params.embedding->value + 5L * SMALL.width);
    for (int64_t t = 0; t < 25; t++) x[t] = fetch_one(&m, m.acts.blocks[0].x + t * SMALL.width);
    CHECK_NEAR(x[1] / alanine, 0.88, ROUNDING);
    CHECK_NEAR(x[13] / alanine, 0.96, ROUNDING);
    CHECK(x[16] == 0 && x[24] == 0);  // also where all of a protein is masked
    esm2_batch_free(&batch);
    esm2_free(&m);
}

TEST(a_protein_does_not_notice_its_neighbours) {
    Model m;
    create_varied_model(&m, SMALL, 400, KEEP_NOTHING);
    const int alone[] = {77}, first[] = {77, 130, 5}, last[] = {9, 190, 77};
    run_lengths(&m, alone, 1);
    int64_t count = (int64_t)m.batch.M * VOCAB_PADDED;
    float* expected = fetch_reals(&m, m.acts.logits, count);
    run_lengths(&m, first, 3);
    CHECK_NEAR(relative_error(fetch_reals(&m, m.acts.logits, count), expected, count, 0), 0, ROUNDING);
    run_lengths(&m, last, 3);
    float* at_the_end = fetch_reals(&m, m.acts.logits + (int64_t)m.batch.M * VOCAB_PADDED - count, count);
    CHECK_NEAR(relative_error(at_the_end, expected, count, 0), 0, ROUNDING);
    esm2_free(&m);
}

static const int LENGTHS[] = {3, 70, 1, 129, 40};

static float* gradients_of(Model* m, Summary* summary) {
    esm2_clear(m);
    run_lengths(m, LENGTHS, COUNT(LENGTHS));
    *summary = esm2_summarize(m);
    CHECK(isfinite(summary->loss) && isfinite(summary->grad_norm));
    return m->plan.keep == KEEP_NOTHING ? NULL : snapshot(m, PART_GRADIENTS);
}

TEST(a_part_full_pack_ignores_what_the_buffers_held) {
    Model m;
    Summary clean, dirty;
    create_varied_model(&m, SMALL, 1000, KEEP_ALL);
    float* expected = gradients_of(&m, &clean);
    char* activations = (char*)m.acts.blocks[0].x;
    size_t bytes = (size_t)(m.memory.base + m.memory.size - activations);
    copy_to_device(activations, memset(keep(bytes), 0xff, bytes), bytes, m.device);
#ifdef __CUDACC__
    device_wait(m.device);  // the batch's buffers are among those, and uploads do not expect company
#else
    memset(m.device->scratch, 0xff, sizeof(float) * (size_t)m.device->scratch_floats);
#endif
    CHECK(same_bytes(gradients_of(&m, &dirty), expected, m.params.size) && dirty.loss == clean.loss);
    esm2_free(&m);
}

TEST(keeping_less_changes_memory_and_nothing_else) {
    Model m[3];
    Summary summary[3];
    float* gradients[3];
    for (int keep_what = 0; keep_what < 3; keep_what++) {
        create_varied_model(&m[keep_what], SMALL, 300, (Keep)keep_what);
        gradients[keep_what] = gradients_of(&m[keep_what], &summary[keep_what]);
        CHECK(summary[keep_what].loss == summary[0].loss);
    }
    CHECK(same_bytes(gradients[KEEP_INPUTS], gradients[KEEP_ALL], m[0].params.size));
    CHECK(m[KEEP_NOTHING].memory.size < m[KEEP_INPUTS].memory.size &&
          m[KEEP_INPUTS].memory.size < m[KEEP_ALL].memory.size);
    for (int i = 0; i < 3; i++) esm2_free(&m[i]);
}

TEST(rounded_weights_alone_give_the_same_loss) {
    Model both, rounded;
    Summary expected, actual;
    Plan plan = esm2_plan(300);
    plan.keep = KEEP_NOTHING, plan.rounded_only = true;
    create_varied_model(&both, SMALL, 300, KEEP_NOTHING);
    CHECK(esm2_create(&rounded, SMALL, plan));
    esm2_write(&rounded, PART_WEIGHTS, 0, snapshot(&both, PART_WEIGHTS), both.params.size);
    gradients_of(&both, &expected), gradients_of(&rounded, &actual);
    CHECK(actual.loss == expected.loss);
    esm2_free(&both);
    esm2_free(&rounded);
    CHECK(esm2_describe(&rounded, esm2_config("15b"), plan));
    CHECK_NEAR((double)rounded.memory.size / (double)rounded.params.count, BF16 ? 2.1 : 4, 0.02);
    esm2_free(&rounded);
}

TEST(micro_batches_add_up_to_the_whole_batch) {
    Model m;
    Summary whole;
    create_varied_model(&m, SMALL, 300, KEEP_ALL);
    float* expected = gradients_of(&m, &whole);
    esm2_clear(&m);
    run_lengths(&m, LENGTHS, 1);
    run_lengths(&m, LENGTHS + 1, 4);
    Summary cut = esm2_summarize(&m);
    CHECK(cut.targets == whole.targets);
    CHECK_NEAR(cut.loss, whole.loss, ROUNDING);
    float* gradients = snapshot(&m, PART_GRADIENTS);
    CHECK_NEAR(relative_error(gradients, expected, m.params.size, 0), 0, ROUNDING);
    CHECK_NEAR(cut.grad_norm, sqrt(plain_sum_of_squares(gradients, m.params.size)) / (double)whole.targets, 1e-5);
    esm2_free(&m);
}

TEST(dropout_follows_the_sample_and_not_the_cut) {
    Model m;
    Summary without, whole, other_seed;
    Config config = SMALL;
    config.learned_positions = config.no_token_dropout = true;
    create_varied_model(&m, config, 300, KEEP_ALL);
    gradients_of(&m, &without);
    esm2_set_dropout(&m, 0.1, 2);
    gradients_of(&m, &other_seed);
    esm2_set_dropout(&m, 0.1, 1);
    float* expected = gradients_of(&m, &whole);
    CHECK(whole.loss != without.loss && whole.loss != other_seed.loss);
    esm2_clear(&m);
    run_lengths(&m, LENGTHS + 2, 3);
    run_lengths(&m, LENGTHS, 2);
    CHECK_NEAR(relative_error(snapshot(&m, PART_GRADIENTS), expected, m.params.size, 0), 0, ROUNDING);
    esm2_free(&m);
}

// Two independent masks drop the same number with probability rate^2. The limits are 5 standard deviations.
TEST(dropout_keeps_the_mean_and_no_two_masks_are_alike) {
    enum { LENGTH = 500, WIDTH = 400 };
    Model m;
    Batch batch;
    Sample s = sample_of_length(LENGTH);
    CHECK(esm2_describe(&m, SMALL, esm2_plan(8)) && esm2_batch_create(&batch, 2 * LENGTH));
    for (s.number = 0; s.number < 2; s.number++) CHECK(esm2_batch_add(&batch, &s));
    esm2_set_dropout(&m, 0.1, 1);
    const BlockParams* blocks = m.params.blocks;
    Dropout r = dropout_of(BRANCH_ATTENTION, blocks[0].proj, m.dropout);
    Dropout branch = dropout_of(BRANCH_FEED_FORWARD, blocks[0].down, m.dropout);
    Dropout layer = dropout_of(BRANCH_ATTENTION, blocks[1].proj, m.dropout);
    double mean = 0, both[5] = {0}, n = (double)LENGTH * WIDTH;
    for (int t = 0; t < LENGTH; t++) {
        for (unsigned c = 0; c < WIDTH; c++) {
            float own = dropout_factor(r, &batch, t, c);
            float others[] = {dropout_factor(branch, &batch, t, c), dropout_factor(layer, &batch, t, c),
                              dropout_factor(r, &batch, t + LENGTH, c), dropout_factor(r, &batch, t + 1, c),
                              dropout_factor(r, &batch, t, c + 1)};
            mean += own / n;
            for (int i = 0; i < COUNT(both); i++) both[i] += (own == 0 && others[i] == 0) / n;
        }
    }
    CHECK_NEAR(mean, 1, 0.004);
    for (int i = 0; i < COUNT(both); i++) CHECK_NEAR(both[i], 0.01, 0.0012);
    esm2_batch_free(&batch);
    esm2_free(&m);
}

TEST(any_layer_and_the_logits_can_be_read) {
    Model all, lean;
    Batch batch;
    Sample s = sample_of_length(70);
    create_varied_model(&all, SMALL, 70, KEEP_ALL);
    create_varied_model(&lean, SMALL, 70, KEEP_NOTHING);
    CHECK(esm2_batch_create(&batch, 70) && esm2_batch_add(&batch, &s) && esm2_forward(&all, &batch));
    int64_t n = 70L * SMALL.width;
    for (int layer = 0; layer <= SMALL.layers; layer++) {
        float* hidden = nans(n);
        const floatX* expected = layer < SMALL.layers ? all.acts.blocks[layer].x : all.acts.hidden;
        CHECK(esm2_encode(&lean, &batch, layer));
        esm2_read_hidden(hidden, &lean);
        CHECK(hidden[0] == fetch_one(&all, expected) && hidden[n - 1] == fetch_one(&all, expected + n - 1));
    }
    CHECK(!esm2_encode(&lean, &batch, -1) && !esm2_encode(&lean, &batch, SMALL.layers + 1));

    float* logits = nans((int64_t)batch.M * VOCAB);
    esm2_read_logits(logits, &all);
    double loss = 0;
    for (int64_t i = 0; i < batch.M; i++) loss += plain_loss_forward(logits + i * VOCAB, batch.labels + i, 1);
    CHECK_NEAR(loss / batch.M, esm2_summarize(&all).loss, 1e-5);

    CHECK(esm2_encode(&all, &batch, 1));
    esm2_backward(&all);  // has no loss to start from
    CHECK(esm2_summarize(&all).grad_norm == 0);
    esm2_batch_free(&batch);
    esm2_free(&all);
    esm2_free(&lean);
}

// With zero weights the logits are the decoder's bias. Runs `count` targets with the label `label`.
static void run_labels(Model* m, int count, Token label) {
    Sample s = sample_of_length(count);
    memset(s.targets, label, (size_t)count);
    Batch batch;
    CHECK(esm2_batch_create(&batch, count) && esm2_batch_add(&batch, &s) && esm2_forward(m, &batch));
    esm2_backward(m);
    esm2_batch_free(&batch);
}

TEST(only_33_tokens_enter_the_softmax) {
    Model m;
    Plan plan = esm2_plan(100);
    CHECK(esm2_create(&m, SMALL, plan));
    run_labels(&m, 50, 7);
    CHECK_NEAR(esm2_summarize(&m).loss, 3.496508, 1e-6);
    CHECK_NEAR(exp(esm2_summarize(&m).loss), 33, 1e-5);
    float* gradient = fetch_reals(&m, m.params.decoder.bias->grad, VOCAB_PADDED);
    for (int v = VOCAB; v < VOCAB_PADDED; v++) CHECK(gradient[v] == 0);
    esm2_free(&m);
}

TEST(the_loss_is_a_mean_over_targets_not_over_batches) {
    Model m;
    Plan plan = esm2_plan(100);
    CHECK(esm2_create(&m, SMALL, plan));
    float logits[VOCAB];
    for (int v = 0; v < VOCAB; v++) logits[v] = v == 4 ? -1 : v == 5 ? -3 : (float)log((1 - exp(-1) - exp(-3)) / 31);
    esm2_write(&m, PART_WEIGHTS, m.params.decoder.bias->offset, logits, VOCAB);
    run_labels(&m, 10, 4);
    run_labels(&m, 100, 5);
    CHECK_NEAR(esm2_summarize(&m).loss, 2.81818, BF16 ? 1e-2 : 1e-5);
    esm2_free(&m);
}

TEST(no_targets_and_no_proteins_are_harmless) {
    Model m;
    Summary before;
    create_varied_model(&m, SMALL, 300, KEEP_ALL);
    float *gradients = gradients_of(&m, &before), *weights = snapshot(&m, PART_WEIGHTS);
    for (int alone = 0; alone < 2; alone++) {
        if (alone) esm2_clear(&m);
        run_labels(&m, 20, NO_TARGET);
        run_lengths(&m, NULL, 0);
        Summary s = esm2_summarize(&m);
        if (!alone) CHECK(s.loss == before.loss && same_bytes(snapshot(&m, PART_GRADIENTS), gradients, m.params.size));
        if (!alone) continue;
        CHECK(s.targets == 0 && s.loss == 0 && s.grad_norm == 0);
        esm2_update(&m, s, esm2_adamw(), 1e-2);
        CHECK(m.updates == 0 && same_bytes(snapshot(&m, PART_WEIGHTS), weights, m.params.size));
    }
    esm2_free(&m);
}

TEST(rotary_pairs_halves_and_uses_the_given_frequencies) {
    Model m;
    Config config = ESM2_SHAPE(1, 64, 1, 8, 1024);
    Plan plan = esm2_plan(8);
    plan.keep = KEEP_NOTHING;
    CHECK(esm2_create(&m, config, plan));
    CHECK_NEAR(m.frequencies[1], 0.749894, 1e-6);
    m.frequencies[1] = 0.75f;
    esm2_set_frequencies(&m, m.frequencies);
    float qkv[192] = {0};
    qkv[1] = qkv[64 + 1] = qkv[128 + 1] = 1;
    const int position = 1023;
    plain_rotary(qkv, fetch_reals(&m, m.rotations, 1024L * 64), &position, 1, 1, 64, 1);
    for (int i = 0; i < 128; i++) CHECK_NEAR(qkv[i], i % 64 == 1 ? cos(767.25) : i % 64 == 33 ? sin(767.25) : 0, 1e-6);
    CHECK(qkv[128 + 1] == 1);  // values are not turned
    esm2_free(&m);
}

TEST(initial_weights_follow_the_recipe) {
    Model m;
    Config config = ESM2_SHAPE(8, 128, 4, 256, 16);
    Plan plan = esm2_plan(16);
    plan.keep = KEEP_NOTHING;
    CHECK(esm2_create(&m, config, plan));
    esm2_init_weights(&m, 1);
    float* first = snapshot(&m, PART_WEIGHTS);
    for (const Tensor* t = m.params.tensors; t < m.params.tensors + m.params.num_tensors; t++) {
        CONTEXT("%s.%s", t->name, t->role);
        bool weight = strcmp(t->role, "weight") == 0,
             adds = strcmp(t->name, "proj") == 0 || strcmp(t->name, "down") == 0;
        double rms = sqrt(plain_sum_of_squares(first + t->offset, t->count) / (double)t->count);
        if (t->columns) CHECK_NEAR(rms / (adds ? 0.005 : 0.02), 1, 0.04);
        if (!t->columns) CHECK(rms == (weight ? 1 : 0));
        CHECK(fetch_one(&m, t->value) == (float)(floatX)first[t->offset]);
    }
    CHECK(first[m.params.blocks[0].up.weight->offset] != first[m.params.blocks[1].up.weight->offset]);
    esm2_init_weights(&m, 2);
    CHECK(first[0] != *snapshot(&m, PART_WEIGHTS));
    esm2_init_weights(&m, 1);
    CHECK(same_bytes(first, snapshot(&m, PART_WEIGHTS), m.params.size));
    esm2_free(&m);
}

// Ten losses cannot see a wrong decay, so this follows the paper's formulas with a large one.
TEST(adamw_clips_corrects_and_decays_matrices_only) {
    Model m;
    Config config = ESM2_SHAPE(1, 8, 1, 5, 4);
    create_varied_model(&m, config, 4, KEEP_ALL);
    int64_t size = m.params.size;
    double *first = ARRAY(double, size), *second = ARRAY(double, size), lr = 0.1;
    AdamW adamw = esm2_adamw();
    adamw.weight_decay = 0.5;
    for (int step = 1; step <= 6; step++) {
        float *sum = normals(size, step % 2 ? 1 : 1e-7, (uint64_t)step), *before = snapshot(&m, PART_WEIGHTS);
        esm2_write(&m, PART_GRADIENTS, 0, sum, size);
        m.targets = 5;
        adamw.clip = step == 5 ? 0 : 1;
        esm2_update(&m, esm2_summarize(&m), adamw, lr);
        double norm = sqrt(plain_sum_of_squares(sum, size)) / 5, scale = step == 5 ? 1 : fmin(1, 1 / norm);
        CHECK((norm > 1) == (step % 2 == 1));
        float* after = snapshot(&m, PART_WEIGHTS);
        for (const Tensor* t = m.params.tensors; t < m.params.tensors + m.params.num_tensors; t++) {
            for (int64_t i = t->offset; i < t->offset + t->count; i++) {
                double g = sum[i] * scale / 5;
                first[i] = 0.9 * first[i] + 0.1 * g;
                second[i] = 0.98 * second[i] + 0.02 * g * g;
                double direction = first[i] / (1 - pow(0.9, step)) / (sqrt(second[i] / (1 - pow(0.98, step))) + 1e-8);
                double decayed = before[i] * (t->columns ? 1 - lr * 0.5 : 1);
                CHECK_NEAR(after[i], decayed - lr * direction, 1e-6);
            }
            CHECK(fetch_one(&m, t->value) == (float)(floatX)after[t->offset]);
        }
    }
    esm2_free(&m);
}

// The usual estimate is 6 operations a parameter a token, and 12 x layers x width for each token attended to.
TEST(flops_are_counted_for_real_lengths) {
    Batch batch;
    Sample a = sample_of_length(100), b = sample_of_length(700);
    CHECK(esm2_batch_create(&batch, 800) && esm2_batch_add(&batch, &a) && esm2_batch_add(&batch, &b));
    double usual = 6 * 651042593.0 * 800 + 12.0 * 33 * 1280 * (100 * 100 + 700 * 700);
    CHECK_NEAR(training_flops(esm2_config("650m"), &batch) / usual, 1, 0.004);
    esm2_batch_free(&batch);
}

TEST(schedules_have_the_known_values) {
    Schedule linear = {DECAY_LINEAR, 4e-4, 4e-5, 2000, 500000}, cosine = {DECAY_COSINE, 4e-4, 4e-5, 2000, 500000};
    static const int64_t done[] = {0, 1, 1000, 2000, 126500, 251000, 450200, 500000, 900000};
    static const double lines[] = {0, 2e-7, 2e-4, 4e-4, 3e-4, 2e-4, 4e-5, 4e-5, 4e-5};
    static const double cosines[] = {0, 2e-7, 2e-4, 4e-4, 3.47279221e-4, 2.2e-4, 4.88098271e-5, 4e-5, 4e-5};
    for (int i = 0; i < COUNT(done); i++) {
        CHECK_NEAR(esm2_learning_rate(linear, done[i]), lines[i], 1e-12);
        CHECK_NEAR(esm2_learning_rate(cosine, done[i]), cosines[i], 1e-12);
    }
    Schedule no_warmup = {DECAY_COSINE, 1, 0.1, 0, 10}, all_warmup = {DECAY_LINEAR, 1, 0.1, 10, 10};
    CHECK(esm2_learning_rate(no_warmup, 0) == 1 && esm2_learning_rate(all_warmup, 10) == 0.1);
}
