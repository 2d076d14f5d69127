"""Results as pictures."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.colors import LogNorm

from jaxest.benchmark.measure import Record


def _curves(axes: Any, records: list[Record], x: str, y: Callable[[Record, Record], float]) -> None:
    for dtype, style in ("float32", "o-"), ("float64", "s--"):
        chosen = [record for record in records if record["dtype"] == dtype]
        for i, contender in enumerate(chosen[0]["contenders"] if chosen else []):
            points = [
                (r[x], y(r, r["contenders"][i])) for r in chosen if "seconds" in r["contenders"][i]
            ]
            label = f"{contender['name']}, {dtype}"
            axes.loglog(*zip(*points, strict=True), style, color=f"C{i}", markersize=4, label=label)
    axes.legend(fontsize="small")


def throughput(axes: Any, records: list[Record]) -> None:
    _curves(axes, records, "problems", lambda case, timing: case["problems"] / timing["seconds"])
    axes.set(xlabel="problems of 16×3", ylabel="problems per second", title="Throughput")


def speed_up(axes: Any, records: list[Record]) -> None:
    records = [r for r in records if r["dtype"] == "float64" and "stock" in r["ratios"]]
    # Shapes too close to tell apart show the least of their ratios.
    records.sort(key=lambda r: -r["ratios"]["stock"])
    apart = {(round(2 * math.log(r["n"])), round(4 * math.log(r["p"]))): r for r in records}
    n, p, ratio = zip(
        *((r["n"], r["p"], r["ratios"]["stock"]) for r in apart.values()), strict=True
    )
    axes.scatter(n, p, c=ratio, s=330, cmap="Greens", norm=LogNorm(0.5, 200), edgecolors="grey")
    for x, y, value in zip(n, p, ratio, strict=True):
        axes.annotate(f"{value:.2g}", (x, y), ha="center", va="center", fontsize="small")
    axes.set(xscale="log", yscale="log", xlabel="rows n", ylabel="columns p")
    axes.set_title("Speed-up over the best stock solver, float64")
    axes.margins(0.1)


def accuracy(axes: Any, records: list[Record]) -> None:
    _curves(axes, records, "condition", lambda _, timing: min(timing["error"], 1.0))
    axes.set(xlabel="condition number κ", ylabel="relative error (1: failed)", title="Accuracy")


PANELS = {throughput: ("batch",), speed_up: ("small", "medium"), accuracy: ("conditioning",)}


def draw(run: Record, path: Path) -> None:
    chosen = {
        panel: [r for r in run["results"] if r["suite"] in suites]
        for panel, suites in PANELS.items()
    }
    chosen = {panel: records for panel, records in chosen.items() if records}
    if not chosen:
        raise SystemExit("Nothing to draw. Run the suites batch, small, medium or conditioning.")
    figure, grid = plt.subplots(
        1, len(chosen), figsize=(4.8 * len(chosen), 4), layout="constrained", squeeze=False
    )
    for axes, (panel, records) in zip(grid[0], chosen.items(), strict=True):
        panel(axes, records)
    machine = run["machine"]
    device = (
        f"{machine['cores']} cores, {machine['processor']}"
        if machine["device"] == "cpu"
        else machine["device"]
    )
    figure.suptitle(f"{device}, JAX {machine['versions']['jax']}", fontsize="medium")
    figure.savefig(path, dpi=100)
