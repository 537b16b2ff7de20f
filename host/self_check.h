// Before weeks are spent on a GPU, a second goes to checking it: each kind of matrix product against the host's
// arithmetic, and fused attention against plain, in the model's own buffers and at its own sizes.
//
// It writes over weights, so it comes before they are set. A model that only runs forward has only that checked.
#ifndef HOST_SELF_CHECK_H
#define HOST_SELF_CHECK_H

// On the relative error. Rounding gives a fifth of these or less, and TF32 in place of fp32 would give 3e-4.
#define PRODUCT_LIMIT (BF16 ? 1e-2 : 1e-4)
#define ATTENTION_LIMIT 3e-2

// Random numbers that the host can compute for itself, so no input has to be copied. Zeros after the first `count`.
struct Known {
    uint64_t key;
    int64_t count;
    float scale;
    ANYWHERE float operator[](int64_t i) const {
        float uniform = (float)((int)(random_bits(key, i) >> 40) - (1 << 23)) / (1 << 23);
        return i < count ? (float)(floatX)(scale * uniform) : 0;
    }
};

template <typename Number>
__global__ void fill_known_kernel(Number* x, Known known) {
    if (thread_index() < known.count) x[thread_index()] = (Number)known[thread_index()];
}

template <typename Number>
static inline Known fill_known(const Number* x, int64_t count, double scale, uint64_t key, Device* device) {
    Known known = {key, count, (float)scale};
    LAUNCH(fill_known_kernel, blocks_for(count, 256), 256, device, (Number*)x, known);
    return known;
}

static inline bool runs_backward(const Model* m) { return m->plan.keep != KEEP_NOTHING; }

struct Discrepancy {
    double difference = 0, size = 0;
    void add(double actual, double expected) { difference += pow(actual - expected, 2), size += expected * expected; }
    double relative() const { return sqrt(difference / size); }
};

// Compares some entries of a (rows, columns) result, the last among them, with expected(row, column).
template <typename Number, typename Formula>
static inline void check_entries(const Number* result, int rows, int columns, Formula expected, Layer p,
                                 const char* what, Device* device) {
    Discrepancy d;
    for (int sample = 0; sample < 64; sample++) {
        int64_t count = (int64_t)rows * columns, at = sample ? (int64_t)(random_bits(0, sample) % count) : count - 1;
        Number actual;
        copy_to_host(&actual, result + at, sizeof actual, device);
        d.add((float)actual, expected(at / columns, at % columns));
    }
    if (d.relative() <= PRODUCT_LIMIT) return;
    DIE("self-check: the %s layer's %s is off by %.1e on %s, with cuBLASLt %zu; try another GPU or CUDA version, and "
        "report this",
        p.bias->name, what, d.relative(), device_name(device), cublasLtGetVersion());
}

static inline double known_dot(Known a, int64_t a_first, int64_t a_step, Known b, int64_t b_first, int64_t b_step,
                               int n) {
    double sum = 0;
    for (int i = 0; i < n; i++) sum += (double)a[a_first + i * a_step] * b[b_first + i * b_step];
    return sum;
}

// Every term is of about the same size, so that none can go missing unnoticed.
static inline void check_layer(Model* m, Layer p, floatX* x, floatX* y, floatX* residual, floatX* dx) {
    Device* device = m->device;
    Pass d = pass_over(m, m->plan.max_tokens);
    bool decoder = p.bias == m->params.decoder.bias;
    int64_t T = d.T, in = p.weight->columns, out = decoder ? (int)VOCAB_PADDED : p.weight->rows;
    Known X = fill_known(x, T * in, 1, 1, device),
          W = fill_known(p.weight->value, p.weight->count, 1 / sqrt(in), 2, device);
    Known b = fill_known(p.bias->value, p.bias->count, 1, 3, device), R = {};
    if (residual) R = fill_known(residual, T * out, 1, 4, device);
    auto output = [&](int64_t t, int64_t o) {
        return known_dot(X, t * in, 1, W, o * in, 1, in) + b[o] + R[t * out + o];
    };
    if (decoder) {
        decoder_forward(m->acts.logits, x, p, d);
        check_entries(m->acts.logits, T, out, output, p, "output", device);
    } else {
        linear_forward(y, x, p, residual, d);
        check_entries(y, T, out, output, p, "output", device);
    }
    if (!runs_backward(m)) return;

    Known dY = fill_known(y, T * out, 1, 5, device), dW = fill_known(p.weight->grad, out * in, sqrt(T), 6, device);
    (decoder ? decoder_backward : linear_backward)(dx, y, x, p, d);
    auto of_input = [&](int64_t t, int64_t i) { return known_dot(dY, t * out, 1, W, i, in, out); };
    auto of_weight = [&](int64_t o, int64_t i) { return known_dot(dY, o, out, X, i, in, T) + dW[o * in + i]; };
    check_entries(dx, T, in, of_input, p, "input gradient", device);
    check_entries(p.weight->grad, out, in, of_weight, p, "weight gradient", device);
}

static inline void check_attention_agrees(const floatX* fused, const floatX* plain, int64_t count, const char* what,
                                          Device* device) {
    Discrepancy d;
    for (int64_t i = 0; i < count; i++) d.add((float)fused[i], (float)plain[i]);
    if (d.relative() <= ATTENTION_LIMIT) return;
    DIE("self-check: fused attention's %s is off by %.1e on %s; run with --attention plain, and report this", what,
        d.relative(), device_name(device));
}

// Proteins that end before, on and after a tile's edge.
static inline void upload_ragged_batch(Model* m) {
    static const int lengths[] = {65, 1, 200, 63, 64, 129};
    Token tokens[200] = {0};
    Batch batch;
    if (!esm2_batch_create(&batch, m->plan.max_tokens)) DIE("out of memory");
    for (int length : lengths) {
        Sample sample = {0, std::min<int>(length, batch.max_tokens - batch.T), tokens, tokens};
        esm2_batch_add(&batch, &sample);
    }
    batch_upload(&m->batch, &batch, m->device);
    esm2_batch_free(&batch);
}

static inline void check_attention(Model* m) {
    Device* device = m->device;
    const BlockActs* a = &m->acts.blocks[0];
    upload_ragged_batch(m);
    Pass d = pass_over(m, m->batch.T);
    int64_t n = (int64_t)d.T * d.C;
    fill_known(a->qkv, 3 * n, 2, 7, device);
    if (runs_backward(m)) fill_known(m->grads.narrow, n, 1, 8, device);
    floatX* results[2];  // y, then dqkv
    for (Attention kind : {ATTENTION_PLAIN, ATTENTION_FUSED}) {
        device->attention = kind;
        results[kind] = NEW(floatX, 4 * n);
        fill_known(a->heads, n, 1, 9, device);  // not the other's results
        attention_forward(a->heads, a->logsumexp, a->qkv, d);
        copy_to_host(results[kind], a->heads, sizeof(floatX) * n, device);
        if (!runs_backward(m)) continue;
        fill_known(m->grads.wide, 3 * n, 1, 9, device);
        attention_backward(m->grads.wide, m->grads.narrow, a->heads, a->logsumexp, a->qkv, d);
        copy_to_host(results[kind] + n, m->grads.wide, sizeof(floatX) * 3 * n, device);
    }
    const floatX *fused = results[ATTENTION_FUSED], *plain = results[ATTENTION_PLAIN];
    check_attention_agrees(fused, plain, n, "output", device);
    if (runs_backward(m)) check_attention_agrees(fused + n, plain + n, 3 * n, "gradient", device);
    free(results[0]), free(results[1]);
    esm2_batch_clear(&m->batch);
}

static inline void machine_self_check(Model* m) {
    const BlockActs* a = &m->acts.blocks[0];
    const BlockParams* p = &m->params.blocks[0];
    check_layer(m, p->qkv, a->ln1, a->qkv, NULL, m->grads.narrow);
    check_layer(m, p->proj, a->heads, a->mid, a->x, m->grads.narrow);
    check_layer(m, p->up, a->ln2, a->up, NULL, m->grads.narrow);
    check_layer(m, p->down, a->gelu, a->out, a->mid, m->grads.wide);
    check_layer(m, m->params.decoder, m->acts.head_ln, m->grads.logits, NULL, m->grads.narrow);
    if (m->device->attention == ATTENTION_FUSED) check_attention(m);
    esm2_clear(m);
}

#endif
