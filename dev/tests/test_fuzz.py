"""Each fuzz target, briefly and then for longer. The slow tests also plant faults, which the targets must find."""

import sys

from support import ROOT, ProgramTest, can_build, copy_project, need, slow

TARGETS = sorted(path.stem for path in (ROOT / "dev/fuzz").glob("*.c"))

# None of these crashes: only what a target knows about right answers can find them.
FAULTS = {
    "cluster_map": ("host/cluster_map.h", "m->within_line = !ends_line(c);", "m->within_line = false;"),
    "fasta": ("host/fasta.h", "end - at >= 16 &&", "end - at >= 15 &&"),
    "json": ("host/json.h", """*s == '"' || *s == '\\\\' ?""", """*s == '"' ?"""),
    "safetensors": ("host/safetensors.h", "if (t->start != at)", "if (t->start > at)"),
    "shards": ("host/shards.h", "r->tokens[i] < vocabulary", "r->tokens[i] < 2 * vocabulary"),
    "table": ("host/input.h", "in->after_return = c == '\\r';", "in->after_return = c == '\\r' && in->at < in->end;"),
}


class Fuzz(ProgramTest):
    def setUp(self):
        super().setUp()
        need(can_build("clang", "-fsanitize=fuzzer-no-link,address,undefined"), "clang with libFuzzer")

    def assert_clean(self, *flags):
        lines = self.run_program(sys.executable, ROOT / "dev/fuzz/fuzz.py", *flags).stdout.splitlines()
        self.assertEqual(sorted(line.split(": clean after ")[0] for line in lines), TARGETS)

    def test_each_reader_briefly(self):
        self.assert_clean("--runs", 1500)

    @slow
    def test_each_reader_for_twenty_seconds(self):
        self.assert_clean("--seconds", 20)

    @slow
    def test_planted_faults_are_found(self):
        copy_project(self.dir)
        for target in TARGETS:
            name, right, wrong = FAULTS[target]
            source = (ROOT / name).read_text()
            self.assertEqual(source.count(right), 1, f"{name} has changed; plant another fault")
            (self.dir / name).write_text(source.replace(right, wrong))
            report = self.run_program(sys.executable, "dev/fuzz/fuzz.py", target, "--runs", 500_000, status=1).stderr
            self.assertRegex(report, f"(?s)not true: .*{target}: FAILED; to see it again")
            (self.dir / name).write_text(source)
