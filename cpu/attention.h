// Tiled attention: the mathematics of plain.h, a small block of scores at a time (as in FlashAttention).
//
// A thread takes one head of one protein and copies its rows together. Heads are short (16 floats in the 8M model),
// so vector lanes run along the protein instead: a span of tokens is transposed to (h, SPAN), one token a lane, and
// the other tokens stream past it. Lanes never mix, so a softmax needs no sum across a vector, and the spare lanes
// at a protein's end need no mask: whatever they compute is not copied out.
//
// Scores are kept in base 2, with log2(e) / sqrt(h) folded into q, because 2^x is cheaper than e^x. Each block
// is summed from zero and then added to the total: a thousand small terms added one by one to a large sum lose
// enough to put a trained model's gradients off by 1e-4.
#ifndef CPU_ATTENTION_H
#define CPU_ATTENTION_H

#include "device.h"
#include "tile.h"

enum {
    ROWS = 4,  // of a tile
    SPAN_VECS = REGISTERS == 32 ? 4 : 3,
    SPAN = SPAN_VECS * LANES,
    KEYS_AT_ONCE = 64,     // forward: their scores against a span stay in the L1 cache
    QUERIES_AT_ONCE = 32,  // backward: likewise, with two such blocks
};

// One head of one protein.
typedef struct {
    int64_t n, h;
    int64_t wide;                        // h in whole vectors: the length of a copied row
    int64_t C;                           // its rows lie C apart in y, and 3C apart in qkv
    int64_t in_y, in_qkv, in_logsumexp;  // where it starts
    float scale;                         // 1 / sqrt(h)
    float* scratch;
} Head;

// Copied rows come in whole tiles, so a tile at the edge reads zeros.
INLINE int64_t padded_rows(int64_t n) { return round_up(n, 2L * ROWS); }

INLINE float* head_take(Head* head, int64_t floats) {
    float* start = head->scratch;
    head->scratch += round_up(floats, 16);
    return start;
}

// Scratch space for one thread: the backward pass takes the most.
static inline int64_t head_scratch_floats(const int* offsets, int proteins, int64_t h) {
    int64_t longest = 0, wide = round_up(h, LANES);
    for (int p = 0; p < proteins; p++) {
        if (offsets[p + 1] - offsets[p] > longest) longest = offsets[p + 1] - offsets[p];
    }
    return round_up(padded_rows(longest) * (3 * wide + 2) + 5 * wide * SPAN + 256, 1024);
}

// Tasks are numbered head by head within protein by protein.
static inline Head head_of(int64_t task, const int* offsets, int64_t T, int64_t C, int64_t H, float* scratch) {
    int64_t h = C / H, first = offsets[task / H], n = offsets[task / H + 1] - first, index = task % H;
    Head head;
    head.n = n, head.h = h, head.wide = round_up(h, LANES), head.C = C;
    head.in_y = first * C + index * h;
    head.in_qkv = first * 3 * C + index * h;
    head.in_logsumexp = index * T + first;
    head.scale = 1 / sqrtf((float)h);
    head.scratch = scratch;
    return head;
}

// to (padded_rows(n), wide) = scale * from (n, h)
INLINE void copy_rows(float* to, const float* from, int64_t stride, int64_t n, const Head* head, float scale) {
    for (int64_t i = 0; i < n; i++) {
        for (int64_t c = 0; c < head->h; c += LANES) {
            vec_store(to + i * head->wide + c, scale * vec_load_some(from + i * stride + c, head->h - c, 0));
        }
    }
    memset(to + n * head->wide, 0, sizeof(float) * (size_t)((padded_rows(n) - n) * head->wide));
}

// to (wide, SPAN) = scale * the transpose of from (n, h)
INLINE void copy_span(float* to, const float* from, int64_t stride, int64_t n, const Head* head, float scale) {
    if (n < SPAN) memset(to, 0, sizeof(float) * (size_t)(head->h * SPAN));
    transpose(to, SPAN, from, stride, n, head->h, scale);
}

// sums (h, SPAN) += rows^T weights, for rows (n, wide) and weights (n, SPAN)
INLINE void add_weighted_rows(float* sums, const float* rows, const float* weights, int64_t n, const Head* head,
                              int vecs) {
    for (int64_t c = 0; c < head->h; c += ROWS) {
        Tile t;
        tile_zero(&t, ROWS, vecs);
        tile_multiply(&t, ROWS, vecs, matrix(rows + c, 1, head->wide), weights, SPAN, n);
        tile_add_to(sums + c * SPAN, SPAN, &t, ROWS, vecs);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Forward: a span of queries, with the keys streaming past

// The online softmax. Each query keeps the largest score so far, and its sums relative to that score. When a block
// of keys raises the maximum, the sums shrink to match.
INLINE void attend_span(float* y, float* logsumexp, const float* q, const float* k, const float* v, const Head* head,
                        int vecs) {
    float p[KEYS_AT_ONCE * SPAN] __attribute__((aligned(64)));
    Vec max[4], sum[4];
    UNROLL for (int64_t i = 0; i < vecs; i++) max[i] = vec_splat(-INFINITY), sum[i] = vec_splat(0);
    memset(y, 0, sizeof(float) * (size_t)(head->wide * SPAN));

    for (int64_t first = 0; first < head->n; first += KEYS_AT_ONCE) {
        int64_t keys = min64(KEYS_AT_ONCE, head->n - first);
        Vec new_max[4], block_sum[4];
        UNROLL for (int64_t i = 0; i < vecs; i++) new_max[i] = max[i], block_sum[i] = vec_splat(0);
        for (int64_t j = 0; j < keys; j += ROWS) {
            Tile s;
            tile_zero(&s, ROWS, vecs);
            tile_multiply(&s, ROWS, vecs, matrix(k + (first + j) * head->wide, head->wide, 1), q, SPAN, head->h);
            tile_store(p + j * SPAN, SPAN, &s, ROWS, vecs);
            FOR_TILE(r, ROWS, i, vecs) if (j + r < keys) new_max[i] = vec_max(new_max[i], s.v[r][i]);
        }
        UNROLL for (int64_t i = 0; i < vecs; i++) {
            Vec shrink = vec_exp2(max[i] - new_max[i]);
            max[i] = new_max[i];
            sum[i] *= shrink;
            for (float* at = y + i * LANES; at < y + head->h * SPAN; at += SPAN) vec_store(at, vec_load(at) * shrink);
        }
        for (int64_t j = 0; j < keys; j++) {
            UNROLL for (int64_t i = 0; i < vecs; i++) {
                Vec weight = vec_exp2(vec_load(p + j * SPAN + i * LANES) - max[i]);
                vec_store(p + j * SPAN + i * LANES, weight);
                block_sum[i] += weight;
            }
        }
        UNROLL for (int64_t i = 0; i < vecs; i++) sum[i] += block_sum[i];
        add_weighted_rows(y, v + first * head->wide, p, keys, head, vecs);
    }

    UNROLL for (int64_t i = 0; i < vecs; i++) {
        Vec inverse = 1 / sum[i];
        for (float* at = y + i * LANES; at < y + head->h * SPAN; at += SPAN) vec_store(at, vec_load(at) * inverse);
        vec_store(p, max[i]);
        vec_store(p + LANES, sum[i]);
        for (int lane = 0; lane < LANES; lane++) logsumexp[i * LANES + lane] = p[lane] / LOG2_E + logf(p[LANES + lane]);
    }
}

static inline void attend_head(float* y, float* logsumexp, const float* qkv, Head head) {
    int64_t n = head.n, C = head.C;
    float* k = head_take(&head, padded_rows(n) * head.wide);
    float* v = head_take(&head, padded_rows(n) * head.wide);
    float* q_span = head_take(&head, head.wide * SPAN);
    float* y_span = head_take(&head, head.wide * SPAN);
    float logsumexp_span[SPAN];
    copy_rows(k, qkv + C, 3 * C, n, &head, 1);
    copy_rows(v, qkv + 2 * C, 3 * C, n, &head, 1);
    for (int64_t first = 0; first < n; first += SPAN) {
        int64_t queries = min64(SPAN, n - first);
        copy_span(q_span, qkv + first * 3 * C, 3 * C, queries, &head, head.scale * LOG2_E);
        WITH_VECS(ceil_div(queries, LANES), SPAN_VECS, attend_span(y_span, logsumexp_span, q_span, k, v, &head, VECS));
        transpose(y + first * C, C, y_span, SPAN, head.h, queries, 1);
        memcpy(logsumexp + first, logsumexp_span, sizeof(float) * (size_t)queries);
    }
}

static inline void tuned_attention_forward(float* y, float* logsumexp, const float* qkv, const int* offsets,
                                           int proteins, int64_t T, int64_t C, int64_t H, Device* device) {
    int64_t floats = head_scratch_floats(offsets, proteins, C / H);
    float* scratch = device_scratch(device, floats * cpu_threads());
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < proteins * H; task++) {
        Head head = head_of(task, offsets, T, C, H, scratch + floats * cpu_thread());
        attend_head(y + head.in_y, logsumexp + head.in_logsumexp, qkv + head.in_qkv, head);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Backward: a span of keys, with the queries streaming past

typedef struct {
    float *q, *dy, *dq;      // (n, wide)
    float *logsumexp, *D;    // (n)
    float *k, *v, *dk, *dv;  // (wide, SPAN)
    float* k_rows;           // (SPAN, wide) the same keys, not transposed
    int64_t keys;            // in this span
} HeadGrads;

// dq (queries, vecs * LANES) += ds k. Here the sum runs over the span's tokens, so lanes run along the head.
INLINE void add_query_gradients(float* dq, const float* ds, const float* k, int64_t queries, int64_t keys, int64_t wide,
                                int vecs) {
    const int rows = vecs == 1 ? 2 * ROWS : ROWS;  // it takes eight sums at once to keep the multipliers busy
    for (int64_t i = 0; i < queries; i += rows) {
        Tile t;
        tile_zero(&t, rows, vecs);
        tile_multiply(&t, rows, vecs, matrix(ds + i * SPAN, SPAN, 1), k, wide, keys);
        tile_add_to(dq + i * wide, wide, &t, rows, vecs);
    }
}

INLINE void attend_span_backward(const HeadGrads* g, const Head* head, int vecs) {
    float p[QUERIES_AT_ONCE * SPAN] __attribute__((aligned(64)));
    float ds[QUERIES_AT_ONCE * SPAN] __attribute__((aligned(64)));
    int64_t wide = head->wide;
    for (int64_t first = 0; first < head->n; first += QUERIES_AT_ONCE) {
        int64_t queries = min64(QUERIES_AT_ONCE, head->n - first);
        const float *q = g->q + first * wide, *dy = g->dy + first * wide;
        for (int64_t i = 0; i < padded_rows(queries); i += ROWS) {
            const float *logsumexp = g->logsumexp + first + i, *D = g->D + first + i;
            Tile t;
            tile_zero(&t, ROWS, vecs);
            tile_multiply(&t, ROWS, vecs, matrix(q + i * wide, wide, 1), g->k, SPAN, head->h);
            FOR_TILE(r, ROWS, j, vecs) t.v[r][j] = vec_exp2(t.v[r][j] - logsumexp[r]);
            tile_store(p + i * SPAN, SPAN, &t, ROWS, vecs);

            tile_zero(&t, ROWS, vecs);
            tile_multiply(&t, ROWS, vecs, matrix(dy + i * wide, wide, 1), g->v, SPAN, head->h);
            FOR_TILE(r, ROWS, j, vecs) t.v[r][j] = (t.v[r][j] - D[r]) * vec_load(p + (i + r) * SPAN + j * LANES);
            tile_store(ds + i * SPAN, SPAN, &t, ROWS, vecs);
        }
        add_weighted_rows(g->dv, dy, p, queries, head, vecs);
        add_weighted_rows(g->dk, q, ds, queries, head, vecs);
        for (int64_t c = 0; c < wide; c += SPAN) {
            float* dq = g->dq + first * wide + c;
            WITH_VECS(min64(SPAN, wide - c) / LANES, SPAN_VECS,
                      add_query_gradients(dq, ds, g->k_rows + c, queries, g->keys, wide, VECS));
        }
    }
}

static inline void attend_head_backward(float* dqkv, const float* dy, const float* y, const float* logsumexp,
                                        const float* qkv, Head head) {
    int64_t n = head.n, rows = padded_rows(n), h = head.h, wide = head.wide, C = head.C;
    HeadGrads g;
    g.q = head_take(&head, rows * wide), g.dy = head_take(&head, rows * wide), g.dq = head_take(&head, rows * wide);
    g.logsumexp = head_take(&head, rows), g.D = head_take(&head, rows);
    g.k = head_take(&head, wide * SPAN), g.v = head_take(&head, wide * SPAN);
    g.dk = head_take(&head, wide * SPAN), g.dv = head_take(&head, wide * SPAN);
    g.k_rows = head_take(&head, SPAN * wide);

    copy_rows(g.q, qkv, 3 * C, n, &head, head.scale * LOG2_E);
    copy_rows(g.dy, dy, C, n, &head, 1);
    copy_rows(g.dq, y, C, n, &head, 1);  // borrowed for a moment, to find D
    for (int64_t i = 0; i < rows; i++) {
        // Rounded step by step as the tile rounds dp. Where one key has all the weight, dp - D is then exactly zero.
        float D = 0;
        for (int64_t c = i * wide; c < i * wide + h; c++) D = multiply_add(g.dy[c], g.dq[c], D);
        g.D[i] = D;
        g.logsumexp[i] = i < n ? logsumexp[i] * LOG2_E : 0;
    }
    memset(g.dq, 0, sizeof(float) * (size_t)(rows * wide));

    for (int64_t first = 0; first < n; first += SPAN) {
        g.keys = min64(SPAN, n - first);
        const float* k = qkv + first * 3 * C + C;
        copy_rows(g.k_rows, k, 3 * C, g.keys, &head, 1);
        copy_span(g.k, g.k_rows, wide, g.keys, &head, 1);
        copy_span(g.v, k + C, 3 * C, g.keys, &head, 1);
        memset(g.dk, 0, sizeof(float) * (size_t)(wide * SPAN));
        memset(g.dv, 0, sizeof(float) * (size_t)(wide * SPAN));
        WITH_VECS(ceil_div(g.keys, LANES), SPAN_VECS, attend_span_backward(&g, &head, VECS));
        float* dk = dqkv + first * 3 * C + C;
        transpose(dk, 3 * C, g.dk, SPAN, h, g.keys, 1 / LOG2_E);  // our copy of q brought its own 1 / sqrt(h)
        transpose(dk + C, 3 * C, g.dv, SPAN, h, g.keys, 1);
    }
    for (int64_t i = 0; i < n; i++) {
        for (int64_t c = 0; c < h; c += LANES) {
            vec_store_some(dqkv + i * 3 * C + c, h - c, head.scale * vec_load(g.dq + i * wide + c));
        }
    }
}

static inline void tuned_attention_backward(float* dqkv, const float* dy, const float* y, const float* logsumexp,
                                            const float* qkv, const int* offsets, int proteins, int64_t T, int64_t C,
                                            int64_t H, Device* device) {
    int64_t floats = head_scratch_floats(offsets, proteins, C / H);
    float* scratch = device_scratch(device, floats * cpu_threads());
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < proteins * H; task++) {
        Head head = head_of(task, offsets, T, C, H, scratch + floats * cpu_thread());
        attend_head_backward(dqkv + head.in_qkv, dy + head.in_y, y + head.in_y, logsumexp + head.in_logsumexp,
                             qkv + head.in_qkv, head);
    }
}

#endif
