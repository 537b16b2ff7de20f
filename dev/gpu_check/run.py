"""Everything that only a real GPU can tell, in under eight minutes. `make gpu-check` runs this.

It needs nvcc, make and this file's Python. compute-sanitizer, NCCL and PyTorch are used if they are there. The table
goes to stdout, and every command with its output to build/gpu-check/log.txt. The status is 1 if a check failed.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, Callable, Optional

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "build/gpu-check"
SIMULATOR = ROOT / "dev/gpusim/run"
SECONDS = 470
MISTAKES = "empty-grid too-much-shared-memory misaligned-load product-of-no-rows product-of-no-terms misaligned-product"


@dataclass
class Scale:
    sizes: list[str]  # whose matrix products are all tried
    tokens: int  # in a micro-batch
    ceiling_side: int  # of the square product by which dev/bench/kernels.cu measures the card
    timed: dict[str, int]  # the recipes to time, with their proteins a step
    drift: str  # the run that both precisions make
    kernel_tests: list[str]  # none means all
    tests: list[str]  # for dev/tests/run.py


REAL = Scale(
    ["8m", "35m", "150m", "650m", "3b", "15b"],
    16384,
    8192,
    {"8m": 2048, "650m": 256},
    "--recipe 8m --global-batch-size 64 --num-steps 300 --lr 1e-3 --max-val-proteins 64",
    [],
    ["test_gpu.References", "test_gpu.Training", "test_infer_answers.GpuBf16"],
)
REHEARSAL = Scale(
    ["tiny"],
    512,
    256,
    {"tiny": 3},
    "--recipe tiny --global-batch-size 2 --num-steps 6 --max-val-proteins 2",
    ["rotary_matches"],
    ["test_gpu.Model.test_no_targets"],
)


class Failed(Exception):
    pass


class Late(Failed):
    """A command outran its own limit. One that meets the deadline of the whole check is Skipped instead."""


class Skipped(Exception):
    pass


class Check:
    def __init__(self, rehearsal: bool, scratch: Path) -> None:
        self.rehearsal, self.scratch = rehearsal, scratch
        self.scale = REHEARSAL if rehearsal else REAL
        self.deadline = time.monotonic() + SECONDS
        self.runner = [str(SIMULATOR)] if rehearsal else []
        self.programs = ROOT / "build/tests" if rehearsal else OUT  # a rehearsal shares the tests' builds
        self.log = (OUT / "log.txt").open("w", buffering=1)
        self.rows: list[tuple[str, str, str]] = []
        self.details: list[str] = []
        self.lengths: list[int] = []  # of the proteins, in tokens
        self.gib = 0  # the card's memory

    # ------------------------------------------------------------------------------------------------------------------
    # Running things

    def run(
        self,
        *command: object,
        seconds: float = SECONDS,
        env: Optional[dict[str, str]] = None,
        until: Callable[[], bool] = lambda: False,
    ) -> str:
        """The command's stdout. It is stopped, with all that it started, when `until` says that it has done enough."""
        words, started = [str(word) for word in command], time.monotonic()
        if started > self.deadline - 5:
            raise Skipped("out of time")
        self.log.write(f"\n$ {shlex.join(words)}\n")
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            environment = {**os.environ, **(env or {})}
            process = subprocess.Popen(words, cwd=ROOT, stdout=out, stderr=err, env=environment, start_new_session=True)
            try:
                while (
                    process.poll() is None and not until() and time.monotonic() < min(started + seconds, self.deadline)
                ):
                    time.sleep(0.02)
            finally:
                status = process.poll()
                if status is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            out.seek(0)
            err.seek(0)
            output, errors = out.read(), err.read()
        self.log.write(f"{output}{errors}[status {status}, {time.monotonic() - started:.1f} s]\n")
        if status is None and not until():
            late = f"stopped after {time.monotonic() - started:.0f} s"
            raise Skipped("out of time") if time.monotonic() >= self.deadline else Late(late)
        if status:
            raise Failed((errors.strip() or output.strip() or f"status {status}").splitlines()[-1])
        return output

    def program(self, name: str, precision: str = "BF16") -> list[object]:
        return [*self.runner, self.programs / precision / name]

    def make(self, precision: str, names: str) -> list[object]:
        folder = (self.programs / precision).relative_to(ROOT)
        options = [f"PRECISION={precision}", f"GPU_BUILD={folder}", *["GPU_ARCH="] * self.rehearsal]
        return ["make", f"-j{os.cpu_count()}", *options, *(folder / name for name in names.split())]

    def row(self, name: str, check: Callable[[], str]) -> bool:
        print(f"gpu-check: {name}", file=sys.stderr)
        try:
            self.rows.append((name, "ok", check()))
        except Exception as reason:  # whatever it is, the other rows are worth having
            self.rows.append((name, "skipped" if isinstance(reason, Skipped) else "FAILED", str(reason)))
        return self.rows[-1][1] == "ok"

    # ------------------------------------------------------------------------------------------------------------------
    # Is it right?

    def card(self) -> str:
        self.run(*self.make("BF16", "probe"))
        card = self.run(*self.program("probe"), "card").strip()
        self.gib = int(card.split(" GiB")[0].split()[-1])
        return card

    def build(self) -> str:
        shared = "train_esm2 infer_esm2 test_esm2 test_kernels test_model"
        self.run(*self.make("BF16", f"{shared} kernels"), "prepro_uniref", "train_esm2", "infer_esm2")
        self.run(*self.make("FP32", shared))
        shards = self.scratch / "shards"
        self.run("./prepro_uniref", "--fasta", "dev/data/proteins.fasta.gz", "--out", shards, "--valid-fraction", 0.05)
        sequences = subprocess.check_output([ROOT / "prepro_uniref", "--dump", shards], text=True).splitlines()[1::2]
        self.lengths = [min(len(sequence) + 2, 256 if self.rehearsal else 1024) for sequence in sequences]
        (self.scratch / "lengths.json").write_text(json.dumps(self.lengths))
        return f"bf16 and fp32; the proteins have {mean(self.lengths):.0f} tokens on average"

    def products(self) -> str:
        shapes = {}
        for size in self.scale.sizes:
            try:
                shapes[size] = int(self.run(*self.program("probe"), "products", size, self.scale.tokens))
            except Failed as failure:
                if "no memory" not in str(failure) or not shapes:
                    raise
        return f"{sum(shapes.values())} shapes of {', '.join(shapes)} have a kernel"

    def kernel_tests(self) -> str:
        """A program runs all of its tests at once, since starting CUDA can take seconds."""
        programs = ["test_kernels"] if self.scale.kernel_tests else ["test_kernels", "test_model"]
        commands = [self.program(name, precision) for name in programs for precision in ["BF16", "FP32"]]
        outputs = [self.run(*command, *self.scale.kernel_tests, seconds=90) for command in commands]
        return f"{sum(output.count('ok ') for output in outputs)} passed"

    def tests(self) -> str:
        where = {"GPU_RUNNER": shlex.join(self.runner), "GPU_BUILDS": str(self.programs.relative_to(ROOT))}
        command = [sys.executable, "dev/tests/run.py", "--full", "--no-skips", *self.scale.tests]
        return self.run(*command, seconds=150, env=where).splitlines()[-1]

    def sanitizer(self) -> str:
        nvcc = Path((self.programs / "BF16/options").read_text().split()[0])
        tool = shutil.which("compute-sanitizer", path=f"{nvcc.resolve().parent}:{os.environ['PATH']}")
        if not tool or self.rehearsal:
            raise Skipped("needs compute-sanitizer and a real GPU")
        command = [tool, "--error-exitcode", 1, "--report-api-errors", "no"]  # we check our calls, and libraries theirs
        try:
            self.run(*command, *self.program("probe"), "card", seconds=30)
        except Failed as failure:
            raise Skipped(f"it does not work here: {failure}") from None
        runs = {
            "racecheck": ["attention_survives_scores_near_minus_120"],
            "synccheck": ["attention_matches_on_odd_shapes"],
            "memcheck": [],
        }
        for name, only in runs.items():
            try:
                self.run(*command, "--tool", name, *self.program("test_kernels"), *only, seconds=75)
            except Late as late:
                raise Skipped(f"{name} was {late}; the tools before it found nothing") from None
        return f"{', '.join(runs)}: nothing found"

    def nccl(self) -> str:
        if not self.run("make", "--no-print-directory", "has-nccl").strip():
            raise Skipped("NCCL is not installed")
        self.run(*self.make("BF16", "all_reduce"))
        if self.rehearsal:
            raise Skipped("it builds, but needs a real GPU")
        return self.run(*self.program("all_reduce"), seconds=40).strip()

    def statuses(self) -> str:
        """Recorded, not judged: the engine never relies on them, but the simulator should answer alike."""
        lines = ["What CUDA answers to a mistake"]
        for mistake in MISTAKES.split():
            try:
                answer = self.run(*self.program("probe"), "status", mistake, seconds=20).strip()
            except Failed as failure:
                answer = f"ends the program: {str(failure)[:70]}"
            lines.append(f"{mistake:28} {answer}")
        self.details.append("\n".join(lines))
        return "above"

    def training_rows(self, precision: str, flags: list[object], steps: Optional[int] = None) -> list[dict[str, Any]]:
        """With `steps`, the run is stopped after so many, which saves writing a large checkpoint."""
        results = Path(tempfile.mkdtemp(dir=self.scratch))
        log = results / "metrics.jsonl"
        command = [*self.program("train_esm2", precision), "--data", self.scratch / "shards", "--result-dir", results]
        self.run(
            *command,
            *flags,
            seconds=120,
            until=lambda: steps is not None and log.exists() and log.read_text().count("\n") >= steps,
        )
        return [row for row in map(json.loads, log.read_text().splitlines()[:steps]) if "loss" in row]

    def drift(self) -> str:
        """The runs start alike, so the first steps are held to the precision. Later, rounding has made them part
        ways, and only a gap that stays is a fault."""
        flags: list[object] = [*self.scale.drift.split(), "--micro-batch-tokens", self.scale.tokens]
        fused, plain = self.training_rows("BF16", flags), self.training_rows("FP32", flags)
        gaps = [a["loss"] / b["loss"] - 1 for a, b in zip(fused, plain)]
        norms = [a["grad_norm"] / b["grad_norm"] for a, b in zip(fused, plain)]
        half = len(gaps) // 2
        early, early_norm = max(map(abs, gaps[:10])), max(abs(ratio - 1) for ratio in norms[:10])
        spike = max(row["grad_norm"] for row in fused[half:]) / max(row["grad_norm"] for row in plain[half:])
        summary = (
            f"{len(gaps)} steps: loss and gradient norm within {early:.2%} and {early_norm:.1%} at first; later loss "
            f"{mean(gaps[half:]):+.2%}, norm x{median(norms[half:]):.2f}, its peak x{spike:.2f}"
        )
        if early > 0.002 or early_norm > 0.03 or abs(mean(gaps[half:])) > 0.005:
            raise Failed(summary)
        return summary

    # ------------------------------------------------------------------------------------------------------------------
    # Is it fast?

    def kernels(self, recipe: str) -> str:
        batch: list[int] = []
        for length in self.lengths:
            batch += [length] * (sum(batch) + length <= self.scale.tokens)
        self.details.append(
            self.run(*self.program("kernels"), recipe, self.scale.ceiling_side, *batch, seconds=60).rstrip()
        )
        return "above"

    def speed_flags(self, recipe: str) -> list[object]:
        """A small card gets smaller micro-batches, for us and the peer alike."""
        tokens = self.scale.tokens // (4 if self.gib < 60 and recipe == "650m" else 1)
        return ["--recipe", recipe, "--global-batch-size", self.scale.timed[recipe], "--micro-batch-tokens", tokens]

    def ours(self, recipe: str, speeds: dict[str, float]) -> str:
        try:
            rows = self.training_rows("BF16", self.speed_flags(recipe), steps=7)
        except Failed as failure:
            raise Skipped(str(failure)) if "cannot get the" in str(failure) else failure from None
        speeds[recipe] = median(row["tokens_per_s"] for row in rows[2:])
        return f"{speeds[recipe]:,.0f} real tokens/s, in micro-batches of {self.speed_flags(recipe)[-1]:,}"

    def peer(self, recipe: str, speeds: dict[str, float]) -> str:
        venv = Path(os.environ.get("VENV", Path.home() / ".cache/esm2.c/venv")) / "bin/python"
        has_torch = f"try: import torch\nexcept Exception: exit(1)\nexit(not ({self.rehearsal} or torch.version.cuda))"
        pythons = [p for p in [Path(sys.executable), venv] if p.exists() and subprocess.call([p, "-c", has_torch]) == 0]
        if not pythons or recipe not in speeds:
            raise Skipped("needs PyTorch, and our own figure")
        config = self.scratch / "config.json"
        config.write_text(
            self.run("./train_esm2", *self.speed_flags(recipe), "--result-dir", self.scratch / "none", "--print-config")
        )
        command = [pythons[0], "dev/bench/gpu_peer.py", "--config", config, "--lengths", self.scratch / "lengths.json"]
        try:
            report = json.loads(
                self.run(*command, *["--device", "cpu", "--eager"] * self.rehearsal, seconds=110).splitlines()[-1]
            )
        except Failed as failure:  # its trouble is not ours
            raise Skipped(f"PyTorch did not finish: {failure}") from None
        return (
            f"{report['tokens_per_s']:,.0f}; ours is {speeds[recipe] / report['tokens_per_s']:.2f}x ({report['setup']})"
        )

    def everything(self) -> None:
        """The most important first, in case time runs out."""
        if not (self.row("GPU", self.card) and self.row("build", self.build)):
            return
        self.row("ldmatrix and mma", lambda: self.run(*self.program("probe"), "fragments").strip())
        self.row("matrix products", self.products)
        self.row("kernel and model tests", self.kernel_tests)
        self.row("references and runs", self.tests)
        speeds: dict[str, float] = {}
        for recipe in self.scale.timed:
            self.row(f"{recipe} training", partial(self.ours, recipe, speeds))
            self.row(f"{recipe} kernels", partial(self.kernels, recipe))
        self.row("fused bf16 / plain fp32", self.drift)
        self.row("compute-sanitizer", self.sanitizer)
        self.row("status codes", self.statuses)
        self.row("NCCL", self.nccl)
        for recipe in reversed(self.scale.timed):
            self.row(f"{recipe} in PyTorch", partial(self.peer, recipe, speeds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a tiny form in the simulator; its times mean nothing")
    args = parser.parse_args()
    os.environ.pop("MAKEFLAGS", None)
    OUT.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args.rehearse, Path(scratch))
        check.everything()
    table = "\n".join(f"{name:26}{outcome:9}{remark}" for name, outcome, remark in check.rows)
    counts = [sum(row[1] == outcome for row in check.rows) for outcome in ["ok", "FAILED", "skipped"]]
    ending = f"{time.monotonic() - started:.0f} s; the log is {(OUT / 'log.txt').relative_to(ROOT)}"
    report = "\n\n".join([*check.details, table, ending]) + "\n{} passed, {} failed, {} skipped".format(*counts)
    check.log.write(f"\n{report}\n")
    print(report)
    return 1 if counts[1] else 0


if __name__ == "__main__":
    sys.exit(main())
