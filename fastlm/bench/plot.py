"""The ratios as a bar chart."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastlm.bench.measure import Row
from fastlm.bench.report import best_ratio

FORMATS = (".png", ".svg", ".pdf")
_DTYPES = {"f32": ("float32", "#0072b2"), "bf16": ("bfloat16", "#e69f00"), "f16": ("float16", "#009e73")}


def check_target(path: Path) -> None:
    """Before the run, so that it is not wasted."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot is {path}; expected a name that ends in {', '.join(FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def write_plot(path: Path, title: str, rows: Sequence[Row]) -> None:
    """A bar for each case and dtype. It starts at 1, so a loss points left."""
    from matplotlib.figure import Figure

    cases: dict[str, dict[str, float]] = {}
    for row in rows:
        if ratio := best_ratio(row):
            name, _, dtype = row.case.rpartition(" ")
            cases.setdefault(name, {})[dtype] = ratio
    figure = Figure(figsize=(8, 1.5 + 0.38 * len(cases)), layout="constrained")
    axes = figure.subplots()
    bars: dict[str, Any] = {}
    for place, ratios in enumerate(cases.values()):
        height = 0.8 / len(ratios)
        for index, (dtype, ratio) in enumerate(ratios.items()):
            label, colour = _DTYPES[dtype]
            middle = place - 0.4 + (index + 0.5) * height
            bars[label] = axes.barh(middle, ratio - 1, height, left=1, color=colour)
            axes.bar_label(bars[label], [f"{ratio:.{1 if ratio < 10 else 0}f}x"], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.set_xlabel("the fastest rival's time / fastlm's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    figure.legend(list(bars.values()), list(bars), loc="outside lower right", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
