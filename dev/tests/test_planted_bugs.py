# ruff: noqa: E501  (a bug to a line)
"""Tests of the tests: plant one bug in a copy of the project, and see the test that is meant for it fail."""

import sys

from support import ProgramTest, copy_project, slow

RUN_TESTS = [sys.executable, "dev/tests/run.py", "--without", "test_gpu."]  # whose tests have the same names

# fmt: off
# name: (file, right, wrong, the test that must notice)
QUICK = {
    "tanh_gelu": (
        "cpu/layers.h", "v * vec_normal_cdf(v));",
        "v / (1 + vec_exp2(-2.3022082f * v * (1 + 0.044715f * v * v))));", "Committed.test_tuned"),
}

SLOW = {
    "interleaved_rotary_pairs": (
        "cpu/plain.h", "real a = u[i], b = u[pairs + i], sine = direction * sines[i];",
        "real a = u[2 * i], b = u[2 * i + 1], sine = direction * sines[i];"
        "u[2 * i] = a * cosines[i] - b * sine; u[2 * i + 1] = b * cosines[i] + a * sine; continue;",
        "Committed.test_tuned"),
    "gradient_is_overwritten": ("cpu/layers.h", "T, NULL, dW};", "T, NULL, NULL};", "Committed.test_tuned"),
    "recomputed_frequencies": (
        "host/hf_weights.h", "if (!error->set) esm2_set_frequencies(m, frequencies);", "", "Committed.test_tuned"),
    "scale_from_the_whole_pack": ("esm2.cuh", "s->length / visible", "(b->T + s->length) / (b->T + visible)", "token_dropout"),
    "pad_row_learns": ("cpu/plain.h", "if (tokens[t] != TOKEN_PAD) ", "", "Committed.test_tuned"),
    "attention_crosses_proteins": ("esm2.cuh", "b->offsets[++b->proteins] = b->T;", "b->offsets[b->proteins = 1] = b->T;", "its_neighbours"),
    "padded_vocabulary": ("cpu/plain.h", "sum += plain_logsumexp(logits, VOCAB)", "sum += plain_logsumexp(logits, 64)", "only_33"),
    "targets_of_the_last_batch": ("esm2.cuh", "m->targets += batch->M", "m->targets = batch->M", "mean_over_targets"),
    "stale_gradient_rows": ("cpu/plain.h", "memset(dx, 0, sizeof(real) * (size_t)(T * C));", "(void)T;", "part_full_pack"),
    "backward_without_targets": ("esm2.cuh", "summary.targets == 0 || ", "", "no_targets_and"),
    "layernorm_derivative": ("cpu/plain.h", "dn - shift - n * stretch", "dn - shift - 0.99 * n * stretch", "finite_differences"),
    "keys_past_the_end": ("cpu/attention.h", "if (j + r < keys) ", "", "minus_120"),
    "no_recomputation": ("esm2.cuh", "if (overwritten) block", "if (overwritten && l) block", "keeping_less"),
    "biases_decay": ("esm2.cuh", "t->decays ? (real)o.weight_decay : 0", "(real)o.weight_decay", "adamw_clips"),
    "count_in_32_bits": ("esm2.cuh", "p->count += t.count;", "p->count = (int)(p->count + t.count);", "parameter_counts"),
    "offset_in_32_bits": ("host/shards.h", "address % (1ULL << ADDRESS_OFFSET_BITS)", "address % (1ULL << 32)", "past_4_gib_read"),
    "eos_is_masked": ("esm2.cuh", "token < TOKEN_FIRST_AMINO_ACID ? 1", "token == TOKEN_CLS ? 1", "published_rates"),
    "crop_misses_the_end": ("esm2.cuh", "count + 2 - s->length + 1", "count + 2 - s->length + (count < 7)", "crops_are"),
    "one_order_for_all_epochs": ("esm2.cuh", "STREAM_ORDER, number / clusters", "STREAM_ORDER, 0", "new_order"),
    "validation_masks_drift": ("train_esm2.cu", "SPLIT_VALID, VALIDATION_SEED", "SPLIT_VALID, run->state.step", "masks_are_fixed"),
    "resume_forgets_adams_count": ("host/checkpoint.h", "m->updates = state->updates;", "(void)state;", "equal_7_and_13"),
    "resume_restarts_the_data": ("train_esm2.cu", "first = run->state.step * s->batch_size", "first = 0", "equal_7_and_13"),
    "log_repeats_steps": ("host/metrics.h", "if (later || ", "if ((later && !step) || ", "damage_is_named"),
    "schedule_follows_the_run": ("host/settings.h", "s->warmup, s->scheduler_steps};", "s->warmup, s->steps};", "long_runs_rates"),
    "checksums_are_ignored": ("host/shared_file.h", 'error_set(error, "%s: wrong checksum", path.s);', "{}", "damage_is_named"),
    "failed_writes_are_ignored": ("host/results.h", "state, settings, error);", "state, settings, error), error->set = false;", "failed_save"),
    "gzip_may_be_cut": ("host/input.h", "if (!more && !in->inside_member) break;", "if (!more) break;", "bad_input_leaves"),
    "ranks_read_the_same_proteins": ("host/loader.h", "rank != plan->rank", "rank != 0", "ranks_share_each_epoch"),
    "a_block_is_summed_too_early": ("esm2.cuh", "reduce_down_to(m, 1 + l)", "reduce_down_to(m, l)", "the_same_losses"),
    "shards_are_not_gathered": ("esm2.cuh", "own.count, s, m->device);\n    }\n    esm2_share_weights(m);", "own.count, s, m->device);\n    }", "the_same_losses"),
    "the_norm_is_counted_twice": ("esm2.cuh", "m->params.shards == 1 && b % team.ranks != team.rank", "team.rank < 0", "the_same_losses"),
    "one_rank_stops_alone": ("host/stopping.h", "world_first(number != 0 ||", "world_first((number != 0 && world.rank == 0) ||", "signal_to_any_rank"),
    "the_guard_forgets_at_a_resume": ("host/checkpoint.h", 'json_get(root, "guard")', "NULL", "window_survives"),
    "the_best_is_pruned": ("host/results.h", " || step == best_step", " || step == -best_step", "best_and_the_last"),
    "going_back_at_every_start": ("host/run.h", "s->resume_from > 0 && !carried_out", "s->resume_from > 0", "acts_once"),
    "position_table_from_row_0": ("host/hf_weights.h", "s->first = hf_unused_count(t);", "", "InitFrom.test_learned_positions"),
    "nvidias_heads_are_not_interleaved": ("host/hf_weights.h", "t->count / model->config.heads", "t->count", "nvidias_layout"),
    "an_extra_layer_is_left_behind": ("host/hf_weights.h", "if (hf_is_used_or_harmless(name, list, model)) continue;", "if (hf_is_used_or_harmless(name, list, model) || list) continue;", "damaged_folders"),
    "fp16_loses_its_subnormals": ("host/safetensors.h", "ldexpf((float)fraction, -24)", "0", "half_precision"),
    "esm1nv_has_token_dropout": ("esm2.cuh", "m->config.no_token_dropout ? NULL : m->batch.scales", "m->batch.scales", "Committed.test_tuned"),
    "positions_do_not_learn": ("cpu/plain.h", "dP + positions[t] * C, 1,", "dP + positions[t] * C, 0,", "Committed.test_tuned"),
    "dropout_does_not_rescale": ("esm2.cuh", "0 : 1 / (1 - r.rate)", "0 : 1", "dropout_keeps_the_mean"),
    "dropout_follows_the_row": ("esm2.cuh", "(uint64_t)b->positions[t]);", "(uint64_t)t);", "dropout_follows_the_sample"),
    "backward_ignores_dropout": ("esm2.cuh", "d.dropout.rate > 0 ? spare : dy", "dy", "positions_and_dropout"),
    "validation_has_dropout": ("train_esm2.cu", "esm2_set_dropout(&run->model, 0, 0);", "", "for_training_only"),
    "another_data_stream": ("esm2.cuh", "round < 8", "round < 6", "version_1_resumes"),
}
# fmt: on


def planted(file, right, wrong, test):
    def check(self):
        copy_project(self.dir)
        source = (self.dir / file).read_text()
        self.assertEqual(source.count(right), 1, f"{file} no longer has one '{right}'")
        (self.dir / file).write_text(source.replace(right, wrong))
        self.run_program("make", "-j2", "CFLAGS=-O0", env={"MAKEFLAGS": ""})
        report = self.run_program(*RUN_TESTS, test, status=1).stdout
        self.assertRegex(report, r"\d+ passed, 1 failed")
        self.assertNotIn("error: ", report, "the bug must fail a test, and not the compiler")

    return check


class PlantedBugs(ProgramTest):
    @slow
    def test_a_copy_without_a_bug_passes_them_all(self):
        copy_project(self.dir)
        self.run_program("make", "-j2", "CFLAGS=-O0", env={"MAKEFLAGS": ""})
        self.run_program(*RUN_TESTS, *(bug[-1] for bug in {**QUICK, **SLOW}.values()))


for name, bug in {**QUICK, **SLOW}.items():
    setattr(PlantedBugs, f"test_{name}", planted(*bug) if name in QUICK else slow(planted(*bug)))
