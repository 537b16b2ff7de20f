"""Brings docs/tutorial.md up to date: its blocks of numbers from walk.c, and the line numbers of its links.

`make tutorial` runs this, with the output of walk.c on stdin.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/tutorial.md"
BLOCK = re.compile(r"```text walk:(\S+)\n.*?```", re.DOTALL)
LINK = re.compile(r"\[`(\w+)`\]\((\.\./[\w./]+)#L\d*\)")


def line_of_definition(name: str, source: Path) -> int:
    """The first, which for an operation in esm2.cuh is not its entry in the list: that ends in a semicolon."""
    text = source.read_text()
    found = re.search(rf"\b{name}\([^;{{}}]*\) {{", re.sub(r"(?m)^ +(if|for|while|return)\b.*|//.*", "", text))
    if not found:
        sys.exit(f"{PAGE.name} links to {name}, which {source.name} does not define")
    return found.string.count("\n", 0, found.start()) + 1


def refreshed(page: str, output: str) -> str:
    sections = dict(part.split("\n", 1) for part in re.split(r"(?m)^== ", output)[1:])
    if sorted(BLOCK.findall(page)) != sorted(sections):
        sys.exit(f"{PAGE.name} shows {sorted(BLOCK.findall(page))}, but walk.c prints {sorted(sections)}")
    page = BLOCK.sub(lambda m: f"```text walk:{m[1]}\n{sections[m[1]]}```", page)
    return LINK.sub(lambda m: f"[`{m[1]}`]({m[2]}#L{line_of_definition(m[1], PAGE.parent / m[2])})", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(), sys.stdin.read()))
