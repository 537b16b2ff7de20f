"""Makes a folder for test_esm2: a model, a packed batch, and what transformers computes from them.

    make_reference.py --committed                     remakes the four folders beside this script
    make_reference.py DIR --heads 3 --head-size 32    a random model of any shape
    make_reference.py DIR --model FOLDER              the weights of an existing model

transformers sees each protein alone, so neither padding nor our packing can shape the reference.
"""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import EsmConfig, EsmForMaskedLM
from transformers.utils import logging

CLS, PAD, EOS, MASK, VOCAB = 0, 1, 2, 32, 33
LENGTHS = "3,1024,17,65,129"

# Small, because they are committed. head64 has the published checkpoints' rounded frequencies.
COMMITTED = {
    "head16": "--heads 2 --head-size 16 --ffn 128 --seed 1",
    "head24": "--heads 2 --head-size 24 --ffn 100 --seed 2",
    "head64": "--heads 1 --head-size 64 --ffn 64 --seed 3 --fp16-frequencies",
    "esm1nv": "--heads 2 --head-size 16 --ffn 64 --seed 4 --positions 200 --no-token-dropout --lengths 3,200,17,65,129",
}


@dataclass
class Protein:
    tokens: Tensor
    targets: Tensor  # -1 where there is none


def esm_config(args: argparse.Namespace) -> Any:
    width = args.heads * args.head_size
    return EsmConfig(
        vocab_size=VOCAB,
        mask_token_id=MASK,
        pad_token_id=PAD,
        num_hidden_layers=args.layers,
        hidden_size=width,
        num_attention_heads=args.heads,
        intermediate_size=args.ffn or 4 * width,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        layer_norm_eps=1e-5,
        position_embedding_type="absolute" if args.positions else "rotary",
        max_position_embeddings=PAD + 1 + (args.positions or 1024),
        emb_layer_norm_before=False,
        token_dropout=not args.no_token_dropout,
    )


@torch.no_grad()
def random_model(args: argparse.Namespace) -> Any:
    """Fresh ESM-2 weights hide mistakes: attention is flat, biases are 0 and gains 1. These make every term count."""
    model = EsmForMaskedLM(esm_config(args))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            sharpness = 2 if ".query." in name or ".key." in name else 1
            parameter.normal_(0, sharpness / parameter.shape[1] ** 0.5)
        else:
            parameter.normal_(1 if name.endswith("weight") else 0, 0.2)
    if args.fp16_frequencies:
        frequencies = model.esm.rotary_embeddings.inv_freq
        frequencies.copy_(frequencies.half())
    return model


def is_rotary(model: Any) -> bool:
    return bool(model.config.position_embedding_type == "rotary")


def random_protein(length: int, with_pad: bool) -> Protein:
    """Replacements come from the whole vocabulary, as in BioNeMo, so <pad> and <eos> turn up inside proteins.

    With learned positions transformers leaves a <pad> out of its count, which no real input calls for.
    """
    original = torch.randint(4, 29, (length,))
    chosen = torch.rand(length) < 0.15
    if length > 2:
        original[0], original[-1] = CLS, EOS
        chosen[0] = chosen[-1] = False
    chosen[length // 2] = True
    kind = torch.rand(length)
    tokens = torch.where(chosen & (kind < 0.7) & (length > 2), MASK, original)
    tokens = torch.where(chosen & (kind > 0.8), torch.randint(0, MASK, (length,)), tokens)
    if length > 10:
        tokens[3], tokens[5] = PAD, EOS
    if not with_pad:
        tokens[tokens == PAD] = EOS
    return Protein(tokens, torch.where(chosen, original, -1))


def trained_parameters(model: Any) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if "contact_head" not in name}


def forward_and_backward(model: Any, proteins: list[Protein]) -> dict[str, Tensor]:
    """Hidden states, logits, the mean loss over all targets, and its gradients."""
    model.zero_grad()
    outputs = [model(input_ids=protein.tokens[None], output_hidden_states=True) for protein in proteins]
    results = {"logits": torch.cat([output.logits[0] for output in outputs]).float()}
    for layer in range(model.config.num_hidden_layers + 1):
        results[f"hidden.{layer}"] = torch.cat([output.hidden_states[layer][0] for output in outputs])
    targets = torch.cat([protein.targets for protein in proteins])
    loss = torch.nn.functional.cross_entropy(results["logits"], targets, ignore_index=-1)
    loss.backward()
    results["loss"] = loss[None]
    for name, parameter in trained_parameters(model).items():
        assert parameter.grad is not None, name
        results[f"grad.{name}"] = parameter.grad
    return {name: tensor.detach().float().clone() for name, tensor in results.items()}


def ten_losses(model: Any, proteins: list[Protein]) -> Tensor:
    parameters = list(trained_parameters(model).values())
    groups = [
        {"params": [p for p in parameters if p.ndim == 2], "weight_decay": 0.01},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-8)
    losses = []
    for _ in range(10):
        losses.append(forward_and_backward(model, proteins)["loss"])
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    return torch.cat(losses)


def bf16_errors(model: Any, proteins: list[Protein], exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """How far PyTorch itself strays in bf16: the yardstick for an engine that computes in it."""
    rounded = copy.deepcopy(model).to(torch.bfloat16)
    if is_rotary(model):
        rounded.esm.rotary_embeddings.inv_freq = model.esm.rotary_embeddings.inv_freq.clone()
    return {
        f"bf16_error.{name}": ((tensor - exact[name]).norm() / exact[name].norm().clamp(min=1e-30))[None]
        for name, tensor in forward_and_backward(rounded, proteins).items()
        if name != "loss"
    }


def make_reference(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    model = EsmForMaskedLM.from_pretrained(args.model) if args.model else random_model(args)
    model.eval()
    model.set_attn_implementation("eager")
    model.save_pretrained(args.folder)
    lengths = [int(length) for length in args.lengths.split(",")]
    proteins = [random_protein(length, with_pad=is_rotary(model)) for length in lengths]

    reference = forward_and_backward(model, proteins)
    reference.update(bf16_errors(model, proteins, reference))
    reference["losses"] = ten_losses(model, proteins)
    reference["tokens"] = torch.cat([protein.tokens for protein in proteins]).int()
    reference["targets"] = torch.cat([protein.targets for protein in proteins]).int()
    reference["offsets"] = torch.tensor([0, *lengths]).cumsum(0).int()
    save_file(reference, Path(args.folder) / "reference.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("folder", nargs="?")
    what.add_argument("--committed", action="store_true")
    parser.add_argument("--model", help="a folder or Hub name, in place of random weights")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--head-size", type=int, default=16)
    parser.add_argument("--ffn", type=int, help="4 times the width by default")
    parser.add_argument("--lengths", default=LENGTHS, help="of the proteins, in tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp16-frequencies", action="store_true")
    parser.add_argument("--positions", type=int, help="learn so many, in place of rotary embeddings")
    parser.add_argument("--no-token-dropout", action="store_true")
    args = parser.parse_args()
    logging.disable_progress_bar()
    if not args.committed:
        make_reference(args)
        return
    for name, flags in COMMITTED.items():
        make_reference(parser.parse_args([str(Path(__file__).parent / name), *flags.split()]))


if __name__ == "__main__":
    main()
