// The trainer's settings: their table, the recipes, and what they mean to the engine. resolve.h gives them values.
#ifndef HOST_SETTINGS_H
#define HOST_SETTINGS_H

#include "flags.h"
#include "hf_config.h"
#include "machine.h"

#define SETTINGS_FORMAT "esm2.c run"
enum { SETTINGS_VERSION = 1 };
enum { VALIDATION_SEED = 0x76616c };  // for every run and for infer_esm2, so that their losses can be compared

typedef struct {
    Path data, result_dir, init_from;
    int64_t recipe, seed;
    int64_t layers, width, heads, ffn, max_length, positions, token_dropout;
    int64_t batch_size, steps;
    double epochs;  // unless 0, `steps` has yet to be worked out from this
    int64_t scheduler, scheduler_steps, warmup, constant_steps;
    double lr, min_lr, weight_decay, grad_clip, hidden_dropout;
    int64_t val_interval, max_val_proteins, checkpoint_interval, keep_checkpoints, keep_every;
    double spike_factor;
    int64_t max_skipped;
    Path skip_steps;
    int64_t micro_batch_tokens, recompute, zero_stage, attention;
    Path max_time;
    double start_timeout, step_timeout, save_timeout;

    Path config;
    bool print_config, dry_run;
    int64_t resume_from, ranks;
    double device_gib;
} Settings;

#define RECIPE_NAMES "tiny|8m|35m|150m|650m|3b|15b|esm1nv|continue"
enum { DEFAULT_RECIPE = 1, CONTINUE_RECIPE = 8 };

// In the order of RECIPE_NAMES. Each takes its shape from esm2_config, but for the last: that is for weights that are
// trained already, and is fitted to them and to the data.
static const struct {
    int batch_size, steps, warmup, constant_steps;
    double lr, weight_decay, hidden_dropout;
    int val_interval;
} RECIPES[] = {
    {32, 600, 30, 0, 2e-3, 0.01, 0, 100},               // tiny
    {2048, 500000, 2000, 0, 4e-4, 0.01, 0, 1000},       // 8m
    {2048, 500000, 2000, 0, 4e-4, 0.01, 0, 1000},       // 35m
    {2048, 500000, 2000, 0, 4e-4, 0.01, 0, 1000},       // 150m
    {2048, 500000, 2000, 0, 4e-4, 0.01, 0, 1000},       // 650m
    {2048, 500000, 20000, 0, 4e-4, 0.01, 0, 1000},      // 3b
    {3136, 270000, 20000, 0, 1.6e-4, 0.1, 0, 1000},     // 15b
    {8192, 1000000, 500, 50000, 2e-4, 0.01, 0.1, 500},  // esm1nv
    {32, 1000, 100, 0, 1e-4, 0.01, 0, 1000},            // continue
};

#define SETTING(names, type, kind, field, least, most, value, help) \
    { names, FLAG_##type, KIND_##kind, offsetof(Settings, field), least, most, value, help }

// clang-format off
static const Flag SETTINGS[] = {
    HEADING("Usage: " PROGRAM("train_esm2") " [--data DIR] [--result-dir DIR] [--recipe NAME] [flags]\n\n"
            "Trains ESM-2 on shards from prepro_uniref, from nothing or with --init-from from published weights.\n"
            "Run the same command again to resume.\n"
            "Defaults are in brackets, for the 8m recipe; --print-config shows those of any other."),
    HEADING("The run"),
    SETTING("data", PATH, ADJUSTABLE, data, 0, 0, "DIR", "the shards [data/shards]"),
    SETTING("result-dir", PATH, MACHINE, result_dir, 0, 0, "DIR", "where checkpoints and metrics go [results]"),
    SETTING("recipe", CHOICE, IDENTITY, recipe, 0, 0, RECIPE_NAMES,
            "a model, with its training settings [8m; with --init-from, continue]"),
    SETTING("init-from", PATH, IDENTITY, init_from, 0, 0, "DIR",
            "start at step 0 from this Hugging Face folder's shape and weights"),
    SETTING("seed", INTEGER, IDENTITY, seed, 0, 9e18, "N", "decides initial weights, data order, crops and masks [42]"),
    SETTING("config", PATH, COMMAND, config, 0, 0, "FILE.json", "read settings, such as a run.json; flags win over it"),
    SETTING("print-config", SWITCH, COMMAND, print_config, 0, 0, "", "print every setting as JSON, and exit"),
    SETTING("dry-run", SWITCH, COMMAND, dry_run, 0, 0, "", "print what the run would take, and exit; needs no GPU"),
    SETTING("ranks", INTEGER, COMMAND, ranks, 1, 1 << 16, "N", "for --dry-run: the number of devices [1]"),
    SETTING("device-memory", REAL, COMMAND, device_gib, 0.001, 1e6, "GIB", "plan for devices of this size [their own]"),
    HEADING("The model"),
    SETTING("num-layers", INTEGER, IDENTITY, layers, 1, MAX_LAYERS, "N", "transformer blocks [6]"),
    SETTING("hidden-size", INTEGER, IDENTITY, width, 2, MAX_WIDTH, "N", "width of the residual stream [320]"),
    SETTING("num-attention-heads", INTEGER, IDENTITY, heads, 1, MAX_WIDTH, "N",
            "must cut the width into heads of even size [20]"),
    SETTING("ffn-hidden-size", INTEGER, IDENTITY, ffn, 1, MAX_FFN, "N", "feed-forward width [4 times --hidden-size]"),
    SETTING("max-seq-length", INTEGER, IDENTITY, max_length, 3, MAX_LENGTH, "TOKENS",
            "longer proteins are cropped at random; counts <cls> and <eos> [1024]"),
    SETTING("learned-positions", INTEGER, IDENTITY, positions, 0, MAX_LENGTH, "N",
            "learn a table of N positions, in place of rotary embeddings [0]"),
    SETTING("token-dropout", CHOICE, IDENTITY, token_dropout, 0, 0, "off|on",
            "give <mask> no embedding, and scale the other tokens to make up for it [on]"),
    HEADING("Training"),
    SETTING("global-batch-size", INTEGER, IDENTITY, batch_size, 1, 1 << 20, "PROTEINS", "proteins in a step [2048]"),
    SETTING("num-steps|max-steps", INTEGER, ADJUSTABLE, steps, 1, 1e12, "N",
            "stop after this step; raise it to extend a run [500000]"),
    SETTING("epochs", REAL, SHORTHAND, epochs, 1e-6, 1e6, "X", "--num-steps, counted in passes over the data"),
    SETTING("lr", REAL, ADJUSTABLE, lr, 0, 10, "X", "peak learning rate [4e-4]"),
    SETTING("min-lr", REAL, ADJUSTABLE, min_lr, 0, 10, "X", "the rate falls to this, and stays [a tenth of --lr]"),
    SETTING("warmup-steps", INTEGER, ADJUSTABLE, warmup, 0, 1e12, "N",
            "the rate rises from 0 for so long [2000, at most a tenth of the schedule]"),
    SETTING("scheduler", CHOICE, ADJUSTABLE, scheduler, 0, 0, "cosine|linear", "how the rate falls [cosine]"),
    SETTING("scheduler-num-steps|learning-rate-num-steps|scheduler-max-steps", INTEGER, ADJUSTABLE, scheduler_steps,
            1, 1e12, "N", "length of the schedule [--num-steps at the run's first start]"),
    SETTING("constant-steps", INTEGER, ADJUSTABLE, constant_steps, 0, 1e12, "N",
            "the schedule ends with so many steps at --min-lr [0]"),
    SETTING("weight-decay", REAL, ADJUSTABLE, weight_decay, 0, 100, "X", "AdamW's, on matrices only [0.01]"),
    SETTING("grad-clip", REAL, ADJUSTABLE, grad_clip, 0, 1e9, "X", "limit on the gradient's norm; 0 for none [1]"),
    SETTING("hidden-dropout", REAL, ADJUSTABLE, hidden_dropout, 0, MAX_DROPOUT, "X",
            "share of each block's two outputs that is dropped in training [0]"),
    HEADING("Validation and checkpoints"),
    SETTING("val-check-interval", INTEGER, ADJUSTABLE, val_interval, 1, 1e12, "STEPS",
            "validate and save this often, and at the last step [1000]"),
    SETTING("max-val-proteins", INTEGER, ADJUSTABLE, max_val_proteins, 1, 1e12, "N",
            "validate on a fixed subset of at most this size [8192]"),
    SETTING("checkpoint-interval", INTEGER, ADJUSTABLE, checkpoint_interval, 0, 1e12, "STEPS",
            "also save this often; no more than 30 minutes pass without a save [0]"),
    SETTING("keep-checkpoints", INTEGER, ADJUSTABLE, keep_checkpoints, 0, 1e12, "N",
            "delete all but the best and the last N; 0 keeps them all [5]"),
    SETTING("keep-every", INTEGER, ADJUSTABLE, keep_every, 0, 1e12, "STEPS",
            "also keep those whose step is a multiple of this [0]"),
    HEADING("Unstable training"),
    SETTING("spike-factor", REAL, ADJUSTABLE, spike_factor, 0, 1e9, "X",
            "skip an update whose gradient is this many times the usual; 0 for no spike rule [5]"),
    SETTING("max-skipped-steps", INTEGER, ADJUSTABLE, max_skipped, 1, 1e12, "N",
            "fail when so many of the last 100 updates have been skipped [10]"),
    SETTING("resume-from", INTEGER, COMMAND, resume_from, 1, 1e12, "STEP",
            "go back to this checkpoint, and set the later ones aside"),
    SETTING("skip-steps", TEXT, ADJUSTABLE, skip_steps, 0, 0, "A-B[,C-D]", "pass over these steps' batches [none]"),
    HEADING("Time"),
    SETTING("max-time", TEXT, MACHINE, max_time, 0, 0, "[D-]HH:MM:SS", "save and exit with 75 before this has passed"),
    SETTING("start-timeout", REAL, MACHINE, start_timeout, 0, 1e9, "SECONDS",
            "with a GPU or several ranks: fail if starting takes longer; 0 for never [1800]"),
    SETTING("step-timeout", REAL, MACHINE, step_timeout, 0, 1e9, "SECONDS", "likewise for a micro-batch [600]"),
    SETTING("save-timeout", REAL, MACHINE, save_timeout, 0, 1e9, "SECONDS", "likewise for a save [1800]"),
    HEADING("Memory and speed (these change nothing but rounding)"),
    SETTING("micro-batch-tokens", INTEGER, MACHINE, micro_batch_tokens, 0, 1 << 24, "N",
            "a step is run in pieces of at most this size; 0: by the memory [0 on a GPU, 2048 on a CPU]"),
    SETTING("zero-stage", INTEGER, MACHINE, zero_stage, 0, 1, "0|1",
            "1: share the fp32 weights and the moments out among the ranks [0]"),
    SETTING("recompute", CHOICE, MACHINE, recompute, 0, 0, "none|layer",
            "layer: keep only each block's input, for a third more work [none]"),
    SETTING("attention", CHOICE, MACHINE, attention, 0, 0, "fused|plain",
            "plain: short, slow code, to rule out the fused kernels [fused]"),

    FOREIGN("micro-batch-size|accumulate-grad-batches", "give --global-batch-size (micro-batch size x accumulation x "
            "GPUs, in proteins), and limit memory with --micro-batch-tokens"),
    FOREIGN("tensor-model-parallel-size|pipeline-model-parallel-size",
            "the model is never split here; to save memory use --zero-stage 1 or --recompute layer"),
    FOREIGN("num-gpus|num-nodes|devices", "start a process for each GPU: mpirun -np N, or srun --mpi=pmix"),
    FOREIGN("train-cluster-path|train-database-path|valid-cluster-path|valid-database-path",
            "make shards with prepro_uniref, and give --data"),
    FOREIGN("resume-if-exists", "leave it out: the same command always resumes"),
    FOREIGN("restore-from-checkpoint-path", "give --init-from a Hugging Face folder"),
    FOREIGN("early-stop-on-step", "give that step as --num-steps, and the full length as --scheduler-num-steps"),
    FOREIGN("limit-val-batches", "give --max-val-proteins"),
    FOREIGN("attention-dropout", "there is no dropout inside attention here, only --hidden-dropout"),
    END_OF_FLAGS,
};
// clang-format on

static inline void settings_set_shape(Settings* s, Config c) {
    s->layers = c.layers, s->width = c.width, s->heads = c.heads, s->ffn = c.ffn;
    s->positions = c.learned_positions ? c.max_length : 0;
    s->token_dropout = !c.no_token_dropout;
}

// The defaults that depend on no other setting.
static inline Settings settings_of_recipe(int64_t recipe) {
    Settings s;
    memset(&s, 0, sizeof s);
    Config shape = esm2_config(nth_word(RECIPE_NAMES, recipe == CONTINUE_RECIPE ? (int)DEFAULT_RECIPE : recipe).s);
    settings_set_shape(&s, shape);
    s.max_length = shape.max_length;
    s.data = path_printf("data/shards");
    s.result_dir = path_printf("results");
    s.recipe = recipe;
    s.seed = 42;
    s.batch_size = RECIPES[recipe].batch_size;
    s.steps = RECIPES[recipe].steps;
    s.warmup = RECIPES[recipe].warmup;
    s.constant_steps = RECIPES[recipe].constant_steps;
    s.hidden_dropout = RECIPES[recipe].hidden_dropout;
    s.lr = RECIPES[recipe].lr;
    s.weight_decay = RECIPES[recipe].weight_decay;
    s.grad_clip = esm2_adamw().clip;
    s.val_interval = RECIPES[recipe].val_interval;
    s.max_val_proteins = 8192;
    s.keep_checkpoints = 5;
    s.spike_factor = 5;
    s.max_skipped = 10;
    s.start_timeout = s.save_timeout = 1800;
    s.step_timeout = 600;
    s.micro_batch_tokens = ON_GPU ? 0 : (int)MOST_MICRO_BATCH_TOKENS;
    return s;
}

// ---------------------------------------------------------------------------------------------------------------------
// As the engine takes them

static inline Config settings_config(const Settings* s) {
    bool learned = s->positions > 0;  // a table keeps all of its rows, also in a run on shorter crops
    int length = (int)(learned ? s->positions : s->max_length);
    Config c = {(int)s->layers, (int)s->width, (int)s->heads, (int)s->ffn, length, learned, !s->token_dropout};
    return c;
}

static inline Plan settings_plan(const Settings* s, Team team) {
    Plan plan = esm2_plan((int)s->micro_batch_tokens);
    plan.keep = s->recompute ? KEEP_INPUTS : KEEP_ALL;
    plan.attention = (Attention)s->attention;
    plan.team = team;
    plan.sharded = s->zero_stage == 1;
    return plan;
}

static inline Schedule settings_schedule(const Settings* s) {
    Schedule schedule = {(Decay)s->scheduler, s->lr, s->min_lr, s->warmup, s->scheduler_steps};
    schedule.steps -= s->constant_steps;
    return schedule;
}

static inline AdamW settings_adamw(const Settings* s) {
    AdamW adamw = esm2_adamw();
    adamw.weight_decay = s->weight_decay;
    adamw.clip = s->grad_clip;
    return adamw;
}

// ---------------------------------------------------------------------------------------------------------------------
// As text

// Reads a whole number of up to 12 digits, and moves past it. -1 if there is none.
static inline int64_t take_number(const char** text) {
    int64_t number = 0, digits = 0;
    for (; (**text >= '0' && **text <= '9' && digits < 12) || (**text == '_' && digits > 0); ++*text) {
        if (**text != '_') number = 10 * number + (**text - '0'), digits++;
    }
    return digits > 0 ? number : -1;
}

// --max-time in seconds: 0 if there is none, and -1 if it is malformed.
static inline double settings_max_seconds(const Settings* s) {
    const char* text = s->max_time.s;
    if (!*text) return 0;
    double hours = (double)take_number(&text), parts[2];
    if (hours >= 0 && *text == '-') {
        text++;
        int64_t more = take_number(&text);
        hours = more < 0 ? -1 : 24 * hours + (double)more;
    }
    for (int i = 0; i < 2; i++) parts[i] = *text == ':' ? (text++, (double)take_number(&text)) : -1;
    double seconds = 3600 * hours + 60 * parts[0] + parts[1];
    return *text || hours < 0 || parts[0] < 0 || parts[1] < 0 || seconds == 0 ? -1 : seconds;
}

// 1 if --skip-steps lists this step, 0 if not, and -1 if it is malformed.
static inline int settings_skips(const Settings* s, int64_t step) {
    const char* text = s->skip_steps.s;
    if (!*text || strcmp(text, "none") == 0) return 0;
    for (int listed = 0;; text++) {
        int64_t first = take_number(&text), last = *text == '-' ? (text++, take_number(&text)) : first;
        if (first < 1 || last < first) return -1;
        listed |= first <= step && step <= last;
        if (*text != ',') return *text ? -1 : listed;
    }
}

static inline Text settings_json(const Settings* s) {
    Text text = {NULL, 0, 0};
    text_printf(&text, "{\n  \"format\": \"" SETTINGS_FORMAT "\",\n  \"version\": %d", SETTINGS_VERSION);
    flags_to_json(&text, SETTINGS, s);
    text_printf(&text, "\n}\n");
    return text;
}

// Of all that has to be alike on every rank. Paths need not be.
static inline uint32_t settings_checksum(const Settings* s) {
    uint32_t crc = sizeof(floatX) + ON_GPU;
    for (const Flag* flag = SETTINGS; flag->names; flag++) {
        FlagType type = flag->type;
        if (type != FLAG_INTEGER && type != FLAG_REAL && type != FLAG_CHOICE && type != FLAG_TEXT) continue;
        Path shown = flag_show(flag, s);
        crc = checksum(crc, shown.s, strlen(shown.s) + 1);
    }
    return crc;
}

#endif
