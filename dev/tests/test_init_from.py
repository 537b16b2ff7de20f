"""--init-from, under sanitizers, on folders as transformers writes them. At a rate of 0, what goes in must come out."""

import json
import shutil
import struct

import model_folders
from model_folders import EMBEDDING, FREQUENCIES, POSITIONS, as_nvidia, without, write_folder
from mpi_support import JobTest
from support import ROOT, cut, edit_json, flip_byte, floats, read_safetensors, sanitized, slow

SOURCE = ROOT / "dev/reference/head64"  # saved by transformers 5, with frequencies rounded to fp16
TWO_HEADS = ROOT / "dev/reference/head24"
LEARNED = ROOT / "dev/reference/esm1nv"


def classic(source=SOURCE):
    return model_folders.classic(source)


class InitFrom(JobTest):
    SHAPE = ()

    def warm_start(self, *flags):
        flags = ["--init-from", "model", "--lr", 0, "--num-steps", 1, "--max-val-proteins", 2, *flags]
        return self.command(*flags, program=sanitized("train_esm2.cu"))

    def put(self, tensors, source=SOURCE, **config):
        write_folder(self.dir / "model", source, tensors, **config)

    def round_trip(self, tensors, **config):
        self.put(tensors, **config)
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

    def test_bfloat16(self):
        cut_down = {n: ("BF16", t[1], memoryview(t[2]).cast("H")[1::2].tobytes()) for n, t in classic().items()}
        for name, tensor in self.round_trip(cut_down).items():
            halves = memoryview(tensor[2]).cast("H")
            self.assertTrue(halves[1::2].tobytes() == cut_down[name][2] and not any(halves[::2]), name)

    def test_shards(self):
        plain = classic()
        for shards in [1, 3, len(plain)]:
            self.assertTrue(self.round_trip(plain, shards=shards) == plain)

    def test_damaged_shards_are_refused(self):
        index, second = self.dir / "model/model.safetensors.index.json", "model-00002-of-00003.safetensors"
        for damage, words in [
            (lambda: (index.parent / second).unlink(), [second, "No such file"]),
            (lambda: cut(index.parent / second, -1), [second, "cut short"]),
            (
                lambda: shutil.copy(index.parent / second.replace("2", "1"), index.parent / second),
                [second, "index puts"],
            ),
            (lambda: cut(index, 100), ["index.json:", "not valid JSON"]),
            (lambda: edit_json(index, weight_map=[second]), ["index.json", "weight_map"]),
            (lambda: edit_json(index, weight_map={EMBEDDING: f"../model/{second}"}), ["index.json:1", "same folder"]),
            (lambda: edit_json(index, weight_map={EMBEDDING: 2}), ["index.json:1", "same folder"]),
        ]:
            self.put(classic(), shards=3)
            damage()
            self.assert_refused(self.warm_start(), *words, "fetch or save the model again")

    def test_nvidias_layout(self):
        plain = classic(TWO_HEADS)
        tied = {"lm_head.decoder.weight": as_nvidia(plain, 2)["model.embeddings.word_embeddings.weight"]}
        for tensors, config in [
            (as_nvidia(plain, 2) | tied, {"padded_vocab_size": 64}),
            (as_nvidia(plain, 2, root="esm.", vocabulary=33), {"shards": 2}),
            (as_nvidia(plain, 2, interleaved=False), {"qkv_weight_interleaved": False}),
        ]:
            saved = self.round_trip(tensors, source=TWO_HEADS, model_type="nv_esm", **config)
            self.assertTrue(without(saved, "inv_freq") == without(plain, "inv_freq"))
            self.assertAlmostEqual(floats(saved[FREQUENCIES.format(0)])[1], 10000 ** (-2 / 24), places=6)
        stored = {"esm.encoder.rotary_embeddings.inv_freq": plain[FREQUENCIES.format(0)]}  # Transformer Engine's buffer
        self.assertTrue(self.round_trip(as_nvidia(plain, 2) | stored, source=TWO_HEADS, model_type="nv_esm") == plain)
        for key, value in {
            "encoder_activation": "swiglu",
            "fuse_qkv_params": False,
            "attn_mask_type": "causal",
        }.items():
            self.put(as_nvidia(plain, 2), TWO_HEADS, model_type="nv_esm", **{key: value})
            self.assert_refused(self.warm_start("--result-dir", "new"), "model/config.json", key)

    @slow
    def test_ranks_read_their_shares_from_the_middle_of_a_head(self):
        plain = classic(TWO_HEADS)
        self.put(as_nvidia(plain, 2), TWO_HEADS, model_type="nv_esm", shards=3)
        for stage in [0, 1]:
            self.train_on(5, f"r{stage}", "--init-from", "model", "--lr", 0, "--num-steps", 1, "--zero-stage", stage)
            saved = read_safetensors(self.dir / f"r{stage}/last/model.safetensors")
            self.assertTrue(without(saved, "inv_freq") == without(plain, "inv_freq"))

    def test_learned_positions(self):
        plain = classic(LEARNED)
        dtype, shape, table = plain[POSITIONS]
        unused = 2 * 32 * 4
        self.assertTrue(
            self.round_trip(plain, source=LEARNED)
            == plain | {POSITIONS: (dtype, shape, bytes(unused) + table[unused:])}
        )
        shutil.rmtree(self.dir / "results")
        self.put(plain, LEARNED, max_position_embeddings=100)
        self.assert_refused(self.warm_start(), POSITIONS, "shape [100, 32]")

    def test_a_rotary_models_unused_table_is_not_taken_for_learned_positions(self):
        table = {POSITIONS: ("F32", [1026, 64], bytes(4 * 1026 * 64))}
        self.put(classic() | table, position_embedding_type=None)
        self.assert_refused(self.warm_start(), "inv_freq has no place")

    def test_another_vocabulary_is_refused(self):
        self.round_trip(classic())
        tokens = (self.dir / "results/last/vocab.txt").read_text().split()
        (self.dir / "model/vocab.txt").write_bytes("\r\n".join(tokens).encode("utf-8-sig"))
        self.run_program(*self.warm_start("--result-dir", "windows"))
        for wrong, message in [(sorted(tokens), "token 0 is '-'"), (tokens[:-1], "token 32 is ''"), ([], "vocab.txt")]:
            (self.dir / "model/vocab.txt").write_text("\n".join(wrong))
            self.assert_refused(self.warm_start("--result-dir", "new"), "model/vocab.txt", message)

    def test_what_is_not_a_model_folder_gets_the_way_to_one(self):
        for file, given, advice in [
            (None, "facebook/esm2_t6_8M_UR50D", "hf download facebook/esm2_t6_8M_UR50D --local-dir"),
            ("run/run.json", "run", "best or last"),
            ("models--facebook--esm2/snapshots/0/config.json", "models--facebook--esm2", "inside its snapshots"),
            ("lora/adapter_config.json", "lora", "merge_and_unload"),
            ("esm2_t6_8M_UR50D.pt", "esm2_t6_8M_UR50D.pt", "from the Hugging Face Hub"),
            ("nemo/weights/.metadata", "nemo", "from the Hugging Face Hub"),
            ("m/model.safetensors", "m/model.safetensors", "not a file but the folder"),
        ]:
            if file:
                (self.dir / file).parent.mkdir(parents=True, exist_ok=True)
                (self.dir / file).touch()
            self.assert_refused(self.warm_start("--init-from", given), given, advice)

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
        changes |= {"token_dropout": 1, "rope_theta": 0, "hidden_dropout_prob": 1.0}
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
            (plain | {"esm.embeddings.layer_norm.bias": plain["lm_head.dense.bias"]}, "has no place"),
            (plain | {FREQUENCIES.format(1): ("F32", [32], bytes(128))}, "differs from the other layers"),
        ]:
            self.put(tensors)
            self.assert_refused(self.warm_start(), "model/model.safetensors", message)
        for length in [-1, 100, 3]:
            cut(weights, length)
            self.assert_refused(self.warm_start(), "model/model.safetensors: cut short")
        weights.rename(self.dir / "model/pytorch_model.bin")
        self.assert_refused(self.warm_start(), "pickled", "save_pretrained")
        (self.dir / "model/pytorch_model.bin").unlink()
        self.assert_refused(self.warm_start(), "neither model.safetensors nor")

    def test_our_own_checkpoints_are_verified(self):
        self.train("--num-steps", 1, "--result-dir", "first")
        shutil.copytree(self.dir / "first/last", self.dir / "model")
        (self.dir / "model/optimizer.safetensors").unlink()
        self.run_program(*self.warm_start("--result-dir", "second"))
        flip_byte(self.dir / "model/model.safetensors", -400)
        self.assert_refused(self.warm_start(), "model/model.safetensors: wrong checksum")
