import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastlm
from fastlm import cli
from fastlm.bench import cases, report
from fastlm.bench.case import OURS, Case, Contender, Limit, Setting, with_backward
from fastlm.bench.measure import Entry, Row, measure
from fastlm.bench.worker import Worker, measure_task, warm

ROOT = Path(__file__).parent.parent
TINY = Setting("cpu", "cpu", tiny=True, compile=False, dtype=torch.float32)


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def softmax_case(**rivals):
    contenders = {OURS: fastlm.softmax, **rivals}
    return Case(
        "softmax 4x33",
        torch.float32,
        lambda: (torch.randn(4, 33),),
        {name: Contender(call) for name, call in contenders.items()},
        Limit.COPY,
        lambda x: 2 * x.nbytes,
    )


@pytest.mark.parametrize("table", ["cpu", "gpu", "sweep"])
def test_a_whole_table_runs_at_tiny_sizes(table, tmp_path):
    path = tmp_path / "results" / "bench.json"
    run = run_module(
        "fastlm", "bench", "--table", table, "--device", "cpu", "--tiny", "--no-compile", "--json", path
    )
    assert run.returncode == 0, run.stdout + run.stderr
    expected = cases.table(dataclasses.replace(TINY, table=table))
    results = json.loads(path.read_text())
    assert [row["case"] for row in results["rows"]] == list(expected)
    assert results["machine"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert results["machine"]["processor"]
    for row in results["rows"]:
        cells = rf"^\| {re.escape(row['case'])} \| [\d.]+ [mu]?s \| {row['backend']} \|.*\dx \|$"
        assert re.search(cells, run.stdout, re.M)
        assert list(row["contenders"]) == list(expected[row["case"]].contenders)
        ours = row["contenders"][OURS]
        assert row["backend"] == ("cpu" if ours["kernels"] else "torch")
        assert (ours["share"] is None) == (row["limit"] is None)
        for entry in row["contenders"].values():
            assert entry["ratio"] == pytest.approx(entry["seconds"] / ours["seconds"])
    served = {kernel for row in results["rows"] for kernel in row["contenders"][OURS]["kernels"]}
    assert served >= {"cpu.attention", "cpu.norm", "cpu.softmax", "cpu.sample", "cpu.cross_entropy"}
    assert ("cpu.packed_linear" in served) == (table != "sweep")
    assert "Limits, as torch's kernels reached them in this run" in run.stdout


@pytest.mark.parametrize("table", ["corners", "models"])
def test_the_contenders_agree(table):
    setting = dataclasses.replace(TINY, table=table)
    rows = [measure(setting, case) for case in cases.table(setting).values()]
    assert [error for row in rows for error in row.errors] == []
    assert {"cpu.attention", "cpu.matmul"} <= {kernel for row in rows for kernel in row.entries[OURS].kernels}


def test_the_default_table_is_drawn_and_needs_no_transformers(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(
        "fastlm.bench.run.Worker", lambda setting: InProcess(tmp_path / "none", setting, None)
    )
    assert cli.main(["bench", "--device", "cpu", "--tiny", "--plot", str(tmp_path / "ratios.svg")]) == 0
    assert "| sample top-p" in capsys.readouterr().out
    assert "attention causal" in (tmp_path / "ratios.svg").read_text()


def test_only_real_losses_are_listed_and_the_worst_first():
    times = {"wins": (1e-3, 2e-3), "overhead": (4e-6, 1e-6), "loses": (2e-3, 1.5e-3), "worst": (2e-3, 1e-3)}
    rows = [
        Row(name, {OURS: Entry(ours, is_rival=False), "torch": Entry(theirs)})
        for name, (ours, theirs) in times.items()
    ]
    assert re.findall(r"^\| (\w+) \| \d", report.slowest(rows), re.M) == ["worst", "loses"]


def test_warming_calls_every_contender():
    case = cases.table(TINY)["softmax 8x257 f32"]
    (row,) = warm(TINY, [case], processes=4)
    assert not row.errors
    assert list(row.entries) == list(case.contenders)


def test_pytest_benchmark_gets_every_contender(tmp_path):
    path = tmp_path / "bench.json"
    options = ["--device", "cpu", "--tiny", "-k", "rotary and f32", f"--benchmark-json={path}"]
    run = run_module("pytest", "bench", *options)
    assert run.returncode == 0, run.stdout + run.stderr
    found = {entry["params"]["name"]: entry for entry in json.loads(path.read_text())["benchmarks"]}
    assert set(found) == {OURS, "torch"}
    assert found[OURS]["extra_info"]["kernels"] == ["cpu.rotary"]


def test_flex_attention_is_traced_and_agrees():
    setting = dataclasses.replace(TINY, table="gpu", compile=True)
    row = measure(setting, cases.table(setting)["attention packed 2x2x32x16 bf16"])
    assert not row.errors
    assert row.entries["Flex"].seconds > 0


@pytest.mark.parametrize(
    ("rival", "error"),
    [
        (lambda x: torch.softmax(x * 1.1, -1), "differs from fastlm's"),
        (lambda x: torch.full_like(x, torch.nan), "differs from fastlm's by nan"),
        (lambda x: torch.softmax(x, -1)[:1], r"is \[1, 33\]"),
        (lambda x: x.no_such_method(), "AttributeError"),
    ],
)
def test_a_bad_rival_is_reported_and_the_others_are_timed(rival, error):
    row = measure(TINY, softmax_case(bad=rival, good=lambda x: torch.softmax(x, -1)))
    assert re.search(error, row.entries["bad"].error)
    assert re.search(r"\| cpu \| \d+% copy \| bad FAILED, good [\d.]+x \|$", report.line(row))
    assert "FAILED softmax 4x33 f32: bad: " in report.footer([row])


def test_gradients_are_compared_too():
    def wrong_gradient(x):
        return torch.softmax(x, -1).detach() + (x - x.detach())

    case = softmax_case(bad=wrong_gradient, good=lambda x: torch.softmax(x, -1))
    row = measure(TINY, with_backward(case, leaves=1, work_factor=2.5))
    assert [error.partition(" differs")[0] for error in row.errors] == ["bad: Disagreement: result 1"]
    assert row.work == 5 * 4 * 33 * 4


def test_the_table_shows_ratio_share_and_clock():
    entries = {
        OURS: Entry(2e-5, clock="graph", kernels=["cuda.norm", "triton.norm_backward"]),
        "torch": Entry(5e-5, clock="events"),
    }
    row = Row("norm bf16", entries, Limit.COPY, work=3e7, limit_rate=3e12)
    assert report.line(row) == "| norm bf16 | 20.0 us | cuda+triton | 50% copy | torch 2.50x (eager) |"


def test_only_visible_scores_count():
    case = cases.table(TINY)["attention window 1x2x32x16 f32"]
    visible = sum(min(query + 1, 4) for query in range(32))
    assert case.work(*case.draw()) == pytest.approx(4 * 2 * 16 * visible)


def crash(setting, title):
    os._exit(7)


def test_a_crash_costs_one_row():
    case = cases.table(TINY)["gated_activation 8x96 f32"]
    worker = Worker(TINY)
    try:
        assert worker.row(crash, case).errors == ["the process ended with status 7"]
        assert worker.row(measure_task, case, ()).entries[OURS].seconds > 0
    finally:
        worker.stop()


class InProcess:
    """A worker that fails one case, and notes how many rows the JSON file held when each began."""

    def __init__(self, path, setting=TINY, failing=torch.float32):
        self.path = path
        self.setting = setting
        self.failing = failing
        self.saved = []

    def run(self, task):
        return task(self.setting)

    def row(self, task, case, *arguments):
        self.saved.append(len(json.loads(self.path.read_text())["rows"]) if self.path.exists() else 0)
        if case.dtype == self.failing:
            return Row(case.title, error="lost")
        return task(self.setting, case.title, *arguments)

    def stop(self):
        pass


def test_a_failure_sets_the_status_and_rows_are_saved_as_they_end(monkeypatch, tmp_path, capsys):
    worker = InProcess(tmp_path / "bench.json")
    monkeypatch.setattr("fastlm.bench.run.Worker", lambda setting: worker)
    assert cli.main(["bench", "--device", "cpu", "--tiny", "-k", "^rotary", "--json", str(worker.path)]) == 1
    assert worker.saved == [0, 1]
    assert re.search(r"f32 \| FAILED \|.*\n.*bf16 \| [\d.]+ [mu]s", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "("], "expected a regular expression"),
        (["-k", "zzz"], "matches no case"),
        (["--plot", "ratios.txt"], "ends in .png"),
        (["--warm", "-1"], "0 or more"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    assert cli.main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
