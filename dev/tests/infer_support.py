"""What the tests of infer_esm2 share: running it, and reading what it writes."""

import array
import ast
import csv
import struct
from pathlib import Path

from support import ROOT, ProgramTest, as_fasta

REFERENCES = ROOT / "dev/reference"
MODEL = REFERENCES / "head16"
WIDTH = 32


def read_npy(path):
    """The rows."""
    data = Path(path).read_bytes()
    start = 10 + struct.unpack("<H", data[8:10])[0]
    header = ast.literal_eval(data[10:start].decode())
    rows, columns = header.pop("shape")
    assert data[:8] == b"\x93NUMPY\1\0" and start % 64 == 0 and header == {"descr": "<f4", "fortran_order": False}
    values = array.array("f", data[start:])
    assert len(values) == rows * columns
    return [list(values[i * columns : (i + 1) * columns]) for i in range(rows)]


def read_table(path, delimiter=","):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter, strict=True))


def summary_of(result):
    return dict(line.split(None, 1) for line in result.stdout.splitlines())


class InferTest(ProgramTest):
    def program(self):
        return [ROOT / "infer_esm2"]

    def command(self, name, *flags, model=MODEL):
        return [*self.program(), name, "--model", model, *flags]

    def infer(self, name, *flags, model=MODEL, **options):
        return self.run_program(*self.command(name, *flags, model=model), **options)

    def write(self, name, content):
        content = content if isinstance(content, (str, bytes)) else as_fasta(content)
        (self.dir / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def embed(self, records, *flags):
        """The vectors, and the table of ids."""
        self.log = self.infer("embed", "--fasta", self.write("in.fa", records), "--out", "out.npy", *flags).stderr
        return read_npy(self.dir / "out.npy"), read_table(self.dir / "out.ids.csv")
