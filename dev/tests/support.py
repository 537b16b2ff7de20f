"""What the tests share: building programs, running them, and reading what they write."""

import array
import functools
import hashlib
import json
import os
import random
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "dev/tests"
CC = os.environ.get("CC", "cc")
VENV_PYTHON = Path(os.environ.get("VENV", Path.home() / ".cache/esm2.c/venv")) / "bin/python"
SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
AMINO_ACIDS = "LAGVSERTIDPKQNFYMHWC"


def slow(test):
    """Leaves a test to `make test-full`."""
    test.slow = True
    return test


def need(available, what):
    if not available:
        raise unittest.SkipTest(f"needs {what}; see dev/install-tools.sh")


@functools.cache
def can_build(compiler, flags, header="stdio.h"):
    command = [*shlex.split(compiler), "-x", "c", "-", "-x", "none", *flags.split(), "-o", os.devnull]
    source = f"#include <{header}>\nint main(void) {{ return 0; }}"
    return (
        shutil.which(command[0]) is not None
        and subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0
    )


@functools.cache
def build(source, flags="", compiler=CC, native=True):
    """Compiles one program with warnings as errors, unless build/tests has it from the same sources."""
    need(can_build(compiler, flags), f"{compiler} {flags}")
    optional = [("-march=native", "stdio.h")] * native + [("-fopenmp", "omp.h")]
    common = "-std=gnu11 -O2 -pthread -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wshadow -Werror -Wno-psabi"
    command = [*shlex.split(compiler), *common.split(), "-Wno-unknown-pragmas"]
    command += [flag for flag, header in optional if can_build(compiler, flag, header)]
    command += ["-x", "c", str(ROOT / source), "-x", "none", *flags.split(), "-lm"]
    command += ["-lz"] * bool(re.search(r"host/(?!machine)", (ROOT / source).read_text()))
    program = ROOT / "build/tests" / f"{Path(source).stem}-{hashlib.sha256(repr(command).encode()).hexdigest()[:8]}"
    inputs = [ROOT / source, ROOT / "esm2.cuh", *ROOT.glob("cpu/*.h"), *ROOT.glob("host/*.h"), *TESTS.glob("*.h")]
    if not program.exists() or program.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
        program.parent.mkdir(parents=True, exist_ok=True)
        result = subprocess.run([*command, "-o", program], capture_output=True, text=True)
        assert result.returncode == 0, f"{shlex.join(command)}\n{result.stderr}"
    return program


def sanitized(source):
    """The plain operations compile much faster, and the tuned ones meet the sanitizers in test_ops.c."""
    return build(source, f"{SANITIZERS} -DESM2_PLAIN")


def copy_project(to):
    """The sources alone, as in a fresh clone."""
    for name in ["cpu", "host", "dev", "docs"]:
        shutil.copytree(ROOT / name, to / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [
        ROOT / "Makefile",
        ROOT / "README.md",
        ROOT / "LICENSE",
        *ROOT.glob("*.c"),
        *ROOT.glob("*.cu"),
        *ROOT.glob("*.cuh"),
    ]:
        shutil.copy(path, to)


def random_proteins(count, seed=0, longest=60):
    rng = random.Random(seed)
    return [(f"p{i}", "".join(rng.choices(AMINO_ACIDS, k=rng.randint(8, longest)))) for i in range(count)]


def as_fasta(records):
    return "".join(f">{name}\n{sequence}\n" for name, sequence in records)


def read_safetensors(path):
    """{name: (dtype, shape, bytes)}"""
    data = Path(path).read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    return {
        name: (
            entry["dtype"],
            entry["shape"],
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
        )
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def write_safetensors(path, tensors):
    header, body = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + body)


def floats(tensor):
    return array.array("f", tensor[2])


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def flip_byte(path, at):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 0x04
    Path(path).write_bytes(data)


def cut(path, length):
    Path(path).write_bytes(Path(path).read_bytes()[:length])


def snapshot(folder):
    """Enough to tell whether anything under a folder was touched."""
    return {
        path: os.readlink(path) if path.is_symlink() else path.is_dir() or (path.stat().st_mtime_ns, path.read_bytes())
        for path in Path(folder).rglob("*")
    }


class ProgramTest(unittest.TestCase):
    """Runs programs in a scratch folder of the test's own, self.dir."""

    maxDiff = 2000

    def setUp(self):
        self.dir = Path(tempfile.mkdtemp(prefix="esm2-test-"))
        self.addCleanup(shutil.rmtree, self.dir)

    def run_program(self, *command, status=0, env=None, timeout=600, **options):
        result = subprocess.run(
            [str(word) for word in command],
            **{"cwd": self.dir, "stdout": subprocess.PIPE, **options},
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            timeout=timeout,
            env={**os.environ, "ASAN_OPTIONS": "exitcode=99", "UBSAN_OPTIONS": "exitcode=99", **(env or {})},
        )
        if status is not None:
            self.assertEqual(result.returncode, status, f"{command}\n{(result.stdout or '')[-3000:]}\n{result.stderr}")
        return result

    def assert_refused(self, command, *words, status=1, **options):
        """One line that says these words, and not a file touched."""
        before = snapshot(self.dir)
        message = self.run_program(*command, status=status, **options).stderr
        self.assertEqual(len(message.splitlines()), 1, message)
        for word in words:
            self.assertIn(str(word), message)
        self.assertTrue(snapshot(self.dir) == before, f"files changed: {message}")


class TrainingTest(ProgramTest):
    """Starts with shards of 64 short proteins, and a model that takes milliseconds a step."""

    SHAPE = ("--num-layers", 2, "--hidden-size", 16, "--num-attention-heads", 2)
    SMALL = ("--recipe", "tiny", "--max-seq-length", 48, "--global-batch-size", 6)

    def setUp(self):
        super().setUp()
        self.make_shards("data/shards", random_proteins(64))

    def make_shards(self, out, records, *flags):
        command = [ROOT / "prepro_uniref", "--fasta", "-", "--out", out, "--valid-fraction", 0.2, *flags]
        self.run_program(*command, input=as_fasta(records))

    def command(self, *flags, program=ROOT / "train_esm2"):
        return [program, *self.SMALL, *self.SHAPE, *flags]

    def train(self, *flags, **options):
        return self.run_program(*self.command(*flags), **options)

    def rows(self, results="results", having="loss"):
        rows = [json.loads(line) for line in (self.dir / results / "metrics.jsonl").read_text().splitlines()]
        return [row for row in rows if having in row]

    def listing(self, results="results"):
        return sorted({"events" if name.startswith("events.") else name for name in os.listdir(self.dir / results)})

    def curve(self, results="results"):
        """The training rows, without what depends on the clock."""
        return [{**row, "tokens_per_s": None, "data_wait_s": None} for row in self.rows(results)]

    def assert_same_state(self, a, b):
        for name in ["model.safetensors", "optimizer.safetensors"]:
            same = (self.dir / a / "last" / name).read_bytes() == (self.dir / b / "last" / name).read_bytes()
            self.assertTrue(same, f"{name} differs between {a} and {b}")
