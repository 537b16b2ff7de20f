// metrics.jsonl: a JSON object on a line for every training step, and for every validation. Rank 0 writes it,
// and the same numbers for TensorBoard.
#ifndef HOST_METRICS_H
#define HOST_METRICS_H

#include <math.h>

#include "json.h"
#include "tensorboard.h"

typedef struct {
    int64_t step, consumed_samples, tokens;
    double epoch, loss, lr, grad_norm, tokens_per_s, data_wait_s;
    double flops, flops_per_s;       // of this rank, for the progress line only
    const char* skipped;             // why there was no update, or NULL
    bool ran;                        // or there is no loss either
    const double* layer_grad_norms;  // the embedding, each block, the head; or NULL
    int layers;                      // with those two
} StepMetrics;

typedef struct {
    Path path;
    FILE* stream;  // NULL on the other ranks
    Events events;
} Metrics;

static inline Phrase layer_name(int layer, int layers) {
    return layer == 0 ? phrase("embedding") : layer == layers - 1 ? phrase("head") : phrase("block_%02d", layer - 1);
}

// Where the rows after `step` begin, or a line that a crash cut short.
static inline int64_t metrics_length_through(FILE* stream, int64_t step) {
    int64_t length = 0;
    char* line = NULL;
    size_t capacity = 0;
    for (ssize_t count; (count = getline(&line, &capacity, stream)) > 0; length += count) {
        Error ignored = NO_ERROR;
        Json* row = json_parse(line, (size_t)count, "", &ignored);
        bool later = json_integer(json_get(row, "step"), 0) > step;
        json_free(row);
        if (later || line[count - 1] != '\n') break;
    }
    free(line);
    return length;
}

// Continues the log after `step`. Later rows are dropped, since those steps are about to run again.
static inline void metrics_open(Metrics* m, const char* results, int64_t step, Error* error) {
    if (error->set) return;
    m->path = path_in(results, "metrics.jsonl");
    m->stream = fopen(m->path.s, "a+");
    bool opened = m->stream && fseeko(m->stream, 0, SEEK_SET) == 0;
    int64_t length = opened ? metrics_length_through(m->stream, step) : 0;
    if (!opened || ferror(m->stream) || ftruncate(fileno(m->stream), (off_t)length) != 0 ||
        fseeko(m->stream, 0, SEEK_END) != 0) {
        write_failed(error, m->path.s);
    }
    events_open(&m->events, results, step > 0 ? step + 1 : 0, error);  // step 0 can have a validation
}

static inline void metrics_check(const Metrics* m, bool succeeded) {
    Error error = NO_ERROR;
    if (!succeeded) write_failed(&error, m->path.s);
    die_on(&error);
}

// JSON has no NaN or infinity.
static inline Phrase json_real(double x, int digits) {
    return isfinite(x) ? phrase("%.*g", digits, x) : phrase("null");
}

static inline void metrics_add(Metrics* m, Text* row, const char* name, double value, int digits) {
    text_printf(row, ", \"%s\": %s", name, json_real(value, digits).s);
    events_add(&m->events, name, value);
}

static inline void metrics_write(Metrics* m, int64_t step, Text* row) {
    metrics_check(m, fprintf(m->stream, "{\"step\": %" PRId64 "%s}\n", step, row->data) > 0 && fflush(m->stream) == 0);
    free(row->data);
    Error error = NO_ERROR;
    events_write(&m->events, step, &error);
    die_on(&error);
}

static inline void metrics_log_step(Metrics* m, StepMetrics s) {
    if (!m->stream) return;
    Text row = {NULL, 0, 0};
    metrics_add(m, &row, "epoch", s.epoch, 9);
    metrics_add(m, &row, "consumed_samples", (double)s.consumed_samples, 17);
    if (s.ran) {
        metrics_add(m, &row, "loss", s.loss, 9);
        metrics_add(m, &row, "lr", s.lr, 15);
        metrics_add(m, &row, "grad_norm", s.grad_norm, 9);
        metrics_add(m, &row, "tokens", (double)s.tokens, 17);
        metrics_add(m, &row, "tokens_per_s", round(s.tokens_per_s * 10) / 10, 15);
        metrics_add(m, &row, "data_wait_s", round(s.data_wait_s * 1e6) / 1e6, 15);
    }
    for (int l = 0; s.layer_grad_norms && l < s.layers; l++) {
        text_printf(&row, "%s%s%s", l == 0 ? ", \"layer_grad_norms\": [" : ", ", json_real(s.layer_grad_norms[l], 4).s,
                    l == s.layers - 1 ? "]" : "");
        events_add(&m->events, path_printf("layer_grad_norms/%s", layer_name(l, s.layers).s).s, s.layer_grad_norms[l]);
    }
    if (s.skipped) text_printf(&row, ", \"skipped\": \"%s\"", s.skipped);
    events_add(&m->events, "skipped", s.skipped != NULL);
    metrics_write(m, s.step, &row);
}

static inline void metrics_log_validation(Metrics* m, int64_t step, double loss) {
    if (!m->stream) return;
    Text row = {NULL, 0, 0};
    metrics_add(m, &row, "val_loss", loss, 9);
    metrics_add(m, &row, "val_ppl", exp(fmin(loss, 700)), 9);
    metrics_write(m, step, &row);
}

// Before a checkpoint, so that the log never falls short of one.
static inline void metrics_sync(const Metrics* m) { metrics_check(m, !m->stream || synced(fileno(m->stream))); }

static inline void metrics_close(Metrics* m) {
    if (!m->stream) return;
    metrics_check(m, fclose(m->stream) == 0);
    events_close(&m->events);
}

#endif
