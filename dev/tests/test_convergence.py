"""dev/convergence: the demo's partial run, the checker's verdicts, and a dry run of every config and recipe."""

import json
import re
import sys

from support import ROOT, ProgramTest

FOLDER = ROOT / "dev/convergence"
CHECK = [sys.executable, FOLDER / "check.py"]
TRAIN = ROOT / "train_esm2"
CONFIGS = sorted(set(FOLDER.glob("*.json")) - set(FOLDER.glob("*.band.json")))


class Convergence(ProgramTest):
    def verdict(self, *flags, status):
        self.run_program(
            ROOT / "prepro_uniref", "--fasta", ROOT / "dev/data/proteins.fasta.gz", "--valid-fraction", 0.1
        )
        # One thread gives the same numbers, and does not crawl on a busy machine.
        self.run_program(TRAIN, "--config", FOLDER / "demo.json", *flags, env={"OMP_NUM_THREADS": "1"})
        return self.run_program(*CHECK, FOLDER / "demo.band.json", "results", status=status).stdout

    def test_the_demo_run_stays_in_its_band(self):
        self.assertIn("passed", self.verdict(status=0))

    def test_a_run_at_half_the_rate_leaves_it(self):
        verdict = self.verdict("--lr", 1e-3, "--num-steps", 50, status=1)
        self.assertRegex(verdict, r"step 50: validation loss \S+ is outside")


class Configs(ProgramTest):
    def test_every_config_and_recipe_passes_a_dry_run(self):
        recipes = re.search(r"--recipe (\w+(?:\|\w+)+)", self.run_program(TRAIN, "--help").stdout)[1].split("|")
        configs = [*CONFIGS, *ROOT.glob("dev/tests/formats/*/run.json")]
        self.assertIn("15b", recipes)
        needs = {"continue": ["--init-from", ROOT / "dev/reference/head16"]}
        runs = [("--recipe", name, *needs.get(name, [])) for name in recipes] + [("--config", path) for path in configs]
        for flags in runs:
            with self.subTest(flags):
                self.assertIn("parameters", self.run_program(TRAIN, *flags, "--dry-run", "--ranks", 32).stdout)
        self.assertEqual(list(self.dir.iterdir()), [])

    def test_the_cluster_run_fits_40_gib_cards(self):
        plan = [TRAIN, "--config", FOLDER / "uniref50_8m.json", "--dry-run", "--ranks", 32, "--device-memory"]
        self.run_program(*plan, 40)
        self.run_program(*plan, 0.01, status=1)

    def test_each_config_starts_a_longer_schedule_and_validates_where_its_band_looks(self):
        self.assertGreater(len(CONFIGS), 1)
        for config in CONFIGS:
            with self.subTest(config.name):
                settings = json.loads(self.run_program(TRAIN, "--config", config, "--print-config").stdout)
                band = config.with_suffix(".band.json")
                steps = [point["step"] for point in json.loads(band.read_text())["val_loss"]]
                self.assertEqual(max(steps), settings["num_steps"])
                self.assertLess(settings["num_steps"], settings["scheduler_num_steps"])
                self.assertEqual({step % settings["val_check_interval"] for step in steps}, {0})
                (self.dir / "metrics.jsonl").write_text('{"step": 1, "loss": 3.5}\n')
                self.assertIn("no validation", self.run_program(*CHECK, band, ".", status=1).stdout)


class Checker(ProgramTest):
    """On a made-up log whose loss falls from 3.0 by 0.01 a step."""

    POINTS = ({"step": 30, "low": 2.6, "high": 2.8}, {"step": 60, "low": 2.3, "high": 2.5})
    COMMAND = (*CHECK, "band.json", "metrics.jsonl")

    def write(self, training=None, validation=None):
        """Each argument replaces the rows of some steps; None removes one."""
        training = {step: {"loss": 3 - step / 100} for step in range(1, 71)} | (training or {})
        validation = {30: {"val_loss": 2.7}, 60: {"val_loss": 2.4}} | (validation or {})
        rows = [{"step": step, **row} for step, row in [*training.items(), *validation.items()] if row is not None]
        (self.dir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (self.dir / "band.json").write_text(json.dumps({"max_loss_rise": 0.2, "val_loss": self.POINTS}))

    def test_what_passes(self):
        for why, changes in {
            "the plain log": {},
            "the band's edges": {"validation": {30: {"val_loss": 2.6}, 60: {"val_loss": 2.5}}},
            "a rise just under the limit": {"training": {40: {"loss": 2.9}}},
            "a step skipped on request": {"training": {40: {"skipped": "on request"}}},
            "a first step without targets": {"training": {1: {"loss": 0}}},
            "a spike after the band's end": {"training": {61: {"loss": 9}}},
            "other fields": {"training": {40: {"loss": 2.6, "layer_grad_norms": [1, 2]}}},
        }.items():
            with self.subTest(why):
                self.write(**changes)
                self.assertIn("passed", self.run_program(*self.COMMAND).stdout)

    def test_what_fails(self):
        for fault, changes in {
            "step 30: validation loss 2.8100 is outside": {"validation": {30: {"val_loss": 2.81}}},
            "step 60: validation loss 2.2900 is outside": {"validation": {60: {"val_loss": 2.29}}},
            "step 60: validation loss nan is outside": {"validation": {60: {"val_loss": None}}},
            "step 60: no validation": {"validation": {60: None}},
            "step 40: a spike": {"training": {40: {"loss": 2.91}}},
            "step 60: a spike": {"training": {60: {"loss": 9}}},
            "step 2: a spike": {"training": {2: {"loss": 9}}},
            "step 40: the loss is not finite": {"training": {40: {"loss": None}}},
            "step 41: the loss is not finite": {"training": {41: {"loss": float("inf")}}},
            "step 40: the trainer skipped the update (why)": {"training": {40: {"loss": 2.6, "skipped": "why"}}},
            "step 41: the trainer skipped": {"training": {41: {"loss": None, "grad_norm": None, "skipped": "why"}}},
            "step 40: no training row": {"training": {40: None}},
        }.items():
            with self.subTest(fault):
                self.write(**changes)
                found, verdict = self.run_program(*self.COMMAND, status=1).stdout.splitlines()
                self.assertIn(fault, found)
                self.assertEqual(verdict, "failed: 1 fault")

    def test_bad_input(self):
        def band(*points, rise=0.2):
            return json.dumps({"max_loss_rise": rise, "val_loss": points}).encode()

        good = b'{"step": 1, "loss": 3}\n'
        for name, content, message in [
            ("metrics.jsonl", b"", "no rows"),
            ("metrics.jsonl", b"\x1f\x8b\x08", "not UTF-8"),
            ("metrics.jsonl", good + b'{"step": 2, "lo', ":2: this is not JSON"),
            ("metrics.jsonl", b"[" * 100_000, ":1: this is not JSON"),
            ("metrics.jsonl", good + b"[1]", ':2: expected an object with "step"'),
            ("metrics.jsonl", good + good, ":2: step 1 is logged twice"),
            ("metrics.jsonl", b'{"step": 1}', '"loss"'),
            ("metrics.jsonl", b'{"step": 1, "loss": "low"}', '"loss" must be a number'),
            ("metrics.jsonl", b'{"step": true, "loss": 3}', '"step" must be a number'),
            ("metrics.jsonl", b'{"step": 1.5, "loss": 3}', "whole number"),
            ("band.json", (FOLDER / "demo.json").read_bytes(), "a band needs"),
            ("band.json", band(), "a band needs"),
            ("band.json", band(*self.POINTS, rise=0), "above 0"),
            ("band.json", band(*self.POINTS, rise=None), '"max_loss_rise" must be a number'),
            ("band.json", band({"step": 30, "low": 2}), 'val_loss[0]: expected an object with "high"'),
            ("band.json", band({"step": 30, "low": 3, "high": 2}), '"low" is above'),
            ("band.json", band(*self.POINTS, self.POINTS[0]), "given twice"),
        ]:
            with self.subTest(message):
                self.write()
                (self.dir / name).write_bytes(content)
                self.assert_refused(self.COMMAND, name, message, status=2)
        self.assert_refused([*CHECK, FOLDER / "demo.band.json", "absent"], "absent", "No such file", status=2)
