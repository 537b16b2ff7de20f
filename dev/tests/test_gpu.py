"""The CUDA engine's results. These tests run in the simulator, and under `make gpu-check` on a real GPU."""

import re
import shutil

from gpu_support import PRECISIONS, on_gpu
from support import ROOT, TESTS, ProgramTest, TrainingTest, floats, read_safetensors


def in_both_precisions(source):
    def case(name, precision):
        def test(self):
            self.run_program(*on_gpu(source.split(".")[0], precision), name)

        return test

    def decorate(cls):
        for name in re.findall(r"^TEST\((\w+)\)", (TESTS / source).read_text(), re.MULTILINE):
            for precision in PRECISIONS:
                setattr(cls, f"test_{name}_in_{precision.lower()}", case(name, precision))
        return cls

    return decorate


@in_both_precisions("test_kernels.cu")
class Kernels(ProgramTest):
    pass


@in_both_precisions("test_model.c")
class Model(ProgramTest):
    pass


class References(ProgramTest):
    def check(self, precision):
        lines = self.run_program(*on_gpu("test_esm2", precision), cwd=ROOT).stdout.splitlines()
        self.assertEqual(sum(line.endswith("  ok") for line in lines), 4 * (3 + 1 + 1 + 40 + 1) + 1)
        self.assertIn(f"{precision.lower()}, {'fused' if precision == 'BF16' else 'plain'} attention", lines[0])

    def test_bf16(self):
        self.check("BF16")

    def test_fp32(self):
        self.check("FP32")


class GpuTrainingTest(TrainingTest):
    """Two layers, and steps of about 200 tokens in two micro-batches."""

    SMALL = (*TrainingTest.SMALL, "--micro-batch-tokens", 140, "--scheduler-num-steps", 12, "--lr", 0.01)
    SHAPE = ("--num-layers", 2, "--hidden-size", 32, "--num-attention-heads", 2)

    def train_with(self, program, results, steps, *flags, **options):
        command = [*program, *self.SMALL, *self.SHAPE, "--result-dir", results, "--num-steps", steps, *flags]
        return self.run_program(*command, **options)


class Training(GpuTrainingTest):
    CPU = (ROOT / "train_esm2",)

    def assert_follows(self, results, expected, loss, norm):
        self.assertEqual(len(self.rows(results)), len(self.rows(expected)))
        for ours, theirs in zip(self.rows(results), self.rows(expected)):
            self.assertEqual([ours["tokens"], ours["lr"]], [theirs["tokens"], theirs["lr"]])
            self.assertAlmostEqual(ours["loss"] / theirs["loss"], 1, delta=loss)
            self.assertAlmostEqual(ours["grad_norm"] / theirs["grad_norm"], 1, delta=norm)
        ours, theirs = (self.rows(name, "val_loss")[-1]["val_loss"] for name in [results, expected])
        self.assertAlmostEqual(ours / theirs, 1, delta=loss)

    def test_it_follows_the_cpu(self):
        self.train_with(self.CPU, "cpu", 12)
        self.assertGreater(min(row["tokens"] for row in self.rows("cpu")), 140)
        self.assertLess(self.rows("cpu")[-1]["loss"], self.rows("cpu")[0]["loss"] - 0.2)
        self.train_with(on_gpu("train_esm2", "FP32"), "fp32", 12)
        self.assert_follows("fp32", "cpu", loss=1e-5, norm=1e-4)
        for attention in ["fused", "plain"]:
            log = self.train_with(on_gpu("train_esm2"), attention, 12, "--attention", attention).stderr
            self.assertIn(f"bf16, {attention} attention", log)
            self.assertIn("TFLOP/s", log)
            self.assert_follows(attention, "cpu", loss=2e-3, norm=3e-2)

    def test_checkpoints_cross_between_cpu_and_gpu(self):
        """The fp32 weights and both moments have to cross whole, or the later steps would part ways."""
        self.train_with(self.CPU, "cpu", 12)
        for precision, loss, norm in [("FP32", 1e-5, 1e-4), ("BF16", 2e-3, 3e-2)]:
            gpu = on_gpu("train_esm2", precision)
            for program, steps in [(gpu, 4), (self.CPU, 8), (gpu, 12)]:
                self.train_with(program, precision, steps)
            self.assert_follows(precision, "cpu", loss, norm)
        saved = read_safetensors(self.dir / "BF16/last/model.safetensors")["lm_head.dense.weight"]
        self.assertEqual(saved[0], "F32")
        self.assertGreater(
            sum(saved[2][i : i + 2] != b"\0\0" for i in range(0, len(saved[2]), 4)), 0.99 * len(floats(saved))
        )

    def test_a_resumed_or_recomputed_run_has_the_same_bytes(self):
        gpu = on_gpu("train_esm2")
        self.train_with(gpu, "whole", 6)
        self.train_with(gpu, "parts", 2)
        shutil.copytree(self.dir / "parts", self.dir / "recomputed", symlinks=True)
        self.train_with(gpu, "parts", 6)
        self.train_with(gpu, "recomputed", 6, "--recompute", "layer")
        for other in ["parts", "recomputed"]:
            self.assert_same_state("whole", other)
            self.assertEqual(self.curve("whole"), self.curve(other))
