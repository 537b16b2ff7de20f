"""How soon training starts on 20 million generated records, and how fast the loader feeds rank 0 of 32.

Each is measured with the shards in the page cache, and with 2 ms added to every read (slow_reads.c), both from the
cache and from the disk. The three take turns for five rounds, and each figure is a median. Run it on an idle machine.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from prepro import MEAN_LENGTH, PREPRO, ROOT, write_input

SETUPS = {"cached": (False, False), "cached, +2 ms": (True, False), "on disk, +2 ms": (True, True)}  # slow, cold


def make_shards(scratch: Path, count: int, with_map: bool) -> Path:
    flags = write_input(scratch / "input", count, MEAN_LENGTH, with_map)
    subprocess.run([PREPRO, *map(str, flags), "--out", scratch / "shards"], check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(scratch / "input")
    return scratch / "shards"


def set_cache(shards: Path, cold: bool) -> None:
    for path in shards.glob("[!.]*"):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def seconds_to_first_step(shards: Path, env: dict[str, str]) -> float:
    """Until the first step is in the log. It has one short protein, so that the CPU's arithmetic hardly counts."""
    with tempfile.TemporaryDirectory() as results:
        log = Path(results) / "metrics.jsonl"
        flags = ["--recipe", "8m", "--global-batch-size", "1", "--max-seq-length", "64", "--result-dir", results]
        command = [str(ROOT / "train_esm2"), "--data", str(shards), *flags]
        started = time.perf_counter()
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as trainer:
            while not (log.exists() and log.stat().st_size):
                if trainer.poll() is not None:
                    sys.exit(f"train_esm2 failed:\n{trainer.communicate()[1]}")
                time.sleep(0.005)
            seconds = time.perf_counter() - started
            trainer.kill()
        return seconds


def supply(shards: Path, seed: int, env: dict[str, str]) -> dict[str, float]:
    """On one core, which is all that mpirun may give a rank."""
    command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), str(ROOT / "build/loader"), str(shards), str(seed)]
    lines = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


def print_table(shards: Path, library: Path, rounds: int) -> None:
    rows: dict[str, list[tuple[float, float, float]]] = {name: [] for name in SETUPS}
    for seed in range(rounds):
        checksums = set()
        for name, (slow, cold) in SETUPS.items():
            env = {**os.environ, "LD_PRELOAD": str(library) if slow else ""}
            set_cache(shards, cold)
            start = seconds_to_first_step(shards, env)
            r = supply(shards, seed, env)
            assert not slow or r["waits"] >= r["proteins"], "some reads were not delayed"
            checksums.add(r["checksum"])
            rows[name].append((start, r["tokens"] / r["seconds"] / 1e6, r["cpu_seconds"] / r["tokens"] * 2e6))
        assert len(checksums) == 1, "the samples depend on how long reads take"
    print(f"{'':16}{'first step, s':>22}{'million tokens/s':>24}{'cores for 2 million':>24}")
    for name, results in rows.items():
        cells = [f"{median(column):.2f} ({min(column):.2f}-{max(column):.2f})" for column in zip(*results)]
        print(f"{name:16}{cells[0]:>22}{cells[1]:>24}{cells[2]:>24}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=20_000_000)
    parser.add_argument("--map", action="store_true", help="three quarters of the records are members of clusters")
    parser.add_argument("--shards", type=Path, help="use these instead")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder with 17 GB free")
    args = parser.parse_args()
    subprocess.run(["make", "-s", "-C", ROOT, "prepro_uniref", "train_esm2", "build/loader"], check=True)
    library = ROOT / "build/slow_reads.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", ROOT / "dev/bench/slow_reads.c", "-o", library], check=True)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        print_table(args.shards or make_shards(Path(folder), args.records, args.map), library, args.rounds)


if __name__ == "__main__":
    main()
