"""The Markdown table and the JSON file."""

import dataclasses
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastlm import backends
from fastlm.bench.case import OURS, Limit, Setting
from fastlm.bench.measure import Entry, Row

HEADER = "| case | fastlm | back end | of limit | rival's time / fastlm's |\n|---|--:|---|---|---|"

SUMMARY_HEADER = (
    "| geometric mean | of limit | best rival | its worst case | each rival |\n|---|---|--:|--:|---|"
)


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def machine(setting: Setting) -> dict[str, Any]:
    usable = [name for name in backends.NAMES if name != "reference" and not backends.missing(name)]
    return {
        "processor": processor_name(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if setting.on_gpu else None,
        "backends": {name: backends.load(name).describe() for name in usable},
        "versions": {
            "python": platform.python_version(),
            **{
                package: version(package)
                for package in ("fastlm", "torch", "triton", "transformers", "openvino")
            },
            "cuda": torch.version.cuda,
            "cudnn": version(f"nvidia-cudnn-cu{str(torch.version.cuda).partition('.')[0]}"),
        },
    }


def hardware(facts: dict[str, Any]) -> str:
    return facts["gpu"] or f"{facts['processor']}, {facts['backends'].get('cpu', 'without kernels')}"


def heading(setting: Setting, facts: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in facts["versions"].items() if number)
    clock = "Device time over CUDA graph replays" if setting.on_gpu else "Wall time"
    lines = [f"{hardware(facts)}; {versions}.", f"{clock}, unless labelled; medians of interleaved batches."]
    if setting.table == "corners":
        lines.append(f"Shapes from --seed {setting.seed}.")
    if setting.tiny:
        lines.append("A rehearsal at tiny sizes: these times mean nothing.")
    return "\n".join([*lines, "", HEADER])


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds * scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def share(row: Row, entry: Entry) -> float | None:
    if row.work and row.limit_rate and entry.seconds:
        return row.work / entry.seconds / row.limit_rate
    return None


def ratio(row: Row, entry: Entry) -> float | None:
    ours = row.entries[OURS].seconds
    return entry.seconds / ours if ours and entry.seconds else None


def best_ratio(row: Row) -> float | None:
    """Against the fastest rival. None if anything failed."""
    if row.errors:
        return None
    return min(ratio(row, entry) or 0 for entry in row.entries.values() if entry.is_rival)


def served_by(entry: Entry) -> str:
    """Where no kernel of fastlm's ran, torch's served: the reference, or a product of its own."""
    return "+".join(sorted({kernel.partition(".")[0] for kernel in entry.kernels})) or "torch"


def clock_label(entry: Entry) -> str:
    return " (eager)" if entry.clock == "events" else ""


def rival_cell(row: Row, name: str, entry: Entry) -> str:
    if entry.seconds is None:
        return f"{name} FAILED"
    times = ratio(row, entry)
    return f"{name} {f'{figure(times)}x' if times else duration(entry.seconds)}{clock_label(entry)}"


def line(row: Row) -> str:
    ours = row.entries.get(OURS, Entry())
    rivals = ", ".join(rival_cell(row, name, entry) for name, entry in row.entries.items() if name != OURS)
    if ours.seconds is None:
        return f"| {row.case} | FAILED | | | {rivals} |"
    reached = share(row, ours)
    of_limit = f"{reached:.0%} {row.limit}" if reached else ""
    time = duration(ours.seconds) + clock_label(ours)
    return f"| {row.case} | {time} | {served_by(ours)} | {of_limit} | {rivals} |"


def group_line(name: str, rows: Sequence[Row]) -> str:
    def mean(values: list[Any]) -> float:
        return statistics.geometric_mean(values)

    others = [each for each in rows[0].entries if each != OURS and all(each in row.entries for row in rows)]
    ratios = [f"{each} {figure(mean([ratio(row, row.entries[each]) for row in rows]))}x" for each in others]
    best = [best_ratio(row) or 0 for row in rows]
    shares = [share(row, row.entries[OURS]) for row in rows]
    of_limit = f"{mean(shares):.0%} {rows[0].limit}" if all(shares) else ""
    return f"| {name} | {of_limit} | {figure(mean(best))}x | {figure(min(best))}x | {', '.join(ratios)} |"


def summary(rows: Sequence[Row]) -> list[str]:
    """A line for each group in which nothing failed."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row.group:
            groups.setdefault(row.group, []).append(row)
    lines = [
        group_line(name, group) for name, group in groups.items() if not any(row.errors for row in group)
    ]
    return [SUMMARY_HEADER, *lines, ""] if lines else []


def footer(rows: Sequence[Row]) -> str:
    rates: dict[str, list[float]] = {}
    for row in rows:
        if row.limit is Limit.ARITHMETIC and row.limit_rate:
            rates.setdefault(f"{row.case.split()[-1]} arithmetic {{}} GFLOP/s", []).append(row.limit_rate)
        elif row.limit_rate:
            rates.setdefault(f"{row.limit} {{}} GB/s", []).append(row.limit_rate)
    limits = [label.format(f"{statistics.median(values) / 1e9:,.0f}") for label, values in rates.items()]
    lines = ["", *summary(rows)]
    if limits:
        lines.append(f"Limits, as torch's kernels reached them in this run: {', '.join(limits)}.")
    lines += [f"FAILED {row.case}: {error}" for row in rows for error in row.errors]
    return "\n".join(lines)


def slowest(rows: Sequence[Row]) -> str:
    """The cases lost by more than 5% and more than a call's few microseconds, the worst first."""
    lost = []
    for row in rows:
        times, ours = best_ratio(row), row.entries.get(OURS, Entry()).seconds
        allowed = 20e-6 if "+backward" in row.case else 5e-6
        if times and ours and times < 0.95 and ours * (1 - times) > allowed:
            lost.append((times, line(row)))
    heading = f"Slower than torch in {len(lost)} of {len(rows)} cases."
    return "\n".join([heading, "", HEADER, *(text for _, text in sorted(lost))]) if lost else heading


def record(row: Row) -> dict[str, Any]:
    contenders = {
        name: {**dataclasses.asdict(entry), "ratio": ratio(row, entry), "share": share(row, entry)}
        for name, entry in row.entries.items()
    }
    return {
        "case": row.case,
        "backend": served_by(row.entries[OURS]) if row.entries and row.entries[OURS].seconds else None,
        "limit": row.limit,
        "work": row.work,
        "limit_rate": row.limit_rate,
        "error": row.error,
        "contenders": contenders,
    }


def write_json(path: Path, setting: Setting, facts: dict[str, Any], rows: Sequence[Row]) -> None:
    """Replaces the file in one step, so that a killed run leaves a whole one."""
    run = {
        "table": setting.table,
        "device": setting.device,
        "tiny": setting.tiny,
        "compile": setting.compile,
        "seed": setting.seed,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps({**run, "machine": facts, "rows": [record(row) for row in rows]}, indent=1))
    partial.replace(path)
