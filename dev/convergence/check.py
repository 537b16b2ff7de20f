#!/usr/bin/env python3
"""Holds a run's metrics.jsonl against a band: validation loss within it, and no spike on the way.

Exit status: 0 the run passes, 1 it fails, 2 a file cannot be read or makes no sense.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WINDOW = 20  # a loss is compared with the median of this many before it
SHOWN = 10  # faults to print: a run that blows up has a fault at every step


class BadInput(Exception):
    pass


@dataclass
class Band:
    val_loss: dict[int, tuple[float, float]]  # step: (low, high)
    max_loss_rise: float


@dataclass
class Run:
    """Each by step. A number that the log gives as null is NaN here."""

    loss: dict[int, float | None]  # None for a step skipped on request
    skipped: dict[int, str]  # why the trainer left out a step's update
    val_loss: dict[int, float]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path}: this is not UTF-8 text") from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where}: this is not JSON ({error})") from None


def number(record: Any, key: str, where: str, *, finite: bool = True) -> float:
    if not isinstance(record, dict) or key not in record:
        raise BadInput(f'{where}: expected an object with "{key}"')
    value = math.nan if record[key] is None else record[key]
    if not isinstance(value, float) or (finite and not math.isfinite(value)):
        raise BadInput(f'{where}: "{key}" must be a number, not {json.dumps(record[key])[:40]}')
    return value


def step_of(record: Any, where: str) -> int:
    step = number(record, "step", where)
    if step < 1 or not step.is_integer():
        raise BadInput(f'{where}: "step" must be a whole number from 1, not {step:g}')
    return int(step)


def read_band(path: Path) -> Band:
    record = parse_json(read_text(path), str(path))
    points = record.get("val_loss") if isinstance(record, dict) else None
    if not isinstance(points, list) or not points:
        raise BadInput(f'{path}: a band needs a list "val_loss" of step, low and high; see docs/slurm.md')
    band = Band({}, number(record, "max_loss_rise", str(path)))
    if band.max_loss_rise <= 0:
        raise BadInput(f'{path}: "max_loss_rise" must be above 0')
    for index, point in enumerate(points):
        where = f"{path}: val_loss[{index}]"
        step, low, high = step_of(point, where), number(point, "low", where), number(point, "high", where)
        if low > high:
            raise BadInput(f'{where}: "low" is above "high"')
        if step in band.val_loss:
            raise BadInput(f"{where}: step {step} is given twice")
        band.val_loss[step] = (low, high)
    return band


def read_run(path: Path) -> Run:
    run = Run({}, {}, {})
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}:{line_number}"
        row = parse_json(line, where)
        step = step_of(row, where)
        if step in (run.val_loss if "val_loss" in row else run.loss):
            raise BadInput(f"{where}: step {step} is logged twice; give the log of one run")
        if "val_loss" in row:
            run.val_loss[step] = number(row, "val_loss", where, finite=False)
        elif "skipped" in row and "loss" not in row:
            run.loss[step] = None
        else:
            run.loss[step] = number(row, "loss", where, finite=False)
            if "skipped" in row:
                run.skipped[step] = str(row["skipped"])
    if not run.loss and not run.val_loss:
        raise BadInput(f"{path}: there are no rows")
    return run


def validation_faults(run: Run, band: Band) -> Iterator[str]:
    for step, (low, high) in sorted(band.val_loss.items()):
        if step not in run.val_loss:
            yield f"step {step}: no validation; the run stopped before, or has another --val-check-interval"
        elif not low <= run.val_loss[step] <= high:
            yield f"step {step}: validation loss {run.val_loss[step]:.4f} is outside {low:.4f} to {high:.4f}"


def training_faults(run: Run, band: Band) -> Iterator[str]:
    """Up to the band's last step only, so that the log of a whole run can be held against the band of its start."""
    recent: deque[float] = deque(maxlen=WINDOW)
    for step in range(1, max(band.val_loss) + 1):
        if step not in run.loss:
            yield f"step {step}: no training row, so a spike cannot be ruled out"
            return
        loss = run.loss[step]
        if step in run.skipped:
            yield f"step {step}: the trainer skipped the update ({run.skipped[step]})"
        elif loss is not None and not math.isfinite(loss):
            yield f"step {step}: the loss is not finite"
        elif loss:  # 0 is a step without targets
            rise = loss - statistics.median(recent or [loss])
            if rise > band.max_loss_rise:
                yield f"step {step}: a spike; loss {loss:.4f} is {rise:.4f} above the median of the steps before"
            recent.append(loss)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("band", type=Path, help="such as dev/convergence/demo.band.json")
    parser.add_argument("metrics", type=Path, help="a metrics.jsonl, or the result folder that holds it")
    args = parser.parse_args()
    try:
        band = read_band(args.band)
        run = read_run(args.metrics / "metrics.jsonl" if args.metrics.is_dir() else args.metrics)
    except BadInput as error:
        print(f"check.py: {error}", file=sys.stderr)
        return 2

    faults = [*validation_faults(run, band), *training_faults(run, band)]
    if faults:
        print(*faults[:SHOWN], sep="\n")
        print(f"failed: {len(faults)} fault{'s' * (len(faults) > 1)}")
        return 1
    for step, (low, high) in sorted(band.val_loss.items()):
        print(f"step {step}: validation loss {run.val_loss[step]:.4f} is within {low:.4f} to {high:.4f}")
    print(f"passed: no spike in {max(band.val_loss)} steps")
    return 0


if __name__ == "__main__":
    sys.exit(main())
