// Every operation of ESM-2 as textbook loops, each backward one under the derivative that it computes.
//
// These are the definitions: the tuned versions are tested against them, and they are tested against finite
// differences. The cheap ones have no tuned version and train as they stand, which is why a few carry a pragma.
// Shapes are those of esm2.cuh. `dx` means the derivative of the loss with respect to x.
#ifndef CPU_PLAIN_H
#define CPU_PLAIN_H

static inline double plain_dot(const real* a, const real* b, int64_t n) {
    double sum = 0;
    for (int64_t i = 0; i < n; i++) sum += (double)a[i] * b[i];
    return sum;
}

// y += a * x
static inline void plain_add_scaled(real* y, double a, const real* x, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++) y[i] += (real)a * x[i];
}

// ---------------------------------------------------------------------------------------------------------------------
// Embedding: x[t] = scale[t] * E[token[t]]. Without token dropout there are no scales, which is to say that they are 1.

static inline void plain_embedding_forward(real* x, const real* E, const int* tokens, const real* scales, int64_t T,
                                           int64_t C) {
    for (int64_t t = 0; t < T; t++) {
        for (int64_t c = 0; c < C; c++) x[t * C + c] = (scales ? scales[t] : 1) * E[tokens[t] * C + c];
    }
}

// dE[token[t]] += scale[t] * dx[t], except that <pad> never learns from being looked up.
static inline void plain_embedding_backward(real* dE, const real* dx, const int* tokens, const real* scales, int64_t T,
                                            int64_t C) {
    for (int64_t t = 0; t < T; t++) {
        if (tokens[t] != TOKEN_PAD) plain_add_scaled(dE + tokens[t] * C, scales ? scales[t] : 1, dx + t * C, C);
    }
}

// Learned positions: x[t] += P[position[t]]

static inline void plain_positions_forward(real* x, const real* P, const int* positions, int64_t T, int64_t C) {
    for (int64_t t = 0; t < T; t++) plain_add_scaled(x + t * C, 1, P + positions[t] * C, C);
}

// dP[position[t]] += dx[t]
static inline void plain_positions_backward(real* dP, const real* dx, const int* positions, int64_t T, int64_t C) {
    for (int64_t t = 0; t < T; t++) plain_add_scaled(dP + positions[t] * C, 1, dx + t * C, C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Dropout: y = factor * x + residual, where a factor is 0 or 1 / (1 - rate). Since dx = factor * dy, the backward
// operation is this one again.

static inline void plain_dropout(real* y, const real* x, const real* residual, Dropout r, const Batch* b, int64_t T,
                                 int64_t C) {
#pragma omp parallel for
    for (int64_t t = 0; t < T; t++) {
        for (int64_t c = 0; c < C; c++) {
            y[t * C + c] = dropout_factor(r, b, t, (unsigned)c) * x[t * C + c] + (residual ? residual[t * C + c] : 0);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// LayerNorm, row by row: y = g * n + b, where n = (x - mean) * rstd and rstd = 1 / sqrt(variance + eps)

static inline void plain_layernorm_forward(real* y, real* stats, const real* x, const real* g, const real* b, int64_t T,
                                           int64_t C) {
    for (int64_t t = 0; t < T; t++, x += C, y += C) {
        double mean = 0, variance = 0;
        for (int64_t c = 0; c < C; c++) mean += x[c] / (double)C;
        for (int64_t c = 0; c < C; c++) variance += (x[c] - mean) * (x[c] - mean) / (double)C;
        double rstd = 1 / sqrt(variance + LAYERNORM_EPS);
        for (int64_t c = 0; c < C; c++) y[c] = (real)(g[c] * (x[c] - mean) * rstd + b[c]);
        stats[2 * t] = (real)mean;
        stats[2 * t + 1] = (real)rstd;
    }
}

// dg += dy * n and db += dy. With dn = dy * g:
//   dx = rstd * (dn - mean(dn) - n * mean(dn * n)) + residual
// The two means take out what normalising undoes: a shift of the whole row, and a stretch of it. `residual` is the
// gradient that went round the branch. It may be NULL, or `dx` itself.
static inline void plain_layernorm_backward(real* dx, real* dg, real* db, const real* dy, const real* x,
                                            const real* stats, const real* g, const real* residual, int64_t T,
                                            int64_t C) {
    for (int64_t t = 0; t < T; t++, x += C, dy += C, dx += C) {
        double mean = stats[2 * t], rstd = stats[2 * t + 1], shift = 0, stretch = 0;
        for (int64_t c = 0; c < C; c++) {
            double n = (x[c] - mean) * rstd, dn = dy[c] * g[c];
            shift += dn / (double)C;
            stretch += dn * n / (double)C;
        }
        for (int64_t c = 0; c < C; c++) {
            double n = (x[c] - mean) * rstd, dn = dy[c] * g[c];
            dg[c] += (real)(dy[c] * n);
            db[c] += dy[c];
            dx[c] = (real)(rstd * (dn - shift - n * stretch)) + (residual ? residual[t * C + c] : 0);
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Linear: y = x W^T + b + residual, with x (T, in), W (out, in) and y (T, out)

static inline void plain_linear_forward(real* y, const real* x, const real* W, const real* b, const real* residual,
                                        int64_t T, int64_t in, int64_t out) {
    for (int64_t t = 0; t < T; t++) {
        for (int64_t o = 0; o < out; o++) {
            y[t * out + o] = (real)plain_dot(x + t * in, W + o * in, in) + b[o];
            if (residual) y[t * out + o] += residual[t * out + o];
        }
    }
}

// dx = dy W,  dW += dy^T x,  db += the sum of dy over tokens
static inline void plain_linear_backward(real* dx, real* dW, real* db, const real* dy, const real* x, const real* W,
                                         int64_t T, int64_t in, int64_t out) {
    memset(dx, 0, sizeof(real) * (size_t)(T * in));
    for (int64_t t = 0; t < T; t++) {
        for (int64_t o = 0; o < out; o++) {
            plain_add_scaled(dx + t * in, dy[t * out + o], W + o * in, in);
            plain_add_scaled(dW + o * in, dy[t * out + o], x + t * in, in);
            db[o] += dy[t * out + o];
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// GELU: y = x * cdf(x), with the standard normal's exact cdf. GPT-2's tanh approximation is a different function.

static inline double normal_cdf(double x) { return (1 + erf(x / sqrt(2))) / 2; }
static inline double normal_pdf(double x) { return exp(-x * x / 2) / sqrt(2 * ESM2_PI); }

static inline void plain_gelu_forward(real* y, const real* x, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = (real)(x[i] * normal_cdf(x[i]));
}

// dx = dy * (cdf(x) + x * pdf(x))
static inline void plain_gelu_backward(real* dx, const real* dy, const real* x, int64_t n) {
    for (int64_t i = 0; i < n; i++) dx[i] = (real)(dy[i] * (normal_cdf(x[i]) + x[i] * normal_pdf(x[i])));
}

// ---------------------------------------------------------------------------------------------------------------------
// Rotary embedding: in each head of q and k, channel i of the first half and channel i of the second are a point
// in the plane, turned by an angle that grows with the position.
//
// The derivative of a rotation is its transpose, the rotation back. So `direction` is 1 forward and -1 backward.

static inline void plain_rotary(real* qkv, const real* rotations, const int* positions, real direction, int64_t T,
                                int64_t C, int64_t H) {
    int64_t h = C / H, pairs = h / 2;
#pragma omp parallel for
    for (int64_t t = 0; t < T; t++) {
        const real *cosines = rotations + positions[t] * h, *sines = cosines + pairs;
        for (int64_t head = 0; head < 2 * H; head++) {  // H heads of q, then H of k
            real* u = qkv + t * 3 * C + head * h;
#pragma omp simd
            for (int64_t i = 0; i < pairs; i++) {
                real a = u[i], b = u[pairs + i], sine = direction * sines[i];
                u[i] = a * cosines[i] - b * sine;
                u[pairs + i] = b * cosines[i] + a * sine;
            }
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Attention, for each head of each protein. Token i looks at every token j, before and after it:
//   s[i][j] = q[i] . k[j] / sqrt(h)     p[i] = softmax(s[i])     y[i] = sum over j of p[i][j] * v[j]
// We never store p. Given logsumexp[i] = log(sum over j of exp(s[i][j])), it is exp(s[i][j] - logsumexp[i]).

static inline void plain_attention_forward(real* y, real* logsumexp, const real* qkv, const int* offsets, int proteins,
                                           int64_t T, int64_t C, int64_t H) {
    int64_t h = C / H, row = 3 * C;
    double scale = 1 / sqrt((double)h);
    memset(y, 0, sizeof(real) * (size_t)(T * C));
    for (int protein = 0; protein < proteins; protein++) {
        int64_t first = offsets[protein], end = offsets[protein + 1];
        for (int64_t head = 0; head < H; head++) {
            const real *q = qkv + head * h, *k = q + C, *v = k + C;
            for (int64_t i = first; i < end; i++) {
                double max = -INFINITY, sum = 0;  // exp would overflow or vanish unless the largest score comes off
                for (int64_t j = first; j < end; j++) max = fmax(max, scale * plain_dot(q + i * row, k + j * row, h));
                for (int64_t j = first; j < end; j++) sum += exp(scale * plain_dot(q + i * row, k + j * row, h) - max);
                double log_denominator = max + log(sum);
                for (int64_t j = first; j < end; j++) {
                    double p = exp(scale * plain_dot(q + i * row, k + j * row, h) - log_denominator);
                    plain_add_scaled(y + i * C + head * h, p, v + j * row, h);
                }
                logsumexp[head * T + i] = (real)log_denominator;
            }
        }
    }
}

// dv[j] += p[i][j] * dy[i]                 dp[i][j] = dy[i] . v[j]
// ds[i][j] = p[i][j] * (dp[i][j] - D[i])   the softmax's derivative; D[i] = sum over j of p * dp = dy[i] . y[i]
// dq[i] += ds[i][j] * k[j] / sqrt(h)       dk[j] += ds[i][j] * q[i] / sqrt(h)
static inline void plain_attention_backward(real* dqkv, const real* dy, const real* y, const real* logsumexp,
                                            const real* qkv, const int* offsets, int proteins, int64_t T, int64_t C,
                                            int64_t H) {
    int64_t h = C / H, row = 3 * C;
    double scale = 1 / sqrt((double)h);
    memset(dqkv, 0, sizeof(real) * (size_t)(T * row));
    for (int protein = 0; protein < proteins; protein++) {
        int64_t first = offsets[protein], end = offsets[protein + 1];
        for (int64_t head = 0; head < H; head++) {
            const real *q = qkv + head * h, *k = q + C, *v = k + C;
            real *dq = dqkv + head * h, *dk = dq + C, *dv = dk + C;
            for (int64_t i = first; i < end; i++) {
                const real* dy_i = dy + i * C + head * h;
                double D = plain_dot(dy_i, y + i * C + head * h, h);
                for (int64_t j = first; j < end; j++) {
                    double p = exp(scale * plain_dot(q + i * row, k + j * row, h) - logsumexp[head * T + i]);
                    double ds = p * (plain_dot(dy_i, v + j * row, h) - D);
                    plain_add_scaled(dv + j * row, p, dy_i, h);
                    plain_add_scaled(dq + i * row, ds * scale, k + j * row, h);
                    plain_add_scaled(dk + j * row, ds * scale, q + i * row, h);
                }
            }
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Gather: picked[m] = x[rows[m]]

static inline void plain_gather_forward(real* picked, const real* x, const int* rows, int64_t M, int64_t C) {
    for (int64_t m = 0; m < M; m++) memcpy(picked + m * C, x + rows[m] * C, sizeof(real) * (size_t)C);
}

// dx[rows[m]] = dpicked[m], and zero in the rows that were not picked
static inline void plain_gather_backward(real* dx, const real* dpicked, const int* rows, int64_t M, int64_t T,
                                         int64_t C) {
    memset(dx, 0, sizeof(real) * (size_t)(T * C));
    for (int64_t m = 0; m < M; m++) memcpy(dx + rows[m] * C, dpicked + m * C, sizeof(real) * (size_t)C);
}

// ---------------------------------------------------------------------------------------------------------------------
// Cross-entropy: loss = -log(softmax(logits)[label]), summed over targets. A row has VOCAB_PADDED logits, of which
// only the first VOCAB exist.

static inline double plain_logsumexp(const real* x, int n) {
    double max = -INFINITY, sum = 0;
    for (int i = 0; i < n; i++) max = fmax(max, x[i]);
    for (int i = 0; i < n; i++) sum += exp(x[i] - max);
    return max + log(sum);
}

static inline double plain_loss_forward(const real* logits, const int* labels, int64_t M) {
    double sum = 0;
    for (int64_t m = 0; m < M; m++, logits += VOCAB_PADDED) sum += plain_logsumexp(logits, VOCAB) - logits[labels[m]];
    return sum;
}

// dlogits = softmax(logits), less 1 at the label
static inline void plain_loss_backward(real* dlogits, const real* logits, const int* labels, int64_t M) {
    for (int64_t m = 0; m < M; m++, logits += VOCAB_PADDED, dlogits += VOCAB_PADDED) {
        double log_denominator = plain_logsumexp(logits, VOCAB);
        for (int v = 0; v < VOCAB; v++) dlogits[v] = (real)(exp(logits[v] - log_denominator) - (v == labels[m]));
        for (int v = VOCAB; v < VOCAB_PADDED; v++) dlogits[v] = 0;
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Initialisation and the optimizer

static inline void plain_fill_normal(real* x, int64_t first, int64_t n, double mean, double std, uint64_t key) {
#pragma omp parallel for
    for (int64_t i = 0; i < n; i++) x[i] = (real)(mean + std * random_normal(key, (uint64_t)(first + i)));
}

static inline double plain_sum_of_squares(const real* x, int64_t n) { return plain_dot(x, x, n); }

// AdamW keeps running means of the gradient (m) and of its square (v), and steps by m / sqrt(v): about lr for a
// weight whose gradient keeps its sign, whatever its size. Both means start at zero, which the corrections undo.
// The decay shrinks the weight directly, where it is not divided by sqrt(v).
static inline void plain_adamw_step(real* w, real* m, real* v, const real* grad, int64_t n, AdamStep s) {
#pragma omp parallel for simd if (parallel : n > 16384)
    for (int64_t i = 0; i < n; i++) {
        real g = grad[i] * s.grad_scale;
        m[i] = s.beta1 * m[i] + (1 - s.beta1) * g;
        v[i] = s.beta2 * v[i] + (1 - s.beta2) * g * g;
        real step = m[i] * s.correction1 / ((real)sqrt((double)(v[i] * s.correction2)) + s.eps);
        w[i] -= s.lr * (step + s.weight_decay * w[i]);
    }
}

#endif
