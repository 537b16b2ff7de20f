// Sets up what all commands of infer_esm2 need: the proteins, the model, a pipeline between them, and a progress line.
#ifndef HOST_INFERENCE_H
#define HOST_INFERENCE_H

#include "checkpoint.h"
#include "infer_options.h"
#include "pipeline.h"

typedef struct {
    Options options;
    Error error;
    Proteins proteins;
    Census census;  // of all of them, if that is known beforehand
    Config config;
    int window;  // in tokens
    Model model;
    Pipeline pipeline;
    int64_t empty, windowed;  // proteins so far
    Phrase only_id;           // for messages about inference_only_protein's
} Inference;

static inline void require_residues(const Inference* run, Census census) {
    if (census.residues == 0) DIE("%s: no record has a sequence; give proteins", run->proteins.file.input->name);
}

static inline void inference_read_shape(Inference* run) {
    const Options* o = &run->options;
    if (!hf_read_config(&run->config, o->model.s, &run->error)) die_on(&run->error);
    run->window = o->window > 0 ? (int)o->window : run->config.max_length;
    if (!run->config.learned_positions) run->config.max_length = run->window;
    if (run->window > run->config.max_length) {
        DIE_USAGE("%s has learned only %d positions; lower --max-seq-length", o->model.s, run->config.max_length);
    }
    if (run->window < 4) DIE("%s has learned only %d positions; give another model", o->model.s, run->window);
    if (o->batch_tokens > 0 && o->batch_tokens < run->window) {
        DIE_USAGE("--micro-batch-tokens must hold a window of %d tokens; raise it, or lower --max-seq-length",
                  run->window);
    }
    if (o->layer > run->config.layers || o->layer < -1 - run->config.layers) {
        DIE_USAGE("%s has %d layers; give --layer from 0 to %d", o->model.s, run->config.layers, run->config.layers);
    }
}

// Everything that can be wrong with the input and is quick to find out.
static inline void inference_open(Inference* run) {
    const Options* o = &run->options;
    inference_read_shape(run);
    Source file = {o->fasta.s, o->column.s[0] ? o->column.s : NULL, -1, false, 0};
    Source shards = {o->data.s, NULL, (int)o->split, /*shuffled=*/!o->pseudo, (uint64_t)o->seed};
    proteins_open(&run->proteins, o->data.s[0] ? shards : file, &run->error);
    run->census = proteins_survey(&run->proteins, &run->error);
    die_on(&run->error);
    if (o->data.s[0] || can_read_twice(o->fasta.s)) require_residues(run, run->census);
}

// With the pool's sums: a vector of 4-byte numbers for every fourth token, at most.
static inline double inference_bytes(Config c, Plan plan) {
    return model_bytes(c, plan) + (double)plan.max_tokens * c.width;
}

// The largest batch that is of use and fits, or else the smallest.
static inline Plan inference_plan(const Inference* run, bool masks_each) {
    const Options* o = &run->options;
    Census c = run->census;
    Plan plan = esm2_plan((int)o->batch_tokens);
    plan.keep = KEEP_NOTHING, plan.rounded_only = true, plan.attention = (Attention)o->attention;
    if (o->batch_tokens > 0) return plan;
    double all = masks_each ? (double)c.residues * (double)(c.longest + 2) : (double)(c.residues + 2 * c.proteins);
    int tokens = c.proteins > 0 && all < (int)MOST_MICRO_BATCH_TOKENS ? (int)all : (int)MOST_MICRO_BATCH_TOKENS;
    for (;; tokens /= 2) {
        plan.max_tokens = whole_rows(tokens > run->window ? tokens : run->window);
        if (tokens <= run->window || inference_bytes(run->config, plan) <= machine_free_memory()) return plan;
    }
}

// Loads the model, and starts a pipeline that answers to `receiver`.
static inline void inference_start(Inference* run, Receiver receiver, bool masks_each) {
    const char* folder = run->options.model.s;
    die_on(&run->error);
    machine_require();
    Plan plan = inference_plan(run, masks_each);
    double needed = inference_bytes(run->config, plan), available = machine_free_memory();
    if (needed > available || !esm2_create(&run->model, run->config, plan)) {
        DIE("cannot get the %s of memory that this model needs (" MEMORY_OWNER " %s); %schoose a smaller model",
            as_bytes(needed).s, as_bytes(available).s,
            plan.max_tokens > whole_rows(run->window) ? "lower --micro-batch-tokens, or " : "");
    }
    PHASE("self-check", machine_self_check(&run->model));
    bool has_head = true;
    if (!checkpoint_warm_start(&run->model, &has_head, folder, &run->error)) die_on(&run->error);
    if (!has_head && receiver.kind == ANSWER_LOGITS) {
        DIE("%s has no language-model head, so it can only embed; give a model saved as EsmForMaskedLM", folder);
    }
    note("%s parameters on %s", with_commas(run->model.params.count).s, device_name(run->model.device));
    pipeline_open(&run->pipeline, &run->model, run->window, receiver, run->census.residues);
}

// NULL at the end. A failed write stops the run here too, and not when all has been computed.
static inline const Protein* inference_next(Inference* run) {
    const Protein* protein = proteins_next(&run->proteins, &run->error);
    die_on(&run->error);
    if (!protein) require_residues(run, run->proteins.seen);
    run->empty += protein && protein->length == 0;
    run->windowed += protein && protein->length + 2 > run->window;
    return protein;
}

// A copy of the input's one protein, whose tokens the caller frees.
static inline Protein inference_only_protein(Inference* run) {
    const Protein* first = inference_next(run);
    const char* name = run->proteins.file.input->name;
    if (!first || first->length == 0) DIE("%s: the wild type has no sequence; add it", name);
    run->only_id = phrase("%s", first->id);
    Protein copy = {run->only_id.s, 0, first->length, NEW(Token, first->length + 2)};
    memcpy(copy.tokens, first->tokens, (size_t)first->length + 2);
    if (inference_next(run)) {
        DIE("%s:%" PRId64 ": a second protein; with --mutants, give the wild type alone", name,
            run->proteins.file.line);
    }
    return copy;
}

// Waits for the last answers, and says whatever was not taken just as it came.
static inline void inference_finish(Inference* run, const char* fate_of_empty) {
    pipeline_close(&run->pipeline);
    die_on(&run->error);
    proteins_report(&run->proteins);
    if (run->empty) note("warning: records with no sequence: %s; %s", with_commas(run->empty).s, fate_of_empty);
    if (run->windowed) {
        note("proteins of over %s residues, read through overlapping windows: %s", with_commas(run->window - 2).s,
             with_commas(run->windowed).s);
    }
    proteins_close(&run->proteins);
    esm2_free(&run->model);
}

#endif
