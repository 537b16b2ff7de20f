"""prepro_uniref with members and a cluster map: the maps' forms, what stays out of training, and what is drawn."""

import gzip
import random
import re
import shutil
import sqlite3
import struct
from collections import Counter
from contextlib import closing

import test_prepro
from support import ROOT, VENV_PYTHON, build, need, random_proteins, slow

SEQUENCES = [sequence for _, sequence in random_proteins(3000)]
REPRESENTATIVES = [(f"UniRef50_{name}", sequence) for name, sequence in zip("ABC", SEQUENCES)]
MEMBERS = [(f"UniRef90_{name}", sequence) for name, sequence in zip(["b1", "a1", "b2", "a2", "a3"], SEQUENCES[1:])]
LISTS = {"UniRef50_A": ["UniRef90_a1", "UniRef90_a2", "UniRef90_a3"], "UniRef50_B": ["UniRef90_b1", "UniRef90_b2"]}
PAIRS = [(cluster, member) for cluster, members in LISTS.items() for member in members]


def as_map(pairs):
    return "".join(f"{cluster}\t{member}\n" for cluster, member in pairs)


def named(names, first=0):
    return list(zip(names.split(), SEQUENCES[first:]))


class Clusters(test_prepro.PreproTest):
    def clusters(self, split="train", part=0):
        """The ids, or with part=1 the sequences, grouped as the index has them."""
        records = [record[part] for record in self.dump("--split", split)]
        index = (self.dir / f"s/{split}.index").read_bytes()[24 + 12 * len(records) :]
        starts = struct.unpack(f"<{len(index) // 4}I", index)
        return sorted(sorted(records[start:end]) for start, end in zip(starts, starts[1:]))

    def unmatched(self):
        return {kind: (u["count"], u["examples"]) for kind, u in self.manifest()["summary"]["unmatched"].items()}

    def test_every_form_of_map_gives_the_same_clusters(self):
        def idmapping(cluster, member):
            return "\t".join(
                ["Q1", "X_Y", "", "a; b", "", "", "GO:1; GO:2", "UniRef100_Q1", member, cluster, *"x" * 12]
            )

        lists = [(cluster, ",".join(members)) for cluster, members in LISTS.items()]
        maps = {
            "MMseqs2": as_map(PAIRS),
            "gzip, in another order, twice": gzip.compress(as_map(PAIRS[::-1] * 2).encode()),
            "BioNeMo": as_map([("ur50_id", "ur90_id"), *lists]).rstrip(),
            "a header with spaces": as_map([("Cluster ID", "Cluster members"), *lists]),
            "idmapping": "".join(idmapping(*pair) + "\n" for pair in [("", ""), *PAIRS, *PAIRS]),
            "UTF-16 with a comment": ("# a, b\n\n" + as_map(PAIRS)).replace("\n", "\r\n").encode("utf-16"),
            "CSV": "".join(f'{cluster},"{members}"\n' for cluster, members in lists),
            "semicolons": as_map(PAIRS).replace("\t", ";"),
            "Python's lists": "".join(f'{cluster},"{members}"\n' for cluster, members in LISTS.items()),
        }
        for name, content in maps.items():
            with self.subTest(name):
                self.make("--valid-fraction", 0, fasta=REPRESENTATIVES, members=MEMBERS, clusters=content)
                self.assertEqual(self.clusters(), [["UniRef50_C"], *LISTS.values()])
                self.assertEqual((self.dropped(), self.unmatched()), ({"replaced_by_members": 2}, {}))

    def test_unmatched_ids_are_counted_with_examples(self):
        pairs = [*PAIRS, *(("UniRef50_C", f"gone{i}") for i in range(5)), ("UniRef50_Z", "orphan")]
        members = MEMBERS + named("orphan strayé", 10)
        said = self.make("--valid-fraction", 0, fasta=REPRESENTATIVES, members=members, clusters=as_map(pairs)).stdout
        self.assertEqual(self.clusters(), [["UniRef50_C"], *LISTS.values()])
        expected = {
            "members_without_cluster": (2, ["orphan", "stray??"]),
            "map_members_not_found": (5, ["gone0", "gone1", "gone2"]),
            "map_pairs_without_representative": (1, ["UniRef50_Z"]),
        }
        self.assertEqual(self.unmatched(), expected)
        self.assertIn("5 of the map's members are not in --members, such as 'gone0', ", said)
        self.assertIn("3 to train on, of which 1 have no member", said)
        said = self.make(fasta=REPRESENTATIVES, members=named("x"), clusters=as_map(PAIRS)).stderr
        self.assertIn("no member is left", said)

    def test_what_is_held_out_stays_out_of_training(self):
        fasta, valid = named("A B C D"), named("V W", 4)
        members = named("a v twice w b", 10)
        members += [("as_V", valid[0][1]), ("as_v", SEQUENCES[11]), ("as_D", fasta[3][1])]
        pairs = "A a,as_v,twice\nV v,twice,as_D\nB b,as_V\nC W,w\n"
        self.make(fasta=fasta, valid=valid, members=members, clusters=pairs)
        self.assertEqual((self.clusters(), self.clusters("valid")), ([["a"]], [["V"], ["W"]]))
        self.assertEqual(self.dropped(), {"held_out": 10, "replaced_by_members": 1})

    def test_a_cluster_that_is_withdrawn_on_the_maps_last_line_still_takes_its_members(self):
        for kept, withdrawn in ["AB", "BA"]:  # whichever the hash prefers
            pairs = f"A twice\nB twice\n{kept} own\n{withdrawn} V\n"
            self.make(fasta=named("A B"), valid=named("V", 2), members=named("twice own", 3), clusters=pairs)
            self.assertEqual(self.clusters(), [["own"]])

    def test_ids_match_as_mmseqs2_writes_them(self):
        """The right-hand sides are from the map of MMseqs2 14."""
        table = """sp|P1|A_H P1  tr|Q1|B Q1  gb|G1.1| G1.1  ref|NP_1.1| NP_1.1  pdb|1ABC|A 1ABC  bbs|77 77  lcl|L1 L1
            cl|C1|x C1  pir||S1 S1  prf||R1 R1  gnl|db|N1 N1  pat|US|55|3 55  gi|13|emb|CAA1.1|x CAA1.1  ucpA pA
            consensus_K1 K1  consensus_sp|P7|Z P7  uc30-1808-5|x 30-1808-5  emb|E1| emb|E1|  x;size=3 x;size=3"""
        ids = table.split()
        whole = ["gi|14", "gi|15", "sp||N8", "sp||N9"]  # it writes nothing for these, so another map may name them
        members, written = named(" ".join(ids[::2] + whole), 1), ids[1::2] + whole
        files = {"fasta": named("A"), "members": members, "clusters": as_map(("A", name) for name in written)}
        self.make(**files)
        self.assertEqual((self.clusters(), self.unmatched()), ([sorted(ids[::2] + whole)], {}))
        self.make(**files, exclude=as_map((name, "hit") for name in written[:-1]))
        self.assertEqual(self.clusters(), [["sp||N9"]])

    def test_duplicates_filters_and_exclusions_within_clusters(self):
        fasta = [*named("A B C"), ("as_A", SEQUENCES[0]), ("Long", "W" * 99)]
        members = [("a", SEQUENCES[0]), *named("a2 b c fits", 10), ("as_a2", SEQUENCES[10]), ("long", "Y" * 99)]
        pairs = "A a,long\nas_A a2,as_a2\nB b\nC c\nLong fits\n"
        self.make(
            "--valid-fraction", 0, "--max-length", 60, fasta=fasta, members=members, clusters=pairs, exclude="B\nc"
        )
        self.assertEqual(self.clusters(), [["C"], ["a", "a2"], ["fits"]])
        self.assertEqual(self.dropped(), {"too_long": 2, "excluded": 3, "duplicate": 2, "replaced_by_members": 1})

    def test_tangled_input_leaks_nothing_and_its_order_plays_no_part(self):
        for seed in range(8):
            rng, pool = random.Random(seed), SEQUENCES[:120]
            fasta = [(f"c{rng.randrange(90)}", rng.choice(pool)) for _ in range(40)]
            members = [(f"m{i}", rng.choice(pool)) for i in range(100)]
            pairs = [(rng.choice(fasta)[0], f"m{rng.randrange(110)}") for _ in range(120)]
            exclude = rng.sample(fasta + members, 3)
            flags, results = ["--valid-fraction", 0.15, "--test-fraction", 0.1, "--max-members", 2 + seed], []
            for _ in range(2):
                self.make(*flags, fasta=fasta, members=members, clusters=as_map(pairs), exclude=exclude)
                results.append([self.clusters(split, 1) for split in ["train", "valid", "test"]])
                for items in [fasta, members, pairs]:
                    rng.shuffle(items)
            self.assertEqual(results[0], results[1], seed)
            train, valid, test = ({s for cluster in split for s in cluster} for split in results[0])
            self.assertTrue(train and valid and test)
            self.assertFalse(train & valid or train & test or valid & test, seed)
            self.assertFalse((train | valid | test) & {s for _, s in exclude}, seed)
            held = {name for name, s in fasta if s in valid | test}
            self.assertFalse(train & {s for name, s in members if any((c, name) in pairs for c in held)}, seed)
            self.assertFalse(held & {name for name, _ in self.dump("--split", "train")}, seed)
            copies = Counter(s for name, s in self.dump() if name[0] == "m")
            self.assertEqual(max(copies.values()), 1)

    def test_max_members_is_a_uniform_sample(self):
        fasta = [(f"c{i}", s) for i, s in enumerate(SEQUENCES[:500])]
        members = [(f"{i // 6}.{i % 6}", s) for i, s in enumerate(SEQUENCES)]
        files = {"fasta": fasta, "members": members, "clusters": as_map((f"c{n[:-2]}", n) for n, _ in members)}
        samples = []
        for seed in [1, 2]:
            self.make("--valid-fraction", 0, "--max-members", 2, "--seed", seed, **files)
            samples.append(self.clusters())
            self.assertEqual(self.dropped(), {"over_max_members": 2000, "replaced_by_members": 500})
        chosen = Counter((a[-1], b[-1]) for sample in samples for a, b in sample)
        self.assertEqual(len(chosen), 15)
        self.assertLess(
            sum((n - 1000 / 15) ** 2 / (1000 / 15) for n in chosen.values()), 36.1
        )  # chi-squared, p = 0.001
        self.assertLess(sum(a == b for a, b in zip(*samples)), 60)

    def test_the_loader_visits_each_cluster_once_and_draws_its_members_evenly(self):
        sizes, epochs = {f"c{i}": i % 8 for i in range(30)}, 840
        names = [f"{cluster}.{i}" for cluster, size in sizes.items() for i in range(size)]
        random.Random(0).shuffle(names)
        pairs = as_map((name[:-2], name) for name in names)
        self.make(
            "--valid-fraction", 0.2, fasta=named(" ".join(sizes)), members=named(" ".join(names), 30), clusters=pairs
        )
        training = set(sizes) - {name for name, _ in self.dump("--split", "valid")}
        self.assertTrue(15 < len(training) < 30)
        printed = self.run_program(build("dev/tests/print_draws.c", "-O0 -DESM2_PLAIN"), "s", epochs).stdout
        draws = [line.split() for line in printed.splitlines()]
        visits = sorted((int(epoch), name.split(".")[0]) for epoch, name in draws)
        self.assertTrue(visits == [(epoch, cluster) for epoch in range(epochs) for cluster in sorted(training)])
        counts = Counter(name for _, name in draws)
        expected = {name: epochs / sizes[name[:-2]] for name in names if name[:-2] in training}
        self.assertEqual(set(counts), set(expected) | {cluster for cluster in training if sizes[cluster] == 0})
        freedom = len(expected) - sum(sizes[cluster] > 0 for cluster in training)
        chi_squared = sum((counts[name] - mean) ** 2 / mean for name, mean in expected.items())
        self.assertAlmostEqual(chi_squared, freedom, delta=3.5 * (2 * freedom) ** 0.5)

    def test_bad_maps(self):
        self.make(fasta=REPRESENTATIVES, members=MEMBERS, clusters=as_map(PAIRS))
        for content, message in [
            (b"", "the file is empty"),
            (b">a\nMK\n", "clusters:1: this looks like FASTA"),
            (b"PAR1", "Parquet"),
            (b"Q1\tUniProtKB-ID\tX_Y\n", "give idmapping_selected.tab"),
            (b"UniRef50_A\n", "no pair of ids"),
            (b"member\tcluster\na\tb\n", "clusters:1: 'member' is the first column"),
            (as_map(pair[::-1] for pair in PAIRS).encode(), "none of its clusters, such as 'UniRef90_a1'"),
            (as_map(PAIRS).encode() + b"UniRef5", "clusters:6: 'UniRef5' has no member"),
            (b"x\t" * 21 + b"\nx\tx\n", "clusters:2: no UniRef90 and UniRef50 ids"),
            (gzip.compress(as_map(PAIRS).encode())[:-4], "cut short"),
        ]:
            (self.dir / "clusters").write_bytes(content)
            flags = ["--fasta", "fasta", "--members", "members", "--clusters", "clusters", "--out", "s", "--overwrite"]
            self.assert_refused(self.command(*flags), message)

    def test_wrong_members_are_refused_before_the_long_reading(self):
        for name, text in {"fasta": ">a\nMK\n>late\n?\n", "members": "<html>", "clusters": "a\tb\n"}.items():
            (self.dir / name).write_text(text)
        command = self.command("--fasta", "fasta", "--members", "members", "--clusters", "clusters")
        self.assert_refused(command, "members:1: this looks like an HTML")

    @slow
    def test_the_manuals_recipes_for_bionemos_files(self):
        need(shutil.which("sqlite3"), "sqlite3")
        has_arrow = (
            VENV_PYTHON.exists() and not self.run_program(VENV_PYTHON, "-c", "import pyarrow", status=None).returncode
        )
        need(has_arrow, "pyarrow")
        for name, records in [("train.db", MEMBERS), ("validation.db", REPRESENTATIVES)]:
            with closing(sqlite3.connect(self.dir / name)) as db, db:
                db.execute("create table protein (id text primary key, sequence text)")
                db.executemany("insert into protein values (?, ?)", records)
        tables = {
            "train_clusters": {"ur50_id": list(LISTS), "ur90_id": list(LISTS.values())},
            "valid_clusters": {"ur50_id": ["UniRef50_A"]},
            **{f"train/{n}": {"sequence": [s], "ur50_id": ["x"], "ur90_id": [n]} for n, s in MEMBERS},
        }
        (self.dir / "train").mkdir()
        write = f"for n, t in {tables}.items(): pq.write_table(pa.table(t), n + '.parquet')"
        self.run_program(VENV_PYTHON, "-c", f"import pyarrow as pa, pyarrow.parquet as pq\n{write}")
        (self.dir / "prepro_uniref").symlink_to(ROOT / "prepro_uniref")
        results = []
        for recipe in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL):
            self.run_program("bash", "-eo", "pipefail", "-c", recipe.replace("python3", str(VENV_PYTHON)))
            shutil.rmtree(self.dir / "s", ignore_errors=True)
            (self.dir / "data/shards").rename(self.dir / "s")
            results.append((self.clusters(), sorted(self.dump())))
        self.assertEqual(results[0], (list(LISTS.values()), sorted(MEMBERS + REPRESENTATIVES[:1])))
        self.assertEqual(results[1][1], sorted(MEMBERS))
