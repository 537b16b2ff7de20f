"""eval, embed and score against transformers. The GPU's tests run in the simulator, or as GPU_RUNNER says."""

import json
import math

from gpu_support import on_gpu
from infer_support import REFERENCES, InferTest, read_npy, read_table, summary_of
from support import VENV_PYTHON, need, random_proteins, slow


class AnswersTest(InferTest):
    PRECISION = "FP32"

    def result_of(self, model, name, *flags):
        """As a flat list."""
        if name == "embed":
            self.infer(name, *flags, "--out", "out.npy", model=model)
            return [x for row in read_npy(self.dir / "out.npy") for x in row]
        if name == "eval" and "--pseudo-perplexity" not in flags:
            summary = summary_of(self.infer(name, *flags, model=model))
            self.assertAlmostEqual(float(summary["perplexity"]) / math.exp(float(summary["loss"])), 1, delta=1e-5)
            return [float(summary[key]) for key in ["targets", "loss", "accuracy"]]
        self.infer(name, *flags, "--out", "out.csv", model=model)
        return [
            float(row["score" if name == "score" else "log_likelihood"]) for row in read_table(self.dir / "out.csv")
        ]

    def assert_marks(self, ours, theirs):
        """In bf16, a near tie may fall the other way."""
        exact = self.PRECISION == "FP32"
        self.assertEqual(ours[0], theirs[0])
        self.assertAlmostEqual(ours[1] / theirs[1], 1, delta=1e-5 if exact else 2e-3)
        self.assertAlmostEqual(ours[2], theirs[2], delta=1e-6 if exact else 2.5 / ours[0])

    def check(self, model, answers, having=""):
        first, *cases = json.loads(answers.read_text())
        for name, text in first["files"].items():
            self.write(name, text)
        cases = [case for case in cases if having in case["command"]]
        self.assertGreater(len(cases), 3)
        for case in cases:
            with self.subTest(case["command"]):
                ours, theirs = self.result_of(model, *case["command"].split()), case["values"]
                self.assertEqual(len(ours), case["count"])
                if case["command"] == "eval --fasta long.fa":
                    self.assert_marks(ours, theirs)
                    continue
                error = math.dist(ours[:: case["step"]], theirs) / math.hypot(*theirs)
                self.assertLess(error, 1e-4 if self.PRECISION == "FP32" else 3 * case["bf16_error"])

    def check_committed(self, name, having=""):
        self.check(REFERENCES / name, REFERENCES / f"answers/{name}.json", having)


class Cpu(AnswersTest):
    def test_rotary_positions(self):
        self.check_committed("head16")

    def test_learned_positions(self):
        self.check_committed("esm1nv")

    @slow
    def test_fresh_answers_for_another_model_and_numpy_reads_ours(self):
        need(VENV_PYTHON.exists(), "transformers")
        self.run_program(VENV_PYTHON, REFERENCES / "make_answers.py", REFERENCES / "head24", "answers.json")
        self.check(REFERENCES / "head24", self.dir / "answers.json")
        loaded = self.run_program(VENV_PYTHON, "-c", "import numpy; print(numpy.load('out.npy').tolist())").stdout
        self.assertEqual(json.loads(loaded), read_npy(self.dir / "out.npy"))


class GpuBf16(AnswersTest):
    PRECISION = "BF16"

    def program(self):
        return on_gpu("infer_esm2", self.PRECISION)

    def test_small_windows(self):
        self.check_committed("head16", "short.fa")

    @slow
    def test_rotary_positions(self):
        self.check_committed("head16")

    @slow
    def test_learned_positions(self):
        self.check_committed("esm1nv")

    def test_answers_keep_their_order_while_batches_overlap(self):
        records = random_proteins(30, longest=40)
        records[7] = ("empty", "")
        ours, ids = self.embed(records, "--max-seq-length", 32, "--micro-batch-tokens", 200)
        self.assertEqual([row["id"] for row in ids], [name for name, _ in records])
        self.program = InferTest.program.__get__(self)
        theirs, _ = self.embed(records, "--max-seq-length", 32)
        self.assertTrue(all(map(math.isnan, ours.pop(7) + theirs.pop(7))))
        for a, b in zip(ours, theirs):
            self.assertLess(math.dist(a, b) / math.hypot(*b), 1e-4 if self.PRECISION == "FP32" else 3e-2)


class GpuFp32(GpuBf16):
    PRECISION = "FP32"
    test_small_windows = None  # a part of test_rotary_positions

    @slow
    def test_answers_keep_their_order_while_batches_overlap(self):
        super().test_answers_keep_their_order_while_batches_overlap()
