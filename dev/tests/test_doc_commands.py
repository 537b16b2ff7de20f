"""The commands that the manual shows: each is run, or listed here with the reason why it cannot be.

A command is a line of an indented block, or of a fenced one that names a shell or no language; a block of Python is
one too. Fence anything else as `text`.
"""

import functools
import gzip
import json
import re
import shlex
import shutil
import subprocess
import textwrap
from collections import namedtuple

from support import ROOT, VENV_PYTHON, ProgramTest, as_fasta, copy_project, need, random_proteins, slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = ["prepro_uniref", "train_esm2", "infer_esm2", "test_esm2"]
JOB_FILES = {"dev/slurm/train.sbatch": "train_esm2", "dev/slurm/preprocess.sbatch": "prepro_uniref"}

# What is not run. The first pattern that a command has gives the reason.
NOT_RUN = {
    r"^(sbatch|srun|\w+=\$\(sbatch)| sbatch |\bslurm-check\b|results/check\b": "needs Slurm, or a job's results",
    r"_esm2cu\b|\bgpu[-_]check\b": "needs a GPU",
    r"\b(curl|hf download|wandb|docker|enroot|(apt|pip) install|git clone)\b": "needs the network",
    r"download_uniref\.sh|install-tools\.sh|--model facebook/": "needs the network",
    r"\bmake bench\b|dev/bench/": "is a benchmark",
    r"\bmake (test|test-full|fuzz|lint)( |$)|dev/tests/run\.py|dev/fuzz/": "is the test suite",
    r"--committed\b": "replaces the suite's own references",
    r"^tensorboard ": "serves until it is stopped",
}
BLOCK_RUN_ELSEWHERE = "pyarrow"  # test_prepro_clusters.py runs those of data.md, and looks at their shards

# What may be run. None of these reaches the network, so add nothing that does.
RUN = re.compile(
    rf"(\./)?({'|'.join(PROGRAMS)})|\./walk|make|cc|nvcc|mkdir|mpirun|mmseqs|\$?PYTHON(=\S+)?|python3|\S*/bin/python"
    r"|dev/(plot\.py|convergence/check\.py|gpusim/run)"
)
SHORT_RUN = "--num-steps 2 --global-batch-size 4 --max-val-proteins 8"
WHOLE_RUN = "dev/convergence/demo.json"  # whose losses the next command judges

# ----------------------------------------------------------------------------------------------------------------------
# Reading the pages

Command = namedtuple("Command", "text is_python block")
BLOCK = re.compile(r"(?m)^```(\w*).*\n((?:.*\n)*?)```|(?<=\n\n)((?: {4}.*\n)+)")


def is_whole(text):
    """Not ended by a backslash, nor in the middle of a loop or a here-document."""
    return not text.endswith("\\\n") and not subprocess.run(["bash", "-n", "-c", text], capture_output=True).stderr


@functools.cache
def commands_of(page):
    found = []
    for language, fenced, indented in BLOCK.findall(page.read_text()):
        block, text = fenced or textwrap.dedent(indented), ""
        if language == "python":
            found.append(Command(block, True, block))
        elif language in ("", "sh", "bash") and not block.startswith("{"):  # which is JSON
            for line in block.splitlines(keepends=True):
                text += re.sub(r"(^|\s+)# .*", "", line)
                if is_whole(text):
                    found += [Command(re.sub(r"\\\n\s*", "", text).strip(), False, block)] * bool(text.strip())
                    text = ""
            assert not text, f"{page.name}: bash cannot read this; if it is no command, fence it as text:\n{text}"
    return found


def parts_of(text):
    """The words of each simple command, without those of a here-document."""
    text = re.sub(r"(?s)<<'?(\w+)'?([^\n]*)\n.*\n\1$", r"\2", text)
    return [shlex.split(part) for part in re.split(r"&&|\|\|?|;|\n|\$\(|\)", text) if part.strip()]


def reason_not_to_run(command):
    if command.is_python:
        return None
    if BLOCK_RUN_ELSEWHERE in command.block:
        return "has a test of its own"
    return next((reason for pattern, reason in NOT_RUN.items() if re.search(pattern, command.text)), None)


def may_run(command):
    return command.is_python or all(RUN.fullmatch(words[0]) for words in parts_of(command.text))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


def our_calls(words):
    """Each program or script of ours among the words, with the words up to the next."""
    calls = []
    for word in words:
        name = JOB_FILES.get(word, word).removeprefix("./").replace("_esm2cu", "_esm2")
        if name in PROGRAMS or re.fullmatch(r"dev/\S+(\.py|\.sh|/run)", name):
            calls.append((name, []))
        elif calls:
            calls[-1][1].append(word)
    return calls


@functools.cache
def flags_of(name):
    """A script may need PyTorch even for --help, so its flags are looked for in its text."""
    if name not in PROGRAMS:
        return {"--help"} | flags_in((ROOT / name).read_text())
    return {"--help"} | flags_in(subprocess.run([ROOT / name, "--help"], capture_output=True, text=True).stdout)


class Shown(ProgramTest):
    def shell_commands(self):
        return [(page, command) for page in PAGES for command in commands_of(page) if not command.is_python]

    def test_each_command_is_run_or_has_a_reason(self):
        self.assertGreater(len(self.shell_commands()), 50, "the pages' blocks are not being found")
        for page, command in self.shell_commands():
            advice = "add it to RUN or NOT_RUN in this test, or fence it as text"
            self.assertTrue(reason_not_to_run(command) or may_run(command), f"{page.name}: {command.text}\n{advice}")

    def test_flags_scripts_and_targets_exist(self):
        """Also in the commands that stand within a sentence or a table."""
        shown = [(page, words) for page, command in self.shell_commands() for words in parts_of(command.text)]
        for page in PAGES:
            spans = re.findall(r"`([^`]*)`", BLOCK.sub("", page.read_text()))
            shown += [(page, span.split()) for span in spans if " " in span.strip()]
        makefile = (ROOT / "Makefile").read_text()
        targets = " ".join(re.findall(r"(?m)^(?:\.PHONY:|(?:GPU_)?PROGRAMS :=)(.*)", makefile)).split()
        for page, words in shown:
            place = f"{page.name}: {' '.join(words)}"
            if words[0] == "make":
                for word in filter(re.compile(r"[a-z][\w-]*").fullmatch, words[1:]):
                    self.assertIn(word, targets, place)
            for name, arguments in our_calls(words):
                self.assertEqual(flags_in(" ".join(arguments)) - flags_of(name), set(), place)

    def test_the_trainer_takes_the_values_of_what_is_not_run(self):
        (self.dir / "dev").symlink_to(ROOT / "dev")
        parts = [words for _, c in self.shell_commands() if reason_not_to_run(c) for words in parts_of(c.text)]
        found = [call for words in parts if words[0] != "make" for call in our_calls(words)]
        calls = [arguments for name, arguments in found if name == "train_esm2"]
        self.assertGreater(len(calls), 5)
        for arguments in calls:
            without_files = re.sub(r"--(resume|init)-from \S+", "", " ".join(arguments)).split()
            self.run_program(ROOT / "train_esm2", *without_files, "--print-config")

    def test_bionemos_flags_become_flags_that_exist(self):
        for section in (ROOT / "docs/bionemo.md").read_text().split("\n## ")[1:]:
            program = "infer_esm2" if section.startswith("infer_esm2") else "train_esm2"
            for header, rows in re.findall(r"(?m)^\| (Flag|BioNeMo) \|.*\n((?:\|.*\n)+)", section):
                for row in rows.splitlines():
                    ours = row if header == "Flag" else row.split("|")[2]
                    self.assertEqual(flags_in(ours) - flags_of(program), set(), row)

    def test_bionemos_command_becomes_the_same_run(self):
        page = ROOT / "docs/bionemo.md"
        theirs = dict(re.findall(r"--([\w-]+)=(\S+)", re.search(r"(?s)```text\n(.*?)```", page.read_text())[1]))
        [(_, arguments)] = our_calls(parts_of(commands_of(page)[0].text)[0])
        ours = json.loads(self.run_program(ROOT / "train_esm2", *arguments, "--print-config").stdout)
        shared = [flag for flag in theirs if flag.replace("-", "_") in ours]
        self.assertEqual(len(shared), 7)
        self.assertEqual([ours[flag.replace("-", "_")] for flag in shared], [int(theirs[flag]) for flag in shared])
        gpus = int(theirs["num-nodes"]) * int(theirs["num-gpus"])
        self.assertEqual(ours["global_batch_size"], gpus * int(theirs["micro-batch-size"]))


# ----------------------------------------------------------------------------------------------------------------------
# Running them

PROTEINS = random_proteins(200)
MEMBERS = [(f"m{name}", sequence + "G") for name, sequence in PROTEINS]
WILD_TYPE = [("wild_type", "HPETLVKVKDAEDQLGARVG")]
CUDA_PROGRAM = """
__global__ void fill(int* x) { x[threadIdx.x] = 1; }
int main() { int* x; cudaMalloc(&x, 128); fill<<<1, 32>>>(x); return cudaDeviceSynchronize(); }
"""


def as_table(records):
    return "record_name,sequence\n" + "".join(f"{name},{sequence}\n" for name, sequence in records)


# The reader's own files, by the names that the pages give them. Any other --fasta with no folder gets PROTEINS.
OWN_FILES = {
    "wild_type.fasta": as_fasta(WILD_TYPE),
    "blat.fasta": as_fasta(WILD_TYPE),
    "blat.csv": "mutant,2500\nH24C,0.1\nP25A,-1\nE26D,0.4\nT27W,-2\n",
    "all.fasta": as_fasta(PROTEINS + MEMBERS),
    "designs.fasta": as_fasta(PROTEINS[:3]),
    "sequences.csv": "sequences\n" + "".join(f"{sequence}\n" for _, sequence in PROTEINS),
    "DB.fasta.gz": as_fasta(MEMBERS),
    "program.cu": CUDA_PROGRAM,
    **{
        f"{folder}/x{i:03}.csv": as_table(random_proteins(2, seed=f"{folder}{i}"))
        for folder in ["train", "val", "test"]
        for i in range(50)
    },
}
UNIREF = {
    "uniref50": ("uniref50.fasta.gz", as_fasta(PROTEINS)),
    "uniref90": ("uniref90.fasta.gz", as_fasta(MEMBERS)),
    "idmapping": (
        "idmapping_selected.tab.gz",
        "".join("\t".join([*"x" * 8, f"m{name}", name, *"x" * 12]) + "\n" for name, _ in PROTEINS),
    ),
}


class Run(ProgramTest):
    """A page's commands in order, in a copy of the project. Each page gets its test at the end of this file."""

    def write(self, name, text):
        (self.dir / name).parent.mkdir(exist_ok=True)
        (self.dir / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())

    def start_as_a_reader(self, page):
        """The README builds for itself. The other pages take the programs, some shards and a model for granted."""
        copy_project(self.dir)
        for name, text in OWN_FILES.items():
            self.write(name, text)
        if page.name == "README.md":
            self.fetch_model("esm2_8m")  # as its link to using.md says
            return
        for program in PROGRAMS:
            shutil.copy(ROOT / program, self.dir)
        fractions = ["--valid-fraction", 0.1, "--test-fraction", 0.1]
        self.run_program("./prepro_uniref", "--fasta", "-", *fractions, input=as_fasta(PROTEINS))
        self.run_program("./train_esm2", "--recipe", "tiny", *SHORT_RUN.split())
        if "demo/shards" in page.read_text():
            self.run_program("make", "-o", "prepro_uniref", "demo/shards/manifest.json", env={"MAKEFLAGS": ""})

    def fetch_model(self, folder):
        (self.dir / folder).mkdir(exist_ok=True)
        for name in ["config.json", "model.safetensors"]:
            shutil.copy(ROOT / "dev/reference/head16" / name, self.dir / folder)

    def stand_in_for_download(self, text):
        if "download_uniref.sh" in text:
            for name, content in (UNIREF[word] for word in text.split() if word in UNIREF):
                self.write(f"data/{name}", content)
        for folder in re.findall(r"(?:--local-dir|curl .* -o) ([\w.-]+)", text):
            self.fetch_model(folder)

    def prepare(self, words):
        """A page's examples are alternatives, so one that makes shards or a run does not find those of the last."""
        after = dict(zip(words, words[1:]))
        name = after.get("--fasta", "")
        if re.fullmatch(r"FILE|\w+\.(fasta|fa|a3m)(\.gz)?", name) and not (self.dir / name).exists():
            self.write(name, as_fasta(PROTEINS))
        if words[0].endswith("prepro_uniref") and not {"--dump", "--overwrite"} & set(words):
            self.remove(after.get("--out", "data/shards"))
        if words[0].endswith("train_esm2"):
            self.remove(after.get("--result-dir", "results"))

    def remove(self, name):
        self.assertIn(self.dir.resolve(), (self.dir / name).resolve().parents, "a page must write in its own folder")
        shutil.rmtree(self.dir / name, ignore_errors=True)

    def run_python(self, text):
        need(VENV_PYTHON.exists(), "the Python packages")
        result = self.run_program(VENV_PYTHON, "-c", text, status=None, env={"HF_HUB_OFFLINE": "1"})
        self.assertEqual(result.returncode, 0, f"{text}\n{result.stderr}")

    def run_shell(self, text):
        text = text.replace("~/.cache/esm2.c/venv/bin/python", str(VENV_PYTHON)).replace(" /tmp/", " ./")
        text = text.replace("python3 dev/plot.py", f"{VENV_PYTHON} dev/plot.py")  # which has matplotlib
        if re.fullmatch(r"\w+=\S+", text):
            self.variables.update([text.split("=", 1)])
            return
        for words in parts_of(text):
            tool = self.variables.get(words[0].removeprefix("$"), words[0])
            need(tool.startswith(("./", "dev/")) or shutil.which(tool), tool)
            self.prepare(words)
        if WHOLE_RUN not in text:
            text = text.replace("--num-steps", "--scheduler-num-steps")  # a warmup has to fit its schedule
            text = re.sub(r"((?:^|&& )\S*train_esm2(?: [^&|;>]*)?)( |$)", rf"\1 {SHORT_RUN}\2", text)
            text = re.sub(r"--epochs \S+", "", text)
        self.run_program("bash", "-eu", "-o", "pipefail", "-c", text, env=self.variables, timeout=1200)

    def run_page(self, page):
        self.start_as_a_reader(page)
        self.variables = {"MAKEFLAGS": "", "DESTDIR": f"{self.dir}/installed", "HF_HUB_OFFLINE": "1"}
        self.variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        for block in dict.fromkeys(command.block for command in commands_of(page)):
            with self.subTest(block):  # so that a missing tool skips one block only
                for command in (command for command in commands_of(page) if command.block == block):
                    if reason_not_to_run(command):
                        self.stand_in_for_download(command.text)
                    elif command.is_python:
                        self.run_python(command.text)
                    else:
                        self.assertTrue(may_run(command), f"neither in RUN nor in NOT_RUN: {command.text}")
                        self.run_shell(command.text)


for each in PAGES:
    if not all(map(reason_not_to_run, commands_of(each))):
        setattr(Run, f"test_{each.stem.lower()}", slow(lambda self, page=each: self.run_page(page)))
