"""How fast prepro_uniref is beside gzip and seqkit, and how its time and memory grow with the records.

    prepro.py speed             gzip input beside `gzip -dc`, and plain input beside `seqkit rmdup`
    prepro.py scale [--map]     2 and 20 million records, without or with a cluster map
    prepro.py generate COUNT    prints that many records, for other benchmarks

Programs take turns for five rounds, and each figure is a median. Run it on an idle machine with two cores.
"""

import argparse
import gzip
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
PREPRO = ROOT / "prepro_uniref"
MEAN_LENGTH = 280  # about UniRef50's
POOL, BLOCK = 1 << 22, 20_011  # far more than gzip's window, so that it finds no repeats
LETTERS = "ACDEFGHIKLMNPQRSTVWY"


def write_records(out: IO[bytes], count: int, mean_length: int = MEAN_LENGTH, family: str = "UniRef50") -> None:
    """Distinct proteins, with UniRef's headers and line width, and the letters' shares in the demo's proteins.

    Each is a slice of one random text, with its number spelled in the first six residues.
    """
    rng = random.Random(family)
    real = b"".join(gzip.decompress((ROOT / "dev/data/proteins.fasta.gz").read_bytes()).splitlines()[1::2])
    pool = bytes(rng.choices(real, k=POOL))
    templates = []
    for _ in range(BLOCK):
        length, start = (
            min(max(round(mean_length * rng.lognormvariate(-0.245, 0.7)), 11), 30_000),
            rng.randrange(POOL // 2),
        )
        text = pool[start : start + length]
        body = b"\n".join(text[i : i + 60] for i in range(0, length, 60))[6:]
        taxon = rng.randrange(10**6)
        note = (
            f"Uncharacterized protein n={rng.randint(1, 99)} Tax=Bacterium sp. {taxon:X} TaxID={taxon} RepID=A{start:X}"
        )
        templates.append(f">{family}_%07X {note}\n%s%s".encode() + body + b"\n")
    triples = [f"{a}{b}{c}".encode() for a in LETTERS for b in LETTERS for c in LETTERS]
    for first in range(0, count, BLOCK):
        numbers = range(first, min(first + BLOCK, count))
        out.write(b"".join([t % (i, triples[i % 8000], triples[i // 8000 % 8000]) for i, t in zip(numbers, templates)]))


def write_map(out: IO[bytes], clusters: int, members: int) -> None:
    """Members fall into clusters by chance and are listed in no order, which is the hardest case for the caches."""
    for first in range(0, members, BLOCK):
        numbers = [i * 1_000_003 % members for i in range(first, min(first + BLOCK, members))]
        out.write(
            b"".join(
                [
                    b"UniRef50_%07X\tUniRef90_%07X\n" % (i * i * 2_654_435_761 % 4_294_967_291 % clusters, i)
                    for i in numbers
                ]
            )
        )


def measure(*command: object, output: Path) -> tuple[float, int]:
    """Seconds, and peak resident bytes. GNU time is small, so unlike Python it adds nothing to its child's peak."""
    shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
    os.sync()
    started = time.perf_counter()
    words = ["time", "-f", "%M", *map(str, command)]
    result = subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - started, 1024 * int(result.stderr.splitlines()[-1])


def print_speed(scratch: Path, count: int, rounds: int) -> None:
    plain, zipped, out = scratch / "in.fasta", scratch / "in.fasta.gz", scratch / "out"
    with plain.open("wb") as file:
        write_records(file, count)
    subprocess.run(["gzip", "-k", plain], check=True)
    print(f"{count:,} records: {plain.stat().st_size / 1e6:,.0f} MB, {zipped.stat().st_size / 1e6:,.0f} MB in gzip")
    peers: list[tuple[Path, str, list[object]]] = [
        (zipped, "gzip -dc", ["gzip", "-dc", zipped]),
        (plain, "seqkit rmdup", ["seqkit", "rmdup", "-s", "-P", "-o", out, plain]),
    ]
    for source, name, peer in peers:
        pairs = [
            (measure(PREPRO, "--fasta", source, "--out", out, output=out)[0], measure(*peer, output=out)[0])
            for _ in range(rounds)
        ]
        ratios = [ours / theirs for ours, theirs in pairs]
        print(
            f"{source.name}: {median(p[0] for p in pairs):.2f} s, {name} {median(p[1] for p in pairs):.2f} s: "
            f"{median(ratios):.2f} of its time ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def write_input(folder: Path, count: int, mean_length: int, with_map: bool) -> list[object]:
    """With a map, a quarter of the records are representatives, as in UniRef50 and UniRef90."""
    folder.mkdir()
    clusters = count // 4 if with_map else count
    with (folder / "fasta").open("wb") as file:
        write_records(file, clusters, mean_length)
    if with_map:
        with (folder / "members").open("wb") as members, (folder / "clusters").open("wb") as pairs:
            write_records(members, count - clusters, mean_length, "UniRef90")
            write_map(pairs, clusters, count - clusters)
    return [word for path in sorted(folder.iterdir()) for word in (f"--{path.name}", path)]


def print_scale(scratch: Path, count: int, mean_length: int, with_map: bool, rounds: int) -> None:
    out = scratch / "out"
    inputs = {n: write_input(scratch / str(n), n, mean_length, with_map) for n in (count // 10, count)}
    runs = [
        {n: measure(PREPRO, *flags, "--out", out, output=out) for n, flags in inputs.items()} for _ in range(rounds)
    ]
    seconds = {n: median(run[n][0] for run in runs) for n in inputs}
    memory = {n: median(run[n][1] for run in runs) for n in inputs}
    for n in inputs:
        print(f"{n:,} records: {seconds[n]:.2f} s, {1e9 * seconds[n] / n:.0f} ns each, {memory[n] / 1e6:,.0f} MB")
    small, large = inputs
    growth = (memory[large] - memory[small]) / (large - small)
    print(f"ten times the records: {seconds[large] / seconds[small]:.1f} times the time, {growth:.1f} bytes for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "scale", "generate"])
    parser.add_argument("count", type=int, nargs="?", help="records (1 million; 20 million for scale)")
    parser.add_argument("--map", action="store_true")
    parser.add_argument("--mean-length", type=int, default=MEAN_LENGTH, help="for scale and generate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder with 17 GB free, for scale")
    args = parser.parse_args()
    count = args.count or (20_000_000 if args.what == "scale" else 1_000_000)
    if args.what == "generate":
        write_records(sys.stdout.buffer, count, args.mean_length)
        return
    if missing := [tool for tool in ["time", *["seqkit"] * (args.what == "speed")] if not shutil.which(tool)]:
        sys.exit(f"needs {' and '.join(missing)}; see dev/install-tools.sh")
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        if args.what == "speed":
            print_speed(Path(folder), count, args.rounds)
        else:
            print_scale(Path(folder), count, args.mean_length, args.map, args.rounds)


if __name__ == "__main__":
    main()
