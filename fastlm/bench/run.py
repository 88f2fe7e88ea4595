"""Runs a table of cases and prints it as Markdown."""

import argparse
import re
import sys
import time

from fastlm.bench import cases, plot, report
from fastlm.bench.measure import Row
from fastlm.bench.options import setting_from
from fastlm.bench.worker import Worker, measure_all, warm


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(options: argparse.Namespace) -> int:
    """The exit status is 1 if anything failed."""
    setting = setting_from(options)
    try:
        pattern = re.compile(options.k)
    except re.error as error:
        raise ValueError(f"-k is {options.k!r}; expected a regular expression ({error})") from error
    if options.warm < 0:
        raise ValueError(f"--warm is {options.warm}; expected a number of processes, 0 or more")
    if options.plot:
        plot.check_target(options.plot)
    selected = [case for title, case in cases.table(setting).items() if pattern.search(title)]
    if not selected:
        raise ValueError(f"-k is {options.k!r}, which matches no case; --list shows them")
    if options.list:
        print("\n".join(case.title for case in selected))
        return 0

    start = time.perf_counter()
    rows: list[Row] = []
    worker = Worker(setting)
    try:
        if options.warm:
            for row in warm(setting, selected, options.warm):
                for failure in row.errors:
                    note(f"not warmed: {row.case}: {failure}")
            note(f"warmed in {time.perf_counter() - start:.0f} s")
        facts = worker.run(report.machine)
        print(report.heading(setting, facts), flush=True)
        for row in measure_all(worker, selected, note):
            rows.append(row)
            print(report.line(row), flush=True)
            if options.json:
                report.write_json(options.json, setting, facts, rows)
    finally:
        worker.stop()
    print(report.footer(rows))
    if setting.table == "corners":
        print(report.slowest(rows))
    if options.plot:
        plot.write_plot(options.plot, f"{report.hardware(facts)}; torch {facts['versions']['torch']}", rows)
    note(f"{len(rows)} cases in {time.perf_counter() - start:.0f} s")
    return int(any(row.errors for row in rows))
