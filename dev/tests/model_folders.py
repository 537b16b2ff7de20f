"""One model's tensors in the layouts that Hugging Face folders come in."""

import json
import re
import shutil
import struct

from support import read_safetensors, write_safetensors

EMBEDDING = "esm.embeddings.word_embeddings.weight"
POSITIONS = "esm.embeddings.position_embeddings.weight"
FREQUENCIES = "esm.encoder.layer.{}.attention.self.rotary_embeddings.inv_freq"

NVIDIA_BLOCK = {
    "attention.LayerNorm.": "self_attention.layernorm_qkv.layer_norm_",
    "attention.self.query.": "self_attention.layernorm_qkv.",
    "attention.output.dense.": "self_attention.proj.",
    "LayerNorm.": "layernorm_mlp.layer_norm_",
    "intermediate.dense.": "layernorm_mlp.fc1_",
    "output.dense.": "layernorm_mlp.fc2_",
}


def without(tensors, *parts):
    return {name: tensor for name, tensor in tensors.items() if not any(part in name for part in parts)}


def classic(folder):
    """A folder's tensors under the names that transformers 4 and we write."""
    tensors = read_safetensors(folder / "model.safetensors")
    if frequencies := tensors.pop(FREQUENCIES.format("*"), None):
        layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        tensors |= {FREQUENCIES.format(layer): frequencies for layer in range(layers)}
    named = {name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor for name, tensor in tensors.items()}
    return without(named, "contact_head")


def as_nvidia(tensors, heads, root="model.", vocabulary=64, interleaved=True):
    """The layout of nvidia/esm2_*, as bionemo-framework's convert.py defines it."""

    def fused(name):
        parts = [tensors[name.replace("query", part)] for part in ["query", "key", "value"]]
        dtype, shape, data = parts[0]
        size = len(data) // (heads if interleaved else 1)
        joined = b"".join(part[2][at : at + size] for at in range(0, len(data), size) for part in parts)
        return dtype, [3 * shape[0], *shape[1:]], joined

    def padded(tensor, filling):
        dtype, shape, data = tensor
        return (
            dtype,
            [vocabulary, *shape[1:]],
            data + struct.pack("f", filling) * (len(data) // 4 // 33 * (vocabulary - 33)),
        )

    result = {}
    for name, tensor in without(tensors, "inv_freq", "position_", ".key.", ".value.", "lm_head.bias").items():
        if block := re.fullmatch(r"esm\.encoder\.layer\.(\d+)\.(.*\.)(\w+)", name):
            layer, stem, role = block.groups()
            result[f"{root}encoder.layers.{layer}.{NVIDIA_BLOCK[stem]}{role}"] = (
                fused(name) if "query" in name else tensor
            )
        else:
            new = name.replace("esm.", root).replace("lm_head.layer_norm.", "lm_head.decoder.layer_norm_")
            result[new] = padded(tensor, 0) if name == EMBEDDING else tensor
    result["lm_head.decoder.bias"] = padded(tensors["lm_head.bias"], -3.4e38)
    result[f"{root}encoder.layers.0.layernorm_mlp._extra_state"] = ("U8", [0], b"")
    return result


def write_folder(folder, source, tensors, shards=0, **config):
    """With the config.json of `source`, and these changes to it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    if not shards:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {name: tensors[name] for name in files if files[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
