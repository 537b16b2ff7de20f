// What a run will take: the micro-batch that fits a device, and the report of --dry-run.
#ifndef HOST_PLANNER_H
#define HOST_PLANNER_H

#include "loader.h"
#include "settings.h"

#define GIB 1073741824.0

// For measuring only: all ranks take the same memory, and need no link to find that out.
static inline Plan plan_of_one_rank(const Settings* s, int ranks, int64_t tokens) {
    Team team = {0, ranks, NULL};
    Plan plan = settings_plan(s, team);
    plan.max_tokens = (int)tokens;
    return plan;
}

static inline double planned_bytes(const Settings* s, int ranks, int64_t tokens) {
    return model_bytes(settings_config(s), plan_of_one_rank(s, ranks, tokens));
}

static inline bool plan_fits(const Settings* s, int ranks, int64_t tokens, double device_bytes) {
    return planned_bytes(s, ranks, tokens) <= device_bytes - machine_reserved_gib(ranks) * GIB;
}

// The largest micro-batch that fits and is of use, or if none fits, the smallest. It goes by a device's total memory
// and not by what is free, so that a resumed run is cut up, and rounded, as before.
static inline int64_t micro_batch_for(const Settings* s, int ranks, double device_bytes) {
    int64_t tokens = round_up((s->batch_size + ranks - 1) / ranks * s->max_length, 256);  // all that a rank may get
    if (tokens > MOST_MICRO_BATCH_TOKENS || !ON_GPU) tokens = MOST_MICRO_BATCH_TOKENS;
    while (tokens > s->max_length && !plan_fits(s, ranks, tokens, device_bytes)) tokens -= 256;
    return tokens > s->max_length ? tokens : s->max_length;
}

static inline void plan_micro_batch(const Flags* flags, int ranks, double device_bytes) {
    Settings* s = (Settings*)flags->values;
    if (flag_given(flags, &s->micro_batch_tokens) && s->micro_batch_tokens > 0) return;
    s->micro_batch_tokens = micro_batch_for(s, ranks, device_bytes);
}

// The remedies that are still open.
static inline Path ways_to_save_memory(const Settings* s, int ranks) {
    return path_printf("%s%s%s%sor choose a smaller model", s->recompute ? "" : "use --recompute layer, ",
                       ranks > 1 && !s->zero_stage ? "use --zero-stage 1, " : "",
                       ranks == 1 || s->zero_stage ? "share it among more ranks with --zero-stage 1, " : "",
                       s->micro_batch_tokens > s->max_length ? "lower --micro-batch-tokens (0 chooses), " : "");
}

// The weights and the two moments.
static inline double checkpoint_bytes(const Model* m) { return 3.0 * sizeof(float) * (double)m->params.count; }

// ---------------------------------------------------------------------------------------------------------------------
// --dry-run

// Of the proteins that an epoch draws, after cropping. It looks at a sample of them.
static inline double mean_tokens(const Split* split, int max_length) {
    double sum = 0;
    int64_t count = split->clusters < 100000 ? split->clusters : 100000;
    for (int64_t i = 0; i < count; i++) {
        sum += esm2_sample_length(split->lengths[record_of_sample(split, 0, i)], max_length);
    }
    return sum / (double)count;
}

static inline void print_memory(const Model* m, double device_bytes) {
    double size = (double)m->params.size, shard = sizeof(real) * size / m->params.shards, all = (double)m->memory.size;
    double weights = shard + (BF16 || m->params.shards > 1 ? sizeof(floatX) * size : 0);
    double gradients = sizeof(real) * size;
    printf("memory       %s a rank; a device has %s, of which %s are held back\n", as_bytes(all).s,
           as_bytes(device_bytes).s, as_bytes(machine_reserved_gib(m->plan.team.ranks) * GIB).s);
    printf("  weights      %s\n  gradients    %s\n", as_bytes(weights).s, as_bytes(gradients).s);
    printf("  moments      %s\n  activations  %s\n", as_bytes(2 * shard).s,
           as_bytes(all - weights - gradients - 2 * shard).s);
}

static inline void print_steps(const Settings* s, int ranks) {
    Shards shards;
    Error error = NO_ERROR;
    bool has_data = shards_open(&shards, s->data.s, &error) && shards.splits[SPLIT_TRAIN].clusters > 0;
    const Split* train = &shards.splits[SPLIT_TRAIN];
    double length = has_data ? mean_tokens(train, (int)s->max_length) : fmin(320, (double)s->max_length);
    double tokens = length * (double)s->batch_size;
    printf("a step       %s proteins, about %s tokens\naccumulation %.0f x up to %s tokens on each rank\n",
           with_commas(s->batch_size).s, with_commas((int64_t)tokens).s,
           ceil(tokens / ranks / (double)s->micro_batch_tokens), with_commas(s->micro_batch_tokens).s);
    printf("the run      %s steps, %.3g tokens, ", with_commas(s->steps).s, tokens * (double)s->steps);
    if (has_data) {
        printf("%.1f epochs of %s proteins\n", (double)s->steps * (double)s->batch_size / (double)train->clusters,
               with_commas(train->clusters).s);
    } else {
        printf("if proteins have %.0f on average: there is no data in %s to count epochs by\n", length, s->data.s);
    }
    shards_close(&shards);
}

// It fails only if the model does not fit a size of device that the user gave.
static inline int dry_run(const Flags* flags, int launched_ranks) {
    Settings* s = (Settings*)flags->values;
    int ranks = s->ranks > 0 ? (int)s->ranks : launched_ranks;
    double device_bytes = s->device_gib > 0 ? s->device_gib * GIB : ON_GPU ? 80 * GIB : machine_total_memory();
    plan_micro_batch(flags, ranks, device_bytes);
    Model m;
    describe_model(&m, settings_config(s), plan_of_one_rank(s, ranks, s->micro_batch_tokens));

    printf("model        %d layers, width %d, %d heads: %s parameters\n", m.config.layers, m.config.width,
           m.config.heads, with_commas(m.params.count).s);
    printf("devices      %d %s%s in %s, as this build would use them\n", ranks, ON_GPU ? "GPU" : "CPU",
           ranks > 1 ? "s" : "", BF16 ? "bf16" : "fp32");
    print_memory(&m, device_bytes);
    print_steps(s, ranks);
    double each_way = (double)m.params.size * (1 - 1.0 / ranks);  // a ring passes on all shards but one
    printf("network      %s sent by each rank a step\n",
           as_bytes(each_way * (double)(sizeof(real) + (s->zero_stage ? sizeof(floatX) : sizeof(real)))).s);
    printf("checkpoint   %s; %s are kept\n", as_bytes(checkpoint_bytes(&m)).s,
           s->keep_checkpoints ? phrase("the best and the last %" PRId64, s->keep_checkpoints).s : "all");
    esm2_free(&m);
    finish_stdout();
    bool fits = plan_fits(s, ranks, s->micro_batch_tokens, device_bytes);
    if (!fits) note("this does not fit a device of %s; %s", as_bytes(device_bytes).s, ways_to_save_memory(s, ranks).s);
    return fits || s->device_gib == 0 ? 0 : (int)EXIT_FAILED;
}

#endif
