"""What infer_esm2 computes, written again from docs/using.md on top of transformers, which sees each window alone."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import EsmForMaskedLM

CLS, EOS, MASK, FIRST_AMINO_ACID = 0, 2, 32, 4
LETTERS = "LAGVSERTIDPKQNFYMHWCXBUZO"
STANDARD = sorted(LETTERS[:20])
VALIDATION_SEED, STREAM_MASK, STREAM_REPLACEMENT = 0x76616C, 4, 5


def token(letter: str) -> int:
    return FIRST_AMINO_ACID + LETTERS.index(letter)


def tokenize(sequence: str) -> Tensor:
    return torch.tensor([CLS, *map(token, sequence), EOS])


def random_bits(key: int, counter: int) -> int:
    """SplitMix64, as in esm2.cuh: perplexities can be compared closely only under the same masks."""
    z = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def corrupt(tokens: Tensor, number: int) -> tuple[Tensor, list[int]]:
    """What the model sees of a file's protein with this number, and where the targets are."""
    masks, replacements = (
        random_bits(random_bits(VALIDATION_SEED, stream), number) for stream in [STREAM_MASK, STREAM_REPLACEMENT]
    )
    seen, targets = tokens.clone(), []
    for at in range(1, len(tokens) - 1):
        draw = (random_bits(masks, at) >> 11) / 2**53
        if draw < 0.15:
            targets.append(at)
        if draw < 0.15 * 0.8:
            seen[at] = MASK
        elif draw < 0.15 * 0.9:
            seen[at] = FIRST_AMINO_ACID + random_bits(replacements, at) % 20
    return seen, targets


class Peer:
    def __init__(self, folder: str, bf16: bool = False) -> None:
        self.model: Any = EsmForMaskedLM.from_pretrained(folder).eval().requires_grad_(False)
        rotary = self.model.config.position_embedding_type == "rotary"
        positions: int = self.model.config.max_position_embeddings - 2
        self.window = max(positions, 1024) if rotary else positions
        if bf16:
            frequencies = self.model.esm.rotary_embeddings.inv_freq.clone() if rotary else None
            self.model.to(torch.bfloat16)
            if rotary:
                self.model.esm.rotary_embeddings.inv_freq = frequencies

    def window_starts(self, tokens: int) -> Tensor:
        """For each token, the start of the window whose centre is nearest; of two, the later."""
        slack = max(tokens - self.window, 0)
        gaps = math.ceil(slack / (self.window // 2))
        starts = torch.tensor([i * slack // max(gaps, 1) for i in range(gaps, -1, -1)])
        distances = (torch.arange(tokens)[:, None] - (starts + (self.window - 1) / 2)).abs()
        return starts[distances.argmin(dim=1)]

    def run(self, tokens: Tensor, start: int, layer: int = -1) -> tuple[Tensor, Tensor]:
        output = self.model(input_ids=tokens[None, start : start + self.window], output_hidden_states=True)
        return output.hidden_states[layer][0].float(), output.logits[0].float().log_softmax(-1)

    def merged(self, tokens: Tensor, layer: int = -1) -> tuple[Tensor, Tensor]:
        """A layer's vectors and the log-probabilities, for every token."""
        starts = self.window_starts(len(tokens))
        vectors, log_probabilities = [], []
        for start in sorted(set(starts.tolist())):
            rows = torch.nonzero(starts == start)[:, 0] - start
            hidden, log_p = self.run(tokens, start, layer)
            vectors.append(hidden[rows])
            log_probabilities.append(log_p[rows])
        return torch.cat(vectors), torch.cat(log_probabilities)

    def masked(self, tokens: Tensor, at: int) -> Tensor:
        start = int(self.window_starts(len(tokens))[at])
        return self.run(tokens.index_fill(0, torch.tensor(at), MASK), start)[1][at - start]

    def embed(self, sequences: list[str], pooling: str, layer: int) -> Tensor:
        each = [self.merged(tokenize(sequence), layer)[0] for sequence in sequences]
        if pooling == "mean":
            return torch.stack([vectors[1:-1].mean(0) for vectors in each])
        return torch.cat([vectors[:1] if pooling == "cls" else vectors[1:-1] for vectors in each])

    def evaluate(self, sequences: list[str]) -> dict[str, float]:
        count, loss, correct = 0, 0.0, 0
        for number, sequence in enumerate(sequences):
            tokens = tokenize(sequence)
            seen, targets = corrupt(tokens, number)
            log_p = self.merged(seen)[1][targets]
            count += len(targets)
            loss -= float(log_p.gather(1, tokens[targets, None]).double().sum())
            correct += int((log_p.argmax(1) == tokens[targets]).sum())
        return {
            "targets": count,
            "loss": loss / count,
            "perplexity": math.exp(loss / count),
            "accuracy": correct / count,
        }

    def pseudo_log_likelihood(self, sequence: str) -> float:
        tokens = tokenize(sequence)
        return sum(float(self.masked(tokens, at)[tokens[at]]) for at in range(1, len(tokens) - 1))

    def score(self, sequence: str, mutants: list[str], marginals: str, first_position: int = 1) -> list[float]:
        tokens = tokenize(sequence)
        changes = [[(s[0], int(s[1:-1]) - first_position + 1, s[-1]) for s in mutant.split(":")] for mutant in mutants]
        positions = {at for mutant in changes for _, at, _ in mutant}
        log_p = {at: self.masked(tokens, at) for at in positions} if marginals == "masked" else self.merged(tokens)[1]
        return [sum(float(log_p[at][token(new)] - log_p[at][token(old)]) for old, at, new in m) for m in changes]


def all_substitutions(sequence: str) -> Iterator[str]:
    return (f"{old}{at}{new}" for at, old in enumerate(sequence, 1) for new in STANDARD if new != old)
