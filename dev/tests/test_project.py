"""The build, the demo and its data, and the example."""

import gzip
import json
import math
import platform
import shutil
import sys
from collections import Counter
from pathlib import Path

from support import (
    CC,
    ROOT,
    TESTS,
    VENV_PYTHON,
    ProgramTest,
    as_fasta,
    build,
    copy_project,
    need,
    random_proteins,
    slow,
)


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

    @slow
    def test_installed_from_the_tarball_or_a_clone_it_works_elsewhere(self):
        need(shutil.which("git"), "git")
        (self.dir / "origin").mkdir()
        copy_project(self.dir / "origin")
        git = ["git", "-C", "origin", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in [["init", "-q"], ["add", "."], ["commit", "-qm", "All"]]:
            self.run_program(*git, *command)
        self.make("-C", "origin", "dist")
        [tarball] = (self.dir / "origin/build").glob("*.tar.gz")
        release = tarball.name.removesuffix(".tar.gz")
        self.run_program("tar", "xf", tarball)
        self.run_program("git", "clone", "-q", (self.dir / "origin").as_uri(), "clone")
        (self.dir / "p.fasta").write_text(as_fasta(random_proteins(50)))
        for source in [release, "clone"]:
            prefix = self.dir / f"from {source}"
            self.make("-C", source, "-j2", "install", f"PREFIX={prefix}", "CFLAGS=-O1")
            shutil.rmtree(self.dir / source)
            for program in ["prepro_uniref", "train_esm2", "infer_esm2"]:
                version = self.run_program(prefix / "bin" / program, "--version").stdout
                self.assertEqual(version, f"{program} (esm2.c) {release.removeprefix('esm2.c-')}\n")
            self.run_program(prefix / "bin/prepro_uniref", "--fasta", "p.fasta", "--overwrite")
            self.run_program(prefix / "bin/train_esm2", "--recipe", "tiny", "--num-steps", 2, "--result-dir", source)
            self.run_program(prefix / "bin/infer_esm2", "eval", "--model", f"{source}/last", "--fasta", "p.fasta")
            (self.dir / "own.c").write_text(
                "#include <esm2.c/esm2.cuh>\nint main(void) { return esm2_token('A') != 5; }"
            )
            self.run_program(CC, f"-I{prefix}/include", "own.c", "-lm")
            self.run_program("./a.out")

    @slow
    def test_a_portable_build_runs_without_avx(self):
        need(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu-user on x86-64")
        copy_project(self.dir)
        self.make("-j2", "prepro_uniref", "train_esm2", "test_esm2", "ARCH=-march=x86-64", "MPI=")
        old_cpu = ["qemu-x86_64", "-cpu", "core2duo"]
        self.run_program(*old_cpu, "./test_esm2", "dev/reference/head16")
        (self.dir / "p.fasta").write_text(as_fasta(random_proteins(50)))
        self.run_program(*old_cpu, "./prepro_uniref", "--fasta", "p.fasta")
        self.run_program(*old_cpu, "./train_esm2", "--recipe", "tiny", "--num-steps", 1, "--global-batch-size", 2)

    @slow
    def test_an_arm_build_matches_the_references(self):
        zlib = Path.home() / ".cache/esm2.c/arm64/usr"
        need(shutil.which("qemu-aarch64") and zlib.exists(), "qemu-user, and zlib for Arm")
        copy_project(self.dir)
        paths = [f"CPPFLAGS=-I{zlib}/include", f"LDFLAGS=-static -L{zlib}/lib/aarch64-linux-gnu"]
        self.make("test_esm2", "CC=aarch64-linux-gnu-gcc", "ARCH=", *paths)
        report = self.run_program("qemu-aarch64", "./test_esm2", timeout=1800).stdout
        self.assertIn("128-bit vectors", report)  # the tuned operations, which on Arm means NEON

    def test_runs_are_plotted(self):
        need(VENV_PYTHON.exists(), "matplotlib")
        rows = '{"step": 1, "loss": null, "lr": 0}\n{"step": 2, "skipped": "--skip-steps"}\n{"step": 3, "lo'
        (self.dir / "running.jsonl").write_text(rows)
        plot = [VENV_PYTHON, ROOT / "dev/plot.py", TESTS / "formats/v1/results", "running.jsonl"]
        self.run_program(*plot, "--baseline", 2.7, "--out", "curves.svg")
        for words in ["results, validation", "running.jsonl, training", "best without context", "Real tokens/s"]:
            self.assertIn(words, (self.dir / "curves.svg").read_text())
        (self.dir / "running.jsonl").write_text(rows + "\n")
        self.assert_refused(plot, "running.jsonl:3")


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
