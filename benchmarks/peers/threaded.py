"""torch.compile under load: a thread, a stream and a CUDA graph for each worker."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.peers import PEERS
from benchmarks.peers.base import Job
from benchmarks.samples import Sample

THREADS = (4, 8)
_replays: list[Any] = []


class ThreadedTorch:
    """It has a process of its own, which starts compiling at once."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.prepared = self._process.submit(_prepare, sample)

    def rate(self, threads: int, seconds: float) -> float:
        """One-sample requests a second."""
        rate, outputs = self._process.submit(_measure, threads, seconds).result()
        error = max(self._sample.row_error(row, each) for row, each in enumerate(outputs))
        if error > PEERS["torch-compile-fp16"].tolerance:
            raise SystemExit(f"torch.compile has a relative error of {error:.1e}")
        return rate

    def close(self) -> None:
        self._process.shutdown()


def _prepare(sample: Sample) -> None:
    from benchmarks.peers.pytorch import Replay, forward_for

    rows = [sample.row(row) for row in range(max(THREADS))]
    forward, _ = forward_for(Job(sample.model, rows[0], 1, None), "fp16", compiled=True)
    _replays.extend(Replay(forward, list(inputs.values())) for inputs in rows)


def _measure(threads: int, seconds: float) -> tuple[float, list[list[np.ndarray]]]:
    ready = threading.Barrier(threads)

    def work(replay: Any) -> tuple[float, list[np.ndarray]]:
        replay.adopt_thread()
        for _ in range(20):
            outputs = replay.run()
        ready.wait()
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            outputs = replay.run()
            count += 1
        return count / elapsed, outputs

    with ThreadPoolExecutor(threads) as pool:
        rates, outputs = zip(*pool.map(work, _replays[:threads]), strict=True)
    return sum(rates), list(outputs)
