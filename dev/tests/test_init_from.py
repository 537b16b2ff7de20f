"""--init-from, under sanitizers, on folders as transformers writes them. At a rate of 0, what goes in must come out."""

import json
import shutil
import struct

from support import (
    ROOT,
    TrainingTest,
    cut,
    edit_json,
    flip_byte,
    floats,
    read_safetensors,
    sanitized,
    write_safetensors,
)

SOURCE = ROOT / "dev/reference/head64"  # saved by transformers 5, with frequencies rounded to fp16
EMBEDDING = "esm.embeddings.word_embeddings.weight"
FREQUENCIES = "esm.encoder.layer.{}.attention.self.rotary_embeddings.inv_freq"


def classic():
    """The reference's tensors under the names that transformers 4 and we write."""
    tensors = read_safetensors(SOURCE / "model.safetensors")
    frequencies = tensors.pop(FREQUENCIES.format("*"))
    named = {name.replace(".gamma", ".weight").replace(".beta", ".bias"): tensor for name, tensor in tensors.items()}
    return without(named, "contact_head") | {FREQUENCIES.format(layer): frequencies for layer in range(2)}


def without(tensors, *parts):
    return {name: tensor for name, tensor in tensors.items() if not any(part in name for part in parts)}


class InitFrom(TrainingTest):
    SHAPE = ()

    def warm_start(self, *flags):
        flags = ["--init-from", "model", "--lr", 0, "--num-steps", 1, "--max-val-proteins", 2, *flags]
        return self.command(*flags, program=sanitized("train_esm2.cu"))

    def put(self, tensors):
        (self.dir / "model").mkdir(exist_ok=True)
        shutil.copy(SOURCE / "config.json", self.dir / "model")
        write_safetensors(self.dir / "model/model.safetensors", tensors)

    def round_trip(self, tensors, **config):
        self.put(tensors)
        edit_json(self.dir / "model/config.json", **config)
        shutil.rmtree(self.dir / "results", ignore_errors=True)
        self.log = self.run_program(*self.warm_start()).stderr
        return read_safetensors(self.dir / "results/last/model.safetensors")

    def test_every_spelling(self):
        plain = classic()
        self.assertEqual(floats(plain[FREQUENCIES.format(0)])[1], 0.75)
        twins = {"lm_head.decoder.weight": plain[EMBEDDING], "lm_head.decoder.bias": plain["lm_head.bias"]}
        unused = {
            "esm.embeddings.position_ids": ("I64", [1, 1026], bytes(8 * 1026)),
            "esm.embeddings.position_embeddings.weight": ("F32", [1026, 64], bytes(4 * 1026 * 64)),
        }
        for name, tensors in {
            "transformers 5: gamma, beta and a star": read_safetensors(SOURCE / "model.safetensors"),
            "transformers 4": plain,
            "unused tensors": plain | unused,
            "one set of frequencies": without(plain, "inv_freq")
            | {"esm.rotary_embeddings.inv_freq": plain[FREQUENCIES.format(0)]},
            "tied tensors twice": plain | twins,
            "tied tensors under the decoder's names": without(plain, EMBEDDING, "lm_head.bias") | twins,
        }.items():
            with self.subTest(name):
                self.assertTrue(self.round_trip(tensors) == plain)

    def test_an_encoder_alone_gets_a_new_head(self):
        encoder = without(classic(), "lm_head")
        saved = self.round_trip({name.removeprefix("esm."): tensor for name, tensor in encoder.items()})
        self.assertTrue(without(saved, "lm_head") == encoder)
        self.assertEqual(set(floats(saved["lm_head.layer_norm.weight"])), {1})
        self.assertIn("head starts untrained", self.log)

    def test_frequencies_are_computed_only_when_absent(self):
        for theta, expected in [(10000, 0.749894), (500, 0.823488)]:
            saved = self.round_trip(without(classic(), "inv_freq"), rope_theta=theta)
            self.assertAlmostEqual(floats(saved[FREQUENCIES.format(1)])[1], expected, places=6)

    def test_half_precision(self):
        halves = {n: ("F16", t[1], struct.pack(f"{len(t[2]) // 4}e", *floats(t))) for n, t in classic().items()}
        for name, tensor in self.round_trip(halves).items():
            self.assertEqual(tuple(floats(tensor)), struct.unpack(f"{len(tensor[2]) // 4}e", halves[name][2]))

    def test_a_warm_start_begins_at_step_0_with_zero_moments(self):
        self.train("--num-steps", 5, "--result-dir", "first")
        shutil.copytree(self.dir / "first/last", self.dir / "model")
        self.run_program(*self.warm_start("--grad-clip", 0))
        state = json.loads((self.dir / "results/last/trainer.json").read_text())
        self.assertEqual((state["step"], state["updates"], self.rows()[0]["consumed_samples"]), (1, 1, 6))
        moments = read_safetensors(self.dir / "results/last/optimizer.safetensors")
        norm = sum(x * x for name, t in moments.items() if name.startswith("exp_avg.") for x in floats(t)) ** 0.5
        self.assertAlmostEqual(norm / self.rows()[0]["grad_norm"], 1 - 0.9, places=5)

    def test_a_warm_started_run_resumes_without_its_source(self):
        self.put(classic())
        flags = ["--init-from", "model", "--scheduler-num-steps", 6]
        self.train(*flags, "--num-steps", 6, "--result-dir", "whole")
        self.train(*flags, "--num-steps", 2)
        shutil.rmtree(self.dir / "model")
        self.train(*flags, "--num-steps", 4)
        self.train("--num-steps", 6)
        self.assert_same_state("results", "whole")

    def test_other_architectures_are_refused(self):
        changes = {
            "model_type": "bert",
            "position_embedding_type": "relative_key",
            "is_folding_model": True,
            "vocab_size": 64,
        }
        changes |= {"emb_layer_norm_before": True, "layer_norm_eps": 1e-12, "hidden_size": None}
        for key, value in changes.items():
            self.put(classic())
            edit_json(self.dir / "model/config.json", **{key: value})
            self.assert_refused(self.warm_start(), "model/config.json", key)
        self.put(classic())
        self.assert_refused(self.warm_start("--num-layers", 3), "--num-layers is 3", "has 2", status=2)

    def test_damaged_folders_are_refused(self):
        plain, weights = classic(), self.dir / "model/model.safetensors"
        self.assert_refused(self.warm_start(), "model: no config.json")
        for tensors, message in [
            (without(plain, "1.output.dense.bias"), "layer.1.output.dense.bias is missing"),
            (without(plain, "lm_head.bias"), "lm_head.bias is missing"),
            (plain | {EMBEDDING: ("F32", [64, 33], plain[EMBEDDING][2])}, "shape [33, 64]"),
            (plain | {"lm_head.bias": ("F32", [33], bytes(8))}, "does not match its shape"),
            (plain | {"lm_head.bias": ("I8", [33], bytes(33))}, "is I8"),
            (plain | {"lm_head.bias": ("F32", [33], b"\xff" * 132)}, "NaN"),
            (plain | {"lm_head.decoder.bias": ("F32", [33], bytes(132))}, "ties them"),
            (plain | {"esm.encoder.layer.2.output.dense.weight": plain[EMBEDDING]}, "has no place"),
        ]:
            self.put(tensors)
            self.assert_refused(self.warm_start(), "model/model.safetensors", message)
        for length in [-1, 100, 3]:
            cut(weights, length)
            self.assert_refused(self.warm_start(), "model/model.safetensors: cut short")
        weights.rename(self.dir / "model/pytorch_model.bin")
        self.assert_refused(self.warm_start(), "pickled", "save_pretrained")

    def test_our_own_checkpoints_are_verified(self):
        self.train("--num-steps", 1, "--result-dir", "first")
        shutil.copytree(self.dir / "first/last", self.dir / "model")
        (self.dir / "model/optimizer.safetensors").unlink()
        self.run_program(*self.warm_start("--result-dir", "second"))
        flip_byte(self.dir / "model/model.safetensors", -400)
        self.assert_refused(self.warm_start(), "model/model.safetensors: wrong checksum")
