"""Where each fuzz target starts: small good inputs, and words that it would take long to guess."""

import gzip
import json
import math
import random
import struct
import zlib
from collections.abc import Iterator
from typing import Callable, NamedTuple


class Target(NamedTuple):
    headers: list[str]  # what it tests
    seeds: Callable[[random.Random], Iterator[bytes]]
    words: list[bytes]


def json_value(rng: random.Random, depth: int) -> object:
    if depth == 0:
        return rng.choice([None, True, False, 0, -17, 320.0, 1e-5, 2**63 - 1, "", 'a"\\\n\t/', "é\U0001f9ec"])
    members = [json_value(rng, rng.randrange(depth)) for _ in range(rng.randrange(4))]
    return rng.choice([members, {f"k{i}": member for i, member in enumerate(members)}])


def json_seeds(rng: random.Random) -> Iterator[bytes]:
    for i in range(24):
        root = {"format": "format", "version": i % 3, "value": json_value(rng, i % 4)}
        yield json.dumps(root, indent=rng.choice([None, 1]), ensure_ascii=i % 2 == 0).encode()
    yield b'{"a":' + b"[" * 63 + b"]" * 63 + b"}"


def safetensors_seeds(rng: random.Random) -> Iterator[bytes]:
    sizes = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4, "U8": 1}
    for i in range(16):
        header: dict[str, object] = {"__metadata__": {"format": "pt"}} if i % 2 else {}
        data = b""
        for name in "abc"[: 1 + i % 3]:
            dtype, shape = rng.choice(list(sizes)), rng.choice([[], [0], [5], [2, 3], [1] * 8])
            start, data = len(data), data + rng.randbytes(sizes[dtype] * math.prod(shape))
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
        text = json.dumps(header, separators=(",", ":")).encode()
        yield struct.pack("<Q", len(text)) + text + data
        yield text + b"\0" + data
    yield b'{"' + b"n" * 512 + b'":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}'


def protein(rng: random.Random) -> str:
    return "".join(rng.choices("LAGVSERTIDPKQNFYMHWCXBUZO", k=rng.choice([1, 5, 16, 40])))


def saved(rng: random.Random, texts: list[str]) -> Iterator[bytes]:
    """Each text in each way that saved.h knows, and as gzip and UTF-16 for the fuzzer to damage."""
    for text in texts:
        for way in range(8):
            yield text.encode() + bytes([way, rng.randrange(256)])
        yield gzip.compress(text.encode(), mtime=0) + bytes(2)
        yield (text + "\U0001f9ec").encode("utf-16") + bytes(2)


def fasta_seeds(rng: random.Random) -> Iterator[bytes]:
    a, b, c = protein(rng), protein(rng), protein(rng)
    untidy = f"A title\n;note\n> a b>c\n1 {a.lower()} {b}\n#x\n\n>\n>e\n{c * 3}j-.*{a}*"
    joined = f">é\r\n{a}\xa0{b}\r\ufeff>b\r{c}\n"
    table = f'Entry,Sequence\n>p one,{a * 20}*\n,"{b}\n{c}"\nq,NA\n'
    yield from saved(rng, [f">a\n{a}\n{b * 20}\n>b two\n{c}\n", untidy, joined, table, f"text\n{a}\xa0{b}\n"])
    yield b">" + b"i" * 4000 + b"\nM\n" + bytes(2)


def table_seeds(rng: random.Random) -> Iterator[bytes]:
    a, b = protein(rng), protein(rng)
    texts = [f"id{d}Sequence{d}score\np{d}{a}{d}1.5\n{d}{d}\nq{d} {b} \n" for d in ",\t|"]
    texts.append('My table, 2024\n\n"id";"mutant";note\n1;"0,5"; "a ""b""\nc;"\n2;\xa0A1P\xa0;;\n')
    texts.append(f"Sequence\n#sequence,id\n{a},1\n\ufeff#sequence,id\n{b},2")
    yield from saved(rng, texts)


def cluster_map_seeds(rng: random.Random) -> Iterator[bytes]:
    columns = ["P1", "A_HUMAN", "", "NP_1; NP_2", "", "", "GO:1", "UniRef100_A", "UniRef90_A", "UniRef50_B"]
    idmapping = "\t".join(columns + [""] * 12) + "\n" + "\t".join(columns[:8] + [""] * 14) + "\n"
    lists = "ur50_id\tur90_id\nA\ta,b,c\nB\td\n"
    printed = "ur50_id,ur90_id\nA,\"['a', 'b']\"\nB,[]\n"
    yield from saved(rng, ["# note\nA\tA\nA\tb;size=2\n\nC\tC\n", lists, printed, "A;a\nB b\n", idmapping])
    yield b"A\t" + b"i" * 4000 + b"\n" + bytes(2)


def shard_seeds(rng: random.Random) -> Iterator[bytes]:
    """Written from docs/formats.md, and packed as shards.c expects."""
    for layout in [[[1], [], []], [[1, 1, 1], [1], [1]], [[3, 1, 2], [1, 1], []]]:  # the size of each cluster
        tokens = [b"ESM2TOKS" + struct.pack("<IIQ", 1, number, 1) for number in range(2)]
        indexes, splits = [], {}
        for split, (name, sizes) in enumerate(zip(["train", "valid", "test"], layout)):
            addresses, lengths = b"", b""
            for _ in range(sum(sizes)):
                number, residues = rng.randrange(2), bytes(rng.choices(range(4, 29), k=rng.randint(1, 9)))
                addresses += struct.pack("<Q", (number << 40) + len(tokens[number]))
                lengths += struct.pack("<I", len(residues))
                record = struct.pack("<II", len(residues), 2) + residues + b"id"
                tokens[number] += struct.pack("<I", zlib.crc32(record)) + record
            starts = b"".join(struct.pack("<I", sum(sizes[:i])) for i in range(len(sizes) + 1))
            indexes.append(b"ESM2INDX" + struct.pack("<IIQ", 1, split, 1) + addresses + lengths + starts)
            splits[name] = {"records": sum(sizes), "clusters": len(sizes), "index_crc32": zlib.crc32(indexes[-1])}
        manifest = {"format": "esm2.c shards", "version": 1, "fingerprint": "1", "splits": splits}
        manifest["token_file_bytes"] = [len(file) for file in tokens]
        yield b"~~~~".join([json.dumps(manifest, separators=(",", ":")).encode(), *tokens, *indexes])


TEXT_WORDS = [b"\r\n", b"\xef\xbb\xbf", b"\xc2\xa0", b"\xff\xfe", b"\xfe\xff", b"sequence", b'""']
JSON_WORDS = [b"true", b"false", b"null", b"\\u0000", b"\\ud83e", b"\\uddec", b"e+308", b".0", b"9223372036854775807"]
TENSOR_WORDS = [b'"F32"', b'"F16"', b'"BF16"', b'"I32"', b'"__metadata__"', b"4294967296", b"version "]

TARGETS = {
    "fasta": Target(["host/input.h", "host/fasta.h"], fasta_seeds, TEXT_WORDS),
    "table": Target(["host/table.h"], table_seeds, TEXT_WORDS),
    "cluster_map": Target(["host/cluster_map.h"], cluster_map_seeds, TEXT_WORDS),
    "shards": Target(["host/shards.h"], shard_seeds, JSON_WORDS),
    "json": Target(["host/json.h"], json_seeds, JSON_WORDS),
    "safetensors": Target(["host/safetensors.h"], safetensors_seeds, JSON_WORDS + TENSOR_WORDS),
}
