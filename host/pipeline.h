// Puts questions about proteins to a model, and hands back the answers in the same order, in fixed memory.
//
// A question is a protein's tokens, with targets at those whose results are wanted. It is cut into windows, and these
// are packed into batches. There are two: while a GPU computes one, the host deals with the answers of the other and
// fills it again.
#ifndef HOST_PIPELINE_H
#define HOST_PIPELINE_H

#include "pooling.h"
#include "progress.h"
#include "proteins.h"
#include "windows.h"

typedef enum {
    ANSWER_LOGITS,   // (VOCAB) for each target
    ANSWER_VECTORS,  // (C) for each target
    ANSWER_SUMS      // (C) for each window: the sum of its targets' vectors, which must be neighbours
} AnswerKind;

typedef struct {
    const char* id;    // of the protein
    int64_t length;    // in residues
    int64_t position;  // of the target: <cls> is 0, and the first residue 1
    int label;         // the token that belongs there
    const real* values;
} Answer;

typedef struct {
    AnswerKind kind;
    int layer;  // that the vectors come from
    void* context;
    void (*on_answer)(void* context, const Answer* answer);
    void (*on_end)(void* context, const char* id, int64_t length);  // after a protein's last answer; or NULL
} Receiver;

// A window in a batch, or without targets, the end of a protein.
typedef struct {
    size_t id;  // its place in Load.ids
    int64_t length, start;
    int targets;
} Piece;

typedef struct {
    Batch batch;
    Piece* pieces;
    int num_pieces;
    Text ids;
} Load;

typedef struct {
    Model* model;
    Receiver receiver;
    int window, most_pieces;
    Load filling, running;
    Token *tokens, *targets;  // (window) of the piece that is being made
    real* results;            // of the last batch that was waited for
    Stretch* stretches;       // (most_pieces) for ANSWER_SUMS, with the next
    Pool pool;

    Progress progress;
    int64_t all_residues;                  // 0 if unknown
    int64_t proteins_done, residues_done;  // whose end has been delivered
    int64_t tokens_done, latest_position;  // the second is in the protein after those
} Pipeline;

static inline void pipeline_open(Pipeline* p, Model* model, int window, Receiver receiver, int64_t all_residues) {
    int max_tokens = model->plan.max_tokens, C = model->config.width;
    memset(p, 0, sizeof *p);
    p->model = model, p->receiver = receiver, p->window = window;
    p->progress = progress_start(0, 0), p->all_residues = all_residues;
    p->most_pieces = max_tokens / 4 + 2;  // only peptides of under 6 residues leave a batch part empty for this
    Load* loads[] = {&p->filling, &p->running};
    for (int i = 0; i < 2; i++) {
        if (!esm2_batch_create(&loads[i]->batch, max_tokens)) DIE("out of memory");
        loads[i]->pieces = NEW(Piece, p->most_pieces);
    }
    p->tokens = NEW(Token, window), p->targets = NEW(Token, window);
    int64_t rows = receiver.kind == ANSWER_SUMS ? p->most_pieces : max_tokens;
    p->results = NEW(real, rows * (receiver.kind == ANSWER_LOGITS ? (int)VOCAB : C));
    p->stretches = NEW(Stretch, p->most_pieces);
    if (receiver.kind == ANSWER_SUMS) p->pool = pool_create(model, p->most_pieces);
}

// ---------------------------------------------------------------------------------------------------------------------
// Batches

static inline void pipeline_launch(Pipeline* p, const Load* load) {
    const Batch* b = &load->batch;
    AnswerKind kind = p->receiver.kind;
    if (b->T == 0) return;
    if (!(kind == ANSWER_LOGITS ? esm2_forward(p->model, b) : esm2_encode(p->model, b, p->receiver.layer))) abort();
    if (kind != ANSWER_SUMS) return;
    const int* row = b->target_rows;
    Stretch* next = p->stretches;
    for (const Piece* piece = load->pieces; piece < load->pieces + load->num_pieces; piece++) {
        if (piece->targets == 0) continue;
        Stretch stretch = {*row, *row + piece->targets};
        *next++ = stretch;
        row += piece->targets;
    }
    pool_start(p->pool, p->model, p->stretches, b->proteins);
}

static inline void pipeline_wait(Pipeline* p, const Load* load) {
    if (load->batch.T == 0) return;
    if (p->receiver.kind == ANSWER_LOGITS) esm2_read_logits(p->results, p->model);
    if (p->receiver.kind == ANSWER_VECTORS) esm2_read_hidden(p->results, p->model);
    if (p->receiver.kind == ANSWER_SUMS) pool_read(p->results, p->pool, p->model, load->batch.proteins);
}

static inline void pipeline_deliver(Pipeline* p, const Load* load) {
    const Batch* b = &load->batch;
    Receiver r = p->receiver;
    int64_t C = p->model->config.width, first = 0, window = 0;
    for (const Piece* piece = load->pieces; piece < load->pieces + load->num_pieces; piece++) {
        Answer a = {load->ids.data + piece->id, piece->length, 0, 0, NULL};
        if (piece->targets == 0) {
            if (r.on_end) r.on_end(r.context, a.id, a.length);
            p->proteins_done++, p->residues_done += a.length, p->latest_position = 0;
            continue;
        }
        for (int64_t i = first; i < first + (r.kind == ANSWER_SUMS ? 1 : piece->targets); i++) {
            int64_t row = b->target_rows[i];
            a.position = piece->start + b->positions[row];
            a.label = b->labels[i];
            if (r.kind == ANSWER_LOGITS) a.values = p->results + i * VOCAB;
            if (r.kind == ANSWER_VECTORS) a.values = p->results + row * C;
            if (r.kind == ANSWER_SUMS) a.values = p->results + window * C;
            r.on_answer(r.context, &a);
        }
        first += piece->targets, window++, p->latest_position = a.position;
    }
    p->tokens_done += b->T;
}

static inline void pipeline_show_progress(Pipeline* p, bool finished) {
    double now = seconds_now(), spent = now - p->progress.started;
    if (!finished && now - p->progress.shown < (p->progress.terminal ? 0.5 : 10)) return;
    double share = p->all_residues ? (double)(p->residues_done + p->latest_position) / (double)p->all_residues : 0;
    Phrase time = finished    ? phrase("  in %s", as_duration(spent).s)
                  : share > 0 ? phrase("  %.0f%%  %s left", 100 * share, as_duration(spent / share - spent).s)
                              : phrase("%s", "");
    progress_line(&p->progress, finished, "%s protein%s  %s tok/s%s", with_commas(p->proteins_done).s,
                  p->proteins_done == 1 ? "" : "s",
                  with_commas((int64_t)((double)p->tokens_done / fmax(spent, 1e-6))).s, time.s);
}

// The next batch starts before the last one's answers are dealt with.
static inline void pipeline_turn(Pipeline* p) {
    Load done = p->running;
    PHASE("wait", pipeline_wait(p, &done));
    PHASE("forward", pipeline_launch(p, &p->filling));
    PHASE("answers", pipeline_deliver(p, &done));
    esm2_batch_clear(&done.batch);
    done.num_pieces = 0, done.ids.length = 0;
    p->running = p->filling, p->filling = done;
    pipeline_show_progress(p, false);
}

// Delivers all that is still on its way.
static inline void pipeline_close(Pipeline* p) {
    Load* loads[] = {&p->filling, &p->running};
    for (int i = 0; i < 2; i++) pipeline_turn(p);
    pipeline_show_progress(p, true);
    for (int i = 0; i < 2; i++) esm2_batch_free(&loads[i]->batch), free(loads[i]->pieces), free(loads[i]->ids.data);
    if (p->receiver.kind == ANSWER_SUMS) pool_free(p->pool);
    free(p->tokens), free(p->targets), free(p->results), free(p->stretches);
}

// Adds the first `length` of p->tokens and p->targets, which lie at `start` in their protein.
static inline void pipeline_add(Pipeline* p, const Protein* protein, int64_t start, int length) {
    Load* load = &p->filling;
    if (load->num_pieces == p->most_pieces || length > load->batch.max_tokens - load->batch.T) pipeline_turn(p);
    Sample sample = {0, length, p->tokens, p->targets};
    int before = load->batch.M;
    esm2_batch_add(&load->batch, &sample);
    Piece piece = {load->ids.length, protein->length, start, load->batch.M - before};
    if (load->num_pieces > 0 && load->pieces[load->num_pieces - 1].targets > 0) {  // the same protein goes on
        piece.id = load->pieces[load->num_pieces - 1].id;
    } else {
        text_append(&load->ids, protein->id, strlen(protein->id) + 1);
    }
    load->pieces[load->num_pieces++] = piece;
}

// ---------------------------------------------------------------------------------------------------------------------
// Questions. `tokens` and `targets` cover the whole protein, with <cls> and <eos>.

// About all the targets at once.
static inline void pipeline_ask(Pipeline* p, const Protein* protein, const Token* tokens, const Token* targets) {
    for (int64_t i = 0; i < window_count(protein->length + 2, p->window); i++) {
        Window w = window_at(i, protein->length + 2, p->window);
        bool wanted = false;
        for (int64_t at = w.first; at < w.end; at++) wanted |= targets[at] != NO_TARGET;
        if (!wanted) continue;
        memcpy(p->tokens, tokens + w.start, (size_t)w.length);
        memset(p->targets, NO_TARGET, (size_t)w.length);
        memcpy(p->targets + (w.first - w.start), targets + w.first, (size_t)(w.end - w.first));
        pipeline_add(p, protein, w.start, (int)w.length);
    }
}

// About each target in a pass of its own, in which it alone is masked.
static inline void pipeline_ask_each_masked(Pipeline* p, const Protein* protein, const Token* targets) {
    for (int64_t i = 0; i < window_count(protein->length + 2, p->window); i++) {
        Window w = window_at(i, protein->length + 2, p->window);
        for (int64_t at = w.first; at < w.end; at++) {
            if (targets[at] == NO_TARGET) continue;
            memcpy(p->tokens, protein->tokens + w.start, (size_t)w.length);
            memset(p->targets, NO_TARGET, (size_t)w.length);
            p->tokens[at - w.start] = TOKEN_MASK;
            p->targets[at - w.start] = targets[at];
            pipeline_add(p, protein, w.start, (int)w.length);
        }
    }
}

// After the questions about a protein, even if there were none.
static inline void pipeline_end_protein(Pipeline* p, const Protein* protein) { pipeline_add(p, protein, 0, 0); }

#endif
