// Everything that a training run holds, and how it is set up. Whatever can be wrong with the input shows before
// anything is written. run_start, near the end, is the outline.
#ifndef HOST_RUN_H
#define HOST_RUN_H

#include "loader.h"
#include "planner.h"
#include "progress.h"
#include "resolve.h"
#include "results.h"
#include "stopping.h"
#include "team.h"
#include "watchdog.h"

enum { SMALL_SHARDS_BYTES = 64 << 20 };  // a set that can be checked whole in a moment
enum { FEW_TO_VALIDATE_ON = 30 };        // proteins
#define NOTHING_TO_VALIDATE_ON "warning: nothing to validate on; make the shards with a larger --valid-fraction"
#define EMPTY_SPLIT "%s: the training split is empty; remake it"

typedef struct {
    Settings settings;
    Resume resume;
    RunState state;
    Shards shards;
    Model model;
    Batch batch;
    Metrics metrics;
    Progress progress;
    Timing timing;
} Run;

static inline int64_t validation_proteins(const Run* run, const Settings* s) {
    int64_t all = run->shards.splits[SPLIT_VALID].clusters;
    return all < s->max_val_proteins ? all : s->max_val_proteins;
}

static inline void run_join_ranks(const Settings* s, Launch launch) {
    watchdog_expect(phrase("start-up"), s->start_timeout, "--start-timeout");
    if (ON_GPU || launch.ranks > 1) watchdog_start();
    world_start(launch);
    int other = world_first_to_differ(settings_checksum(s));
    if (other >= 0)
        DIE_USAGE("rank %d has other settings than rank 0; give all one program, command and config", other);
}

// Some settings depend on the size of the data. A look at a run can do without, unless it asks for so many epochs.
static inline void run_fit_data(const Flags* flags, bool first_start, bool for_real) {
    const Settings* s = (const Settings*)flags->values;
    if (s->epochs == 0 && !settings_batch_follows_data(flags, first_start)) return;
    Shards shards;
    Error error = NO_ERROR;
    int64_t proteins = shards_open(&shards, s->data.s, &error) ? shards.splits[SPLIT_TRAIN].clusters : 0;
    shards_close(&shards);
    if (proteins == 0) error_set(&error, EMPTY_SPLIT, s->data.s);
    if (for_real || flag_given(flags, &s->epochs)) world_die_on(&error);
    if (error.set) {
        note("warning: these settings are not yet fitted to the data: %s", error.message);
    } else {
        settings_fit_data(flags, first_start, proteins);
    }
}

// Finds where the run stands, and completes the settings from there. --resume-from acts once: a requeued job repeats
// its command, and must not go back again each time.
static inline void run_find_place(Run* run, const Flags* flags) {
    Settings* s = &run->settings;
    Resume* r = &run->resume;
    bool for_real = !s->dry_run && !s->print_config;
    results_find_resume(r, s->result_dir.s, for_real);
    bool carried_out = r->state.resumed_from == s->resume_from && !settings_change_course(flags, &r->settings);
    if (s->resume_from > 0 && !carried_out) results_go_back(r, s->result_dir.s, s->resume_from, for_real);
    if (s->resume_from > 0 && carried_out)
        note("this run has already gone back to step %" PRId64 " with these settings", s->resume_from);
    run->state = r->state;
    bool first_start = settings_resolve(flags, run->state.step > 0 ? &r->settings : NULL);
    run_fit_data(flags, first_start, for_real);
    if (first_start) settings_fit_first_start(flags);
    settings_check_schedule(s);
}

static inline void run_lock(const Run* run) {
    Error error = NO_ERROR;
    if (world.rank == 0) lock_take(run->settings.result_dir.s, &error);
    world_die_on(&error);
}

static inline void run_open_data(Run* run) {
    const Settings* s = &run->settings;
    Error error = NO_ERROR;
    if (shards_open(&run->shards, s->data.s, &error) && run->shards.token_bytes <= SMALL_SHARDS_BYTES &&
        world.local_rank == 0) {
        shards_verify(&run->shards, VOCAB, &error);
    }
    world_die_on(&error);
    int other = world_first_to_differ(run->shards.fingerprint);
    if (other >= 0)
        DIE("%s holds other shards for rank %d than for rank 0; copy one set to every node", s->data.s, other);
    if (run->shards.splits[SPLIT_TRAIN].clusters == 0) DIE(EMPTY_SPLIT, s->data.s);
    if (run->state.step > 0 && run->state.fingerprint != run->shards.fingerprint) {
        DIE_USAGE("--data %s has the fingerprint %s, but the run in %s has %s; give its shards, or a new --result-dir",
                  s->data.s, fingerprint_text(run->shards.fingerprint).s, s->result_dir.s,
                  fingerprint_text(run->state.fingerprint).s);
    }
    run->state.fingerprint = run->shards.fingerprint;
}

static inline void run_create_model(Run* run, const Flags* flags, bool launched) {
    Settings* s = &run->settings;
    machine_require();
    Team team = team_form(launched);
    watchdog_watch_link(team.link);
    plan_micro_batch(flags, world.ranks, s->device_gib > 0 ? s->device_gib * GIB : world_least(machine_total_memory()));

    Error error = NO_ERROR;
    double needed = planned_bytes(s, world.ranks, s->micro_batch_tokens), available = machine_free_memory();
    if (needed > available || !esm2_create(&run->model, settings_config(s), settings_plan(s, team)) ||
        !esm2_batch_create(&run->batch, (int)s->micro_batch_tokens)) {
        error_set(&error, "cannot get the %s of memory that this model needs (" MEMORY_OWNER " %s); %s",
                  as_bytes(needed).s, as_bytes(available).s, ways_to_save_memory(s, world.ranks).s);
    }
    world_die_on(&error);
    PHASE("self-check", machine_self_check(&run->model));
    team_check_sums(&run->model);
}

static inline void run_load_weights(Run* run) {
    const Settings* s = &run->settings;
    Error error = NO_ERROR;
    bool has_head = true;
    if (run->state.step > 0) {
        checkpoint_load(&run->model, &run->state, step_folder(s->result_dir.s, run->state.step).s, &error);
    } else {
        esm2_init_weights(&run->model, (uint64_t)s->seed);
        device_wait(run->model.device);  // so that the ranks meet on the host with nothing under way between devices
        if (s->init_from.s[0]) checkpoint_warm_start(&run->model, &has_head, s->init_from.s, &error);
    }
    world_die_on(&error);
    if (run->state.step > 0 || s->init_from.s[0]) hf_exchange_shares(&run->model, PART_WEIGHTS);
    for (int part = PART_MOMENT1; part <= PART_MOMENT2 && run->state.step > 0; part++)
        hf_exchange_shares(&run->model, (Part)part);
    if (!has_head) note("warning: %s is an encoder alone; the language-model head starts untrained", s->init_from.s);
}

// For rank 0. A folder that did not exist at the start could not be locked then.
static inline void run_claim_folder(const Run* run, Error* error) {
    const Settings* s = &run->settings;
    const char* results = s->result_dir.s;
    bool was_locked = lock.held;
    make_folder(s->result_dir, error);
    lock_take(results, error);
    if (!was_locked && !error->set && run->state.step == 0 && results_step_before(results, INT64_MAX) > 0) {
        error_set(error, "%s: another job has written here meanwhile; run the same command again", results);
    }
    if (!error->set) results_sweep(results);
    lock_take(results, error);  // if it was the remains of a save that had filled the disk
    if (!lock.held) write_failed(error, results);
    results_write_settings(s, error);
}

static inline void run_open_results(Run* run) {
    const char* results = run->settings.result_dir.s;
    Error error = NO_ERROR;
    if (world.rank == 0) run_claim_folder(run, &error);
    world_die_on(&error);
    lock_check_shared(results, &error);
    world_die_on(&error);
    if (world.rank == 0) {
        results_make_way(results, &run->resume, &error);
        metrics_open(&run->metrics, results, run->state.step, &error);
        if (!error.set) results_update_links(results, &run->state);
    }
    world_die_on(&error);
}

// Says what changes. Losses on another validation set cannot be compared with the saved ones, so those are forgotten.
static inline void run_take_over(Run* run) {
    const Settings* s = &run->settings;
    const char* results = s->result_dir.s;
    note("resuming from %s", step_folder(results, run->state.step).s);
    settings_log_changes(s, &run->resume.settings);
    bool comparable = validation_proteins(run, s) == validation_proteins(run, &run->resume.settings);
    if (!comparable) run->state.start_loss = 0;
    if (comparable || run->state.best_step == 0) return;
    note("warning: validating on other proteins, so `best` starts afresh; to keep %s, give it another name",
         step_folder(results, run->state.best_step).s);
    run->state.best_step = 0;
}

static inline void run_print_overview(const Run* run) {
    if (world.rank > 0) return;
    const Settings* s = &run->settings;
    Config c = run->model.config;
    int64_t clusters = run->shards.splits[SPLIT_TRAIN].clusters;
    (void)fprintf(stderr, "model    %d layers, width %d, %d heads: %s parameters%s%s\n", c.layers, c.width, c.heads,
                  with_commas(run->model.params.count).s, s->init_from.s[0] ? ", first from " : "", s->init_from.s);
    (void)fprintf(stderr, "data     %s: %s proteins an epoch, %s to validate on\n", s->data.s, with_commas(clusters).s,
                  with_commas(validation_proteins(run, s)).s);
    (void)fprintf(stderr, "steps    %s of %s proteins: %.1f epochs\n", with_commas(s->steps).s,
                  with_commas(s->batch_size).s, (double)s->steps * (double)s->batch_size / (double)clusters);
    (void)fprintf(stderr, "device   %s%s, %s of memory, micro-batches of %s tokens\n",
                  world.ranks > 1 ? phrase("%d x ", world.ranks).s : "", device_name(run->model.device),
                  as_bytes((double)run->model.memory.size).s, with_commas(s->micro_batch_tokens).s);
}

// What is allowed, but seldom meant.
static inline void run_print_advice(const Run* run, const Flags* flags) {
    const Settings* s = &run->settings;
    int64_t proteins = run->shards.splits[SPLIT_TRAIN].clusters, held_out = run->shards.splits[SPLIT_VALID].clusters;
    if (s->batch_size > proteins) {
        note("a step holds each protein about %.1f times, with other masks each time",
             (double)s->batch_size / (double)proteins);
    }
    if (held_out == 0) note(NOTHING_TO_VALIDATE_ON);
    if (!s->init_from.s[0] || run->state.step > 0) return;
    if (held_out > 0 && held_out < FEW_TO_VALIDATE_ON) {
        note("warning: a validation set of %d says little; make the shards with a larger --valid-fraction",
             (int)held_out);
    }
    if (s->recipe != CONTINUE_RECIPE && !flag_given(flags, &s->lr)) {
        note("warning: --recipe %s has the rate and batch size for pretraining; leave it out for gentler ones",
             nth_word(RECIPE_NAMES, s->recipe).s);
    }
}

// What --max-time has to leave room for, until it has been measured. Between machines, a save is also read back.
static inline void run_guess_timing(Run* run) {
    const Settings* s = &run->settings;
    run->timing.limit = settings_max_seconds(s);
    run->timing.validation_steps = (double)validation_proteins(run, s) / (double)s->batch_size;
    run->timing.checkpoint_bytes = checkpoint_bytes(&run->model) * (world.local_ranks < world.ranks ? 2 : 1);
}

// False if the run has already reached its last step.
static inline bool run_start(Run* run, const Flags* flags, Launch launch) {
    const Settings* s = &run->settings;
    run_join_ranks(s, launch);
    run_lock(run);
    run_find_place(run, flags);
    run_open_data(run);
    if (run->resume.damage.set)
        note("warning: %s; going back to step %" PRId64, run->resume.damage.message, run->state.step);
    if (run->state.step >= s->steps) {
        bool at_the_end = world.rank == 0 && !run->resume.gone_back;
        if (at_the_end) results_update_links(s->result_dir.s, &run->state);  // in case it was killed just before them
        note("%s has reached step %" PRId64 "; to go on, raise --num-steps or --epochs", s->result_dir.s,
             run->state.step);
        return false;
    }
    run_create_model(run, flags, launch.found);
    run_load_weights(run);
    run_open_results(run);
    if (run->state.step > 0) run_take_over(run);
    run_print_overview(run);
    run_print_advice(run, flags);
    run_guess_timing(run);
    return true;
}

static inline void run_finish(Run* run) {
    void* link = run->model.plan.team.link;
    watchdog_expect(phrase("shutting down"), run->settings.start_timeout, "--start-timeout");
    watchdog_watch_link(NULL);
    metrics_close(&run->metrics);
    finish_stdout();
    esm2_free(&run->model);
    if (link) machine_disconnect(link);
    world_finish();
}

#endif
