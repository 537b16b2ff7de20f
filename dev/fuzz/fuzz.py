"""Fuzzes the readers with libFuzzer, under ASan and UBSan, one after another. It needs clang with its runtime.

An input that breaks a reader is kept in build/fuzz, and the last line says how to try it again.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from seeds import TARGETS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build/fuzz"
CLANG = os.environ.get("CLANG", "clang")
COMPILE = "-std=gnu11 -O1 -g -pthread -Wall -Wextra -Wshadow -Werror -Wno-psabi -Wno-unknown-pragmas -DESM2_PLAIN"
SANITIZE = "-fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all"
COUNT_LINES = "-fsanitize=fuzzer -fprofile-instr-generate -fcoverage-mapping"

# Inputs are small, so one that takes seconds, or asks for much memory at once, has found a fault too.
LIMITS = ["-max_len=4096", "-timeout=20", "-malloc_limit_mb=256", "-rss_limit_mb=2048"]


def build(target: str, flags: str, suffix: str = "") -> Path:
    source, program = HERE / f"{target}.c", BUILD / (target + suffix)
    inputs = [source, Path(__file__), ROOT / "esm2.cuh", *HERE.glob("*.h"), *ROOT.glob("host/*.h")]
    if not program.exists() or program.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
        BUILD.mkdir(parents=True, exist_ok=True)
        command = [CLANG, *COMPILE.split(), *flags.split(), str(source), "-o", str(program), "-lz", "-lm"]
        if subprocess.run(command).returncode != 0:
            sys.exit(f"cannot build {source}; `dev/install-tools.sh compilers` installs clang's libFuzzer")
    return program


def sow(target: str, corpus: Path, words: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[target].seeds(random.Random(0))):
        (corpus / f"seed-{number}").write_bytes(seed)
    words.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in w) + '"\n' for w in TARGETS[target].words))


def fuzz(target: str, corpus: Path, scratch: Path, options: list[str]) -> None:
    program = build(target, SANITIZE)
    sow(target, corpus, scratch / "words")
    options = [*LIMITS, *options, "-dict=words", f"-artifact_prefix={BUILD}/{target}-"]
    result = subprocess.run([program, *options, corpus], cwd=scratch, capture_output=True, text=True, errors="replace")
    done = re.search(r"^#(\d+)\s+DONE\s+cov: (\d+)", result.stderr, re.MULTILINE)
    if result.returncode != 0 or not done:
        report = [line for line in result.stderr.splitlines() if not line.startswith("#")]
        kept = re.search(r"Test unit written to (.*)", result.stderr)
        advice = f"; to see it again, in an empty folder: {program} {kept[1]}" if kept else ""
        sys.exit("\n".join([*report[-100:], f"{target}: FAILED{advice}"]))
    print(f"{target}: clean after {int(done[1]):,} inputs, which reached {int(done[2]):,} edges", flush=True)


def print_coverage(target: str, corpus: Path, scratch: Path) -> None:
    """Runs the corpus once more, in a build that counts lines."""
    program = build(target, COUNT_LINES, "-coverage")
    subprocess.run([program, "-runs=0", corpus], cwd=scratch, capture_output=True, check=True)
    subprocess.run(["llvm-profdata", "merge", "default.profraw", "-o", "profile"], cwd=scratch, check=True)
    command = ["llvm-cov", "show", str(program), "-instr-profile=profile", *map(str, ROOT.glob("host/*.h"))]
    listing = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True).stdout
    Path(f"{program}.txt").write_text(listing)
    parts = re.split(r"^/.*/(host/\w+\.h):$", listing, flags=re.MULTILINE)
    for name, text in zip(parts[1::2], parts[2::2]):
        counts = re.findall(r"^ +\d+\| *([\d.]+\w?)\|", text, re.MULTILINE)
        if name in TARGETS[target].headers:
            print(f"    {name}: {len(counts) - counts.count('0')} of {len(counts)} lines ran; see {program}.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--runs", type=int, help="try this many inputs instead, from a fixed seed")
    parser.add_argument("--corpus", type=Path, help="keep the inputs that reach new code here, to go on from them")
    parser.add_argument("--coverage", action="store_true", help="also count the lines that ran; needs llvm-cov")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"no target {unknown.pop()}; there are {', '.join(TARGETS)}")
    options = [f"-runs={args.runs}", "-seed=1"] if args.runs is not None else [f"-max_total_time={args.seconds}"]
    for target in args.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            corpus = args.corpus.resolve() / target if args.corpus else scratch / "corpus"
            fuzz(target, corpus, scratch, options)
            if args.coverage:
                print_coverage(target, corpus, scratch)


if __name__ == "__main__":
    main()
