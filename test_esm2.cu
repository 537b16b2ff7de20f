// Compares the engine with numbers from transformers: each hidden state, the logits, the loss, each gradient, and
// the losses of ten optimizer steps. docs/testing.md describes a reference folder, and dev/reference makes one.
#include "esm2.cuh"
#include "host/hf_weights.h"
#include "host/machine.h"
#include "host/version.h"

static const char* const COMMITTED[] = {"dev/reference/head16", "dev/reference/head24", "dev/reference/head64",
                                        "dev/reference/esm1nv"};

#define FLOOR 1e-4  // a reference with a smaller root mean square counts as this large, or zero could never pass
enum { UPDATES = 10 };

typedef struct {
    Safetensors reference;
    Model model;
    Batch batch;      // with the reference's targets
    Batch every_row;  // the same tokens, each a target, so that each has logits
    Error first_failure;
} Test;

// A tensor of the reference, which must have `count` elements. The caller frees it.
static float* read_reference(const Test* t, const char* name, int64_t count) {
    const StoredTensor* stored = safetensors_find(&t->reference, name);
    if (!stored || stored->count != count) {
        DIE("%s: expected %s, with %" PRId64 " elements; make the reference again", t->reference.file.path.s, name,
            count);
    }
    Error error = NO_ERROR;
    float* values = NEW(float, count);
    safetensors_read(values, &t->reference, stored, 0, count, &error);
    die_on(&error);
    return values;
}

static int reference_count(const Test* t, const char* name) {
    const StoredTensor* stored = safetensors_find(&t->reference, name);
    if (!stored || stored->count < 1 || stored->count > 1 << 24) {
        DIE("%s: %s is missing, empty or huge; make the reference again", t->reference.file.path.s, name);
    }
    return (int)stored->count;
}

// On |ours - reference| / |reference|. In bf16 the yardstick is PyTorch's own error in that precision.
static double limit_for(const Test* t, const char* name) {
    if (!BF16) return 1e-4;
    if (strncmp(name, "loss", 4) == 0) return 2e-2;
    float* theirs = read_reference(t, path_printf("bf16_error.%s", name).s, 1);
    double limit = 3 * *theirs;
    free(theirs);
    return limit;
}

// The error counts as a share of the tensor `yardstick`, and has its limit. That is nearly always the tensor itself.
static void compare(Test* t, const char* name, const char* yardstick, const float* ours, int64_t count) {
    float *expected = read_reference(t, name, count), *measure = read_reference(t, yardstick, count);
    double difference = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        double off = (double)ours[i] - expected[i];
        difference += off * off;
        size += (double)measure[i] * measure[i];
    }
    free(expected), free(measure);
    double error = sqrt(difference) / fmax(sqrt(size), FLOOR * sqrt((double)count));
    double limit = limit_for(t, yardstick);
    bool passed = error <= limit;  // which NaN is not
    printf("%-64s error %.1e  limit %.1e  %s\n", name, error, limit, passed ? "ok" : "FAILED");
    if (!passed) error_set(&t->first_failure, "%s differs by %.1e, over the limit of %.1e", name, error, limit);
}

// Returns the length of the longest protein.
static int read_batches(Test* t) {
    int T = reference_count(t, "tokens"), proteins = reference_count(t, "offsets") - 1, longest = 0;
    float *tokens = read_reference(t, "tokens", T), *targets = read_reference(t, "targets", T);
    float* offsets = read_reference(t, "offsets", proteins + 1);
    Token *inputs = NEW(Token, T), *labels = NEW(Token, T);
    bool sound = offsets[0] == 0 && offsets[proteins] == (float)T;
    for (int i = 0; i < T && sound; i++) {
        sound = tokens[i] >= 0 && tokens[i] < VOCAB && targets[i] >= -1 && targets[i] < VOCAB;
        inputs[i] = sound ? (Token)tokens[i] : 0;
        labels[i] = sound && targets[i] >= 0 ? (Token)targets[i] : (Token)NO_TARGET;
    }
    for (int p = 0; p < proteins; p++) sound &= offsets[p] < offsets[p + 1];
    if (!sound) DIE("%s: tokens, targets or offsets are out of range", t->reference.file.path.s);

    if (!esm2_batch_create(&t->batch, T) || !esm2_batch_create(&t->every_row, T)) DIE("out of memory");
    for (int p = 0; p < proteins; p++) {
        int first = (int)offsets[p], length = (int)offsets[p + 1] - first;
        Sample sample = {p, length, inputs + first, labels + first}, all = {p, length, inputs + first, inputs + first};
        esm2_batch_add(&t->batch, &sample);
        esm2_batch_add(&t->every_row, &all);
        if (length > longest) longest = length;
    }
    free(tokens), free(targets), free(offsets), free(inputs), free(labels);
    return longest;
}

static void check_forward(Test* t) {
    int64_t T = t->batch.T, C = t->model.config.width;
    float *hidden = NEW(float, T*C), *logits = NEW(float, T*VOCAB);
    for (int l = 0; l <= t->model.config.layers; l++) {
        Phrase name = phrase("hidden.%d", l);
        esm2_encode(&t->model, &t->every_row, l);
        esm2_read_hidden(hidden, &t->model);
        compare(t, name.s, name.s, hidden, T * C);
    }
    esm2_forward(&t->model, &t->every_row);
    esm2_read_logits(logits, &t->model);
    compare(t, "logits", "logits", logits, T * VOCAB);
    free(hidden), free(logits);
}

static Summary forward_and_backward(Test* t, int times) {
    esm2_clear(&t->model);
    for (int i = 0; i < times; i++) {
        esm2_forward(&t->model, &t->batch);
        esm2_backward(&t->model);
    }
    return esm2_summarize(&t->model);
}

// Unless keys are rotated, their bias adds the same to all of a query's scores, and the softmax does not notice. Its
// gradient is then a sum that cancels, to nothing but rounding. The query's bias, just before it, shows the terms'
// size.
static bool has_no_effect(const Model* m, const HfTensor* p) {
    return m->config.learned_positions && ends_with(p->name, ".key.bias");
}

// The batch goes through twice. That leaves the mean as it is, but only if every operation adds to its gradients.
static void check_backward(Test* t) {
    Summary summary = forward_and_backward(t, 2);
    float loss = (float)summary.loss;
    compare(t, "loss", "loss", &loss, 1);
    HfTensor* list = hf_tensors(&t->model.params);
    for (const HfTensor* p = list; p->name[0]; p++) {
        int64_t unused = hf_unused_count(p), count = unused + p->count;
        float* gradient = NEW(float, count);
        esm2_read(gradient + unused, &t->model, PART_GRADIENTS, p->offset, p->count);
        for (int64_t i = 0; i < count; i++) gradient[i] /= (float)summary.targets;  // ours is of the sum
        const HfTensor* yardstick = has_no_effect(&t->model, p) ? p - 1 : p;
        compare(t, path_printf("grad.%s", p->name).s, path_printf("grad.%s", yardstick->name).s, gradient, count);
        free(gradient);
    }
    free(list);
}

static void check_updates(Test* t) {
    float losses[UPDATES];
    for (int i = 0; i < UPDATES; i++) {
        Summary summary = forward_and_backward(t, 1);
        losses[i] = (float)summary.loss;
        esm2_update(&t->model, summary, esm2_adamw(), 1e-3);
    }
    compare(t, "losses", "losses", losses, UPDATES);
}

static void check_folder(const char* folder) {
    static Test t;
    Error error = NO_ERROR;
    Config config;
    if (!hf_read_config(&config, folder, &error) ||
        !safetensors_open(&t.reference, path_in(folder, "reference.safetensors"), &error)) {
        DIE("%s", error.message);
    }
    int longest = read_batches(&t);
    if (!config.learned_positions) config.max_length = longest;
    if (longest > config.max_length) DIE("%s: a protein has more tokens than the model has positions", folder);
    Plan plan = esm2_plan(t.batch.T);
    if (!esm2_create(&t.model, config, plan)) DIE("%s: not enough memory for this model and batch", folder);
    if (!hf_read_weights(&t.model, NULL, folder, &error)) DIE("%s", error.message);
    printf("%s: %d layers, width %d, head size %d; %d proteins, %d tokens; %s\n", folder, config.layers, config.width,
           esm2_head_size(config), t.batch.proteins, t.batch.T, device_name(t.model.device));

    check_forward(&t);
    check_backward(&t);
    check_updates(&t);
    finish_stdout();
    if (t.first_failure.set) DIE("%s: %s", folder, t.first_failure.message);
    esm2_free(&t.model);
    esm2_batch_free(&t.batch);
    esm2_batch_free(&t.every_row);
    safetensors_close(&t.reference);
}

int main(int argc, char** argv) {
    program_start(PROGRAM("test_esm2"));
    const char* usage =
        "Usage: " PROGRAM("test_esm2") " [DIR...]  compares the engine with each folder's reference.safetensors "
                                       "(by default those in dev/reference). --version prints the release.";
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) return puts(usage) < 0;
        if (strcmp(argv[i], "--version") == 0) print_version();
        if (argv[i][0] == '-') DIE_USAGE("%s is unknown. %s", argv[i], usage);
    }
    machine_require();
    int count = argc > 1 ? argc - 1 : (int)(sizeof COMMITTED / sizeof *COMMITTED);
    for (int i = 0; i < count; i++) check_folder(argc > 1 ? argv[i + 1] : COMMITTED[i]);
    printf("%d passed, 0 failed, 0 skipped\n", count);
    finish_stdout();
    return 0;
}
