// Pretrains ESM-2. The algorithm is in esm2.cuh, and the setting up in host/run.h. This is the loop: data in, metrics
// and checkpoints out. Every rank runs all of it.
#include "esm2.cuh"
#include "host/run.h"

enum { SECONDS_BETWEEN_SAVES = 30 * 60, STEPS_BETWEEN_GRAD_NORMS = 10 };  // the second is for the norms of each layer

static LoaderPlan loader_plan(const Run* run, int split, uint64_t seed, int64_t first, int64_t end) {
    const Settings* s = &run->settings;
    LoaderPlan plan = {
        &run->shards, split, seed,       (int)s->max_length, (int)s->batch_size, (int)s->micro_batch_tokens,
        first,        end,   world.rank, world.ranks,        (int)s->width};
    return plan;
}

static void expect_work(const Run* run, const char* what, int64_t step) {
    watchdog_expect(phrase("%s %" PRId64, what, step), run->settings.step_timeout, "--step-timeout");
}

// ---------------------------------------------------------------------------------------------------------------------
// One step

// Sums the gradient over this rank's micro-batches, and returns how much arithmetic that took.
static double accumulate(Run* run, const Step* data) {
    Model* model = &run->model;
    double flops = 0;
    esm2_set_dropout(model, run->settings.hidden_dropout, (uint64_t)run->settings.seed);
    esm2_clear(model);
    for (int i = 0; i < data->micro_batches; i++) {
        step_pack(&run->batch, data, i);
        PHASE("forward", esm2_forward(model, &run->batch));
        PHASE("backward", i + 1 < data->micro_batches ? esm2_backward(model) : esm2_backward_last(model));
        flops += training_flops(model->config, &run->batch);
        progress_within(&run->progress, run->state.step + 1, "micro-batch", i + 1, data->micro_batches);
        expect_work(run, "step", run->state.step + 1);
    }
    return flops;
}

// Of the embedding, each block and the head. They tell where trouble begins.
static void measure_layers(const Model* model, StepMetrics* m) {
    static double grad_norms[MAX_LAYERS + 2];
    m->layers = model->config.layers + 2, m->layer_grad_norms = grad_norms;
    for (int l = 0; l < m->layers; l++) grad_norms[l] = esm2_layer_grad_norm(model, l);
}

// The heart of training: the gradient of the whole batch, and unless the guard objects, one update against it.
static void learn(Run* run, const Step* data, StepMetrics* m) {
    const Settings* s = &run->settings;
    Model* model = &run->model;
    m->flops = accumulate(run, data);
    Summary summary;
    PHASE("summary", summary = esm2_summarize(model));
    m->ran = true, m->loss = summary.loss, m->grad_norm = summary.grad_norm;
    m->lr = esm2_learning_rate(settings_schedule(s), run->state.step);
    if (summary.targets > 0)
        m->skipped = guard_judge(&run->state.guard, m->step, m->loss, m->grad_norm, s->spike_factor);
    if (!m->skipped) PHASE("update", esm2_update(model, summary, settings_adamw(s), m->lr));
    run->state.updates = model->updates;
    if (m->skipped || m->step % STEPS_BETWEEN_GRAD_NORMS == 0) measure_layers(model, m);
}

static StepMetrics train_step(Run* run, Loader* loader) {
    StepMetrics m;
    memset(&m, 0, sizeof m);
    m.step = run->state.step + 1;
    expect_work(run, "step", m.step);
    double started = seconds_now();
    const Step* data;
    PHASE("data", data = loader_next(loader));
    m.data_wait_s = seconds_now() - started;

    if (settings_skips(&run->settings, m.step)) {
        m.skipped = "--skip-steps";
        run->state.guard.skips = 0;
    } else {
        learn(run, data, &m);
        timing_note(&run->timing.step, started);
    }
    run->state.step++;

    m.consumed_samples = data->first + data->all_proteins;
    m.epoch = (double)m.consumed_samples / (double)run->shards.splits[SPLIT_TRAIN].clusters;
    m.tokens = data->all_tokens;
    m.tokens_per_s = (double)m.tokens / (seconds_now() - started);
    m.flops_per_s = m.flops / (seconds_now() - started);
    return m;
}

static void report_skipped(const Run* run, StepMetrics m) {
    const Guard* guard = &run->state.guard;
    int worst = 0;  // NaN spreads towards the embedding, so the last layer to have it is where it began
    for (int l = 0; l < m.layers; l++) {
        if (!isfinite(m.layer_grad_norms[l]) || m.layer_grad_norms[l] > m.layer_grad_norms[worst]) worst = l;
    }
    note("step %" PRId64
         ": no update, for %s: loss %.4g (usually up to %.4g), gradient norm %.3g (%.3g), most of all in %s; on %s",
         m.step, m.skipped, m.loss, guard_usual(guard->losses, guard->count), m.grad_norm,
         guard_usual(guard->norms, guard->count), layer_name(worst, m.layers).s, device_name(run->model.device));
}

// Skipping leaves the weights as they are. If many batches are bad, the weights are the cause, or the machine.
static void stop_if_unstable(const Run* run) {
    const Settings* s = &run->settings;
    const Guard* guard = &run->state.guard;
    if (guard->skips < s->max_skipped) return;
    int64_t first = guard->skipped[0], before = results_agreed_step_before(s->result_dir.s, first);
    bool has_list = s->skip_steps.s[0] && strcmp(s->skip_steps.s, "none") != 0;
    Path advice = path_printf("%s--skip-steps %.1000s%s%" PRId64 "-%" PRId64,
                              before > 0 ? phrase("--resume-from %" PRId64 " ", before).s : "",
                              has_list ? s->skip_steps.s : "", has_list ? "," : "", first, run->state.step);
    DIE("%d updates have been skipped since step %" PRId64 ", so training has stopped. Go on with %s; if it happens "
        "again, go back further and lower --lr, try --attention plain, or raise --spike-factor",
        guard->skips, first, advice.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// Between steps

// The same samples every time, and so the same proteins, crops and masks.
static Summary validation_summary(Run* run) {
    int64_t proteins = validation_proteins(run, &run->settings);
    Loader loader;
    loader_open(&loader, loader_plan(run, SPLIT_VALID, VALIDATION_SEED, 0, proteins));
    esm2_set_dropout(&run->model, 0, 0);
    esm2_clear(&run->model);
    for (const Step* data; (data = loader_next(&loader)) != NULL;) {
        for (int i = 0; i < data->micro_batches; i++) {
            expect_work(run, "validation of step", run->state.step);
            step_pack(&run->batch, data, i);
            esm2_forward(&run->model, &run->batch);
            int64_t done = data->first + (int64_t)data->all_proteins * (i + 1) / data->micro_batches;
            progress_within(&run->progress, run->state.step, "validating", done, proteins);
        }
    }
    loader_close(&loader);
    return esm2_summarize(&run->model);
}

// Before the first step there is no checkpoint that could be the best.
static void validate(Run* run) {
    RunState* state = &run->state;
    const Settings* s = &run->settings;
    if (validation_proteins(run, s) == 0) return;
    double started = seconds_now();
    Summary summary = validation_summary(run);
    timing_note(&run->timing.validation, started);
    if (!isfinite(summary.loss) && state->step == 0)
        DIE("%s has a validation loss of %g; start from other weights", s->init_from.s, summary.loss);
    if (!isfinite(summary.loss)) {
        DIE("step %" PRId64 ": the validation loss is %g; %s is as it was at its last save; lower --lr", state->step,
            summary.loss, s->result_dir.s);
    }
    if (summary.targets == 0) {
        note(NOTHING_TO_VALIDATE_ON);
        return;
    }
    bool best = state->step > 0 && (state->best_step == 0 || summary.loss < state->best_loss);
    if (best) state->best_step = state->step, state->best_loss = summary.loss;
    if (state->step == 0) state->start_loss = summary.loss;
    metrics_log_validation(&run->metrics, state->step, summary.loss);
    progress_validation(&run->progress, state->step, summary.loss, best);
}

static void report_gain(const Run* run) {
    const RunState* state = &run->state;
    if (state->start_loss == 0 || state->best_step == 0) return;
    note("validation loss %.4f at the start, and %.4f at best, in step %" PRId64, state->start_loss, state->best_loss,
         state->best_step);
    if (state->best_loss < state->start_loss) return;
    note("warning: no checkpoint is better than %s; keep to that, or try a lower --lr", run->settings.init_from.s);
}

static void save(Run* run) {
    Error error = NO_ERROR;
    double started = seconds_now();
    watchdog_expect(phrase("saving step %" PRId64, run->state.step), run->settings.save_timeout, "--save-timeout");
    team_check_weights(&run->model, &error);
    die_on(&error);
    lock_check();
    metrics_sync(&run->metrics);
    results_save(&run->model, &run->state, &run->settings, &error);
    die_on(&error);
    timing_note(&run->timing.save, started);
}

// ---------------------------------------------------------------------------------------------------------------------
// The run

static bool validates(const Settings* s, int64_t step) { return step % s->val_interval == 0 || step == s->steps; }

// The ranks' clocks differ, so they have to agree on whether the time has come.
static bool saves(const Settings* s, int64_t step, double saved_at) {
    return validates(s, step) || (s->checkpoint_interval > 0 && step % s->checkpoint_interval == 0) ||
           world_any(seconds_now() - saved_at >= SECONDS_BETWEEN_SAVES);
}

static void log_step(Run* run, StepMetrics m) {
    lock_check_if_late();
    metrics_log_step(&run->metrics, m);
    if (m.ran && m.skipped) report_skipped(run, m), stop_if_unstable(run);
    progress_step(&run->progress, m, /*keep=*/validates(&run->settings, m.step));
}

// Returns the exit status.
static int train(Run* run) {
    const Settings* s = &run->settings;
    Loader loader;
    int64_t first = run->state.step * s->batch_size, end = s->steps * s->batch_size;
    loader_open(&loader, loader_plan(run, SPLIT_TRAIN, (uint64_t)s->seed, first, end));
    run->progress = progress_start(run->state.step, s->steps);
    if (run->state.step == 0 && s->init_from.s[0]) PHASE("validation", validate(run));
    double saved_at = run->progress.started = seconds_now();
    for (bool saved = true; run->state.step < s->steps;) {
        Phrase stop = reason_to_stop(&run->timing, validates(s, run->state.step + 1));
        if (stop.s[0]) {
            if (!saved) PHASE("checkpoint", save(run));
            note("%s: stopped after step %" PRId64 "; the same command resumes", stop.s, run->state.step);
            break;
        }
        log_step(run, train_step(run, &loader));
        if (validates(s, run->state.step)) PHASE("validation", validate(run));
        saved = saves(s, run->state.step, saved_at);
        if (saved) PHASE("checkpoint", save(run)), saved_at = seconds_now();
    }
    loader_close(&loader);
    if (run->state.step == s->steps) report_gain(run);
    if (run->state.step > 0) printf("%s\n", step_folder(s->result_dir.s, run->state.step).s);
    return run->state.step < s->steps ? (int)EXIT_RESUMABLE : 0;
}

static int print_config(const Settings* s) {
    Text text = settings_json(s);
    printf("%s", text.data);
    free(text.data);
    finish_stdout();
    return 0;
}

int main(int argc, char** argv) {
    static Run run;
    run.timing.started = seconds_now();
    program_start(PROGRAM("train_esm2"));
    Launch launch = launch_find();
    Flags flags = settings_parse(&run.settings, argc, argv);
    if (run.settings.print_config || run.settings.dry_run) {
        run_find_place(&run, &flags);
        return run.settings.print_config ? print_config(&run.settings) : dry_run(&flags, launch.ranks);
    }
    catch_stop_signals();
    int status = run_start(&run, &flags, launch) ? train(&run) : 0;
    run_finish(&run);
    return status;
}
