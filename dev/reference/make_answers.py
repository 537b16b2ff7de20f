"""Writes what infer_esm2 should say about some proteins, according to transformers. dev/tests/test_infer.py reads it.

make_answers.py --committed       remakes answers/, for two of the models beside this script
make_answers.py MODEL FILE.json   for any model
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from infer_peer import LETTERS, Peer, all_substitutions
from torch import Tensor
from transformers.utils import logging

COMMITTED = ["head16", "esm1nv"]
SMALL_WINDOW = 24
KEPT = 200  # numbers of a result, at even steps


def make_proteins(window: int) -> dict[str, list[str]]:
    """Of each set, one protein just fills its window, and the longest needs three."""
    rng = random.Random(0)
    lengths = {"long": [9, 1, window * 3 // 2 + 11, 63, window - 2], "short": [5, 23, 1, 22, 41]}
    return {name: ["".join(rng.choices(LETTERS, k=n)) for n in lengths[name]] for name in lengths}


def make_mutants(sequence: str) -> list[str]:
    """At both ends and in the middle, numbered from 24."""
    first, middle, last = (f"{sequence[i]}{24 + i}" for i in [0, len(sequence) // 2, len(sequence) - 1])
    return [f"{last}W", f"{first}P", f"{middle}G", f"{first}C:{last}D", f"{middle}X"]


def answers(peer: Peer, proteins: dict[str, list[str]]) -> Iterator[tuple[str, Tensor]]:
    """Each command line, less --model and --out, with its result."""
    long, short = proteins["long"], proteins["short"]
    for pooling, layer in [("mean", -1), ("cls", 1), ("residue", -1), ("mean", 0)]:
        yield f"embed --fasta long.fa --pooling {pooling} --layer {layer}", peer.embed(long, pooling, layer)
    marks = peer.evaluate(long)
    yield "eval --fasta long.fa", torch.tensor([marks["targets"], marks["loss"], marks["accuracy"]])
    for marginals in ["masked", "wild-type"]:
        flags = f"--fasta wild.fa --mutants mutants.csv --first-position 24 --marginals {marginals}"
        yield f"score {flags}", torch.tensor(peer.score(long[2], make_mutants(long[2]), marginals, 24))

    peer.window = SMALL_WINDOW
    flags = f"--fasta short.fa --max-seq-length {SMALL_WINDOW} --micro-batch-tokens 100"
    yield f"embed {flags} --pooling residue --layer 1", peer.embed(short, "residue", 1)
    yield f"eval {flags} --pseudo-perplexity", torch.tensor([peer.pseudo_log_likelihood(s) for s in short])
    for marginals in ["masked", "wild-type"]:
        scores = [score for s in short for score in peer.score(s, list(all_substitutions(s)), marginals)]
        yield f"score {flags} --marginals {marginals}", torch.tensor(scores)


def make_answers(model: Path, out: Path) -> None:
    peer, rounded = Peer(str(model)), Peer(str(model), bf16=True)
    proteins = make_proteins(peer.window)
    wild_type = proteins["long"][2]
    files = {f"{name}.fa": "".join(f">p{i}\n{s}\n" for i, s in enumerate(proteins[name])) for name in proteins}
    files["wild.fa"] = f">wild\n{wild_type}\n"
    files["mutants.csv"] = "".join(f"{row}\n" for row in ["mutant", *make_mutants(wild_type)])
    lines = [json.dumps({"files": files})]
    for (command, exact), (_, in_bf16) in zip(answers(peer, proteins), answers(rounded, proteins)):
        step = exact.numel() // KEPT | 1  # odd, so that it meets every channel
        case = {
            "command": command,
            "count": exact.numel(),
            "step": step,
            "bf16_error": float((in_bf16 - exact).norm() / exact.norm()),
            "values": [float(f"{x:.7g}") for x in exact.flatten()[::step].tolist()],
        }
        lines.append(json.dumps(case))
    out.write_text("[" + ",\n".join(lines) + "]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--committed", action="store_true")
    args = parser.parse_args()
    if len(args.paths) != (0 if args.committed else 2):
        parser.error("give --committed, or a model and a file")
    logging.disable_progress_bar()
    here = Path(__file__).parent
    for paths in [(here / n, here / f"answers/{n}.json") for n in COMMITTED] if args.committed else [args.paths]:
        make_answers(*paths)


if __name__ == "__main__":
    main()
