"""The build, the demo and its data, and the example."""

import gzip
import json
import math
import shutil
import sys
from collections import Counter
from pathlib import Path

from support import ROOT, ProgramTest, build, copy_project, need, slow


class Project(ProgramTest):
    def make(self, *words, **options):
        return self.run_program("make", *words, env={"MAKEFLAGS": ""}, **options)

    def test_the_example_learns(self):
        lines = self.run_program(build("dev/example.c")).stdout.splitlines()
        self.assertAlmostEqual(float(lines[0].split()[-1]), math.log(33), delta=0.1)
        self.assertLess(float(lines[-1].split()[-1]), 0.5)

    def test_everything_compiles_as_cpp(self):
        need(shutil.which("g++"), "g++")
        for source in ["prepro_uniref.c", "train_esm2.cu", "infer_esm2.cu", "test_esm2.cu", "dev/example.c"]:
            flags = "-std=c++17 -fsyntax-only -fopenmp -Wall -Wextra -Wpedantic -Werror -Wno-psabi -x c++"
            self.run_program("g++", *flags.split(), ROOT / source)

    def test_make_rebuilds_when_an_option_changes(self):
        copy_project(self.dir)
        options = ["prepro_uniref", "CFLAGS=-O0", "OPS=plain"]
        self.assertIn("-o prepro_uniref", self.make(*options).stdout)
        self.assertNotIn("-o prepro_uniref", self.make(*options).stdout)
        self.assertIn("one thread", self.make(*options, "OPENMP=").stdout)
        self.assertIn("apt install", self.make(*options, "CC=false", status=2).stderr)

    @slow
    def test_the_demo_data_is_what_its_script_draws(self):
        need(Path("/usr/share/doc/mmseqs2/example-data/DB.fasta.gz").exists(), "mmseqs2-examples")
        self.run_program(sys.executable, ROOT / "dev/data/draw_sample.py", "--out", "drawn.gz")
        shipped = (ROOT / "dev/data/proteins.fasta.gz").read_bytes()
        self.assertLess(len(shipped), 10**6)
        self.assertTrue(gzip.decompress(shipped) == gzip.decompress((self.dir / "drawn.gz").read_bytes()))

    @slow
    def test_the_demo_learns_from_context(self):
        copy_project(self.dir)
        self.make("-j2", "demo")
        last = json.loads((self.dir / "demo/results/metrics.jsonl").read_text().splitlines()[-1])
        dump = self.run_program("./prepro_uniref", "--dump", "demo/shards", "--split", "valid").stdout
        self.assertLess(last["val_loss"], loss_without_context(dump.splitlines()[1::2]) - 0.01)
        self.assertIn("has reached step 600", self.make("demo").stderr)

    @slow
    def test_clang_builds_and_matches_the_references(self):
        need(shutil.which("clang"), "clang")
        copy_project(self.dir)
        self.make("-j2", "CC=clang", "CFLAGS=-O2 -Werror")
        self.run_program("./test_esm2")


def loss_without_context(sequences):
    """The least loss of a model that knows the letters' frequencies and sees only the token at the target itself."""
    counts = Counter("".join(sequences))
    shares = {letter: count / sum(counts.values()) for letter, count in counts.items()}
    loss = 0.8 * -sum(p * math.log(p) for p in shares.values())
    for seen in shares:
        random = 0.1 / 20 * (seen not in "XBUZO")
        joint = [p * (random + 0.1 * (letter == seen)) for letter, p in shares.items()]
        loss -= sum(p * math.log(p / sum(joint)) for p in joint if p)
    return loss
