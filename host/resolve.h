// How the trainer's settings get their values. A flag wins over a config, that over a saved run, and that over the
// recipe. What nobody has said follows from other settings, from the first weights, or from the data.
//
// host/run.h goes through it in this order: settings_parse, settings_resolve, settings_fit_data, and at a run's first
// start, settings_fit_first_start.
#ifndef HOST_RESOLVE_H
#define HOST_RESOLVE_H

#include "settings.h"

enum { CONTINUE_EPOCHS = 3, CONTINUE_VALIDATIONS = 10 };

// ---------------------------------------------------------------------------------------------------------------------
// What the user asks for: flags over a config over a recipe

// A config written by hand need not name its format.
static inline void settings_read_config(Flags* config, const char* path) {
    Error error = NO_ERROR;
    Json* root = json_read(path, &error);
    if (json_get(root, "model_type"))
        DIE_USAGE("%s describes a model, not a run; give its folder to --init-from", path);
    if (json_get(root, "format") || json_get(root, "version")) {
        json_check_format(root, SETTINGS_FORMAT, SETTINGS_VERSION, path, &error);
    }
    if (!error.set) flags_from_json(config, root, path, &error);
    json_free(root);
    if (error.set) DIE_USAGE("%s", error.message);
}

// From here on, a setting that the config has counts as given.
static inline void settings_merge_config(Flags* flags, const char* path) {
    Settings *s = (Settings*)flags->values, config = *s;
    Flags in_config = {SETTINGS, &config, {false}};
    settings_read_config(&in_config, path);
    if (flag_given(flags, &s->recipe) && config.recipe != s->recipe) {
        DIE_USAGE("%s is for the %s recipe; leave out --recipe", path, nth_word(RECIPE_NAMES, config.recipe).s);
    }
    // A run's own run.json stands for the folder that it lies in now, which may have been moved or copied.
    Path folder = folder_of(path);
    bool is_run_json = strcmp(path, "run.json") == 0 || ends_with(path, "/run.json");
    if (is_run_json && folder_has(folder.s, "metrics.jsonl")) config.result_dir = folder;
    bool has_length = flag_given(flags, &s->steps) || flag_given(flags, &s->epochs);  // either flag overrides both
    for (int i = 0; SETTINGS[i].names; i++) {
        bool is_length =
            SETTINGS[i].offset == offsetof(Settings, steps) || SETTINGS[i].offset == offsetof(Settings, epochs);
        if (!in_config.given[i] || flags->given[i] || (is_length && has_length)) continue;
        flag_copy(&SETTINGS[i], s, &config);
        flags->given[i] = true;
    }
}

// What is wrong whatever the result folder and the data hold.
static inline void settings_check_usage(const Flags* flags) {
    const Settings* s = (const Settings*)flags->values;
    if (flag_given(flags, &s->epochs) && flag_given(flags, &s->steps))
        DIE_USAGE("--epochs and --num-steps both say where to stop; give one of them");
    if (settings_max_seconds(s) < 0)
        DIE_USAGE("--max-time takes a time such as 03:50:00 or 2-00:00:00, not '%s'", s->max_time.s);
    if (settings_skips(s, 0) < 0)
        DIE_USAGE("--skip-steps takes steps such as 1200-1250,1400, or none, not '%s'", s->skip_steps.s);
    if (s->spike_factor > 0 && s->spike_factor <= 1)
        DIE_USAGE("--spike-factor must be above 1, or 0 for no spike rule");
    if (s->ranks > 0 && !s->dry_run)
        DIE_USAGE("--ranks is for --dry-run; to train on N ranks, start it with mpirun -np N");
}

// Fills `s`, and returns which settings the user gave.
static inline Flags settings_parse(Settings* s, int argc, char** argv) {
    *s = settings_of_recipe(DEFAULT_RECIPE);
    Flags flags = {SETTINGS, s, {false}};
    flags_parse(&flags, argc, argv);
    if (s->config.s[0]) settings_merge_config(&flags, s->config.s);
    if (s->init_from.s[0] && !flag_given(&flags, &s->recipe)) s->recipe = CONTINUE_RECIPE;
    Settings recipe = settings_of_recipe(s->recipe);
    for (int i = 0; SETTINGS[i].names; i++) {
        if (!flags.given[i] && SETTINGS[i].kind != KIND_COMMAND) flag_copy(&SETTINGS[i], s, &recipe);
    }
    if (!flag_given(&flags, &s->ffn)) s->ffn = 4 * s->width;
    if (!flag_given(&flags, &s->positions) && s->positions > 0) s->positions = s->max_length;
    settings_check_usage(&flags);
    return flags;
}

// ---------------------------------------------------------------------------------------------------------------------
// What follows from the first weights, or from a saved run

// Through decimal, so that run.json shows 4e-05 and not the double next to it.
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

// For a run that has no checkpoint yet.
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

static inline void settings_check_model(const Flags* flags) {
    const Settings* s = (const Settings*)flags->values;
    const char* problem = esm2_config_problem(settings_config(s));
    if (problem) {
        DIE_USAGE("--hidden-size %d with --num-attention-heads %d cannot work: %s; change one of them", (int)s->width,
                  (int)s->heads, problem);
    }
    if (flag_given(flags, &s->micro_batch_tokens) && s->micro_batch_tokens > 0 &&
        s->micro_batch_tokens < s->max_length) {
        DIE_USAGE("--micro-batch-tokens %d cannot hold one protein; raise it to --max-seq-length, %d",
                  (int)s->micro_batch_tokens, (int)s->max_length);
    }
    if (s->positions > 0 && s->max_length > s->positions) {
        DIE_USAGE("--max-seq-length %d is more than the model's %d learned positions; lower it", (int)s->max_length,
                  (int)s->positions);
    }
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

    settings_check_model(flags);
    if (s->micro_batch_tokens > 0 && s->micro_batch_tokens < s->max_length) s->micro_batch_tokens = s->max_length;
    if (s->min_lr > s->lr) DIE_USAGE("--min-lr %g is above --lr %g; lower it", s->min_lr, s->lr);
    return !saved;
}

// ---------------------------------------------------------------------------------------------------------------------
// What follows from the size of the data, and from the length of the run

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

// ---------------------------------------------------------------------------------------------------------------------
// What a resumed run changes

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

static inline void settings_log_changes(const Settings* s, const Settings* saved) {
    for (const Flag* flag = SETTINGS; flag->names; flag++) {
        if (flag->kind != KIND_ADJUSTABLE || !setting_differs(flag, s, saved)) continue;
        Path was = flag_show(flag, saved);
        note("--%s changes from %s to %s", flag_name(flag).s, was.s[0] ? was.s : "none", flag_show(flag, s).s);
    }
}

#endif
