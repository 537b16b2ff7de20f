// Each CUDA operation against its twin in cpu/plain.h, on ragged shapes of several tiles.
//
// Every tensor is an allocation of its exact size, so that the simulator and compute-sanitizer see any overrun, and
// outputs start as NaN. Inputs are rounded to floatX first, so both sides compute from the same numbers.
#include <tuple>
#include <vector>

#include "../../host/machine.h"
#include "fixtures.h"
// After the engine, whose types it uses.
#include "../../cpu/plain.h"

static const double EXACT = 1e-5, ROUNDED = BF16 ? 1.0 / 256 + EXACT : EXACT;  // for fp32 and floatX results
// Tensor cores may cut their fp32 sums off instead of rounding them, once every 16 terms: 3e-5 at our longest.
static const double LONG_PRODUCT = BF16 ? 1e-4 : EXACT;
// Some of cuBLASLt's kernels round a product, add the bias, and round again.
static const double WITH_BIAS = BF16 ? 2 * ROUNDED : EXACT;

// A device with room for T rows of this shape.
struct Bench {
    Config config;
    char* scratch;
    Device* device;
    Batch host, batch;
    std::vector<void*> allocations;

    Bench(int T, int C, int H, int F, Attention attention = ATTENTION_FUSED) : config ESM2_SHAPE(1, C, H, F, 1024) {
        machine_require();
        Plan plan = esm2_plan(T);
        plan.attention = attention;
        scratch = (char*)checked(device_alloc(device_scratch_bytes(config, plan)));
        device = (Device*)checked(device_open(config, plan, scratch));
        CHECK(esm2_batch_create(&host, whole_rows(T)));
    }
    ~Bench() {
        device_close(device);
        device_free(scratch);
        for (void* memory : allocations) device_free(memory);
        esm2_batch_free(&host);
    }

    Pass pass(int rows) { return {device, &batch, whole_rows(rows), config.width, config.heads, {}}; }

    // Afterwards `host` is the batch as the kernels see it, filled up to whole rows.
    Pass upload(const std::vector<int>& lengths) {
        for (int length : lengths) {
            Sample s = sample_of_length(length);
            if (length > 9) s.tokens[7] = TOKEN_PAD;
            CHECK(esm2_batch_add(&host, &s));
        }
        batch_upload(&batch, &host, device);
        batch_fill_up(&host);
        return pass(host.T);
    }

    template <typename Number>
    Number* output(int64_t n) {
        allocations.push_back(device_alloc(sizeof(Number) * n));
        CHECK(allocations.back());
        GPU(cudaMemsetAsync(allocations.back(), 0xff, sizeof(Number) * n, device->stream));
        return (Number*)allocations.back();
    }

    // Rounds `values` in place.
    template <typename Number>
    Number* input(float* values, int64_t n) {
        Number *rounded = ARRAY(Number, n), *on_device = output<Number>(n);
        for (int64_t i = 0; i < n; i++) values[i] = (float)(rounded[i] = (Number)values[i]);
        copy_to_device(on_device, rounded, sizeof(Number) * n, device);
        return on_device;
    }

    template <typename Number>
    float* fetch(const Number* on_device, int64_t n) {
        Number* stored = ARRAY(Number, n);
        float* values = ARRAY(float, n);
        copy_to_host(stored, on_device, sizeof(Number) * n, device);
        for (int64_t i = 0; i < n; i++) values[i] = (float)stored[i];
        return values;
    }
};

// A parameter on both sides. Its gradient starts with something in it, since the operations have to add.
struct Parameter {
    Tensor tensor = {};
    float *value, *grad;
    Parameter(Bench& b, int rows, int columns, double std, uint64_t key) {
        int64_t n = (int64_t)rows * std::max<int>(columns, 1);
        tensor.rows = rows, tensor.columns = columns, tensor.count = n;
        tensor.value = b.input<floatX>(value = normals(n, std, key), n);
        tensor.grad = b.input<float>(grad = normals(n, 10, key + 100), n);
    }
};

// Every element counts, against its own size plus the tensor's root mean square.
static double worst_error(const float* actual, const float* expected, int64_t n) {
    double rms = sqrt(plain_sum_of_squares(expected, n) / (double)n) + 1e-30, worst = 0;
    for (int64_t i = 0; i < n; i++) {
        double error = fabs(actual[i] - expected[i]) / (fabs(expected[i]) + rms);
        if (isnan(error)) return INFINITY;
        worst = fmax(worst, error);
    }
    return worst;
}
#define CHECK_SAME(on_device, expected, n, tolerance) \
    CHECK_NEAR(worst_error(b.fetch(on_device, n), expected, n), 0, tolerance)
#define CHECK_GRADIENT(p, tolerance) CHECK_SAME((p).tensor.grad, (p).grad, (p).tensor.count, tolerance)

TEST(embedding_and_gather_match) {
    for (auto [T, C] :
         {std::pair{700, 8}, {700, 520}, {8500, 24}}) {  // the last has more rows than one round of blocks
        CONTEXT("T %d, width %d", T, C);
        Bench b(T, C, 1, C);
        Pass d = b.upload({T - 203, 1, 202});
        int64_t n = (int64_t)d.T * C, picked = (int64_t)whole_rows(b.host.M) * C;
        Parameter E(b, VOCAB, C, 1, 1);
        float *expected = nans(n), *x = normals(n, 1, 2), *dpicked = normals(picked, 1, 3);
        floatX *out = b.output<floatX>(n), *gpu_x = b.input<floatX>(x, n), *gathered = b.output<floatX>(picked);

        for (bool scaled : {true, false}) {
            embedding_forward(out, &E.tensor, scaled ? b.batch.scales : NULL, d);
            plain_embedding_forward(expected, E.value, b.host.tokens, scaled ? b.host.scales : NULL, d.T, C);
            CHECK_SAME(out, expected, n, ROUNDED);
            embedding_backward(gpu_x, &E.tensor, scaled ? b.batch.scales : NULL, d);
            plain_embedding_backward(E.grad, x, b.host.tokens, scaled ? b.host.scales : NULL, d.T, C);
            CHECK_GRADIENT(E, EXACT);
        }

        gather_forward(gathered, gpu_x, d);
        float* rows = ARRAY(float, picked);  // those past M are zero
        plain_gather_forward(rows, x, b.host.target_rows, b.host.M, C);
        CHECK_SAME(gathered, rows, picked, 0);
        gather_backward(out, b.input<floatX>(dpicked, picked), d);
        plain_gather_backward(expected, dpicked, b.host.target_rows, b.host.M, d.T, C);
        CHECK_SAME(out, expected, n, 0);
    }
}

TEST(positions_and_dropout_match) {
    for (int C : {8, 520}) {
        CONTEXT("width %d", C);
        Bench b(500, C, 1, C);
        Pass d = b.upload({130, 1, 201, 64, 9, 77});
        int64_t n = (int64_t)d.T * C;
        Parameter P(b, 201, C, 1, 1);
        float *x = normals(n, 1, 2), *residual = normals(n, 1, 3), *expected = nans(n);
        floatX *gpu_x = b.input<floatX>(x, n), *gpu_residual = b.input<floatX>(residual, n), *y = b.output<floatX>(n);

        positions_backward(gpu_x, &P.tensor, d);
        plain_positions_backward(P.grad, x, b.host.positions, b.batch.T, C);
        CHECK_GRADIENT(P, EXACT);
        for (bool adds : {false, true}) {
            dropout(y, gpu_x, adds ? gpu_residual : NULL, {0.25f, 5}, d);
            plain_dropout(expected, x, adds ? residual : NULL, {0.25f, 5}, &b.host, d.T, C);
            CHECK_SAME(y, expected, n, ROUNDED);
        }
        positions_forward(gpu_x, &P.tensor, d);
        plain_positions_forward(x, P.value, b.host.positions, d.T, C);
        CHECK_SAME(gpu_x, x, n, ROUNDED);
    }
}

static const int HEAD_SIZES[] = {16, 24, 32, 64, 128, 8, 72};

TEST(rotary_matches) {
    for (int h : HEAD_SIZES) {
        CONTEXT("head size %d", h);
        int H = h < 64 ? 9 : 3;
        Bench b(300, H * h, H, 8);
        Pass d = b.upload({130, 1, 169});
        int64_t n = 3L * d.T * d.C;
        float *qkv = normals(n, 1, 1), *rotations = normals(169L * h, 1, 2);
        const float* gpu_rotations = b.input<float>(rotations, 169L * h);
        for (float direction : {1, -1}) {
            floatX* gpu_qkv = b.input<floatX>(qkv, n);
            (direction > 0 ? rotary_forward : rotary_backward)(gpu_qkv, gpu_rotations, d);
            plain_rotary(qkv, rotations, b.host.positions, direction, d.T, d.C, H);
            CHECK_SAME(gpu_qkv, qkv, n, ROUNDED);
        }
    }
}

TEST(layernorm_matches) {
    for (auto [T, C] : {std::pair{768, 8}, {768, 480}, {512, 1288}, {256, 5120}, {43008, 8}}) {
        CONTEXT("T %d, width %d", T, C);
        Bench b(T, C, 1, C);
        int64_t n = (int64_t)T * C;
        Parameter gain(b, C, 0, 1, 1), bias(b, C, 0, 1, 2);
        Layer layer = {&gain.tensor, &bias.tensor};
        float *x = normals(n, 2, 3), *dy = normals(n, 1, 4), *expected = nans(n), *stats = nans(2 * T);
        for (int64_t i = 0; i < n; i++) x[i] = i < C ? 0 : x[i] + (float)(i % 7) + 3;  // <mask> is a row of zeros
        floatX *gpu_x = b.input<floatX>(x, n), *gpu_dy = b.input<floatX>(dy, n), *y = b.output<floatX>(n);
        float* gpu_stats = b.output<float>(2 * T);
        layernorm_forward(y, gpu_stats, gpu_x, layer, b.pass(T));
        plain_layernorm_forward(expected, stats, x, gain.value, bias.value, T, C);
        CHECK_SAME(y, expected, n, ROUNDED);
        CHECK_SAME(gpu_stats, stats, 2 * T, EXACT);

        for (bool in_place : {false, true}) {
            float* dx = in_place ? normals(n, 10, 5) : nans(n);
            floatX* gpu_dx = b.input<floatX>(dx, n);
            layernorm_backward(gpu_dx, gpu_dy, gpu_x, gpu_stats, layer, in_place ? gpu_dx : NULL, b.pass(T));
            plain_layernorm_backward(dx, gain.grad, bias.grad, dy, x, stats, gain.value, in_place ? dx : NULL, T, C);
            CHECK_SAME(gpu_dx, dx, n, ROUNDED);
            CHECK_GRADIENT(gain, 4 * EXACT);  // the twin adds its T terms one by one, in fp32
            CHECK_GRADIENT(bias, 4 * EXACT);
        }
    }
}

// (T, inputs, outputs). The last has more rows than one round of blocks.
static const std::tuple<int, int, int> LINEAR_SHAPES[] = {
    {768, 40, 520}, {256, 100, 24}, {512, 24, 101}, {4352, 8, 16}};

TEST(linear_matches) {
    for (auto [T, in, out] : LINEAR_SHAPES) {
        CONTEXT("T %d, in %d, out %d", T, in, out);
        Bench b(T, 8, 1, out);
        Parameter W(b, out, in, 1 / sqrt(in), 1), bias(b, out, 0, 1, 2);
        Layer layer = {&W.tensor, &bias.tensor};
        float *x = normals(T * in, 1, 3), *dy = normals(T * out, 1, 4), *y = nans(T * out), *dx = nans(T * in);
        floatX *gpu_x = b.input<floatX>(x, T * in), *gpu_dy = b.input<floatX>(dy, T * out);
        for (bool residual : {false, true}) {
            floatX* gpu_y = b.output<floatX>(T * out);
            linear_forward(gpu_y, gpu_x, layer, residual ? gpu_dy : NULL, b.pass(T));
            plain_linear_forward(y, x, W.value, bias.value, residual ? dy : NULL, T, in, out);
            CHECK_SAME(gpu_y, y, T * out, WITH_BIAS);
        }
        floatX* gpu_dx = b.output<floatX>(T * in);
        linear_backward(gpu_dx, gpu_dy, gpu_x, layer, b.pass(T));
        plain_linear_backward(dx, W.grad, bias.grad, dy, x, W.value, T, in, out);
        CHECK_SAME(gpu_dx, dx, T * in, ROUNDED);
        CHECK_GRADIENT(W, LONG_PRODUCT);
        CHECK_GRADIENT(bias, EXACT);
    }
}

// Each half is checked from the numbers that the other half really gave it.
TEST(linear_with_gelu_matches) {
    for (auto [T, in, out] : LINEAR_SHAPES) {
        CONTEXT("T %d, in %d, out %d", T, in, out);
        Bench b(T, 8, 1, out);
        int n = T * out;
        Parameter W(b, out, in, 2 / sqrt(in), 1), bias(b, out, 0, 1, 2);
        Layer layer = {&W.tensor, &bias.tensor};
        float *x = normals(T * in, 1, 3), *dy = normals(n, 1, 4), *expected = nans(n), *dx = nans(T * in);
        floatX *gpu_x = b.input<floatX>(x, T * in), *gpu_dy = b.input<floatX>(dy, n);
        floatX *y = b.output<floatX>(n), *z = b.output<floatX>(n), *gpu_dx = b.output<floatX>(T * in);
        linear_gelu_forward(y, z, gpu_x, layer, b.pass(T));
        plain_linear_forward(expected, x, W.value, bias.value, NULL, T, in, out);
        CHECK_SAME(z, expected, n, WITH_BIAS);
        plain_gelu_forward(expected, b.fetch(z, n), n);
        CHECK_SAME(y, expected, n, ROUNDED);

        linear_gelu_backward(gpu_dx, gpu_dy, z, gpu_x, layer, b.pass(T));
        plain_gelu_backward(expected, dy, b.fetch(z, n), n);
        CHECK_SAME(gpu_dy, expected, n, ROUNDED);
        for (int i = 0; i < n; i++) bias.grad[i % out] += expected[i];  // summed before it is rounded
        plain_linear_backward(dx, W.grad, nans(out), b.fetch(gpu_dy, n), x, W.value, T, in, out);
        CHECK_SAME(gpu_dx, dx, T * in, ROUNDED);
        CHECK_GRADIENT(W, LONG_PRODUCT);
        CHECK_GRADIENT(bias, EXACT);
    }
}

TEST(decoder_and_loss_match) {
    const int C = 40, V = VOCAB_PADDED;
    Bench b(4500, C, 1, C);
    b.upload({4500});
    Pass d = b.pass(b.host.M);
    int T = d.T, M = b.host.M;
    CHECK(M > 512 && M < T);
    Parameter E(b, V, C, 1, 1), bias(b, V, 0, 1, 2);  // the padding is not zero here, and still must not count
    Layer layer = {&E.tensor, &bias.tensor};
    float *x = normals(T * C, 3, 3), *logits = nans(T * V), *dlogits = ARRAY(float, T*V), *dx = nans(T * C);
    floatX *gpu_x = b.input<floatX>(x, T * C), *gpu_dlogits = b.output<floatX>(T * V),
           *gpu_dx = b.output<floatX>(T * C);
    float *gpu_logits = b.output<float>(T * V), start = 1000;
    decoder_forward(gpu_logits, gpu_x, layer, d);
    plain_linear_forward(logits, x, E.value, bias.value, NULL, T, C, V);
    CHECK_SAME(gpu_logits, logits, T * V, EXACT);

    logits = b.fetch(gpu_logits, T * V);
    double* loss = b.input<double>(&start, 1);
    loss_forward(loss, gpu_logits, d);
    CHECK_NEAR(*b.fetch(loss, 1) / (start + plain_loss_forward(logits, b.host.labels, M)), 1, 1e-6);
    loss_backward(gpu_dlogits, gpu_logits, d);
    plain_loss_backward(dlogits, logits, b.host.labels, M);
    CHECK_SAME(gpu_dlogits, dlogits, T * V, ROUNDED);

    decoder_backward(gpu_dx, gpu_dlogits, gpu_x, layer, d);
    plain_linear_backward(dx, E.grad, bias.grad, b.fetch(gpu_dlogits, T * V), x, E.value, T, C, V);
    CHECK_SAME(gpu_dx, dx, T * C, ROUNDED);
    CHECK_GRADIENT(E, EXACT);
    CHECK_GRADIENT(bias, EXACT);
}

// `shape` fills in q, k and v. Compares protein by protein, so that a short one cannot hide behind a long one.
template <typename Shape>
static void check_attention(const std::vector<int>& lengths, int H, int h, double tolerance, Shape shape) {
    for (Attention kind : {ATTENTION_PLAIN, ATTENTION_FUSED}) {
        if (kind == ATTENTION_FUSED && !BF16) continue;
        Bench b(2048, H * h, H, 8, kind);
        Pass d = b.upload(lengths);
        int64_t T = d.T, C = d.C;
        float *qkv = shape(T), *dy = normals(T * C, 1, 2), *y = nans(T * C), *dqkv = nans(3 * T * C),
              *logsumexp = nans(H * T);
        floatX *gpu_qkv = b.input<floatX>(qkv, 3 * T * C), *gpu_dy = b.input<floatX>(dy, T * C);
        floatX *gpu_y = b.output<floatX>(T * C), *gpu_dqkv = b.output<floatX>(3 * T * C);
        float* gpu_logsumexp = b.output<float>(H * T);
        attention_forward(gpu_y, gpu_logsumexp, gpu_qkv, d);
        attention_backward(gpu_dqkv, gpu_dy, gpu_y, gpu_logsumexp, gpu_qkv, d);

        float *our_y = b.fetch(gpu_y, T * C), *our_dqkv = b.fetch(gpu_dqkv, 3 * T * C);
        plain_attention_forward(y, logsumexp, qkv, b.host.offsets, b.host.proteins, T, C, H);
        plain_attention_backward(dqkv, dy, our_y, logsumexp, qkv, b.host.offsets, b.host.proteins, T, C, H);
        CONTEXT("%s, head size %d", device_name(b.device), h);
        CHECK_SAME(gpu_logsumexp, logsumexp, H * T, 1e-6);
        for (int p = 0; p < b.host.proteins; p++) {
            int64_t first = b.host.offsets[p], n = b.host.offsets[p + 1] - first;
            CONTEXT("%.200s, head size %d, length %d", device_name(b.device), h, (int)n);
            CHECK_NEAR(relative_error(our_y + first * C, y + first * C, n * C, 0), 0, BF16 ? ROUNDED : tolerance);
            CHECK_NEAR(relative_error(our_dqkv + first * 3 * C, dqkv + first * 3 * C, n * 3 * C, 0), 0, tolerance);
        }
    }
}

// The fused kernels round p or ds, and then the result: two roundings of at most 1/256 each, and far less on average.
static const double ATTENTION = BF16 ? 1.0 / 256 : 5e-6;

TEST(attention_matches_on_odd_shapes) {
    for (int h : HEAD_SIZES) {
        check_attention({63, 1, 200, 3, 64, 65, 127, 129, 17}, 2, h, ATTENTION,
                        [=](int64_t T) { return normals(6 * h * T, 1.5, 1); });
    }
}

TEST(attention_matches_at_full_length) {
    for (int h : {16, 24, 32, 64, 128}) {
        check_attention({1024}, 1, h, ATTENTION, [=](int64_t T) { return normals(3 * h * T, 1.5, 1); });
    }
}

// A key past a protein's end scores 0, which beside these would be e^120: infinity. A row of ds sums to zero, but its
// rounding errors do not, and the large channel that all keys share multiplies them: by up to 37, beside 0.5.
TEST(attention_survives_scores_near_minus_120) {
    for (int h : {16, 24, 32, 64, 128}) {
        check_attention({1, 63, 64, 65, 127, 129}, 1, h, BF16 ? 8 * ATTENTION : 2e-4, [=](int64_t T) {
            float *qkv = normals(3 * h * T, 0.5, 1), side = sqrtf(120 * sqrtf((float)h));
            for (int64_t t = 0; t < T; t++) qkv[t * 3 * h] = side, qkv[t * 3 * h + h] = -side;
            return qkv;
        });
    }
}

// Trained heads often give one key nearly all the weight. The other thousand come to 4e-5, and must still add up.
TEST(attention_keeps_many_small_weights) {
    const int n = 1024, h = 16;
    Bench b(n, h, 1, 8, ATTENTION_PLAIN);
    float *qkv = ARRAY(float, n * 3 * h), *logsumexp = b.output<float>(n);
    for (int t = 0; t < n; t++) qkv[t * 3 * h] = 4, qkv[t * 3 * h + h] = t ? -17 : 0;
    attention_forward(b.output<floatX>(n * h), logsumexp, b.input<floatX>(qkv, n * 3 * h), b.upload({n}));
    CHECK_NEAR(*b.fetch(logsumexp, 1), log(1 + 1023 * exp(-17)), 1e-6);
}

TEST(the_work_list_is_longest_first_and_covers_every_row_once) {
    Bench b(600, 8, 1, 8);
    b.upload({10, 130, 64, 200, 65});  // and 43 of filling
    const int expected[][3] = {{204, 200, 0}, {204, 200, 64}, {204, 200, 128}, {204, 200, 192},
                               {10, 130, 0},  {10, 130, 64},  {10, 130, 128},  {404, 65, 0},
                               {404, 65, 64}, {140, 64, 0},   {469, 43, 0},    {0, 10, 0}};
    Work work[COUNT(expected)];
    CHECK(b.device->num_work == COUNT(expected));
    copy_to_host(work, b.device->work, sizeof work, b.device);
    CHECK(memcmp(work, expected, sizeof work) == 0);
}

TEST(initial_weights_are_the_cpus) {
    const int n = 3001;
    Bench b(1, 8, 1, 8);
    float *x = b.output<float>(n), *expected = nans(n);
    fill_normal(x, 5, n, 1, 0.02, 77, b.device);
    plain_fill_normal(expected, 5, n, 1, 0.02, 77);
    CHECK_SAME(x, expected, n, 1e-7);
}

TEST(sum_of_squares_and_adamw_match) {
    for (int n : {4, 3004, 4096 * SQUARES_PARTS + 1028}) {
        CONTEXT("%d numbers", n);
        Bench b(1, 8, 1, 8);
        float *g = ARRAY(float, n), *some = normals(3001, 3, 1);
        for (int i = 0; i < n; i++) g[i] = some[i % 3001] * (i >= n - 4 ? 100 : 1);
        double* sum = b.output<double>(1);
        const float* gpu_g = b.input<float>(g, n);
        sum_of_squares(sum, gpu_g, n, b.device);
        CHECK_NEAR(*b.fetch(sum, 1) / plain_sum_of_squares(g, n), 1, 1e-6);
        if (n > 10000) continue;

        AdamStep s = {0.1f, 0.9f, 0.98f, 1e-2f, 0.5f, 0.3f, 2, 3};
        float *w = normals(n, 1, 2), *m = normals(n, 1, 3), *v = normals(n, 1, 4);
        for (int i = 0; i < n; i++) v[i] *= v[i];
        float *gpu_w = b.input<float>(w, n), *gpu_m = b.input<float>(m, n), *gpu_v = b.input<float>(v, n);
        floatX* values = BF16 ? b.output<floatX>(n) : (floatX*)gpu_w;
        adamw_step(values, gpu_w, gpu_m, gpu_v, gpu_g, n, s, b.device);
        plain_adamw_step(w, m, v, g, n, s);
        CHECK_SAME(gpu_w, w, n, 1e-6);
        CHECK_SAME(gpu_m, m, n, 1e-6);
        CHECK_SAME(gpu_v, v, n, 1e-6);
        CHECK_SAME(values, w, n, ROUNDED);
    }
}

// No copy may be overwritten in the staging memory, nor a batch in its buffer, while a kernel still needs it.
TEST(uploads_run_ahead_without_overtaking) {
    const int batches = 12, C = 8, T = 256;
    for (size_t capacity : {(size_t)STAGING_BYTES, (size_t)20000}) {
        Bench b(T, C, 1, C);
        b.device->staging_capacity = capacity;
        Parameter E(b, VOCAB, C, 1, 1);
        floatX* x = b.output<floatX>(batches * T * C);
        float *expected = nans(batches * T * C), *large = normals(30001, 1, 2);
        for (int i = 0; i < batches; i++) {
            esm2_batch_clear(&b.host);
            Pass d = b.upload({20 + 19 * i});
            embedding_forward(x + i * T * C, &E.tensor, b.batch.scales, d);
            plain_embedding_forward(expected + i * T * C, E.value, b.host.tokens, b.host.scales, T, C);
        }
        CHECK_SAME(x, expected, batches * T * C, ROUNDED);
        CHECK_SAME(b.input<float>(large, 30001), large, 30001, 0);
    }
}

TEST(cards_have_their_peaks) {
    const std::pair<const char*, double> cards[] = {{"NVIDIA H100 80GB HBM3", 989},
                                                    {"NVIDIA H100 PCIe", 756},
                                                    {"NVIDIA A100-SXM4-40GB", 312},
                                                    {"NVIDIA A10", 125},
                                                    {"NVIDIA A10G", 70},
                                                    {"NVIDIA L40S", 362},
                                                    {"NVIDIA L4", 121},
                                                    {"NVIDIA RTX A4000", 0},
                                                    {"NVIDIA RTX A1000", 0},
                                                    {"NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0},
                                                    {"NVIDIA GeForce RTX 4090 Laptop GPU", 0}};
    for (auto [name, peak] : cards) CHECK_NEAR(bf16_peak_of(name), peak, 0);
}
