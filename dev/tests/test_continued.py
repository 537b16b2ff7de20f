"""Training on from weights: the recipe that is fitted to them and the data, --epochs, and what came before step 1."""

import json
import os

from mpi_support import JobTest
from support import ROOT, random_proteins, slow

MODEL = ROOT / "dev/reference/head16"


class Continued(JobTest):
    SHAPE = ()
    SMALL = ("--init-from", MODEL)

    def shards(self, out, train):
        self.make_shards(out, random_proteins(train), "--valid-fraction", 0)

    def resolved(self, names, *flags):
        settings = json.loads(self.train("--print-config", *flags).stdout)
        return [settings[name] for name in names.split()]

    def test_the_defaults(self):
        names = "recipe global_batch_size num_steps scheduler_num_steps warmup_steps lr min_lr val_check_interval"
        self.shards("family", 1000)
        self.assertEqual(self.resolved(names, "--data", "family"), ["continue", 32, 94, 94, 9, 1e-4, 1e-5, 10])
        long = self.resolved(names, "--data", "family", "--epochs", 1000)
        self.assertEqual(long, ["continue", 32, 31_250, 31_250, 100, 1e-4, 1e-5, 1000])
        self.assertEqual(self.resolved(names, "--num-steps", 50), ["continue", 32, 50, 50, 5, 1e-4, 1e-5, 5])

    def test_a_recipe_that_is_named_keeps_its_settings(self):
        names = "global_batch_size num_steps warmup_steps lr hidden_size"
        self.assertEqual(self.resolved(names, "--recipe", "8m"), [2048, 500_000, 2000, 4e-4, 32])
        self.assertIn("leave it out for gentler", self.train("--recipe", "tiny", "--num-steps", 1).stderr)

    def test_epochs_round_up_to_a_whole_step(self):
        self.shards("hundred", 100)
        for epochs, batch, steps in [(1, 10, 10), (1, 32, 4), (0.5, 10, 5), (1.1, 10, 11), (1e-6, 10, 1), (2, 500, 1)]:
            flags = ["--data", "hundred", "--epochs", epochs, "--global-batch-size", batch, "--recipe", "tiny"]
            self.assertEqual(self.resolved("num_steps", *flags), [steps], epochs)

    def test_either_flag_for_the_length_wins_over_a_config(self):
        self.shards("data/ten", 10)
        for config, flags, steps in [
            ({"epochs": 4}, [], 4),
            ({"epochs": 4}, ["--num-steps", 7], 7),
            ({"num_steps": 7}, ["--epochs", 5], 5),
        ]:
            (self.dir / "c.json").write_text(json.dumps({"data": "data/ten", **config}))
            self.assertEqual(self.resolved("num_steps", "--config", "c.json", *flags), [steps])
        self.assert_refused(self.command("--epochs", 1, "--num-steps", 1), "--epochs and --num-steps", status=2)

    def test_what_cannot_be_worked_out(self):
        self.assert_refused([ROOT / "train_esm2", "--recipe", "continue"], "give --init-from", status=2)
        self.assert_refused(self.command("--data", "gone"), "gone: no shards here")
        self.assert_refused(self.command("--data", "gone", "--epochs", 2, "--print-config"), "gone: no shards here")
        self.assertIn("not yet fitted to the data", self.train("--data", "gone", "--dry-run").stderr)

    def test_data_smaller_than_a_batch(self):
        self.shards("five", 5)
        every_token = sum(len(sequence) + 2 for _, sequence in random_proteins(5))
        log = self.train("--data", "five").stderr
        self.assertEqual([(row["epoch"], row["tokens"]) for row in self.rows()], [(e, every_token) for e in [1, 2, 3]])
        self.assertEqual(log.count("nothing to validate on"), 1)

        log = self.train("--data", "five", "--global-batch-size", 20, "--epochs", 8, "--result-dir", "large").stderr
        self.assertEqual(
            [(row["epoch"], row["tokens"]) for row in self.rows("large")], [(4, 4 * every_token), (8, 4 * every_token)]
        )
        self.assertIn("each protein about 4.0 times", log)

    def test_one_protein_can_be_learned_by_heart(self):
        """A step has a handful of targets, so its loss jumps about. That is not instability."""
        self.make_shards("one", [("ubiquitin", "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEG")], "--valid-fraction", 0)
        self.train("--data", "one", "--epochs", 1500, "--lr", 3e-3)
        self.assertLess(sum(row["loss"] for row in self.rows()[-50:]) / 50, 1)

    def test_the_first_validation_is_of_the_untouched_weights(self):
        self.train("--lr", 0, "--num-steps", 1, "--result-dir", "still")
        log = self.train("--lr", 0.01, "--num-steps", 4, "--val-check-interval", 2).stderr
        rows = self.rows(having="step")
        self.assertEqual(
            [(row["step"], "val_loss" in row) for row in rows[:4]], [(0, True), (1, False), (2, False), (2, True)]
        )
        self.assertEqual(list(rows[0]), ["step", "val_loss", "val_ppl"])
        self.assertEqual(rows[0]["val_loss"], self.rows("still", "val_loss")[-1]["val_loss"])
        self.assertIn(f"{rows[0]['val_loss']:.4f} at the start, and {rows[-1]['val_loss']:.4f} at best, in step 4", log)
        self.assertNotIn("no checkpoint is better", log)
        self.assertEqual(
            self.listing(), ["best", "events", "last", "metrics.jsonl", "run.json", "step_00000002", "step_00000004"]
        )

    def test_training_that_does_harm_says_so_even_after_a_resume(self):
        self.train("--lr", 5, "--num-steps", 1)
        self.assertIn("no checkpoint is better than", self.train("--num-steps", 2).stderr)
        self.assertRegex(os.readlink(self.dir / "results/best"), "step_0000000[12]")
        self.assertNotIn("at the start", self.train("--num-steps", 3, "--max-val-proteins", 2).stderr)

    def test_more_epochs_extend_a_run_with_the_same_bytes(self):
        self.shards("data/few", 7)
        flags = ["--data", "data/few", "--scheduler-num-steps", 6]
        self.train(*flags, "--epochs", 6, "--result-dir", "whole")
        self.train(*flags, "--epochs", 2)
        self.assert_refused(self.command(*flags), "has reached step 2", status=0)
        self.train("--epochs", 4)
        self.run_program(ROOT / "train_esm2", "--config", "results/run.json", "--epochs", 5)
        self.run_program(ROOT / "train_esm2", "--epochs", 6)
        self.assert_same_state("results", "whole")

    def test_a_resumed_run_validates_its_start_only_once(self):
        for steps in [1, 2]:
            self.train("--num-steps", steps)
        self.assertEqual([row["step"] for row in self.rows(having="val_loss")], [0, 1, 2])

    def test_a_stored_run_keeps_the_recipe_that_it_began_with(self):
        """Runs exist that began from weights, with no recipe named, and have the settings of 8m."""
        self.train("--recipe", "8m", "--max-seq-length", 4, "--num-steps", 1)
        self.train("--max-seq-length", 4, "--num-steps", 2)
        self.assertEqual([(row["consumed_samples"], row["lr"]) for row in self.rows()], [(2048, 4e-4), (4096, 4e-5)])

    @slow
    def test_more_ranks_than_proteins(self):
        self.make_shards("four", random_proteins(4), "--valid-fraction", 0.3)
        self.train("--data", "four")
        self.train_on(5, "ranks", "--data", "four", "--zero-stage", 1)
        self.assert_same_curve("ranks", "results")
