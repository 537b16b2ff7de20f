"""Runs infer_esm2 and transformers on your own files, and prints what each makes of them.

    compare_answers.py MODEL --fasta proteins.fasta.gz
    compare_answers.py MODEL --fasta wild_type.fasta --mutants FILE.csv --first-position 24 --spearman COLUMN

The files must be clean: this script repairs nothing.
"""

import argparse
import csv
import gzip
import subprocess
import tempfile
from pathlib import Path

import numpy
from infer_peer import Peer

ROOT = Path(__file__).resolve().parents[2]


def read_text(path: Path) -> str:
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode("utf-8-sig")


def read_sequences(path: Path) -> list[str]:
    return ["".join(record.splitlines()[1:]) for record in ("\n" + read_text(path)).split("\n>")[1:]]


def ranks(values: list[float]) -> list[float]:
    ordered = numpy.sort(values)
    return list((ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2)


def ours(args: argparse.Namespace, command: str, *flags: object) -> dict[str, str]:
    words = [args.program, command, "--model", args.model, "--fasta", args.fasta, *flags]
    out = subprocess.run([str(word) for word in words], check=True, stdout=subprocess.PIPE, text=True).stdout
    return {line.split()[0]: line.split()[-1] for line in out.splitlines()}


def compare_scores(args: argparse.Namespace, peer: Peer, marginals: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--first-position", args.first_position, "--spearman", args.spearman, "--marginals", marginals]
        report = ours(args, "score", "--mutants", args.mutants, "--out", f"{scratch}/out.csv", *flags)
        rows = list(csv.DictReader(read_text(Path(scratch) / "out.csv").splitlines()))
    scores = peer.score(read_sequences(args.fasta)[0], [row["mutant"] for row in rows], marginals, args.first_position)
    correlation = numpy.corrcoef(ranks(scores), ranks([float(row[args.spearman]) for row in rows]))[0, 1]
    furthest = max(abs(float(row["score"]) - score) for row, score in zip(rows, scores))
    print(f"{marginals:12}{report['spearman']:>12}{correlation:14.6f}    scores differ by at most {furthest:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--fasta", type=Path, required=True)
    parser.add_argument("--mutants", type=Path)
    parser.add_argument("--first-position", type=int, default=1)
    parser.add_argument("--spearman", default="DMS_score")
    parser.add_argument("--program", default=ROOT / "infer_esm2")
    args = parser.parse_args()
    peer = Peer(args.model)
    print(f"{'':12}{'esm2.c':>12}{'transformers':>14}")
    if args.mutants:
        for marginals in ["masked", "wild-type"]:
            compare_scores(args, peer, marginals)
        return
    report = ours(args, "eval")
    for name, value in peer.evaluate(read_sequences(args.fasta)).items():
        print(f"{name:12}{report[name]:>12}{value:14.7g}")


if __name__ == "__main__":
    main()
