"""--recipe esm1nv: its schedule, its dropout and its table of positions, through whole runs."""

import json
import math
import shutil

from gpu_support import on_gpu
from model_folders import POSITIONS
from mpi_support import JobTest
from support import ROOT, TESTS, VENV_PYTHON, floats, need, read_safetensors, sanitized, slow


class Esm1nv(JobTest):
    SMALL = ("--recipe", "esm1nv", "--max-seq-length", 48, "--global-batch-size", 6, "--lr", 0.01)

    def saved(self, results="results"):
        folder = self.dir / results / "last"
        return json.loads((folder / "config.json").read_text()), read_safetensors(folder / "model.safetensors")

    def test_the_recipe(self):
        command = [ROOT / "train_esm2", "--recipe", "esm1nv"]
        settings = json.loads(self.run_program(*command, "--print-config").stdout)
        names = "learned_positions token_dropout hidden_dropout scheduler constant_steps"
        self.assertEqual([settings[name] for name in names.split()], [512, "off", 0.1, "cosine", 50_000])
        padding = (128 - 33) * (768 + 1)  # BioNeMo counts a vocabulary of 128
        self.assertIn(f"{43_612_544 - padding:,} parameters", self.run_program(*command, "--dry-run").stdout)

    def test_the_cosine_ends_in_a_constant_tail(self):
        """NeMo's CosineAnnealing, with the recipe's tail of a twentieth; the run goes on past the schedule."""
        self.train(
            "--num-steps",
            110,
            "--scheduler-num-steps",
            100,
            "--warmup-steps",
            7,
            "--global-batch-size",
            1,
            "--spike-factor",
            0,
        )
        self.assertEqual(len(self.rows()), 110)
        for t, row in enumerate(self.rows()):
            cosine = 0.001 + 0.009 * (1 + math.cos(math.pi * (t - 7) / (100 - 5 - 7))) / 2
            self.assertAlmostEqual(row["lr"], 0.01 * t / 7 if t <= 7 else cosine if t <= 95 else 0.001, delta=1e-15)

    def test_dropout_is_for_training_only(self):
        for rate in [0, 0.1]:
            self.train(
                "--lr", 0, "--num-steps", 3, "--val-check-interval", 1, "--hidden-dropout", rate, "--result-dir", rate
            )
        self.assertEqual(self.rows("0", "val_loss"), self.rows("0.1", "val_loss"))
        for without, with_dropout in zip(self.rows("0"), self.rows("0.1")):
            self.assertNotEqual(without["loss"], with_dropout["loss"])

    def test_a_resumed_or_recomputed_run_has_the_same_bytes(self):
        self.train("--num-steps", 20, "--result-dir", "whole")
        self.train("--num-steps", 7, "--scheduler-num-steps", 20)
        self.train("--num-steps", 20, "--recompute", "layer", "--val-check-interval", 3, env={"OMP_NUM_THREADS": "3"})
        self.assert_same_state("results", "whole")
        self.assertEqual(self.curve(), self.curve("whole"))

    def test_masks_do_not_depend_on_ranks_or_micro_batches(self):
        flags = ["--scheduler-num-steps", 6, "--val-check-interval", 3]
        self.train(*flags, "--num-steps", 6, "--result-dir", "alone")
        self.train_on(3, "ranks", *flags, "--num-steps", 3, "--zero-stage", 1)
        self.train(*flags, "--num-steps", 6, "--micro-batch-tokens", 48, "--result-dir", "ranks")
        self.assert_same_curve("ranks", "alone")

    def test_the_saved_table_starts_at_row_2(self):
        for steps in [1, 2]:
            self.run_program(*self.command("--num-steps", steps, program=sanitized("train_esm2.cu")))
        config, tensors = self.saved()
        keys = "position_embedding_type max_position_embeddings token_dropout hidden_dropout_prob"
        self.assertEqual([config[key] for key in keys.split()], ["absolute", 50, False, 0.1])
        self.assertEqual(tensors[POSITIONS][1], [50, 16])
        self.assertEqual([x != 0 for x in floats(tensors[POSITIONS])], [False] * 2 * 16 + [True] * 48 * 16)
        self.assertEqual([name for name in tensors if "inv_freq" in name], [])

    def test_continuing_keeps_the_dropout_and_the_whole_table(self):
        self.train("--num-steps", 2)
        again = [ROOT / "train_esm2", "--init-from", "results/last", "--lr", 0]
        self.assert_refused([*again, "--max-seq-length", 49, "--result-dir", "long"], "48 learned positions", status=2)
        for name, flags in {"same": [], "short": ["--max-seq-length", 10]}.items():
            for steps in [1, 2]:
                self.run_program(*again, *flags, "--num-steps", steps, "--result-dir", name)
            self.assertTrue(self.saved(name) == self.saved())
        self.assertEqual(self.rows("short")[0]["tokens"], 32 * 10)
        self.assertEqual(self.rows("same", "val_loss")[0]["val_loss"], self.rows(having="val_loss")[-1]["val_loss"])

    def check_in_transformers(self, *flags):
        need(VENV_PYTHON.exists(), "transformers")
        self.train("--num-steps", 5, *flags)
        report = json.loads(self.run_program(VENV_PYTHON, TESTS / "open_in_transformers.py", "results/last").stdout)
        self.assertEqual(report["missing"], ["esm.contact_head.regression.bias", "esm.contact_head.regression.weight"])
        self.assertEqual([report[key] for key in ["other_problems", "longest", "dropout"]], [[], 48, 0.1])
        script = ROOT / "dev/reference/make_reference.py"
        self.run_program(VENV_PYTHON, script, "r", "--model", "results/last", "--lengths", "48,3,20")
        shutil.copy(self.dir / "r/reference.safetensors", self.dir / "results/last")
        self.run_program(ROOT / "test_esm2", "results/last")

    @slow
    def test_a_checkpoint_opens_in_transformers_and_gives_our_numbers(self):
        self.check_in_transformers()

    @slow
    def test_so_does_one_with_token_dropout_as_in_esm1v(self):
        self.check_in_transformers("--token-dropout", "on")

    @slow
    def test_a_gpu_follows_the_cpu_with_dropout_on_and_resumes_to_the_byte(self):
        flags = [*self.SMALL, *self.SHAPE, "--hidden-size", 32, "--scheduler-num-steps", 6, "--val-check-interval", 2]
        flags += ["--learned-positions", 600]  # more than a micro-batch has rows
        self.run_program(ROOT / "train_esm2", *flags, "--num-steps", 6)
        for precision, tolerance in [("FP32", 1e-4), ("BF16", 3e-2)]:
            for results, steps in [(precision, 6), (f"{precision}-parts", 2), (f"{precision}-parts", 6)]:
                self.run_program(
                    *on_gpu("train_esm2", precision), *flags, "--num-steps", steps, "--result-dir", results
                )
            self.assert_same_curve(precision, "results", tolerance)
            self.assert_same_state(precision, f"{precision}-parts")
