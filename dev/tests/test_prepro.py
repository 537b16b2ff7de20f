"""prepro_uniref, under sanitizers: what it reads, how it splits, and what it leaves behind."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import pty
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

from support import (
    ROOT,
    ProgramTest,
    TrainingTest,
    as_fasta,
    cut,
    edit_json,
    flip_byte,
    need,
    random_proteins,
    sanitized,
    slow,
    snapshot,
)

CLEAN = [("a", "MKTAYIAKQR" * 13), ("sp|P1|B", "MKTAY"), ("c", "XBZUO")]
TEXT = as_fasta(CLEAN)


class PreproTest(ProgramTest):
    def command(self, *flags):
        return [sanitized("prepro_uniref.c"), *flags]

    def prepro(self, content, *flags):
        (self.dir / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        return self.run_program(*self.command("--fasta", "in", "--out", "s", "--overwrite", *flags))

    def make(self, *flags, **files):
        """Each keyword is a flag and its file's content: text, bytes or records."""
        for name, content in files.items():
            content = as_fasta(content) if isinstance(content, list) else content
            (self.dir / name).write_bytes(content.encode() if isinstance(content, str) else content)
        words = [word for name in files for word in (f"--{name}", name)]
        result = self.run_program(*self.command(*words, "--out", "s", "--overwrite", *flags))
        summary = self.manifest()["summary"]
        self.assertEqual(summary["read"], summary["kept"] + sum(summary["dropped"].values()))
        return result

    def dropped(self):
        return {reason: count for reason, count in self.manifest()["summary"]["dropped"].items() if count}

    def dump(self, *flags):
        lines = self.run_program(*self.command("--dump", "s", *flags)).stdout.splitlines()
        return [(header[1:], sequence) for header, sequence in zip(lines[::2], lines[1::2])]

    def read(self, content):
        self.prepro(content, "--valid-fraction", 0)
        return self.dump()

    def manifest(self):
        return json.loads((self.dir / "s/manifest.json").read_text())


class Reading(PreproTest):
    def test_the_same_proteins_however_they_were_saved(self):
        wrapped = "".join(
            f">{n} a > note é\n" + "".join(f"{s[i : i + 7]}\n" for i in range(0, len(s), 7)) for n, s in CLEAN
        )
        variants = {
            "wrapped": wrapped,
            "blank lines": TEXT.replace("\n", "\n\n \n"),
            "no final newline": TEXT.rstrip(),
            "CRLF": wrapped.replace("\n", "\r\n"),
            "CR": wrapped.replace("\n", "\r"),
            "UTF-8 marks": "".join("\ufeff" + as_fasta([record]) for record in CLEAN),
            "UTF-16": ("\ufeff" + wrapped).encode("utf-16-le"),
            "big-endian UTF-16": ("\ufeff" + wrapped).encode("utf-16-be"),
            "lower case and numbers": as_fasta((n, f"  1 {s[:3].lower()}\t{s[3:]}\u00a060") for n, s in CLEAN),
            "comments": "A title\n;x\n" + TEXT.replace("\n", "\n;MK\n#MK\n!MK\n"),
            "space before the id": TEXT.replace(">", "> "),
            "final stop": as_fasta((n, s + "*") for n, s in CLEAN),
            "a title like a table's header": "Table 1, sequences\n" + TEXT.replace("\n", " kinase, part\n", 1),
            "a table with pasted headers": "name\tsequence\n>" + "".join(f"{n}\t{s}\n" for n, s in CLEAN),
            "gaps": as_fasta((n, f"--{s[:2]}.-{s[2:]}.") for n, s in CLEAN),
            "gzip": gzip.compress(TEXT.encode()),
            "gzip members": gzip.compress(TEXT[:50].encode()) + gzip.compress(TEXT[50:].encode()) + bytes(9),
        }
        for name, content in variants.items():
            with self.subTest(name):
                self.assertEqual(self.read(content), CLEAN)

    def test_tokens_are_esm2s(self):
        self.prepro(">a\nMKTAY\n")
        self.assertEqual((self.dir / "s/tokens-00000.bin").read_bytes()[-6:], bytes([20, 15, 11, 5, 19]) + b"a")

    def test_odd_records_survive_or_are_counted(self):
        records = self.read(">\nMK\n>none\n>x\n*\n>x\nMJ*K*\n>é🧬\nAC-\n>last\n")
        self.assertEqual(records, [("", "MK"), ("x", "MXXK"), ("é🧬", "AC")])
        summary = self.manifest()["summary"]
        self.assertEqual([summary[key] for key in ["read", "kept", "read_as_x", "gaps_removed"]], [6, 3, 2, 1])
        self.assertEqual(summary["dropped"], {"empty": 3})

    def test_random_files_round_trip(self):
        for seed in range(6):
            rng = random.Random(seed)
            records = random_proteins(rng.randint(1, 200), seed, longest=rng.choice([20, 3000, 9000]))
            width, newline = rng.choice([1, 60, 10**6]), rng.choice(["\n", "\r\n"])
            lines = [
                line for n, s in records for line in [f">{n}", *(s[i : i + width] for i in range(0, len(s), width))]
            ]
            content = newline.join(lines).encode(rng.choice(["utf-8", "utf-16"]))
            self.assertEqual(self.read(gzip.compress(content, 1) if seed % 2 else content), records)

    def test_several_files_and_standard_input(self):
        (self.dir / "one").write_text(as_fasta(CLEAN[:1]).rstrip())
        command = self.command("--fasta", "one", "-", "--out=s", "--valid-fraction=0")
        self.run_program(*command, input=as_fasta(CLEAN[1:]))
        self.assertEqual(self.dump(), CLEAN)

    def test_the_longest_protein_and_id_are_kept_whole(self):
        records = [("i" * 4000, "W" * 1_000_000)]
        self.assertTrue(self.read(as_fasta(records)) == records)

    def test_dna_gets_a_warning(self):
        self.assertIn("DNA or RNA", self.prepro(">a\nACGTACGTNNACGU\n").stderr)
        self.assertEqual(self.prepro(TEXT).stderr, "")

    @slow
    def test_a_set_past_4_gib_reads_back(self):
        def record(i):  # each is different, or it would be dropped as a duplicate
            return f">{i}\n{'ACDEFGHIKL' * 99_000}{'W' * i}\n"

        with subprocess.Popen(
            [ROOT / "prepro_uniref", "--fasta", "-", "--out", "s", "--valid-fraction", "0"],
            cwd=self.dir,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            text=True,
        ) as writer:
            for i in range(4400):
                writer.stdin.write(record(i))
        self.assertGreater(sum(self.manifest()["token_file_bytes"]), 2**32)
        command = [ROOT / "prepro_uniref", "--dump", "s"]
        with subprocess.Popen(command, cwd=self.dir, stdout=subprocess.PIPE, text=True) as reader:
            for i in range(4400):
                self.assertTrue(next(reader.stdout) + next(reader.stdout) == record(i), i)
        self.assertEqual(reader.returncode, 0)


class Tables(PreproTest):
    def table(self, content, *flags):
        self.make("--valid-fraction", 0, *flags, csv=content)
        return self.dump()

    def test_the_same_proteins_however_they_were_saved(self):
        def rows(line):
            return "".join(line.format(n=n, s=s, i=i) for i, (n, s) in enumerate(CLEAN))

        plain = "id,sequence\n" + rows("{n},{s}\n")
        variants = {
            "BioNeMo's": "record_id,record_name,sequence_length,sequence\n" + rows("{i},{n},5,{s}\n"),
            "id and text": "id,text\n" + rows("{n},{s}\n"),
            "a mark and CRLF": "\ufeff" + plain.replace("\n", "\r\n"),
            "CR": plain.replace("\n", "\r").rstrip(),
            "Excel's Unicode text": ("Entry\tSequence\r\n" + rows("{n}\t{s}\r\n")).encode("utf-16"),
            "quotes": '"note","id","sequences"\n' + rows('"a ""b"", c\n>d","{n}", "{s}"\n'),
            "wrapped in its cell": "id,sequence\n" + "".join(f'{n},"{s[:3]}\r\n{s[3:].lower()}*"\n' for n, s in CLEAN),
            "decimal commas": "sep=;\nMass, kDa;Protein ID;AA-Seq\n" + rows("1,5;{n};{s}\n"),
            "a title and empty rows": "Table 1, my proteins,\n,,\n\n" + plain.replace("\n", ",\n\n,,\n"),
            "the column's name as a title": "Sequences,\n" + plain,
            "blanks": " id , sequence\u00a0\n" + rows(" {n} note , {s}\u00a0\n"),
            "pasted headers": "name,seq\n" + rows(">{n},{s}\n"),
            "joined with cat": rows("\ufeffid,sequence\n{n},{s}\n"),
            "gzip": gzip.compress(plain.encode()),
        }
        for name, content in variants.items():
            with self.subTest(name):
                self.assertEqual(self.table(content), CLEAN)
        self.assertEqual(self.read(plain), CLEAN)
        self.assertEqual(self.table("id,text,VH\n" + rows("{n},a,{s}\n"), "--sequence-column", "VH"), CLEAN)

    def test_na_is_a_peptide_and_rows_without_ids_are_numbered(self):
        self.assertEqual(self.table("sequence,mass\nNA,1\n,2\nNan,3\n"), [("1", "NA"), ("3", "NAN")])
        self.assertEqual(self.dropped(), {"empty": 1})

    def test_random_tables_round_trip(self):
        for seed in range(6):
            rng, text = random.Random(seed), io.StringIO()
            records = random_proteins(rng.randint(1, 300), seed, longest=rng.choice([20, 3000]))
            writer = csv.writer(
                text, delimiter=",\t;"[seed % 3], quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
            )
            writer.writerow(["a", "sequence", "b", "id"])
            for name, sequence in records:
                a, b = ("".join(rng.choices(',;\t"\n é|x', k=rng.randrange(5))) for _ in range(2))
                writer.writerow([a, sequence, b, name])
            self.assertEqual(self.table(text.getvalue().encode(rng.choice(["utf-8", "utf-16"]))), records)

    def test_ranges_of_files(self):
        for i, (name, sequence) in enumerate(CLEAN, 8):
            (self.dir / f"x{i:03}.csv").write_text(f"id,text\n{name},{sequence}\n")
        for names in ["x[008..010]", "x_OP_008..010_CL_", "x(008..010).csv", "x<008..009> x010", "x00{8..9} x010.csv"]:
            self.make("--valid-fraction", 0, "--csv", *names.split())
            self.assertEqual(self.dump(), CLEAN)
        self.make("--csv", "x008", "--valid", "x[009..010]")
        self.assertEqual(self.dump("--split", "valid"), CLEAN[1:])
        self.assert_refused(self.command("--csv", "x[008..011]"), "x011: No such file", "--csv")
        self.assert_refused(self.command("--csv", "x[9..8]"), "backwards")

    def test_bad_tables(self):
        for content, message in [
            ("Title\nid;Peptide\na;MK\n", "in:2: no column is named 'sequence'; found 'id', 'Peptide'"),
            ("id,sequence\na,MK\nb, kinase,MW\n", "in:3: 3 fields, but the header has 2"),
            ('id,sequence\n"a,MK\nb,MW\n', "in:2: a quote opens here"),
            ('id,sequence\n"a,MK\n"b",MW\n', "in:2: a quote opens here"),
            ("id,sequence\r\n\r\na,#N/A\r\n", "in:3: '#' in the sequence of 'a'"),
            ("id,sequence\n", "no record has a sequence"),
            ("PK\3\4", "Office"),
        ]:
            (self.dir / "in").write_text(content)
            for flag in ["--csv", "--fasta"]:
                self.assert_refused(self.command(flag, "in"), message)


class Summary(PreproTest):
    def test_each_record_counts_once(self):
        records = [(n, "W" * n) for n in range(12)] + [("copy", "w-wwww*")]
        said = self.make("--min-length", 3, "--max-length", 9, fasta=records, exclude="4\nnobody\nnobody\n").stdout
        self.assertEqual(sorted(int(name) for name, _ in self.dump()), [3, 5, 6, 7, 8, 9])
        self.assertEqual(self.dropped(), {"empty": 1, "too_short": 2, "too_long": 2, "excluded": 1, "duplicate": 1})
        summary = self.manifest()["summary"]
        lengths = [summary[key] for key in ["residues", "shortest", "median_length", "mean_length", "longest"]]
        self.assertEqual(lengths, [38, 3, 6, 6.3, 9])
        self.assertEqual(summary["unmatched"], {"exclusions_not_found": {"count": 1, "examples": ["nobody"]}})
        for line in ["read     13 ", "dropped  1 exact dup", "kept     6 proteins of 3 to 9", "median 6", "'nobody'"]:
            self.assertIn(line, said)
        self.assertEqual(self.manifest()["token_file_bytes"], [24 + 6 * 13 + 38])

    @slow
    def test_the_names_of_many_files_do_not_outgrow_the_manifest(self):
        for i in range(5000):
            (self.dir / f"x{i}").write_text(TEXT)
        self.run_program(ROOT / "prepro_uniref", "--fasta", "./" * 1900 + "x[0..4999]", "--out", "s")
        self.assertEqual(sorted(self.dump()), sorted(CLEAN))
        *listed, rest = self.manifest()["summary"]["fasta"]
        self.assertEqual(rest, f"and {5000 - len(listed)} more")

    def test_a_terminal_gets_a_progress_line(self):
        ours, theirs = pty.openpty()
        command = self.command("--fasta", "-", "--out", "s")
        with subprocess.Popen(
            command, cwd=self.dir, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs
        ) as job:
            while job.poll() is None and not (self.dir / "s/.partial").exists():
                time.sleep(0.01)
            time.sleep(0.3)
            job.communicate(TEXT.encode())
        self.assertRegex(os.read(ours, 4096).decode(), r"3 records  \d+ kB/s  0 kB read.*\r")
        os.close(ours)
        os.close(theirs)


class Splitting(PreproTest):
    def splits(self, records, *flags):
        self.prepro(as_fasta(records), *flags)
        return [{sequence for _, sequence in self.dump("--split", name)} for name in ["train", "valid", "test"]]

    def test_the_split_follows_the_seed_and_not_the_order(self):
        records, flags = random_proteins(3000), ["--valid-fraction", 0.1, "--test-fraction", 0.2]
        splits = self.splits(records, *flags)
        for split, share in zip(splits, [0.7, 0.1, 0.2]):
            self.assertAlmostEqual(len(split) / 3000, share, delta=0.025)
        self.assertEqual(sum(map(len, splits)), 3000)
        self.assertEqual(self.splits(records[::-1] + [("copy", s) for _, s in records], *flags), splits)
        self.assertEqual(self.splits(records, "--valid-fraction", 0.1)[1], splits[1])
        self.assertLess(len(self.splits(records, *flags, "--seed", 1)[1] & splits[1]), 60)

    def test_a_small_input_still_fills_its_splits(self):
        self.assertEqual([len(split) for split in self.splits(CLEAN, "--test-fraction", 0.001)], [1, 1, 1])
        self.assertEqual([len(split) for split in self.splits(CLEAN[:1])], [1, 0, 0])
        self.assertEqual([len(split) for split in self.splits(CLEAN[:2], "--test-fraction", 0.001)], [1, 1, 0])

    def test_the_split_is_that_of_earlier_releases(self):
        self.prepro(as_fasta(random_proteins(100)), "--valid-fraction", 0.1, "--test-fraction", 0.1)
        self.assertEqual(self.manifest()["fingerprint"], "3bdd20c99e84df58")

    def test_the_first_of_equal_sequences_stays_across_batches_and_files(self):
        long = [(f"w{i}", "W" * 900_000 + "A" * i) for i in range(11)]
        records = long[:6] + random_proteins(2000) + long[6:]
        self.make("--valid-fraction", 0, fasta=records + records[::9], csv="id,seq\nx," + records[7][1].lower())
        self.assertTrue(self.dump() == records)
        self.assertEqual(self.dropped(), {"duplicate": len(records[::9]) + 1})

    def test_the_users_own_sets_win(self):
        p = random_proteins(200)
        self.make(fasta=p, valid=p[:10] + p[:1], test=p[8:12], exclude=p[5:15])
        self.assertEqual([self.dump("--split", name) for name in ["train", "valid", "test"]], [p[15:], p[:8], p[8:12]])
        self.assertEqual(self.dropped(), {"duplicate": 1, "held_out": 7, "excluded": 10})
        self.make("--test-fraction", 0.9, fasta=p, valid=p[:10])
        self.assertEqual(self.dump("--split", "valid"), p[:10])
        self.assertEqual(sorted(self.dump()), sorted(p))

    def test_exclusions_take_their_copies_and_leave_the_split(self):
        p = [("sp|P1|A_HUMAN", "MKW"), *random_proteins(100)]
        self.make("--valid-fraction", 0.2, fasta=p)
        train, valid = self.dump("--split", "train"), self.dump("--split", "valid")
        self.assertIn(p[0], train)
        (a, first), (b, second) = train[1:3]
        for exclude in [
            f"\ufeff# hits\r\nP1\tp9\t0.9\r\n\r\n {a}\r\n{b},x",
            gzip.compress(f">P1\n>other\n{first}\n>{b} changed\nMM\n".encode()),
            f'"sequence"\nMKW\n{first}\n{second}\n',
        ]:
            self.make("--valid-fraction", 0.2, fasta=[("copy", second), *p], exclude=exclude)
            self.assertEqual(self.dump(), train[3:] + valid)
            self.assertEqual((self.dropped(), self.manifest()["summary"]["unmatched"]), ({"excluded": 4}, {}))
        self.make(fasta=p, exclude="")
        self.assertEqual(self.dropped(), {})
        self.assertIn("give them as --valid", self.make("--valid-fraction", 0.2, fasta=p, exclude=valid).stderr)


class Refusals(PreproTest):
    def test_bad_input_leaves_earlier_shards_alone(self):
        self.prepro(TEXT)
        zipped = gzip.compress(as_fasta(random_proteins(500)).encode())
        cases = [
            (b"", "in: the file is empty"),
            (b"MKTAY\n", "no line starts with '>'"),
            (b">a\n>b\n", "no record has a sequence"),
            (b"@read\nACGT\n+\n>III\n", "in:1: this looks like FASTQ"),
            (b"<!DOCTYPE html>\n>\nA", "HTML"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (bz2.compress(b">a\nMK\n"), "bunzip2"),
            (lzma.compress(b">a\nMK\n"), "unxz"),
            (b"\x28\xb5\x2f\xfd....", "zstd -d"),
            (gzip.compress(b"a.fa".ljust(257, b"\0") + b"ustar\n>a\nMK\n"), "tar xf"),
            (b"PAR1....", "Parquet"),
            (b"SQLite format 3\0", "SQLite"),
            (b">a\r\nMK\r\nMK>b\r\nMK\r\n", "in:3: '>' inside a sequence"),
            (b">a\nMK\n\nM?K\n", "in:4: '?' in the sequence of 'a'"),
            (b">a\nMK\0\0", "in:2: byte 0x00"),
            (b">a\nMK\n>b kin" + bytes(512) + b"TAY\nWW\n", "in:3: byte 0x00"),
            (">a\nMK\n".encode("utf-16-le"), "save the file as UTF-8"),
            (b">a\n" + b"M" * 1_000_001, "over 1,000,000 residues"),
            (b">" + b"i" * 4001 + b"\nMK\n", "in:1: the id is over 4000 bytes"),
            (zipped[:-3], "cut short"),
            (zipped[:-6] + b"xx" + zipped[-4:], "damaged"),
            (zipped + b"x" + zipped[1:], "damaged"),
        ]
        for content, message in cases:
            (self.dir / "in").write_bytes(content)
            for out in ["s", "new"]:
                with self.subTest(message):
                    self.assert_refused(self.command("--fasta", "in", "--out", out, "--overwrite"), message)

    def test_bad_usage(self):
        self.prepro(TEXT)
        self.assert_refused(self.command("--fasta", "in", "--out", "s"), "--overwrite")
        self.assert_refused(self.command("--fasta", "in", "gone"), "gone: No such file")
        self.assert_refused(self.command("--fasta", "s", "--out", "t"), "s: Is a directory")
        self.assert_refused(self.command("--fasta", "in", "--out", "in/s"), "cannot write in")
        self.assert_refused(self.command("--fasta", "in", "--out", "t", "--min-length", 999), "3 were dropped below")
        self.assert_refused(self.command("--fasta", "in", "--out", "t", "--valid", "in"), "nothing is left to train")
        for flags, message in [
            ([], "give --fasta"),
            (["--fasta", "in", "--members", "in"], "go together"),
            (["--fasta", "in", "--max-members", "2"], "only with --members"),
            (["--fasta", "in", "--valid", "in", "--valid-fraction", "0.1"], "not both"),
            (["--fasta", "in", "--min-length", "9", "--max-length", "8"], "swap them"),
            (["--fasta", "-", "--exclude", "-"], "only once"),
            (["in"], "'in' does not follow a flag"),
            (["--fast", "in"], "did you mean --fasta?"),
            (["--fasta"], "needs a value"),
            (["--fasta", "in", "--valid-fraction", "10"], "from 0 to 1"),
            (["--fasta", "in", "--valid-fraction", "0.5", "--test-fraction", "0.5"], "nothing to train on"),
            (["--fasta", "in", "--split", "train"], "only with --dump"),
            (["--dump", "s", "--out", "x"], "does not go with --dump"),
            (["--dump", "s", "--split", "val"], "train|valid|test"),
        ]:
            self.assert_refused(self.command(*flags), message, status=2)

    def test_a_full_disk_leaves_earlier_shards_alone(self):
        self.prepro(TEXT)
        (self.dir / "in").write_text(as_fasta(random_proteins(2000)))
        self.assert_refused(
            self.command("--fasta", "in", "--out", "s", "--overwrite"),
            "make room",
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        )

    def test_a_killed_run_leaves_nothing_usable_and_blocks_nothing(self):
        with subprocess.Popen(self.command("--fasta", "-", "--out", "s"), cwd=self.dir, stdin=subprocess.PIPE) as first:
            while first.poll() is None and not (self.dir / "s/.partial/tokens-00000.bin").exists():
                time.sleep(0.01)
            self.assert_refused(self.command("--fasta", "-", "--out", "s"), "another job", input=TEXT)
            first.kill()
        self.assert_refused(self.command("--dump", "s"), "no shards here")
        self.assertEqual(self.read(TEXT), CLEAN)

    def test_an_interrupted_run_leaves_earlier_shards_and_no_litter(self):
        self.prepro(TEXT)
        before = snapshot(self.dir)
        for number, out in [(signal.SIGTERM, "s"), (signal.SIGINT, "s"), (signal.SIGHUP, "new")]:
            with subprocess.Popen(
                self.command("--fasta", "-", "--out", out, "--overwrite"),
                cwd=self.dir,
                stdin=subprocess.PIPE,
                preexec_fn=lambda n=number: signal.signal(n, signal.SIG_DFL),
            ) as job:
                job.stdin.write((TEXT * 2000).encode())  # more than a pipe holds, so the reading has begun
                job.send_signal(number)
                self.assertEqual(job.wait(60), -number)
                job.stdin.raw.close()
            self.assertTrue(snapshot(self.dir) == before)

    def test_a_set_that_was_killed_while_it_moved_in_is_read_and_then_tidied(self):
        self.prepro(as_fasta(random_proteins(20)))
        (self.dir / "s").rename(self.dir / "old")
        self.prepro(TEXT)
        (self.dir / "s/.partial").mkdir()
        for name in ["manifest.json", "valid.index", "test.index"]:
            (self.dir / "s" / name).rename(self.dir / "s/.partial" / name)
        shutil.copy(self.dir / "old/valid.index", self.dir / "s")
        self.assertEqual(sorted(self.dump()), sorted(CLEAN))
        said = self.run_program(*self.command("--fasta", "in", "--out", "s"), status=1).stderr
        self.assertIn("already holds shards", said)
        self.assertEqual(sorted(os.listdir(self.dir / "s")), sorted(os.listdir(self.dir / "old")))
        self.assertEqual(sorted(self.dump()), sorted(CLEAN))

    @slow
    def test_a_kill_or_a_failure_at_any_call_leaves_the_old_set_or_the_new(self):
        need(shutil.which("strace"), "strace")
        sets = [sorted(CLEAN), sorted(random_proteins(20))]
        (self.dir / "new").write_text(as_fasta(sets[1] * 2))
        (self.dir / "bad").write_text(">a\nM?\n")
        program, found = [ROOT / "prepro_uniref", "--out", "s", "--overwrite", "--fasta"], set()
        calls = ["write", "fsync", "?unlink,?unlinkat", "?rename,?renameat,?renameat2"]
        for call, fault in itertools.product(calls, ["signal=KILL", "error=ENOSPC"]):
            for nth in range(1, 100):
                self.prepro(TEXT)
                strace = ["strace", "-o", "trace", "-e", f"inject={call}:{fault}:when={nth}"]
                status = self.run_program(*strace, *program, "new", status=None).returncode
                left = sets.index(sorted(self.dump()))
                self.assertTrue(status or left == 1)
                self.run_program(*program, "bad", status=1)
                self.assertEqual((sorted(self.dump()), len(os.listdir(self.dir / "s"))), (sets[left], 5))
                found.add((fault, status != 0, left))
                if status == 0 and "INJECTED" not in (self.dir / "trace").read_text():
                    break
        self.assertEqual(len({outcome for outcome in found if outcome[1]}), 4)

    def test_another_programs_manifest_is_never_replaced(self):
        (self.dir / "in").write_text(TEXT)
        (self.dir / "manifest.json").write_text('{"name": "my app"}')
        self.assert_refused(self.command("--fasta", "in", "--out", ".", "--overwrite"), "not that of shards")

    def test_endless_input_is_refused_in_bounded_memory(self):
        (self.dir / "in").write_text(TEXT)
        clusters = ["--fasta", "in", "--members", "in", "--clusters"]
        for flags, start, filler, message in [
            (["--fasta"], ">a\n", "MK\n", "over 1,000,000 residues"),
            (["--fasta"], ">", "i", "the id is over 4000 bytes"),
            (["--fasta"], ">a ", "x", "this line is over 64 MiB"),
            (["--fasta"], "", "MK\n", "no line starts with '>'"),
            (["--fasta"], "", "\0", "byte 0x00"),
            (["--csv"], "id,sequence\na,", "M", "this row is over 4 MiB"),
            (["--csv"], 'id,sequence\n"a,', "MK\n", "close its quote"),
            (["--csv"], "id,sequence\na,MK", ",", "over 16384 columns"),
            (["--csv"], "id,sequence\n", "a," + "M" * 1_000_001 + "\n", "over 1,000,000 residues"),
            (["--csv"], "id,sequence\n", "i" * 4001 + ",M\n", "the id is over 4000 bytes"),
            (clusters, "a\t", "m", "an id is over 4000 bytes"),
            (clusters, "a\tb\nc ", "m", "this line is over 64 MiB"),
            (clusters, "\t" * 21 + "\n", "m", "this line is over 64 MiB"),
            (["--fasta", "in", "--exclude"], "", "m", "this is no id"),
        ]:
            with self.subTest(message, flags=flags):
                job = subprocess.Popen(
                    [ROOT / "prepro_uniref", *flags, "-", "--out", "s"],
                    cwd=self.dir,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20)),
                )
                with job, self.assertRaises(BrokenPipeError, msg="it read 100 MB"):
                    job.stdin.write(start.encode())
                    try:
                        for _ in range(100):
                            job.stdin.write(filler.encode() * (2**20 // len(filler)))
                    finally:
                        job.stdin.close()
                        self.assertIn(message, job.stderr.read().decode())
                self.assertEqual((job.returncode, os.listdir(self.dir)), (1, ["in"]))

    def test_any_damaged_byte_is_noticed(self):
        self.prepro(as_fasta([("a", "MKTAY"), ("b", "WW")]))
        for name in ["tokens-00000.bin", "train.index"]:
            path = self.dir / "s" / name
            for at in range(path.stat().st_size):
                flip_byte(path, at)
                self.assert_refused(self.command("--dump", "s"), name)
                flip_byte(path, at)

    def test_missing_cut_foreign_and_newer_files_are_named(self):
        self.prepro(">other\n" + TEXT[3:].replace("MKTAY", "MKTAW"))
        (self.dir / "s").rename(self.dir / "other")
        for name in ["manifest.json", "tokens-00000.bin", "train.index", "valid.index", "test.index"]:
            path = self.dir / "s" / name
            for damage in [
                path.unlink,
                lambda p=path: cut(p, -2),
                lambda p=path: shutil.copy(self.dir / "other" / p.name, p),
            ]:
                self.prepro(TEXT)
                damage()
                self.assert_refused(self.command("--dump", "s"), name.split(".json")[0], "prepro_uniref")
        edit_json(self.dir / "other/manifest.json", version=2)
        self.assert_refused(self.command("--dump", "other"), "version 2", "update")


class Containers(TrainingTest):
    def test_the_first_process_ends_at_a_signal_though_the_kernel_shields_it(self):
        alone = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
        need(shutil.which("unshare") and not self.run_program(*alone, "true", status=None).returncode, "namespaces")
        self.train("--num-steps", 1)
        for program in [[ROOT / "prepro_uniref"], [ROOT / "infer_esm2", "embed", "--model", "results/last"]]:
            command = [*alone, *program, "--fasta", "-", "--out", "out.npy"]
            with subprocess.Popen(command, cwd=self.dir, stdin=subprocess.PIPE, bufsize=0) as job:
                try:
                    job.stdin.write(f">a {'x' * 10**6}".encode())  # once this is taken, the program has started
                    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()), signal.SIGTERM)
                    self.assertEqual(job.wait(20), 128 + signal.SIGTERM)
                finally:
                    job.kill()
            self.assertEqual(list(self.dir.glob("out*")), [])
