// Prints the numbers of docs/tutorial.md: insulin's B chain on its way through one training step of a tiny model.
//     cc -O2 dev/tutorial/walk.c -lm && ./a.out
//
// It computes in double with the plain loops, so that every machine prints the same digits. Unlike a real program, it
// looks inside the Model.
#define ESM2_FP64
#include <stdio.h>

#include "../../esm2.cuh"

static const char* const CHAINS[] = {"GIVEQCCTSICSLYQLENYCN", "FVNQHLCGSHLVEALYLVCGERGFFYTPKT"};  // UniProt P01308
enum { A, B, LONGEST = 32, MAX_TOKENS = 2 * LONGEST, SEED = 12, STEPS = 200 };

static const double RATE = 3e-3;

static void section(const char* name) { printf("== %s\n", name); }

static void print_some(const char* name, const real* x, int n) {
    printf("%-22s", name);
    for (int i = 0; i < 4; i++) printf("%8.3f", x[i]);
    printf(" ...   rms %.3f\n", sqrt(plain_sum_of_squares(x, n) / n));
}

// One character a token, so that rows line up.
static void print_tokens(const char* name, const Token* tokens, int length) {
    printf("%-8s", name);
    for (const Token* t = tokens; t < tokens + length; t++) {
        if (*t == NO_TARGET || *t == TOKEN_MASK) {
            putchar(*t == NO_TARGET ? '.' : '_');
        } else {
            putchar(*t == TOKEN_CLS ? '[' : *t == TOKEN_EOS ? ']' : *esm2_token_name(*t));
        }
    }
    putchar('\n');
}

static void add_chain(Batch* batch, int chain, bool shown) {
    Token residues[LONGEST], tokens[LONGEST], targets[LONGEST];
    int count = (int)strlen(CHAINS[chain]);
    for (int i = 0; i < count; i++) residues[i] = esm2_token(CHAINS[chain][i]);
    Sample sample = {0, 0, tokens, targets};
    esm2_make_sample(&sample, residues, count, LONGEST, SEED, /*number=*/chain);
    if (!esm2_batch_add(batch, &sample)) exit(1);
    if (!shown) return;

    section("tokens");
    for (int i = 0; i < 12; i++) printf("%3c", CHAINS[chain][i]);
    printf(" ...\n");
    for (int i = 0; i < 12; i++) printf("%3d", residues[i]);
    printf(" ...\n");
    section("masking");
    printf("protein [%s]\n", CHAINS[chain]);
    print_tokens("input", tokens, sample.length);
    print_tokens("targets", targets, sample.length);
}

static void pack(Batch* batch, bool shown) {
    esm2_batch_clear(batch);
    add_chain(batch, A, false);
    add_chain(batch, B, shown);
}

static Summary forward_and_backward(Model* m, const Batch* batch) {
    esm2_clear(m);
    if (!esm2_forward(m, batch)) exit(1);
    esm2_backward(m);
    return esm2_summarize(m);
}

// The target that the page follows: the last one that was replaced by another amino acid.
static int followed_target(const Batch* b) {
    int m = b->M - 1;
    while (m > 0 && (b->tokens[b->target_rows[m]] == TOKEN_MASK || b->tokens[b->target_rows[m]] == b->labels[m])) m--;
    return m;
}

static void show_packing(const Batch* b, int64_t row) {
    section("packing");
    printf("T = %d tokens, M = %d targets, offsets %d %d %d\ntarget rows", b->T, b->M, b->offsets[0], b->offsets[1],
           b->offsets[2]);
    for (int m = 0; m < b->M; m++) printf(" %d", b->target_rows[m]);
    printf("\nrow %d: position %d, token %s, scale %.4f\n", (int)row, b->positions[row],
           esm2_token_name(b->tokens[row]), b->scales[row]);
}

static void show_layers(const Model* m, int64_t row) {
    const BlockActs* a = &m->acts.blocks[0];
    int C = m->config.width, F = m->config.ffn;
    section("embedding");
    print_some("E[token]", m->params.embedding->value + (int64_t)m->batch.tokens[row] * C, C);
    print_some("x", a->x + row * C, C);
    section("attention");
    print_some("ln1", a->ln1 + row * C, C);
    print_some("q, turned", a->qkv + row * 3 * C, C);
    print_some("k, turned", a->qkv + row * 3 * C + C, C);
    print_some("v", a->qkv + row * 3 * C + 2L * C, C);
    print_some("heads", a->heads + row * C, C);
    print_some("mid = x + proj(heads)", a->mid + row * C, C);
    section("feed-forward");
    print_some("ln2", a->ln2 + row * C, C);
    print_some("up", a->up + row * F, F);
    print_some("gelu", a->gelu + row * F, F);
    print_some("out = mid + down(gelu)", a->out + row * C, C);
    print_some("out of the last block", a[1].out + row * C, C);
    print_some("hidden", m->acts.hidden + row * C, C);
}

static double probability_of(const Model* m, int64_t target, int token) {
    const real* logits = m->acts.logits + target * VOCAB_PADDED;
    return exp(logits[token] - plain_logsumexp(logits, VOCAB));
}

static void show_loss(const Model* m, int64_t target, Summary summary) {
    int label = m->batch.labels[target];
    double p = probability_of(m, target, label);
    printf("p(%s) = %.4f, loss %.3f\n", esm2_token_name(label), p, -log(p));
    printf("mean of %d targets %.3f, perplexity %.1f\n", (int)summary.targets, summary.loss, exp(summary.loss));
}

static double norm_of(const Tensor* t, Summary summary) {
    return sqrt(plain_sum_of_squares(t->grad, t->count)) / (double)summary.targets;
}

static void show_gradients(const Model* m, int64_t target, Summary summary) {
    section("dlogits");
    for (int token = TOKEN_FIRST_AMINO_ACID; token < TOKEN_FIRST_AMINO_ACID + AMINO_ACIDS; token++) {
        printf("%3s %6.3f%s", esm2_token_name(token), m->grads.logits[target * VOCAB_PADDED + token],
               (token - TOKEN_FIRST_AMINO_ACID) % 10 == 9 ? "\n" : "");
    }
    section("gradients");
    const Params* p = &m->params;
    printf("%-10s %9s %7s %7s\n", "", "shape", "weight", "bias");
    for (const Tensor* t = p->head_ln.weight; t > p->embedding; t -= 2) {  // a weight is followed by its bias
        if (t->block > 0) continue;
        printf("%-10s %3d x %-3d %7.3f %7.3f\n", t->name, t->rows, t->columns ? t->columns : 1, norm_of(t, summary),
               norm_of(t + 1, summary));
    }
    printf("embedding  %3d x %-3d %7.3f\n", VOCAB, m->config.width, norm_of(p->embedding, summary));
    printf("all %d parameters: %.3f\n", (int)p->count, summary.grad_norm);
}

// Moves one weight a little each way, and puts it back.
static double measured_slope(Model* m, const Batch* batch, int64_t at) {
    real *w = &m->parts[PART_WEIGHTS][at], before = *w, h = 1e-6;
    *w = before + h;
    double above = forward_and_backward(m, batch).loss;
    *w = before - h;
    double below = forward_and_backward(m, batch).loss;
    *w = before;
    return (above - below) / (2 * h);
}

// What two ranks would compute, with a chain each.
static void show_ranks(Model* m, Batch* batch, int64_t at) {
    section("ranks");
    double sum = 0, targets = 0, mean_of_means = 0;
    for (int chain = A; chain <= B; chain++) {
        esm2_batch_clear(batch);
        add_chain(batch, chain, false);
        double own_targets = (double)forward_and_backward(m, batch).targets, own = m->parts[PART_GRADIENTS][at];
        printf("rank %d: sum %9.6f over %.0f targets\n", chain, own, own_targets);
        sum += own, targets += own_targets, mean_of_means += own / own_targets / 2;
    }
    printf("sum of sums / all targets %9.6f\nmean of the two means     %9.6f\n", sum / targets, mean_of_means);
}

// The fused kernel's arithmetic for one query of the first head, in tiles of 8 keys where it has 64.
static void show_online_softmax(const Model* m, int64_t row) {
    const BlockActs* a = &m->acts.blocks[0];
    int64_t C = m->config.width, h = esm2_head_size(m->config), first = m->batch.offsets[B];
    double largest = -INFINITY, sum = 0, y = 0;
    section("online-softmax");
    for (int64_t tile = first; tile < m->batch.T; tile += 8) {
        double s[8], before = largest;
        for (int j = 0; j < 8; j++) {
            s[j] = plain_dot(a->qkv + row * 3 * C, a->qkv + (tile + j) * 3 * C + C, h) / sqrt((double)h);
            largest = fmax(largest, s[j]);
        }
        double shrink = exp(before - largest);
        sum *= shrink, y *= shrink;
        for (int j = 0; j < 8; j++) {
            sum += exp(s[j] - largest);
            y += exp(s[j] - largest) * a->qkv[(tile + j) * 3 * C + 2 * C];
        }
        printf("keys %2d to %2d: largest %6.3f, shrink %.3f, sum %6.3f, y / sum %7.4f\n", (int)(tile - first),
               (int)(tile - first + 7), largest, shrink, sum, y / sum);
    }
    printf("in tiles: y %7.4f, logsumexp %.4f\n", y / sum, largest + log(sum));
    printf("plainly:  y %7.4f, logsumexp %.4f\n", a->heads[row * C], a->logsumexp[row]);
}

int main(void) {
    Config config = {/*layers=*/2, /*width=*/32, /*heads=*/2, /*ffn=*/128, LONGEST, false, false};
    Model model;
    Batch batch;
    if (!esm2_create(&model, config, esm2_plan(MAX_TOKENS)) || !esm2_batch_create(&batch, MAX_TOKENS)) exit(1);
    esm2_init_weights(&model, SEED);
    pack(&batch, true);
    int64_t target = followed_target(&batch), row = batch.target_rows[target];
    show_packing(&batch, row);

    Summary summary = forward_and_backward(&model, &batch);
    show_layers(&model, row);
    section("loss");
    show_loss(&model, target, summary);
    show_gradients(&model, target, summary);

    int64_t at = model.params.blocks[0].down.weight->offset;
    section("slope");
    printf("backward pass      %9.6f\n", model.parts[PART_GRADIENTS][at] / (double)summary.targets);
    printf("finite difference  %9.6f\n", measured_slope(&model, &batch, at));
    show_ranks(&model, &batch, at);

    section("adamw");
    pack(&batch, false);
    printf("w before %9.6f\n", model.parts[PART_WEIGHTS][at]);
    esm2_update(&model, forward_and_backward(&model, &batch), esm2_adamw(), RATE);
    printf("w after  %9.6f   m %.3e   v %.3e\n", model.parts[PART_WEIGHTS][at], model.parts[PART_MOMENT1][at],
           model.parts[PART_MOMENT2][at]);

    section("trained");
    for (int step = 1; step < STEPS; step++)
        esm2_update(&model, forward_and_backward(&model, &batch), esm2_adamw(), RATE);
    show_loss(&model, target, forward_and_backward(&model, &batch));
    show_online_softmax(&model, batch.target_rows[batch.M - 1]);
    esm2_batch_free(&batch);
    esm2_free(&model);
    return 0;
}
