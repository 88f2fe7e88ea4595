"""Cases run in child processes, so that a crash, a hang or a broken CUDA context costs one row alone."""

import contextlib
import gc
import multiprocessing
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import torch

from fastlm.bench import cases
from fastlm.bench.case import Case, Setting
from fastlm.bench.measure import Row, call_once, measure

WARM_GIGABYTES = 56  # of device memory, for all warming processes together
CONTEXT_GIGABYTES = 1  # what a process holds on the device before its first tensor


class WorkerLost(Exception):
    """The child process died, or gave no answer in time."""


def release_memory(setting: Setting) -> bool:
    """Frees what the last task held. False if this process can no longer use the device."""
    gc.collect()
    gc.freeze()  # what survives came with the imports, and visiting it after every case takes seconds in all
    if setting.on_gpu:
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True


def serve(setting: Setting, connection: Connection) -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            task, arguments = connection.recv()
            result = task(setting, *arguments)
            connection.send((result, release_memory(setting)))


class Worker:
    """One child process, started again whenever it is lost."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(self.setting, theirs))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.connection.close()
        self.process.join(2)
        self.process.kill()
        self.process.join()

    def restart(self) -> None:
        self.process.kill()
        self.stop()
        self.start()

    def run(self, task: Callable[..., Any], *arguments: Any, seconds: float = Case.seconds) -> Any:
        """task(setting, *arguments), in the child."""
        try:
            self.connection.send((task, arguments))
            if not self.connection.poll(seconds):
                self.restart()
                raise WorkerLost(f"no answer in {seconds} s")
            result, usable = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            status = self.process.exitcode
            self.restart()
            raise WorkerLost(f"the process ended with status {status}") from None
        if not usable:
            self.restart()
        return result

    def row(self, task: Callable[..., Row], case: Case, *arguments: Any) -> Row:
        try:
            return self.run(task, case.title, *arguments, seconds=case.seconds)
        except WorkerLost as lost:
            return Row(case.title, error=str(lost))


def measure_task(setting: Setting, title: str, eager: Collection[str]) -> Row:
    return measure(setting, cases.table(setting)[title], eager)


def warm_task(setting: Setting, title: str) -> Row:
    from torch._inductor import config

    case = cases.table(setting)[title]
    # Each worker would otherwise start a thread and a compiler for every core. A model has many kernels.
    torch.set_num_threads(1)
    config.compile_threads = 4 if case.is_model else 1
    if setting.on_gpu:
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, case.gigabytes * 1e9 / total))
    row = call_once(case)
    torch.compiler.reset()  # compiled code holds on to models and their memory
    return row


def measure_all(worker: Worker, selected: Sequence[Case], note: Callable[[str], None]) -> Iterator[Row]:
    """After one failed capture, that contender is timed eagerly in all of the operation's cases like it."""
    uncapturable: dict[tuple[str, bool], set[str]] = {}
    for case in selected:
        eager = uncapturable.setdefault((case.operation, case.name.endswith("+backward")), set())
        while (row := worker.row(measure_task, case, eager)).uncapturable:
            note(f"{case.title}: {row.error}")
            eager.add(row.uncapturable)
            worker.restart()
        yield row


def warm(setting: Setting, selected: Sequence[Case], processes: int) -> list[Row]:
    """Fills the compilers' disk caches in parallel. A case waits until its share of device memory is free."""
    processes = min(processes, len(selected), WARM_GIGABYTES // (2 * CONTEXT_GIGABYTES))
    free = WARM_GIGABYTES - processes * CONTEXT_GIGABYTES
    freed = threading.Condition()
    workers = [Worker(setting) for _ in range(processes)]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: Case) -> Row:
        nonlocal free
        with freed:
            freed.wait_for(lambda: free >= case.gigabytes)
            free -= case.gigabytes
        worker = idle.get()
        try:
            return worker.row(warm_task, case)
        finally:
            idle.put(worker)
            with freed:
                free += case.gigabytes
                freed.notify_all()

    # Whole models take the longest to compile, so they start first.
    ordered = sorted(selected, key=lambda case: not case.is_model)
    with ThreadPoolExecutor(processes) as threads:
        try:
            return list(threads.map(run, ordered))
        finally:
            list(threads.map(Worker.stop, workers))
