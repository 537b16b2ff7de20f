// The trainer's settings: their table, the recipes, and how flags, a config and a saved run combine.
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
enum { CONTINUE_EPOCHS = 3, CONTINUE_VALIDATIONS = 10 };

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

static inline Config settings_config(const Settings* s) {
    bool learned = s->positions > 0;  // a table keeps all of its rows, also in a run on shorter crops
    Config c = {
        (int)s->layers, (int)s->width,    (int)s->heads, (int)s->ffn, (int)(learned ? s->positions : s->max_length),
        learned,        !s->token_dropout};
    return c;
}

static inline Plan settings_plan(const Settings* s, Team team) {
    Plan plan = {(int)s->micro_batch_tokens, s->recompute ? KEEP_INPUTS : KEEP_ALL,
                 (Attention)s->attention,    team,
                 s->zero_stage == 1,         false};
    return plan;
}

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

static inline Text settings_json(const Settings* s) {
    Text text = {NULL, 0, 0};
    text_printf(&text, "{\n  \"format\": \"" SETTINGS_FORMAT "\",\n  \"version\": %d", SETTINGS_VERSION);
    flags_to_json(&text, SETTINGS, s);
    text_printf(&text, "\n}\n");
    return text;
}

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
// What the user asks for: flags over a config over a recipe

// A config written by hand need not name its format.
static inline void settings_read_config(Flags* flags, const char* path) {
    Settings *s = (Settings*)flags->values, config = *s;
    Flags in_config = {SETTINGS, &config, {false}};
    Error error = NO_ERROR;
    Json* root = json_read(path, &error);
    if (json_get(root, "model_type"))
        DIE_USAGE("%s describes a model, not a run; give its folder to --init-from", path);
    if (json_get(root, "format") || json_get(root, "version")) {
        json_check_format(root, SETTINGS_FORMAT, SETTINGS_VERSION, path, &error);
    }
    if (!error.set) flags_from_json(&in_config, root, path, &error);
    json_free(root);
    if (error.set) DIE_USAGE("%s", error.message);
    if (flag_given(flags, &s->recipe) && config.recipe != s->recipe) {
        DIE_USAGE("%s is for the %s recipe; leave out --recipe", path, nth_word(RECIPE_NAMES, config.recipe).s);
    }
    // A run's own run.json stands for the folder that it lies in now, which may have been moved or copied.
    const char* slash = strrchr(path, '/');
    Path folder = folder_of(path);
    if (strcmp(slash ? slash + 1 : path, "run.json") == 0 && path_exists(path_in(folder.s, "metrics.jsonl").s)) {
        config.result_dir = folder;
    }
    bool has_length = flag_given(flags, &s->steps) || flag_given(flags, &s->epochs);  // either flag overrides both
    for (int i = 0; SETTINGS[i].names; i++) {
        bool is_length =
            SETTINGS[i].offset == offsetof(Settings, steps) || SETTINGS[i].offset == offsetof(Settings, epochs);
        if (!in_config.given[i] || flags->given[i] || (is_length && has_length)) continue;
        flag_copy(&SETTINGS[i], s, &config);
        flags->given[i] = true;
    }
}

// Fills `s`, and returns which settings the user gave.
static inline Flags settings_parse(Settings* s, int argc, char** argv) {
    *s = settings_of_recipe(DEFAULT_RECIPE);
    Flags flags = {SETTINGS, s, {false}};
    flags_parse(&flags, argc, argv);
    if (s->config.s[0]) settings_read_config(&flags, s->config.s);
    if (s->init_from.s[0] && !flag_given(&flags, &s->recipe)) s->recipe = CONTINUE_RECIPE;
    Settings recipe = settings_of_recipe(s->recipe);
    for (int i = 0; SETTINGS[i].names; i++) {
        if (!flags.given[i] && SETTINGS[i].kind != KIND_COMMAND) flag_copy(&SETTINGS[i], s, &recipe);
    }
    if (!flag_given(&flags, &s->ffn)) s->ffn = 4 * s->width;
    if (!flag_given(&flags, &s->positions) && s->positions > 0) s->positions = s->max_length;
    if (flag_given(&flags, &s->epochs) && flag_given(&flags, &s->steps))
        DIE_USAGE("--epochs and --num-steps both say where to stop; give one of them");
    if (settings_max_seconds(s) < 0)
        DIE_USAGE("--max-time takes a time such as 03:50:00 or 2-00:00:00, not '%s'", s->max_time.s);
    if (settings_skips(s, 0) < 0)
        DIE_USAGE("--skip-steps takes steps such as 1200-1250,1400, or none, not '%s'", s->skip_steps.s);
    if (s->spike_factor > 0 && s->spike_factor <= 1)
        DIE_USAGE("--spike-factor must be above 1, or 0 for no spike rule");
    if (s->ranks > 0 && !s->dry_run)
        DIE_USAGE("--ranks is for --dry-run; to train on N ranks, start it with mpirun -np N");
    return flags;
}

// ---------------------------------------------------------------------------------------------------------------------
// What follows from that, and from a saved run

static inline double default_min_lr(double lr) { return strtod(phrase("%.15g", lr / 10).s, NULL); }

static inline bool setting_differs(const Flag* flag, const Settings* a, const Settings* b) {
    if (flag->kind == KIND_COMMAND) return false;
    Path x = flag_show(flag, a), y = flag_show(flag, b);
    return flag->type == FLAG_PATH ? !same_file(x.s, y.s) : strcmp(x.s, y.s) != 0;
}

// Weights that exist have a shape, which flags may repeat but not change.
static inline void settings_adopt_shape(const Flags* flags, Config shape, const char* source, Error* conflict) {
    Settings *s = (Settings*)flags->values, asked = *s;
    settings_set_shape(s, shape);
    for (int i = 0; SETTINGS[i].names; i++) {
        const Flag* flag = &SETTINGS[i];
        if (!flags->given[i] || !setting_differs(flag, s, &asked)) continue;
        error_set(conflict, "--%s is %s, but the model in %s has %s; leave the flag out", flag_name(flag).s,
                  flag_show(flag, &asked).s, source, flag_show(flag, s).s);
    }
}

static inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static inline void settings_start(const Flags* flags, Error* conflict) {
    Settings* s = (Settings*)flags->values;
    if (!flag_given(flags, &s->min_lr)) s->min_lr = default_min_lr(s->lr);
    if (!s->init_from.s[0]) {
        if (s->recipe == CONTINUE_RECIPE) DIE_USAGE("--recipe continue has no model of its own; give --init-from");
        return;
    }
    HfModel model;
    Error error = NO_ERROR;
    if (!hf_read_model(&model, s->init_from.s, &error)) DIE("%s", error.message);
    settings_adopt_shape(flags, model.config, s->init_from.s, conflict);
    if (!flag_given(flags, &s->max_length) && s->positions > 0) s->max_length = lesser(s->max_length, s->positions);
    if (s->recipe != CONTINUE_RECIPE) return;
    if (!flag_given(flags, &s->hidden_dropout)) s->hidden_dropout = model.hidden_dropout;
    if (!flag_given(flags, &s->epochs) && !flag_given(flags, &s->steps)) s->epochs = CONTINUE_EPOCHS;
}

// What a run took from its first weights, or fitted to them and its data, it keeps.
static inline void settings_resume_from_weights(const Flags* flags, const Settings* saved, Error* conflict) {
    Settings* s = (Settings*)flags->values;
    settings_adopt_shape(flags, settings_config(saved), s->result_dir.s, conflict);
    if (!flag_given(flags, &s->recipe)) s->recipe = saved->recipe;
    if (!flag_given(flags, &s->max_length)) s->max_length = saved->max_length;
    if (!flag_given(flags, &s->batch_size)) s->batch_size = saved->batch_size;
}

// An adjustable setting that is not given keeps its saved value: so a run stays on the schedule that it began with.
static inline void settings_resume(const Flags* flags, const Settings* saved, Error* conflict) {
    Settings* s = (Settings*)flags->values;
    if (!flag_given(flags, &s->init_from)) s->init_from = saved->init_from;
    if (s->init_from.s[0]) settings_resume_from_weights(flags, saved, conflict);
    for (int i = 0; SETTINGS[i].names; i++) {
        const Flag* flag = &SETTINGS[i];
        if (flag->kind == KIND_ADJUSTABLE && !flags->given[i]) flag_copy(flag, s, saved);
        if (flag->kind != KIND_IDENTITY || !setting_differs(flag, s, saved)) continue;
        Path was = flag_show(flag, saved);
        error_set(
            conflict,
            "--%s is %s, but the run in %s has %s; resume it with --config %s/run.json, or give a new --result-dir",
            flag_name(flag).s, flag_show(flag, s).s, s->result_dir.s, was.s[0] ? was.s : "none", s->result_dir.s);
    }
    if (!flag_given(flags, &s->min_lr) && saved->min_lr == default_min_lr(saved->lr)) s->min_lr = default_min_lr(s->lr);
}

// Completes and checks all but the settings that count steps, and returns whether this is a run's first start. `saved`
// is those of the checkpoint to resume, or NULL.
static inline bool settings_resolve(const Flags* flags, const Settings* saved) {
    Settings* s = (Settings*)flags->values;
    Settings asked = *s;
    Error conflict = NO_ERROR;
    if (saved) settings_resume(flags, saved, &conflict);
    if (conflict.set && (s->print_config || s->dry_run)) {  // looking at another recipe harms no run
        note("%s holds a different run; these are the settings of a new one", s->result_dir.s);
        *s = asked, saved = NULL, conflict.set = false;
    }
    if (!saved) settings_start(flags, &conflict);
    if (conflict.set) DIE_USAGE("%s", conflict.message);

    const char* problem = esm2_config_problem(settings_config(s));
    if (problem) {
        DIE_USAGE("--hidden-size %d with --num-attention-heads %d cannot work: %s; change one of them", (int)s->width,
                  (int)s->heads, problem);
    }
    if (s->micro_batch_tokens > 0 && s->micro_batch_tokens < s->max_length) {
        if (flag_given(flags, &s->micro_batch_tokens)) {
            DIE_USAGE("--micro-batch-tokens %d cannot hold one protein; raise it to --max-seq-length, %d",
                      (int)s->micro_batch_tokens, (int)s->max_length);
        }
        s->micro_batch_tokens = s->max_length;
    }
    if (s->positions > 0 && s->max_length > s->positions) {
        DIE_USAGE("--max-seq-length %d is more than the model's %d learned positions; lower it", (int)s->max_length,
                  (int)s->positions);
    }
    if (s->min_lr > s->lr) DIE_USAGE("--min-lr %g is above --lr %g; lower it", s->min_lr, s->lr);
    return !saved;
}

static inline bool settings_batch_follows_data(const Flags* flags, bool first_start) {
    const Settings* s = (const Settings*)flags->values;
    return first_start && s->recipe == CONTINUE_RECIPE && !flag_given(flags, &s->batch_size);
}

// For data with so many proteins in an epoch. The last step is a whole one, and so may reach into the next epoch.
static inline void settings_fit_data(const Flags* flags, bool first_start, int64_t proteins) {
    Settings* s = (Settings*)flags->values;
    if (settings_batch_follows_data(flags, first_start)) s->batch_size = lesser(s->batch_size, proteins);
    if (s->epochs == 0) return;
    double steps = ceil(round(s->epochs * (double)proteins) / (double)s->batch_size);
    if (steps > 1e12) DIE_USAGE("--epochs %g would take %.3g steps; lower it", s->epochs, steps);
    s->steps = (int64_t)fmax(steps, 1);
    s->epochs = 0;
}

// A recipe's warm-up and constant tail shrink to suit a schedule that is shorter than its own.
static inline void settings_fit_first_start(const Flags* flags) {
    Settings* s = (Settings*)flags->values;
    if (!flag_given(flags, &s->scheduler_steps)) s->scheduler_steps = s->steps;
    if (!flag_given(flags, &s->warmup)) s->warmup = lesser(s->warmup, s->scheduler_steps / 10);
    if (!flag_given(flags, &s->constant_steps)) s->constant_steps = lesser(s->constant_steps, s->scheduler_steps / 20);
    if (s->recipe != CONTINUE_RECIPE) return;
    if (!flag_given(flags, &s->val_interval))
        s->val_interval = lesser(s->val_interval, (s->scheduler_steps - 1) / CONTINUE_VALIDATIONS + 1);
    // The loss of a few proteins jumps about so much that the guard would stop a healthy run.
    if (!flag_given(flags, &s->spike_factor) && s->batch_size < RECIPES[CONTINUE_RECIPE].batch_size)
        s->spike_factor = 0;
}

static inline void settings_check_schedule(const Settings* s) {
    if (s->warmup + s->constant_steps <= s->scheduler_steps) return;
    DIE_USAGE("--warmup-steps %" PRId64 "%s is longer than the schedule of %" PRId64
              " steps; lower it, or give a larger --scheduler-num-steps",
              s->warmup, s->constant_steps ? phrase(" with --constant-steps %" PRId64, s->constant_steps).s : "",
              s->scheduler_steps);
}

// Whether the user asks for other updates than the saved run would make, or for other kernels.
static inline bool settings_change_course(const Flags* flags, const Settings* saved) {
    const char* course =
        "lr|min-lr|warmup-steps|constant-steps|scheduler|scheduler-num-steps|weight-decay|grad-clip|hidden-dropout|"
        "spike-factor|skip-steps|attention";
    for (int i = 0; SETTINGS[i].names; i++) {
        if (!flags->given[i] || word_index(course, flag_name(&SETTINGS[i]).s) < 0) continue;
        if (setting_differs(&SETTINGS[i], (const Settings*)flags->values, saved)) return true;
    }
    return false;
}

// Of all that has to be alike on every rank. Paths need not be.
static inline uint32_t settings_checksum(const Settings* s) {
    uint32_t crc = sizeof(floatX) + ON_GPU;
    for (const Flag* flag = SETTINGS; flag->names; flag++) {
        if (flag->type != FLAG_INTEGER && flag->type != FLAG_REAL && flag->type != FLAG_CHOICE &&
            flag->type != FLAG_TEXT)
            continue;
        Path shown = flag_show(flag, s);
        crc = checksum(crc, shown.s, strlen(shown.s) + 1);
    }
    return crc;
}

static inline void settings_log_changes(const Settings* s, const Settings* saved) {
    for (const Flag* flag = SETTINGS; flag->names; flag++) {
        if (flag->kind != KIND_ADJUSTABLE || !setting_differs(flag, s, saved)) continue;
        Path was = flag_show(flag, saved);
        note("--%s changes from %s to %s", flag_name(flag).s, was.s[0] ? was.s : "none", flag_show(flag, s).s);
    }
}

#endif
