// The operations that esm2.cuh lists, for the CPU. Each unpacks its arguments and calls plain.h or a tuned twin.
//
// With ESM2_PLAIN (make OPS=plain), or in double precision, only plain.h is used.
#ifndef CPU_OPS_H
#define CPU_OPS_H

#include "device.h"
#include "plain.h"
#include "ranks.h"

#if defined(ESM2_PLAIN) || defined(ESM2_FP64)
#define FASTEST(op, device, ...) ((void)(device), plain_##op(__VA_ARGS__))
#define OPS_NAME "plain loops", ""
#else
#include "attention.h"
#include "layers.h"
#define FASTEST(op, device, ...) tuned_##op(__VA_ARGS__, device)
#define OPS_NAME VECTOR_NAME, MATMUL_NAME
#endif

// For attention, which --attention can also choose at run time.
#define CHOSEN(op, device, ...) \
    ((device)->attention == ATTENTION_PLAIN ? plain_##op(__VA_ARGS__) : FASTEST(op, device, __VA_ARGS__))

static inline const char* device_name(Device* device) {
    int threads = cpu_threads();
    (void)snprintf(device->name, sizeof device->name, "CPU, %d thread%s, %s%s", threads, threads > 1 ? "s" : "",
                   OPS_NAME);
    return device->name;
}

static inline void embedding_forward(floatX* x, const Tensor* embedding, const real* scales, Pass d) {
    plain_embedding_forward(x, embedding->value, d.batch->tokens, scales, d.T, d.C);
}

static inline void embedding_backward(const floatX* dx, const Tensor* embedding, const real* scales, Pass d) {
    plain_embedding_backward(embedding->grad, dx, d.batch->tokens, scales, d.T, d.C);
}

static inline void positions_forward(floatX* x, const Tensor* table, Pass d) {
    plain_positions_forward(x, table->value, d.batch->positions, d.T, d.C);
}

static inline void positions_backward(const floatX* dx, const Tensor* table, Pass d) {
    plain_positions_backward(table->grad, dx, d.batch->positions, d.T, d.C);
}

static inline void dropout(floatX* y, const floatX* x, const floatX* residual, Dropout r, Pass d) {
    plain_dropout(y, x, residual, r, d.batch, d.T, d.C);
}

static inline void layernorm_forward(floatX* y, real* stats, const floatX* x, Layer p, Pass d) {
    FASTEST(layernorm_forward, d.device, y, stats, x, p.weight->value, p.bias->value, d.T, d.C);
}

static inline void layernorm_backward(floatX* dx, const floatX* dy, const floatX* x, const real* stats, Layer p,
                                      const floatX* residual, Pass d) {
    FASTEST(layernorm_backward, d.device, dx, p.weight->grad, p.bias->grad, dy, x, stats, p.weight->value, residual,
            d.T, d.C);
}

static inline void linear_forward(floatX* y, const floatX* x, Layer p, const floatX* residual, Pass d) {
    FASTEST(linear_forward, d.device, y, x, p.weight->value, p.bias->value, residual, d.T, p.weight->columns,
            p.weight->rows);
}

static inline void linear_backward(floatX* dx, const floatX* dy, const floatX* x, Layer p, Pass d) {
    FASTEST(linear_backward, d.device, dx, p.weight->grad, p.bias->grad, dy, x, p.weight->value, d.T, p.weight->columns,
            p.weight->rows);
}

static inline void linear_gelu_forward(floatX* y, floatX* z, const floatX* x, Layer p, Pass d) {
    linear_forward(z, x, p, NULL, d);
    FASTEST(gelu_forward, d.device, y, z, (int64_t)d.T * p.weight->rows);
}

static inline void linear_gelu_backward(floatX* dx, floatX* dy, const floatX* z, const floatX* x, Layer p, Pass d) {
    FASTEST(gelu_backward, d.device, dy, dy, z, (int64_t)d.T * p.weight->rows);
    linear_backward(dx, dy, x, p, d);
}

static inline void rotary_forward(floatX* qkv, const real* rotations, Pass d) {
    plain_rotary(qkv, rotations, d.batch->positions, 1, d.T, d.C, d.H);
}

static inline void rotary_backward(floatX* dqkv, const real* rotations, Pass d) {
    plain_rotary(dqkv, rotations, d.batch->positions, -1, d.T, d.C, d.H);
}

static inline void attention_forward(floatX* y, real* logsumexp, const floatX* qkv, Pass d) {
    CHOSEN(attention_forward, d.device, y, logsumexp, qkv, d.batch->offsets, d.batch->proteins, d.T, d.C, d.H);
}

static inline void attention_backward(floatX* dqkv, const floatX* dy, const floatX* y, const real* logsumexp,
                                      const floatX* qkv, Pass d) {
    CHOSEN(attention_backward, d.device, dqkv, dy, y, logsumexp, qkv, d.batch->offsets, d.batch->proteins, d.T, d.C,
           d.H);
}

static inline void gather_forward(floatX* picked, const floatX* x, Pass d) {
    plain_gather_forward(picked, x, d.batch->target_rows, d.batch->M, d.C);
}

static inline void gather_backward(floatX* dx, const floatX* dpicked, Pass d) {
    plain_gather_backward(dx, dpicked, d.batch->target_rows, d.batch->M, d.T, d.C);
}

static inline void decoder_forward(real* logits, const floatX* x, Layer p, Pass d) {
    FASTEST(linear_forward, d.device, logits, x, p.weight->value, p.bias->value, NULL, d.T, d.C, VOCAB_PADDED);
}

static inline void decoder_backward(floatX* dx, const floatX* dlogits, const floatX* x, Layer p, Pass d) {
    FASTEST(linear_backward, d.device, dx, p.weight->grad, p.bias->grad, dlogits, x, p.weight->value, d.T, d.C,
            VOCAB_PADDED);
}

static inline void loss_forward(double* sum, const real* logits, Pass d) {
    *sum += plain_loss_forward(logits, d.batch->labels, d.T);
}

static inline void loss_backward(floatX* dlogits, const real* logits, Pass d) {
    plain_loss_backward(dlogits, logits, d.batch->labels, d.T);
}

static inline void fill_normal(real* x, int64_t first, int64_t n, double mean, double std, uint64_t key,
                               Device* device) {
    (void)device;
    plain_fill_normal(x, first, n, mean, std, key);
}

static inline void sum_of_squares(double* sum, const real* x, int64_t n, Device* device) {
    *sum = FASTEST(sum_of_squares, device, x, n);
}

// There is nothing to round, and unless the weights are sharded, `values` is `w` itself.
static inline void round_weights(floatX* values, const real* w, int64_t n, Device* device) {
    if (values != w) copy_to_device(values, w, sizeof(real) * (size_t)n, device);
}

static inline void adamw_step(floatX* values, real* w, real* m, real* v, const real* g, int64_t n, AdamStep s,
                              Device* device) {
    plain_adamw_step(w, m, v, g, n, s);
    round_weights(values, w, n, device);
}

#endif
