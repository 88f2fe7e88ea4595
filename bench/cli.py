"""Times fastlm beside its rivals and prints a Markdown table. The exit status is 1 if anything failed."""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench import cases, report
from bench.measure import Row
from bench.options import add_options, setting_from
from bench.worker import Worker, measure_all, warm


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add_options(parser.add_argument)
    parser.add_argument("-k", metavar="REGEX", default="", help="run the cases whose title it is found in")
    parser.add_argument("--list", action="store_true", help="print the titles and run nothing")
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the results here, case by case")
    parser.add_argument(
        "--warm", metavar="N", type=int, default=0, help="first fill the compilers' caches in N processes"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        setting = setting_from(options)
        pattern = re.compile(options.k)
    except ValueError as error:
        parser.error(str(error))
    except re.error as error:
        parser.error(f"-k is {options.k!r}; expected a regular expression ({error})")
    if options.warm < 0:
        parser.error(f"--warm is {options.warm}; expected a number of processes, 0 or more")
    selected = [case for title, case in cases.table(setting).items() if pattern.search(title)]
    if not selected:
        parser.error(f"-k is {options.k!r}, which matches no case; --list shows them")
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
    note(f"{len(rows)} cases in {time.perf_counter() - start:.0f} s")
    return int(any(row.errors for row in rows))
