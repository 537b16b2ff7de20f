"""Files far beyond the limits of JSON and safetensors, given to a program that has little memory.

test_parsers.c checks where exactly each limit lies.
"""

import gzip
import os
import resource
import shutil
import struct

from support import ROOT, ProgramTest, TrainingTest

MEMORY = 200 * 10**6  # as docs/formats.md states
HUGE = 1 << 36  # in a sparse file: a program that read it all would never end


def confine():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def refusal(test, command, status):
    """Unlike assert_refused, this does not read the files."""
    message = test.run_program(*command, status=status, preexec_fn=confine, env={"OMP_NUM_THREADS": "1"}).stderr
    test.assertEqual(len(message.splitlines()), 1, message)
    return message


class JsonLimits(ProgramTest):
    def assert_config_refused(self, content, words, size=None):
        (self.dir / "config").write_bytes(content)
        os.truncate(self.dir / "config", size or len(content))
        message = refusal(self, [ROOT / "train_esm2", "--config", "config"], 2)
        self.assertRegex(message, f"config.*{words}.*is it the right file")

    def test_depth(self):
        self.assert_config_refused(b'{"a":' + b"[" * 10**7, "64 levels")
        self.assert_config_refused(b'{"a":' * 10**6, "64 levels")

    def test_size(self):
        self.assert_config_refused(b'{"a":"', "too large", HUGE)
        self.assert_config_refused(gzip.compress(b" " * 10**6) * 2000, "too large")

    def test_values_at_their_dearest(self):
        self.assert_config_refused(b"{" + b'"":"",' * (2**24 // 6), "1,048,576 values")


class SafetensorsLimits(TrainingTest):
    def setUp(self):
        super().setUp()
        self.train("--num-steps", 1, "--result-dir", "first")
        (self.dir / "model").mkdir()
        shutil.copy(self.dir / "first/last/config.json", self.dir / "model")

    def assert_weights_refused(self, header, words, length=None, size=None):
        path = self.dir / "model/model.safetensors"
        path.write_bytes(struct.pack("<Q", length or len(header)) + header)
        os.truncate(path, size or 8 + len(header))
        self.assertRegex(refusal(self, self.command("--init-from", "model"), 1), f"model/model.safetensors.*{words}")
        self.assertFalse((self.dir / "results").exists())

    def test_header_size(self):
        for length in [2**24 + 1, HUGE - 8, 2**63, 2**64 - 1]:
            self.assert_weights_refused(b"{", f"header of {length} bytes, where the limit is 16 MiB", length, HUGE)

    def test_tensor_count_also_when_it_is_too_much_json(self):
        for count in [70_000, 250_000]:
            entries = (f'"{i}":{{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}' for i in range(count))
            self.assert_weights_refused(("{" + ",".join(entries) + "}").encode(), "65,536 tensors")

    def test_one_monstrous_entry(self):
        self.assert_weights_refused(b'{"__metadata__":' + b"[" * 10**7, "64 levels")
        self.assert_weights_refused(b'{"' + b"x" * 10**7 + b'":{}}', "512 bytes")
        self.assert_weights_refused(b'{"x":{"shape":[' + b"1," * 10**6 + b"1]}}", "8 dimensions")
