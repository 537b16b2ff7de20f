// Seeded numbers, models and batches for the C tests.
#ifndef TESTS_FIXTURES_H
#define TESTS_FIXTURES_H

#include "../../esm2.cuh"
#include "check.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static inline real* normals(int64_t n, double std, uint64_t key) {
    real* x = ARRAY(real, n);
    for (int64_t i = 0; i < n; i++) x[i] = (real)(std * random_normal(key, (uint64_t)i));
    return x;
}

// For outputs, so that whatever is left unwritten shows.
static inline real* nans(int64_t n) {
    real* x = ARRAY(real, n);
    for (int64_t i = 0; i < n; i++) x[i] = NAN;
    return x;
}

static inline bool same_bytes(const real* a, const real* b, int64_t n) {
    return memcmp((const void*)a, (const void*)b, sizeof(real) * (size_t)n) == 0;
}

// |actual - expected| / |expected|, where a root mean square below `floor` counts as `floor`.
static inline double relative_error(const real* actual, const real* expected, int64_t n, double floor) {
    double difference = 0, size = 0;
    for (int64_t i = 0; i < n; i++) {
        difference += ((double)actual[i] - expected[i]) * ((double)actual[i] - expected[i]);
        size += (double)expected[i] * expected[i];
    }
    return sqrt(difference / fmax(size, floor * floor * (double)n + 1e-300));
}

#define ESM2_SHAPE(layers, width, heads, ffn, max_length) \
    { layers, width, heads, ffn, max_length, false, false }

// A model in which every term matters: attention is not flat, biases are not 0, and gains are not 1.
static inline void create_varied_model(Model* m, Config config, int max_tokens, Keep keep_what) {
    Plan plan = esm2_plan(max_tokens);
    plan.keep = keep_what;
    CHECK(esm2_create(m, config, plan));
    for (int i = 0; i < m->params.num_tensors; i++) {
        const Tensor* t = &m->params.tensors[i];
        real* values = normals(t->count, t->columns ? 1.5 / sqrt(t->columns) : 0.2, (uint64_t)i);
        for (int64_t j = 0; j < t->count; j++) values[j] += (real)t->mean;
        esm2_write(m, PART_WEIGHTS, t->offset, values, t->count);
    }
}

static inline Token* random_residues(int64_t n, uint64_t key) {
    Token* residues = ARRAY(Token, n);
    for (int64_t i = 0; i < n; i++) residues[i] = (Token)(TOKEN_FIRST_AMINO_ACID + random_bits(key, (uint64_t)i) % 20);
    return residues;
}

static inline Sample masked_sample(const Token* residues, int count, int max_length, int64_t number) {
    Sample s = {0, 0, ARRAY(Token, count + 2), ARRAY(Token, count + 2)};
    esm2_make_sample(&s, residues, count, max_length, 1, number);
    return s;
}

// A masked protein of `length` tokens, the same for the same length, with at least one target.
static inline Sample sample_of_length(int length) {
    Sample s = masked_sample(random_residues(length, (uint64_t)length), length, length, length);
    s.targets[length / 2] = TOKEN_FIRST_AMINO_ACID;
    return s;
}

// Runs these proteins forward and backward.
static inline void run_lengths(Model* m, const int* lengths, int count) {
    Batch batch;
    CHECK(esm2_batch_create(&batch, m->plan.max_tokens));
    for (int i = 0; i < count; i++) {
        Sample s = sample_of_length(lengths[i]);
        CHECK(esm2_batch_add(&batch, &s));
    }
    CHECK(esm2_forward(m, &batch));
    esm2_backward(m);
    esm2_batch_free(&batch);
}

static inline real* fetch_reals(const Model* m, const real* on_device, int64_t n) {
    real* values = ARRAY(real, n);
    copy_to_host(values, on_device, sizeof(real) * (size_t)n, m->device);
    return values;
}

static inline real fetch_one(const Model* m, const floatX* on_device) {
    floatX value;
    copy_to_host(&value, on_device, sizeof value, m->device);
    return (real)value;
}

static inline real* snapshot(const Model* m, Part part) {
    real* values = ARRAY(real, m->params.size);
    esm2_read(values, m, part, 0, m->params.size);
    return values;
}

#endif
