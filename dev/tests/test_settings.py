"""train_esm2's flags, configs and recipes, under sanitizers."""

import json
import re

from support import ROOT, ProgramTest, TrainingTest, sanitized


class Settings(ProgramTest):
    def command(self, *flags):
        return [sanitized("train_esm2.cu"), *flags]

    def resolved(self, *flags):
        return json.loads(self.run_program(*self.command("--print-config", *flags)).stdout)

    def values(self, names, *flags):
        settings = self.resolved(*flags)
        return [settings[name] for name in names.split()]

    def test_recipes(self):
        names = "num_layers hidden_size num_attention_heads ffn_hidden_size max_seq_length global_batch_size num_steps"
        names += " warmup_steps lr min_lr weight_decay val_check_interval"
        for recipe, expected in {
            "tiny": [2, 64, 4, 256, 256, 32, 600, 30, 2e-3, 2e-4, 0.01, 100],
            "8m": [6, 320, 20, 1280, 1024, 2048, 500_000, 2000, 4e-4, 4e-5, 0.01, 1000],
            "35m": [12, 480, 20, 1920, 1024, 2048, 500_000, 2000, 4e-4, 4e-5, 0.01, 1000],
            "150m": [30, 640, 20, 2560, 1024, 2048, 500_000, 2000, 4e-4, 4e-5, 0.01, 1000],
            "650m": [33, 1280, 20, 5120, 1024, 2048, 500_000, 2000, 4e-4, 4e-5, 0.01, 1000],
            "3b": [36, 2560, 40, 10240, 1024, 2048, 500_000, 20_000, 4e-4, 4e-5, 0.01, 1000],
            "15b": [48, 5120, 40, 20480, 1024, 3136, 270_000, 20_000, 1.6e-4, 1.6e-5, 0.1, 1000],
            "esm1nv": [6, 768, 12, 3072, 512, 8192, 1_000_000, 500, 2e-4, 2e-5, 0.01, 500],
        }.items():
            self.assertEqual(self.values(names, "--recipe", recipe), expected)
        self.assertEqual(self.resolved(), self.resolved("--recipe=8m"))
        self.assertEqual(list(self.dir.iterdir()), [])

    def test_defaults_that_follow_other_settings(self):
        names = "num_steps scheduler_num_steps warmup_steps"
        self.assertEqual(self.values(names, "--max-steps", 1000), [1000, 1000, 100])
        self.assertEqual(self.values(names, "--num-steps=1e3", "--warmup-steps", 500), [1000, 1000, 500])
        for flag in ["--scheduler-num-steps", "--learning-rate-num-steps", "--scheduler-max-steps"]:
            self.assertEqual(self.values(names, "--num_steps", "10_000", flag, "500_000"), [10_000, 500_000, 2000])
        self.assertEqual(self.values("ffn_hidden_size", "--hidden-size", 400), [1600])
        self.assertEqual(self.values("micro_batch_tokens", "--max-seq-length", 4000), [4000])

    def test_flags_win_over_a_config_and_it_over_its_recipe(self):
        config = {"recipe": "tiny", "lr": 0.01, "max-steps": "1_000", "seed": 2**62 + 1, "min_lr": None}
        (self.dir / "c.json").write_text(json.dumps(config), encoding="utf-16")
        values = self.values("lr min_lr num_steps hidden_size seed", "--lr", 0.02, "--config", "c.json")
        self.assertEqual(values, [0.02, 0.002, 1000, 64, 2**62 + 1])

    def test_printed_settings_read_back(self):
        settings = self.resolved("--recipe", "35m", "--lr", 1 / 3000, "--data", 'a "b"\\é', "--scheduler", "linear")
        (self.dir / "c.json").write_text(json.dumps({**settings, "version": 1.0, "num_layers": 12.0}))
        self.assertEqual(self.resolved("--config", "c.json"), settings)
        self.assertEqual(settings["lr"], 1 / 3000)

    def test_bad_flags(self):
        for flags, message in [
            ("--num-stepz 3", "did you mean --num-steps?"),
            ("--warmup 3", "did you mean --warmup-steps?"),
            ("--lr", "--lr needs a value"),
            ("--lr --seed 1", "--lr needs a value"),
            ("--lr -1", "not '-1'"),
            ("--lr nan", "not 'nan'"),
            ("--num-steps 1.5", "whole number"),
            ("--num-steps 10k", "not '10k'"),
            ("--seed 99999999999999999999", "whole number"),
            ("--recipe 9m", "tiny|8m|35m"),
            ("--data=", "empty"),
            ("--print-config=no", "takes no value"),
            ("tiny", "'tiny' does not follow a flag"),
            ("--micro-batch-size 64", "--global-batch-size"),
            ("--accumulate-grad-batches 2", "--global-batch-size"),
            ("--tensor-model-parallel-size 2", "--recompute"),
            ("--hidden-size 330", "not a multiple"),
            ("--hidden-size 300", "head size is odd"),
            ("--micro-batch-tokens 512", "raise it to --max-seq-length, 1024"),
            ("--min-lr 1e-3", "above --lr"),
            ("--num-steps 10 --warmup-steps 11", "longer than the schedule"),
            ("--num-steps 10 --warmup-steps 5 --constant-steps 6", "with --constant-steps 6 is longer"),
            ("--hidden-dropout 1", "from 0 to 0.9"),
            ("--attention-dropout 0.1", "only --hidden-dropout"),
            ("--epochs 0", "not '0'"),
            ("--learned-positions 512", "--max-seq-length 1024 is more than"),
        ]:
            with self.subTest(flags):
                self.assert_refused(self.command(*flags.split()), message, status=2)

    def test_bad_configs(self):
        self.assert_refused(self.command("--config", "gone.json"), "gone.json: No such file", status=2)
        for text, message in [
            ("", "c.json:1: not valid JSON"),
            ('{\n"lr": 1e-3,\n"seed": 4', "c.json:3: not valid JSON"),
            ('{\n"num_step": 3}', 'c.json:2: "num_step" is unknown; did you mean --num-steps?'),
            ('{"lr": [1]}', "takes a number or a string"),
            ('{"lr": "fast\\n"}', "not 'fast?'"),
            ('{"num_steps": 3, "max_steps": 4}', "set twice"),
            ('{"config": "c.json"}', "belongs on the command line"),
            ('{"format": "esm2.c run", "version": 2}', "update esm2.c"),
            ('{"model_type": "esm"}', "--init-from"),
            ('{"recipe": "tiny"}', "leave out --recipe"),
        ]:
            with self.subTest(text):
                (self.dir / "c.json").write_text(text)
                self.assert_refused(self.command("--config", "c.json", "--recipe", "35m"), message, status=2)

    def test_the_version(self):
        for program in ["prepro_uniref", "train_esm2", "infer_esm2", "test_esm2"]:
            version = self.run_program(ROOT / program, "--version").stdout
            self.assertRegex(version, rf"^{program} \(esm2.c\) \d+\.\d+\.\d+\n$")
            self.assertIn("--version", self.run_program(ROOT / program, "--help").stdout)

    def test_help_and_the_manual_list_every_flag(self):
        for source, page in [("train_esm2.cu", "training.md"), ("prepro_uniref.c", "data.md")]:
            flags = set(
                re.findall(r"^  (--[a-z-]+)", self.run_program(sanitized(source), "--help").stdout, re.MULTILINE)
            )
            self.assertGreater(len(flags), 7)
            self.assertEqual(flags - set(re.findall(r"--[a-z-]+", (ROOT / "docs" / page).read_text())), set())


class GoingBack(TrainingTest):
    def test_another_length_of_schedule_is_another_course(self):
        self.train("--num-steps", 4, "--val-check-interval", 2)
        back = "resuming from results/step_00000002"
        for length, message in [(8, back), (8, "has reached step 4"), (16, back)]:
            self.assertIn(message, self.train("--resume-from", 2, "--scheduler-num-steps", length).stderr)
