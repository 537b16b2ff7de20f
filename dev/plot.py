"""Plots the loss, learning rate, gradient norm and throughput of one or more runs. It needs matplotlib.

python3 dev/plot.py results other/metrics.jsonl --out curves.png
"""

import argparse
import json
import math
import sys
from pathlib import Path
from statistics import mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Row = dict[str, float]
PANELS = {"loss": "Loss (nats)", "lr": "Learning rate", "grad_norm": "Gradient norm", "tokens_per_s": "Real tokens/s"}
POINTS = 150  # in a line: each is the mean of so many steps that this many remain


def read_rows(path: Path) -> list[Row]:
    """A last line without its end is still being written."""
    try:
        lines = path.read_text().split("\n")[:-1]
    except (OSError, UnicodeError) as error:
        sys.exit(f"plot.py: {path}: {error}; give a result folder or its metrics.jsonl")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
            int(rows[-1]["step"])
        except (ValueError, TypeError, KeyError):
            sys.exit(f"plot.py: {path}:{number}: not a row of metrics.jsonl; remove the line, or give another file")
    if not rows:
        sys.exit(f"plot.py: {path} has no steps yet")
    return rows


def series(rows: list[Row], key: str) -> tuple[list[float], list[float]]:
    """Skipped steps lack most keys, and a number that was not finite is null."""
    known = [row for row in rows if row.get(key) is not None]
    return [row["step"] for row in known], [row[key] for row in known]


def smoothed(values: list[float]) -> list[float]:
    size = max(1, math.ceil(len(values) / POINTS))
    return [mean(values[i : i + size]) for i in range(0, len(values), size)]


def draw_run(panels: dict[str, Axes], name: str, rows: list[Row], colour: str) -> None:
    for key, axes in panels.items():
        steps, values = series(rows, key)
        if key == "grad_norm":  # a mean would hide the spikes
            axes.plot(steps, values, color=colour, linewidth=0.5, alpha=0.25)
        label, alpha = (f"{name}, training", 0.45) if key == "loss" else (None, 1.0)
        axes.plot(smoothed(steps), smoothed(values), color=colour, linewidth=1.2, alpha=alpha, label=label)
    panels["loss"].plot(*series(rows, "val_loss"), "o-", color=colour, markersize=3, label=f"{name}, validation")


def frame_losses(axes: Axes, runs: list[list[Row]], baseline: float) -> None:
    """The first steps' drop from 3.5 would flatten all the rest, so the axis leaves out each run's first twentieth."""
    shown = [baseline] if baseline else []
    for rows in runs:
        losses = smoothed(series(rows, "loss")[1])
        shown += losses[len(losses) // 20 :] + series([row for row in rows if row["step"]], "val_loss")[1]
    if shown:
        margin = 0.1 * (max(shown) - min(shown)) + 0.01
        axes.set_ylim(min(shown) - margin, max(shown) + 2 * margin)


def plot(runs: dict[str, list[Row]], baseline: float) -> Figure:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.add_gridspec(3, 2, width_ratios=[3, 2])
    places = [grid[:, 0], grid[0, 1], grid[1, 1], grid[2, 1]]
    panels = {key: figure.add_subplot(place) for key, place in zip(PANELS, places)}
    for index, (name, rows) in enumerate(runs.items()):
        draw_run(panels, name, rows, f"C{index}")
    if baseline:
        panels["loss"].axhline(baseline, color="0.3", linestyle="--", linewidth=1, label="best without context")
    frame_losses(panels["loss"], list(runs.values()), baseline)
    for key, axes in panels.items():
        axes.set_title(PANELS[key], loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.locator_params(axis="x", integer=True)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))  # labels of five digits would run together
    panels["loss"].legend(frameon=False)
    panels["grad_norm"].set_yscale("log")
    panels["tokens_per_s"].set_ylim(0, 1.1 * panels["tokens_per_s"].get_ylim()[1])
    panels["tokens_per_s"].yaxis.set_major_formatter(EngFormatter(sep=""))
    for key in ["loss", "tokens_per_s"]:
        panels[key].set_xlabel("Step")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a result folder, or its metrics.jsonl")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help=".png, .svg or .pdf")
    parser.add_argument("--baseline", type=float, default=0, metavar="LOSS", help="the best loss without context")
    args = parser.parse_args()
    files = [path / "metrics.jsonl" if path.is_dir() else path for path in args.runs]
    runs = {str(path).removesuffix("/metrics.jsonl"): read_rows(path) for path in files}
    try:
        plot(runs, args.baseline).savefig(args.out, dpi=110)
    except (OSError, ValueError) as error:
        sys.exit(f"plot.py: {args.out}: {error}")


if __name__ == "__main__":
    main()
