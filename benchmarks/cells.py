"""One engine on one sample, in a process of its own, so that its failure costs nothing else."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peers import Peer
from benchmarks.peers.base import Job
from benchmarks.samples import Sample


@dataclass
class Cell:
    sample: Sample
    name: str
    peer: Peer
    failure: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    device_times: list[float] = field(default_factory=list)

    @property
    def wrong(self) -> bool:
        error = self.figures.get("error", 0)
        return bool(error > self.peer.tolerance and error > self.sample.allowance)

    def record(self) -> dict[str, Any]:
        medians = {
            key: statistics.median(times) * 1e3
            for key, times in (("ms", self.times), ("device_ms", self.device_times))
            if times
        }
        return {
            "model": self.sample.name,
            "batch": self.sample.batch,
            "engine": self.name,
            **medians,
            "runs": len(self.times),
            **self.figures,
            "wrong": self.wrong,
            "failure": self.failure,
        }


class Worker:
    """Starts preparing at once. After a failure, which its cell keeps, it answers None."""

    def __init__(
        self, cell: Cell, threads: int, device: str | None, environment: Mapping[str, str] = {}
    ) -> None:
        self.cell = cell
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, cell.peer, cell.sample, threads, device, dict(environment))
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def answer(self, timeout: float) -> Any:
        if self.cell.failure:
            return None
        try:
            ready = self._pipe.poll(max(timeout, 0))
            failure, answer = self._pipe.recv() if ready else ("timed out", None)
        except EOFError, OSError:
            self._process.join(5)
            failure, answer = f"its process ended with status {self._process.exitcode}", None
        if failure:
            self.cell.failure = failure
            self._process.kill()
        return answer

    def ask(self, timeout: float, *request: object) -> Any:
        if not self.cell.failure and self._process.is_alive():
            self._pipe.send(request)
        return self.answer(timeout)

    def dismiss(self) -> None:
        self._pipe.close()

    def join(self) -> None:
        self._process.join(10)
        self._process.kill()
        self._process.join()


def _serve(
    pipe: Connection,
    peer: Peer,
    sample: Sample,
    threads: int,
    device: str | None,
    environment: dict[str, str],
) -> None:
    os.environ.update(environment)
    runner = None
    try:
        job = Job(sample.model, sample.inputs(), threads, device)
        start = time.perf_counter()
        peer.load()
        imported = time.perf_counter()
        runner = peer.start(job)
        runner.run()
        pipe.send((None, {"import_s": imported - start, "first_s": time.perf_counter() - imported}))
        while True:
            match pipe.recv():
                case ("settle",):
                    answer: object = runner.settle()
                case ("time", seconds):
                    answer = runner.times(seconds), runner.device_times(seconds / 4)
                case ("check",):
                    outputs, peak = runner.run(), _peak_megabytes()
                    answer = {"on": runner.where, "peak_mb": peak, "error": sample.error(outputs)}
                    answer = {**answer, **runner.figures()}
            pipe.send((None, answer))
    except EOFError:
        pass
    except Exception as error:
        if not isinstance(error, NotImplementedError):
            traceback.print_exc(limit=-4)
        pipe.send((f"{type(error).__name__}: {error}"[:300], None))
    finally:
        if runner:
            runner.close()


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
