"""test_esm2 on the committed references, and on new ones from transformers itself."""

import array
import json
import shutil

from support import (
    ROOT,
    TESTS,
    VENV_PYTHON,
    ProgramTest,
    TrainingTest,
    build,
    cut,
    floats,
    need,
    read_safetensors,
    slow,
    write_safetensors,
)


class Committed(ProgramTest):
    def test_tuned_operations(self):
        lines = self.run_program(ROOT / "test_esm2", cwd=ROOT).stdout.splitlines()
        self.assertEqual(sum(line.endswith("  ok") for line in lines), 4 * (3 + 1 + 1 + 40 + 1) + 1)

    @slow
    def test_plain_operations(self):
        self.run_program(build("test_esm2.cu", "-DESM2_PLAIN"), cwd=ROOT)

    def test_the_first_tensor_that_differs_is_named(self):
        shutil.copytree(ROOT / "dev/reference/head16", self.dir / "r")
        path = self.dir / "r/reference.safetensors"
        exact = read_safetensors(path)
        for name in ["hidden.0", "hidden.2", "logits", "loss", "grad.lm_head.bias", "losses"]:
            for factor in [1.0002, float("nan")]:
                off = array.array("f", [x * factor for x in floats(exact[name])]).tobytes()
                write_safetensors(path, {**exact, name: ("F32", exact[name][1], off)})
                self.assert_refused([ROOT / "test_esm2", "r"], f"r: {name} differs")
        write_safetensors(path, {name: tensor for name, tensor in exact.items() if name != "hidden.1"})
        self.assert_refused([ROOT / "test_esm2", "r"], "expected hidden.1")
        cut(path, 20_000)
        self.assert_refused([ROOT / "test_esm2", "r"], "reference.safetensors: cut short")


class Transformers(TrainingTest):
    def setUp(self):
        need(VENV_PYTHON.exists(), "transformers")
        super().setUp()

    def check_shape(self, flags):
        self.run_program(VENV_PYTHON, ROOT / "dev/reference/make_reference.py", "r", *flags.split())
        self.run_program(ROOT / "test_esm2", "r")

    @slow
    def test_several_heads_of_64(self):
        self.check_shape("--heads 3 --head-size 64 --layers 3 --seed 4 --lengths 64,1024,3,63")

    @slow
    def test_odd_sizes(self):
        self.check_shape("--heads 5 --head-size 6 --ffn 33 --layers 1 --seed 5 --lengths 1,2,300,1,1500")

    @slow
    def test_gradients_that_are_zero(self):
        self.check_shape("--seed 6 --lengths 1,1,1")  # with one key, queries and keys do not matter

    @slow
    def test_the_8m_shape(self):
        self.check_shape("--heads 20 --head-size 16 --layers 6 --seed 7 --fp16-frequencies")

    @slow
    def test_the_other_head_sizes(self):
        for seed, size in enumerate([24, 32, 128]):
            self.check_shape(f"--heads 4 --head-size {size} --seed {seed} --lengths 1,3,63,64,65,129,1024")

    def test_a_checkpoint_opens_and_gives_our_logits(self):
        """Its frequencies are rounded ones, which transformers must take from our file to agree at 1,022 residues."""
        flags = ["--init-from", ROOT / "dev/reference/head64", "--num-steps", 5]
        self.run_program(ROOT / "train_esm2", *self.SMALL, *flags)
        report = json.loads(self.run_program(VENV_PYTHON, TESTS / "open_in_transformers.py", "results/last").stdout)
        self.assertEqual(report["missing"], ["esm.contact_head.regression.bias", "esm.contact_head.regression.weight"])
        self.assertEqual(report["other_problems"], [])
        self.assertEqual(report["ids"], [0, 20, 15, 32, 5, 19, 2])
        self.assertEqual(report["frequency"], 0.75)

        self.run_program(VENV_PYTHON, ROOT / "dev/reference/make_reference.py", "r", "--model", "results/last")
        shutil.copy(self.dir / "r/reference.safetensors", self.dir / "results/last")
        self.run_program(ROOT / "test_esm2", "results/last")
        self.run_program(ROOT / "train_esm2", *self.SMALL, "--init-from", "r", "--num-steps", 1, "--result-dir", "back")

    @slow
    def test_the_benchmark_runs(self):
        self.run_program("make", "-C", ROOT, "build/peak")
        result = self.run_program(
            VENV_PYTHON, ROOT / "dev/bench/speed.py", "--recipe", "tiny", "--rounds", 1, "--steps", 2
        )
        self.assertRegex(result.stdout, r"transformers, padded +[\d,]+ +\d+% +[\d.]+x")
