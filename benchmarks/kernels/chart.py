"""Draws each workload's speed-up over the frameworks."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.kernels.results import FRAMEWORKS, CaseResult


def draw_chart(results: Sequence[CaseResult], title: str, path: Path) -> None:
    names = list(dict.fromkeys(result.case.name for result in results))
    figure = Figure(figsize=(8, 1.6 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for peer, marker, color in zip(FRAMEWORKS, "osD", ("#d55e00", "#0072b2", "#009e73"), strict=True):
        groups = [
            [speedup for result in results if result.case.name == name and (speedup := result.compute_speedup([peer]))]
            for name in names
        ]
        points = [(geometric_mean(group), position) for position, group in enumerate(groups) if group]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=color, label=peer, alpha=0.85)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.set(ylim=(len(names) - 0.5, -0.5), title=title)
    axes.set_xlabel("Kernelpost's speed-up, geometric mean over dtypes and sizes (right of the line is faster)")
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
