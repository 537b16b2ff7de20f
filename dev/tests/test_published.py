"""Meta's published 8M model, which these tests download (31 MB) into the Hugging Face cache."""

import json
import random
import shlex
import subprocess
import unittest
from pathlib import Path

from model_folders import as_nvidia, classic, without, write_folder
from support import VENV_PYTHON, ProgramTest, build, need, slow

NAME = "facebook/esm2_t6_8M_UR50D"
DOWNLOAD = (
    f"import huggingface_hub as h; print(h.snapshot_download('{NAME}', allow_patterns=['*.json', '*.safetensors']))"
)
LOGITS = """
import sys, torch, transformers
model = transformers.EsmForMaskedLM.from_pretrained(sys.argv[1], dtype=torch.float32)
print(model(input_ids=torch.tensor([[int(word) for word in sys.argv[2:]]])).logits[0].tolist())
"""
SAVE = """
import sys, torch, transformers
for dtype in ["float32", "float16", "bfloat16"]:
    model = transformers.EsmForMaskedLM.from_pretrained(sys.argv[1]).to(getattr(torch, dtype))
    model.save_pretrained(dtype, max_shard_size="5MB")
"""
PICKLE = "import sys, torch, safetensors.torch as s; torch.save(s.load_file(sys.argv[1]), sys.argv[2])"


def longest_protein():
    """1,022 residues, some of them masked."""
    rng = random.Random(0)
    return [0, *(32 if rng.random() < 0.12 else rng.randrange(4, 24) for _ in range(1022)), 2]


class Published(ProgramTest):
    def setUp(self):
        need(VENV_PYTHON.exists(), "transformers")
        super().setUp()
        download = subprocess.run([VENV_PYTHON, "-c", DOWNLOAD], capture_output=True, text=True)
        if download.returncode != 0:
            raise unittest.SkipTest(f"cannot download {NAME}: {download.stderr.strip().splitlines()[-1]}")
        self.model = Path(download.stdout.strip())
        self.program = build("dev/tests/print_outputs.c")

    def outputs(self, folder, tokens):
        lines = self.run_program(self.program, folder, *tokens).stdout.splitlines()
        return [[float(word) for word in line.split()] for line in lines]

    def assert_close(self, ours, expected):
        """Each number on its own, to 1e-4."""
        self.assertEqual([len(row) for row in ours], [len(row) for row in expected])
        worst = max(abs(a - b) for row, other in zip(ours, expected) for a, b in zip(row, other))
        self.assertLess(worst, 1e-4)

    def assert_logits_match_transformers(self, folder):
        tokens = longest_protein()
        expected = json.loads(self.run_program(VENV_PYTHON, "-c", LOGITS, folder, *tokens).stdout)
        self.assert_close([row[:33] for row in self.outputs(folder, tokens)], expected)

    @slow
    def test_the_known_answers(self):
        """Those of transformers' own tests, in tests/models/esm/test_modeling_esm.py."""
        logits = [row[:3] for row in self.outputs(self.model, [0, 1, 2, 3, 4, 5])[:3]]
        self.assert_close(
            logits, [(8.9215, -10.5898, -6.4671), (-6.3967, -13.9114, -1.1212), (-7.7812, -13.9516, -3.7406)]
        )
        hidden = [row[33:36] for row in self.outputs(self.model, [0, 6, 4, 13, 5, 4, 16, 12, 11, 7, 2])[:3]]
        self.assert_close(hidden, [(0.1444, 0.5413, 0.3248), (0.3034, 0.0053, 0.3108), (0.3228, -0.2499, 0.3415)])

    @slow
    def test_logits_match_transformers_at_1022_residues(self):
        self.assert_logits_match_transformers(self.model)

    @slow
    def test_shards_as_transformers_saves_them_in_each_precision(self):
        self.run_program(VENV_PYTHON, "-c", SAVE, self.model)
        for dtype in ["float32", "float16", "bfloat16"]:
            self.assertGreater(len(list((self.dir / dtype).glob("*.safetensors"))), 2)
            self.assert_logits_match_transformers(dtype)

    @slow
    def test_nvidias_layout_is_the_same_model_without_stored_frequencies(self):
        tensors = classic(self.model)
        write_folder(self.dir / "nvidia", self.model, as_nvidia(tensors, heads=20), model_type="nv_esm")
        write_folder(self.dir / "plain", self.model, without(tensors, "inv_freq"))
        self.assertTrue(self.outputs("nvidia", longest_protein()) == self.outputs("plain", longest_protein()))

    @slow
    def test_the_way_out_for_pickled_weights_works(self):
        folder = self.dir / "pickled model"
        write_folder(folder, self.model, {})
        (folder / "model.safetensors").unlink()
        self.run_program(VENV_PYTHON, "-c", PICKLE, self.model / "model.safetensors", folder / "pytorch_model.bin")
        message = self.run_program(self.program, folder, 0, status=1).stderr
        self.run_program(VENV_PYTHON, *shlex.split(message.split(": python ")[1]))
        self.assertTrue(self.outputs("NEW", longest_protein()) == self.outputs(self.model, longest_protein()))
