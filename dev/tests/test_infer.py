"""How infer_esm2 treats its input and its output. test_infer_answers.py has the numbers."""

import gzip
import math
import os
import random
import re
import resource
import shutil
import signal
import statistics
import struct
import subprocess
import time

from infer_support import MODEL, REFERENCES, WIDTH, InferTest, read_npy, read_table, summary_of
from model_folders import classic, write_folder
from support import (
    AMINO_ACIDS,
    ROOT,
    as_fasta,
    flip_byte,
    random_proteins,
    read_safetensors,
    sanitized,
    slow,
    write_safetensors,
)

WILD_TYPE = "ADKLAMQWERTYIPSHGFCNV"


class Embedding(InferTest):
    def test_one_result_for_each_record_in_order(self):
        records = [("a", "MKTAY"), ("none", ""), ("a", "GG"), ("", "MKTAY"), ("stop", "*"), ("long", "ACDEFGHIK" * 200)]
        vectors, ids = self.embed(records)
        self.assertEqual(
            [list(row.values()) for row in ids],
            [[name, str(len(s.strip("*"))), str(i)] for i, (name, s) in enumerate(records)],
        )
        self.assertEqual([sum(map(math.isnan, row)) for row in vectors], [0, WIDTH, 0, 0, WIDTH, 0])
        self.assertEqual(vectors[0], vectors[3])
        self.assertIn("records with no sequence: 2; their vectors are NaN", self.log)
        self.assertIn("over 1,022 residues, read through overlapping windows: 1", self.log)

        residues, ids = self.embed(records, "--pooling", "residue")
        self.assertEqual([int(row["offset"]) for row in ids], [0, 5, 5, 7, 12, 12])
        self.assertEqual(len(residues), 12 + 1800)
        for mean, column in zip(vectors[5], zip(*residues[12:])):
            self.assertAlmostEqual(mean, statistics.fmean(column), delta=1e-5)

    def test_a_vector_depends_on_neither_neighbours_nor_batches(self):
        records = [*random_proteins(60, longest=100), *[("tiny", "M")] * 50]
        vectors, _ = self.embed(records, "--max-seq-length", 40)
        backwards, _ = self.embed(records[::-1], "--max-seq-length", 40, "--micro-batch-tokens", 40)
        for a, b in zip(vectors, backwards[::-1]):
            self.assertLess(math.dist(a, b), 1e-5)

    def test_windows_give_every_residue_once_and_in_its_place(self):
        """At layer 0 a vector tells the letter, and nothing else."""
        rng = random.Random(1)
        records = [(n, "".join(rng.choices(AMINO_ACIDS, k=n))) for n in range(1, 70)]
        alphabet, _ = self.embed([("all", AMINO_ACIDS)], "--pooling", "residue", "--layer", 0)
        expected = [alphabet[AMINO_ACIDS.index(letter)] for _, sequence in records for letter in sequence]
        for window in [4, 5, 9, 16, 33]:
            flags = ["--pooling", "residue", "--layer", -3, "--max-seq-length", window]
            self.assertTrue(self.embed(records, *flags)[0] == expected, window)

    def test_a_model_that_was_trained_on_longer_proteins_reads_them_whole(self):
        records = [("long", "ACDEFGHIK" * 130)]
        write_folder(self.dir / "long", MODEL, classic(MODEL), max_position_embeddings=1202)
        self.assertEqual(self.embed(records, "--max-seq-length", 1200), self.embed(records, "--model", "long"))
        self.assertNotIn("windows", self.log)

    def test_a_file_in_any_form_gives_the_same_and_repairs_are_announced(self):
        clean = self.embed(">a\nMKTAYX\n>b\nGHIK\n")
        self.assertEqual(self.embed(gzip.compress("id;Sequence\r\na;MKTAYX\r\nb;ghik\r\n".encode("utf-16"))), clean)
        self.assertEqual(self.embed("id,seq,heavy\na,W,MKTAYX\nb,W,GHIK\n", "--sequence-column", "heavy"), clean)
        self.assertEqual(self.embed(">a\nMK--taYJ*\n>b\nGH.IK"), clean)
        self.assertRegex(self.log, r"gaps .* removed: 3;.*\n.*read as 'X': 1")
        self.infer("embed", "--fasta", "-", "--out", "piped.npy", input=">a\nMKTAYX\n>b\nGHIK\n")
        self.assertEqual(read_npy(self.dir / "piped.npy"), clean[0])
        self.embed(">gene\nATGGCCAAGTTA\n")
        self.assertIn("DNA or RNA", self.log)

    def test_an_id_cannot_become_a_formula(self):
        dangerous = ["=1+1", "+cmd|calc", "-2+3", "@SUM(A1)", '=HYPERLINK("x","y")', "-e1"]
        harmless = ["sp|P1|A-B", "-1.5e-3", "-", 'a"b', "a,=b", "a;=b", "é"]
        records = [(name, "MK") for name in dangerous + harmless]
        expected = [f"'{name}" for name in dangerous] + harmless
        self.assertEqual([row["id"] for row in self.embed(records)[1]], expected)
        self.assertIn("apostrophe before 6 of its cells", self.log)
        self.assertIn('"a;=b"', (self.dir / "out.ids.csv").read_text())
        for command, rows in [(["score"], 38), (["eval", "--pseudo-perplexity"], 1)]:
            self.infer(*command[:1], "--fasta", "in.fa", "--out", "out.tsv", *command[1:])
            self.assertEqual([row["id"] for row in read_table(self.dir / "out.tsv", "\t")[::rows]], expected)

    def test_a_model_without_a_head_embeds_and_does_no_more(self):
        shutil.copytree(MODEL, self.dir / "bare")
        tensors = read_safetensors(MODEL / "model.safetensors")
        write_safetensors(self.dir / "bare/model.safetensors", {n: t for n, t in tensors.items() if "lm_head" not in n})
        self.assertEqual(self.embed(">a\nMKT\n", "--model", "bare"), self.embed(">a\nMKT\n"))
        self.assert_refused(self.command("eval", "--fasta", "in.fa", model="bare"), "no language-model head")

    def peak_kilobytes(self, count, *flags):
        """The shell's own pages would count for a child of ours, so the program is asked while it waits for more."""
        command = self.command(*flags, "--fasta", "-", "--max-seq-length", 64)
        with subprocess.Popen(command_line(command), cwd=self.dir, stdin=subprocess.PIPE, **SILENT) as process:
            process.stdin.write(as_fasta([("x" * 100, AMINO_ACIDS)] * count).encode())
            process.stdin.flush()
            with open(f"/proc/{process.pid}/status") as status:
                peak = int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])
        self.assertEqual(process.returncode, 0)
        return peak

    def test_memory_does_not_grow_with_the_input(self):
        flags = ["embed", "--layer", 0, "--out", "out.npy"]
        self.assertLess(self.peak_kilobytes(60_000, *flags), self.peak_kilobytes(4_000, *flags) + 1000)


def command_line(words):
    return [str(word) for word in words]


SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Evaluating(InferTest):
    def test_it_reports_the_trainers_validation_loss(self):
        self.write("in.fa", random_proteins(64))
        self.run_program(ROOT / "prepro_uniref", "--fasta", "in.fa", "--valid-fraction", 0.3)
        self.run_program(ROOT / "train_esm2", "--recipe", "tiny", "--num-steps", 3, "--global-batch-size", 4)
        logged = re.findall(r'"val_loss": ([\d.]+)', (self.dir / "results/metrics.jsonl").read_text())[-1]
        summary = summary_of(self.infer("eval", "--data", "data/shards", model="results/last"))
        self.assertAlmostEqual(float(summary["loss"]), float(logged), delta=1e-5)
        other = summary_of(self.infer("eval", "--data", "data/shards", "--seed", 1, model="results/last"))
        self.assertNotEqual(other["loss"], summary["loss"])
        train = summary_of(self.infer("eval", "--data", "data/shards", "--split", "train"))
        self.assertEqual(int(train["proteins"]) + int(summary["proteins"]), 64)
        self.assert_refused(self.command("eval", "--data", "data/shards", "--split", "test"), "test split is empty")
        flip_byte(self.dir / "results/last/model.safetensors", -8)
        self.assert_refused(self.command("eval", "--fasta", "in.fa", model="results/last"), "copy it again")

        self.write(
            "valid.fa", self.run_program(ROOT / "prepro_uniref", "--dump", "data/shards", "--split", "valid").stdout
        )
        for flags, out in [(["--data", "data/shards"], "a.csv"), (["--fasta", "valid.fa"], "b.csv")]:
            self.infer("eval", *flags, "--pseudo-perplexity", "--out", out)
        self.assertEqual(read_table(self.dir / "a.csv"), read_table(self.dir / "b.csv"))

    def test_pseudo_perplexity_has_a_row_for_each_record_and_a_mean_over_residues(self):
        self.write("in.fa", [("a", "MKT"), ("none", ""), ("b", WILD_TYPE)])
        summary = summary_of(self.infer("eval", "--fasta", "in.fa", "--pseudo-perplexity", "--out", "out.csv"))
        a, none, b = read_table(self.dir / "out.csv")
        self.assertEqual(list(none.values()), ["none", "0", "", "", ""])
        self.assertAlmostEqual(math.log(float(a["pseudo_perplexity"])), -float(a["log_likelihood"]) / 3, delta=1e-5)
        self.assertAlmostEqual(
            float(summary["loss"]), -(float(a["log_likelihood"]) + float(b["log_likelihood"])) / 24, delta=1e-5
        )
        self.assertEqual([summary["proteins"], summary["targets"]], ["3", "24"])

    def test_nothing_masked_is_no_perplexity(self):
        result = self.infer("eval", "--fasta", self.write("in.fa", ">a\nM\n"), "--seed", 1, status=1)
        self.assertEqual(result.stdout, "")
        self.assertIn("no residue was masked", result.stderr)


class Scoring(InferTest):
    """Under the sanitizers."""

    def setUp(self):
        super().setUp()
        self.write("wild.fa", [("wild", WILD_TYPE)])

    def program(self):
        return [sanitized("infer_esm2.cu")]

    def scoring(self, table, *flags):
        self.write("in.csv", table)
        return self.command("score", "--fasta", "wild.fa", "--mutants", "in.csv", "--out", "out.csv", *flags)

    def rows(self, table, *flags):
        self.result = self.run_program(*self.scoring(table, *flags))
        return read_table(self.dir / "out.csv")

    def scores(self, mutants, *flags):
        return [float(row["score"]) for row in self.rows("\n".join(["mutant", *mutants]), *flags)]

    def test_no_change_is_zero_and_two_changes_add_up(self):
        for marginals in ["masked", "wild-type"]:
            mutants = ["A5A", "WT", "A1P", "D2N", "A1P:D2N", "d2n; a1p", "A1P"]
            same, wild, first, second, both, loosely, again = self.scores(mutants, "--marginals", marginals)
            self.assertEqual([same, wild, again, loosely], [0, 0, first, both])
            self.assertGreater(min(abs(first), abs(second)), 0.01)
            self.assertAlmostEqual(both, first + second, delta=2e-6)

    def test_numbering_from_a_precursor_or_a_tag(self):
        expected = self.scores(["A1P", "V21G"])
        self.assertEqual(self.scores(["A24P", "V44G"], "--first-position", 24), expected)
        self.assertEqual(self.scores(["A-2P", "V18G"], "--first-position", -2), expected)

    def test_a_wrong_letter_names_the_row_and_suggests_the_offset(self):
        shifted = [f"{letter}{i}G" for i, letter in enumerate(WILD_TYPE, 5)]
        for mutants, words in [
            (shifted, ["in.csv:3: 'D6G'", "has M at 6", "--first-position 5, so give that"]),
            (["A24P", "D25N", "K26R"], ["in.csv:2: 'A24P'", "goes from 1 to 21", "--first-position 24, so give"]),
            (["A24P"], ["--first-position 20, among others"]),
            (["W9A", *shifted], ["in.csv:2:", "most rows fit --first-position 5"]),
            (["A1P", "D2N", "K3R:W4A"], ["in.csv:4: 'K3R:W4A'", "has L at 4", "correct this one"]),
            (["W1A", "W2A", "W3A", "W4A"], ["no --first-position fits"]),
            (["A0G", "A1G"], ["in.csv:2:", "goes from 1 to 21"]),
        ]:
            with self.subTest(words[-1]):
                self.assert_refused(self.scoring("\n".join(["mutant", *mutants])), *words)

    def test_what_is_not_a_substitution_is_refused_by_row(self):
        for mutant in [
            "A1*",
            "A1del",
            "A1",
            "1P",
            "AP",
            "p.Ala1Pro",
            "A1PD2N",
            "A1J",
            "A1P:A1G",
            "",
            "A" + "9" * 30 + "P",
        ]:
            with self.subTest(mutant):
                self.assert_refused(self.scoring(f"mutant,n\nD2N,1\n{mutant},2\n"), f"in.csv:3: '{mutant}'")

    def test_a_change_to_a_letter_that_may_mean_a_stop_is_announced(self):
        self.scores(["A1P", "D2W"])
        self.assertNotIn("warning", self.result.stderr)
        self.scores(["A1X", "D2N", "K3Z:L4B"])
        self.assertIn("to X, B, Z, U or O: 2;", self.result.stderr)

    def test_other_columns_are_kept(self):
        table = ',Mutant,note,x,x2\n0,A1P,"a, ""b""\nc",-0.5,+\n1,D2N,=A1\n'
        first, second = (list(row.items()) for row in self.rows(table))
        self.assertEqual(first[:5], [("", "0"), ("Mutant", "A1P"), ("note", 'a, "b"\nc'), ("x", "-0.5"), ("x2", "+")])
        self.assertEqual([value for _, value in second[:5]], ["1", "D2N", "'=A1", "", ""])
        self.assertEqual([float(first[5][1]), float(second[5][1])], self.scores(["A1P", "D2N"]))
        self.assert_refused(self.scoring("mutant,score\nA1P,7\n"), "'score' already", "--score-column")
        self.assertEqual(
            self.rows("mutant,score\nA1A,7\n", "--score-column", "esm")[0],
            {"mutant": "A1A", "score": "7", "esm": "0.000000"},
        )

    def test_a_full_scan_agrees_with_a_table_and_a_pipe(self):
        self.infer("score", "--fasta", "wild.fa", "--first-position", 3, "--out", "scan.csv")
        scan = read_table(self.dir / "scan.csv")
        names = [f"{old}{i}{new}" for i, old in enumerate(WILD_TYPE, 3) for new in sorted(AMINO_ACIDS) if new != old]
        self.assertEqual([row["mutant"] for row in scan], names)
        table = "\n".join(["id,mutant", *(f"wild,{name}" for name in names)])
        self.assertEqual(self.rows(table, "--first-position", 3), scan)
        piped = ["--mutants", "-", "--first-position", 3, "--out", "piped.csv"]
        self.infer("score", "--fasta", "wild.fa", *piped, input=table)
        self.assertEqual(read_table(self.dir / "piped.csv"), scan)

    def test_spearman_shares_tied_ranks_and_passes_over_missing_values(self):
        rng = random.Random(0)
        mutants = [f"{WILD_TYPE[i]}{i + 1}{rng.choice('AGW')}" for i in rng.choices(range(21), k=60)]
        measured = [str(rng.randint(-4, 4) / 2) for _ in mutants[4:]] + ["", "NA", "nan", "#N/A"]
        lines = ["Fitness of a protein", "mutant;2500"] + [
            f"{m};{x.replace('.', ',')}" for m, x in zip(mutants, measured)
        ]
        rows = self.rows("\r\n".join(lines), "--spearman", 2500)[:-4]
        x, y = ranks([float(row["score"]) for row in rows]), ranks([float(x) for x in measured[:-4]])
        expected = sum(a * b for a, b in zip(x, y)) / math.hypot(*x) / math.hypot(*y)
        summary = summary_of(self.result)
        self.assertEqual([summary["mutants"], summary["measured"]], ["60", "56"])
        self.assertAlmostEqual(float(summary["spearman"]), expected, delta=1e-6)

        self.rows("mutant,x\nA1P,1\nD2N,1\n", "--spearman", "x")
        self.assertEqual(summary_of(self.result)["spearman"], "nan")
        self.assert_refused(self.scoring("mutant,x\nA1P,1\n", "--spearman", "y"), "'y'", "found 'mutant', 'x'")
        self.assert_refused(self.scoring("mutant,x\nA1P,high\n", "--spearman", "x"), "in.csv:2: 'high'")

    def test_it_needs_mutants_and_one_wild_type(self):
        self.assert_refused(self.scoring("variant,x\nA1P,1\n"), "no column is named 'mutant'", "'variant', 'x'")
        self.assert_refused(self.scoring("mutant,x\n"), "in.csv: no row below the header")
        self.write("wild.fa", [("a", WILD_TYPE), ("b", WILD_TYPE)])
        self.assert_refused(self.scoring("mutant\nA1P\n"), "wild.fa:3: a second protein")

    @slow
    def test_damaged_tables_are_scored_or_refused(self):
        rng = random.Random(0)
        for _ in range(300):
            table = bytearray(b'n,mutant,x\n1,A1P:D2N,0.5\n2,"K3R",-1e-3\n3,WT,NA\n4,V21W,7\n')
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(len(table))
                table[at : at + rng.randint(0, 2)] = bytes(rng.choices(b'AD19-:;,"\n\0\xff =', k=rng.randint(0, 3)))
            result = self.run_program(*self.scoring(bytes(table), "--spearman", "x"), status=None)
            self.assertIn(result.returncode, [0, 1], (table, result.stderr))


def ranks(values):
    """Less their mean."""
    return [sum((x > y) - (x < y) for y in values) / 2 for x in values]


class Outputs(InferTest):
    def setUp(self):
        super().setUp()
        self.write("in.fa", random_proteins(50))
        self.embedding = self.command("embed", "--fasta", "in.fa", "--out", "out.npy")
        self.piped = self.command("embed", "--fasta", "-", "--out", "out.npy")

    def results(self):
        return {path.name: path.read_bytes() for path in self.dir.glob("out*")}

    def start_and_leave_waiting(self):
        process = subprocess.Popen(command_line(self.piped), cwd=self.dir, stdin=subprocess.PIPE, **SILENT)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        process.stdin.write(as_fasta(random_proteins(3000)).encode())
        process.stdin.flush()
        partial, deadline = self.dir / "out.npy.partial", time.monotonic() + 60
        while not (partial.exists() and partial.stat().st_size > 1000):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        return process

    def test_an_interrupted_run_leaves_the_earlier_result_and_nothing_that_looks_whole(self):
        self.run_program(*self.embedding)
        earlier = self.results()
        process = self.start_and_leave_waiting()
        self.assertIn("another job", self.run_program(*self.embedding, status=1).stderr)
        self.assertTrue((self.dir / "out.npy.partial").exists())
        process.terminate()
        self.assertEqual(process.wait(), -signal.SIGTERM)
        self.assertEqual(self.results(), earlier)

        process = self.start_and_leave_waiting()
        process.kill()
        process.wait()
        left = self.results()
        self.assertEqual(left.pop("out.npy.partial")[:6], bytes(6))
        self.assertEqual({name: data for name, data in left.items() if not name.endswith(".partial")}, earlier)
        self.run_program(*self.embedding)
        self.assertEqual(self.results(), earlier)

    def test_a_full_disk_or_a_bad_last_record_costs_no_earlier_result(self):
        self.run_program(*self.embedding)
        earlier = self.results()
        full = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))  # noqa: E731
        for command in [self.embedding, self.command("score", "--fasta", "in.fa", "--out", "out.ids.csv")]:
            self.assertIn("make room", self.run_program(*command, status=1, preexec_fn=full).stderr)
            self.assertEqual(self.results(), earlier)
        bad = as_fasta(random_proteins(200)) + ">bad\nMK?T\n"
        self.assertIn("input:402", self.run_program(*self.piped, input=bad, status=1).stderr)
        self.assertEqual(self.results(), earlier)
        self.write("in.fa", bad)
        self.assert_refused(self.embedding, "in.fa:402")
        self.write("in.fa", ">a\n>b\n")
        self.assert_refused(self.embedding, "no record has a sequence")
        for empty in [">a\n", "sequence\n"]:
            result = self.run_program(*self.piped, input=empty, status=1)
            self.assertIn("no record has a sequence", result.stderr)

    def test_links_and_pipes_are_not_replaced(self):
        scoring = self.command("score", "--fasta", self.write("a.fa", ">a\nMK\n"), "--out")
        (self.dir / "link.csv").symlink_to(self.write("real.csv", "old"))
        self.run_program(*scoring, "link.csv")
        self.assertTrue((self.dir / "link.csv").is_symlink())
        os.mkfifo(self.dir / "pipe")
        with open(os.open(self.dir / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
            self.run_program(*scoring, "pipe")
            self.assertEqual(pipe.read(), (self.dir / "real.csv").read_text())
        self.assertTrue((self.dir / "pipe").is_fifo())

    def test_no_input_is_written_over(self):
        shutil.copytree(MODEL, self.dir / "model")
        self.run_program(ROOT / "prepro_uniref", "--fasta", "in.fa", "--out", "shards", "--valid-fraction", 0.1)
        self.write("in.ids.csv", "sequence\nMKT\n")
        self.write("old.csv.partial", ">a\nMK\n")
        for words in [
            "embed --fasta in.ids.csv --out in.npy",
            "score --fasta in.fa --mutants in.ids.csv --out ./in.ids.csv",
            "score --fasta - --out in.fa",
            "score --fasta old.csv.partial --out old.csv",
            "score --fasta in.fa --out model/config.json",
            "score --fasta in.fa --out model/model.safetensors",
            "eval --data shards --pseudo-perplexity --out shards/manifest.json",
        ]:
            with self.subTest(words), open(self.dir / "in.fa") as stdin:
                self.assert_refused(self.command(*words.split(), model="model"), "is an input", status=2, stdin=stdin)
        for _ in range(2):
            self.infer("score", "--fasta", "in.ids.csv", "--out", "model/scan.csv", model="model")

    def test_a_table_does_not_share_standard_output_with_the_summary(self):
        scoring = self.command("score", "--fasta", self.write("a.fa", ">a\nMK\n"), "--out")
        self.assert_refused([*scoring, "/dev/stdout"], "gets the summary", status=2)
        with open(self.dir / self.write("all.csv", "earlier rows\n"), "a") as stdout:
            self.assert_refused([*scoring, "/dev/stdout"], "gets the summary", status=2, stdout=stdout)
        self.run_program(*scoring, os.devnull, stdout=subprocess.DEVNULL)

    def test_a_model_that_overflows_gives_no_result(self):
        tensors = classic(MODEL)
        tensors["esm.encoder.emb_layer_norm_after.weight"] = ("F32", [WIDTH], struct.pack("f", 3e38) * WIDTH)
        write_folder(self.dir / "huge", MODEL, tensors)
        self.write("a.fa", [("wild", WILD_TYPE)])
        self.write("a.csv", "mutant\nA1P\n")
        for words in ["eval", "embed --out out.npy", "score --out out.csv", "score --mutants a.csv --out out.csv"]:
            with self.subTest(words):
                result = self.infer(*words.split(), "--fasta", "a.fa", model="huge", status=1)
                self.assertIn("for 'wild' are not finite", result.stderr)
                self.assertEqual((result.stdout, self.results()), ("", {}))

    def test_bad_usage(self):
        for words, message in [
            ("embed --fasta in.fa --out out.csv", "give --out FILE.npy"),
            ("embed --fasta in.fa --fasta other.fa --out a.npy", "--fasta takes one file"),
            ("score --fasta in.fa --mutants a.csv b.csv --out c.csv", "--mutants takes one file"),
            ("score --fasta in.fa --out a.csv --score-column mutant", "another --score-column"),
            ("eval --data shards --sequence-column heavy", "--sequence-column goes only with --fasta"),
            ("embed --fasta in.fa --out a.npy --layer 3", "from 0 to 2"),
            ("embed --fasta in.fa --out a.npy --mutants x", "--mutants goes only with score"),
            ("embed --fasta in.fa --out a.npy --micro-batch-tokens 100", "a window of 1024 tokens"),
            (f"eval --fasta in.fa --max-seq-length 201 --model {REFERENCES / 'esm1nv'}", "only 200 positions"),
            ("embed --out a.npy", "--fasta FILE"),
            ("eval", "either --data DIR or --fasta FILE"),
            ("eval --fasta in.fa --pseudo-perplexity", "give --out"),
            ("eval --fasta in.fa --out a.csv", "remove --out"),
            ("score --fasta in.fa", "give --out FILE.csv"),
            ("score --fasta in.fa --out a.csv --spearman x", "--mutants"),
            ("score --data-path in.csv", "BioNeMo's; give --fasta"),
            ("predict", "'predict' is no command"),
        ]:
            with self.subTest(words):
                self.assert_refused(self.command(*words.split()), message, status=2)
        self.assert_refused([*self.embedding, "--out", "absent/out.npy"], "cannot write absent/out.npy")
        self.assert_refused([*self.embedding, "--model", "absent"], "absent: no config.json")

    def test_the_manual_lists_every_flag(self):
        flags = set(re.findall(r"^  (--[a-z-]+)", self.run_program(*self.program(), "--help").stdout, re.MULTILINE))
        self.assertGreater(len(flags), 10)
        self.assertEqual(flags - set(re.findall(r"--[a-z-]+", (ROOT / "docs/using.md").read_text())), set())
