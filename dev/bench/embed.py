"""Speed and peak memory of `infer_esm2 embed` beside transformers: the same weights, proteins, threads and fp32.

The peer has SDPA and length-sorted batches, picked from all over the sorted file so that next to nothing is padding.
Its clock runs only around the model, after a warm-up; ours runs around the whole program, which gets the same proteins
unsorted. The two take turns, and each figure is the median of its rounds. Run it on an idle machine; on a busy
one, --threads 1 --cpu-time counts only the time in which each had a core.
"""

import argparse
import gzip
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from speed import ROOT, Result, run

SHAPES = {"8m": (6, 320), "35m": (12, 480), "150m": (30, 640)}  # layers and width; all have 20 heads
LETTERS = "LAGVSERTIDPKQNFYMHWCXBUZO"
CLS, PAD, EOS = 0, 1, 2


def now(cpu_time: bool) -> float:
    """CPU time includes that of the children that have ended."""
    return sum(os.times()[:4]) if cpu_time else time.perf_counter()


def pick_batches(fasta: Path, batch_tokens: int, count: int) -> list[list[str]]:
    """Of the proteins that need no windows, which transformers lacks."""
    records = ("\n" + gzip.decompress(fasta.read_bytes()).decode()).split("\n>")[1:]
    batches: list[list[str]] = [[]]
    for sequence in sorted(("".join(record.splitlines()[1:]) for record in records), key=len):
        if len(sequence) > 1022:
            break
        if (len(batches[-1]) + 1) * (len(sequence) + 2) > batch_tokens:
            batches.append([])
        batches[-1].append(sequence)
    return [batches[(2 * i + 1) * len(batches) // (2 * count)] for i in range(count)]


def make_model(folder: Path, size: str) -> None:
    from transformers import EsmConfig, EsmForMaskedLM

    layers, width = SHAPES[size]
    config = EsmConfig.from_pretrained(ROOT / "dev/reference/head16")
    config.update({"num_hidden_layers": layers, "num_attention_heads": 20})
    config.update({"hidden_size": width, "intermediate_size": 4 * width})
    EsmForMaskedLM(config).save_pretrained(folder)


def peer(scratch: Path, order: list[int], cpu_time: bool) -> None:
    """Prints its seconds, and how far its vectors are from those that infer_esm2 has left."""
    import numpy
    import torch
    from transformers import EsmModel

    model = EsmModel.from_pretrained(scratch / "model", attn_implementation="sdpa", add_pooling_layer=False).eval()
    batches = json.loads((scratch / "batches.json").read_text())
    seconds, means = [], []
    for batch in [batches[0], *batches]:
        rows = [torch.tensor([CLS, *(4 + LETTERS.index(letter) for letter in sequence), EOS]) for sequence in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        residues = (tokens > EOS)[..., None]
        started = now(cpu_time)
        with torch.inference_mode():
            hidden = model(input_ids=tokens, attention_mask=(tokens != PAD).long()).last_hidden_state
            means.append((hidden * residues).sum(1) / residues.sum(1))
        seconds.append(now(cpu_time) - started)
    theirs = torch.cat(means[1:])[order].numpy()
    error = float(numpy.linalg.norm(numpy.load(scratch / "out.npy") - theirs) / numpy.linalg.norm(theirs))
    json.dump({"seconds": sum(seconds[1:]), "error": error, "threads": torch.get_num_threads()}, sys.stdout)


def shuffled(count: int) -> list[int]:
    return random.Random(0).sample(range(count), count)


def contest(args: argparse.Namespace, size: str, scratch: Path) -> None:
    batches = pick_batches(args.fasta, args.peer_batch_tokens, max(args.tokens // args.peer_batch_tokens, 1))
    sequences = [sequence for batch in batches for sequence in batch]
    tokens = sum(len(sequence) + 2 for sequence in sequences)
    (scratch / "batches.json").write_text(json.dumps(batches))
    (scratch / "in.fa").write_text("".join(f">{i}\n{sequences[i]}\n" for i in shuffled(len(sequences))))
    run(sys.executable, __file__, size, "--make-model", scratch / "model")

    ours, theirs = [], []
    for number in range(args.rounds):
        flags = ["--model", scratch / "model", "--fasta", scratch / "in.fa", "--out", scratch / "out.npy"]
        started = now(args.cpu_time)
        peak = run(ROOT / "infer_esm2", "embed", *flags)[1]
        ours.append(Result(tokens / (now(args.cpu_time) - started), peak))
        out, peak = run(sys.executable, __file__, "--peer", scratch, *["--cpu-time"] * args.cpu_time)
        report = json.loads(out)
        if report["threads"] != args.threads or not report["error"] < 1e-4:
            sys.exit(f"the peer did other work: {report}")
        theirs.append(Result(tokens / report["seconds"], peak))
        print(f"round {number + 1}: {ours[-1].tokens_per_s:,.0f} {theirs[-1].tokens_per_s:,.0f}", file=sys.stderr)

    padding = 1 - tokens / sum(len(batch) * (len(batch[-1]) + 2) for batch in batches)
    print(f"{size}, {args.threads} threads, {len(sequences)} proteins, {tokens:,} tokens; the peer pads {padding:.1%}")
    for name, results in [("esm2.c", ours), ("transformers, sorted", theirs)]:
        speed, memory = median(r.tokens_per_s for r in results), median(r.peak_bytes for r in results)
        print(f"  {name:22}{speed:8,.0f} tokens/s{memory / 1e6:7,.0f} MB")
    ratios = [a.tokens_per_s / b.tokens_per_s for a, b in zip(ours, theirs)]
    print(f"  {'our speed':22}{median(ratios):8.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["8m", "35m"], help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--fasta", type=Path, default=ROOT / "dev/data/proteins.fasta.gz", help="gzip")
    parser.add_argument("--tokens", type=int, default=30_000, help="in a round, roughly")
    parser.add_argument("--peer-batch-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock")
    # PyTorch stays out of this process, since a child's peak memory starts at its parent's.
    parser.add_argument("--make-model", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.make_model:
        make_model(args.make_model, args.sizes[0])
    elif args.peer:
        peer(args.peer, shuffled((args.peer / "in.fa").read_text().count(">")), args.cpu_time)
    else:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
        for size in args.sizes:
            with tempfile.TemporaryDirectory() as scratch:
                contest(args, size, Path(scratch))


if __name__ == "__main__":
    main()
