"""The threads that wait for a device, compile for it and copy for it."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from clsched.log import log

CORES = os.process_cpu_count() or 1


class Workers:
    """Starts each job at once, on the thread that has been idle for the shortest time.

    The standard executor takes no more jobs once the main thread has returned, which would stop
    an event loop on another thread.
    """

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Callable[[], object] | None]] = []
        self._threads: dict[threading.Thread, SimpleQueue[Callable[[], object] | None]] = {}
        self._backlog: deque[Callable[[], object]] = deque()
        self._cores = [None] * CORES
        """One token for each. Finalizers queue jobs, and can run while a semaphore is locked."""

    def start(self, job: Callable[[], object]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            thread = threading.Thread(target=self._serve, args=[inbox], name="clsched", daemon=True)
            thread.start()
            self._threads[thread] = inbox
        inbox.put(job)

    def queue(self, job: Callable[[], object]) -> None:
        """For jobs that come in any number and wait for nothing: one runs on each core."""
        self._backlog.append(job)
        if self._take_core():
            self.start(self._work_off)

    def call[R](self, function: Callable[[], R]) -> R:
        """On one of these threads, which the process waits for before it ends. Blocks."""
        future = Future[R]()

        def settle() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.start(settle)
        return future.result()

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
        """Apply a function on this thread and up to `threads - 1` others. Blocks."""
        todo = iter(list(enumerate(items)))  # Taking from a list's iterator is atomic.
        results: dict[int, R] = {}
        ended: SimpleQueue[Exception | None] = SimpleQueue()

        def work() -> None:
            for index, item in todo:
                try:
                    results[index] = function(item)
                except Exception as error:
                    ended.put(error)
                else:
                    ended.put(None)

        for _ in range(min(threads, len(items)) - 1):
            self.start(work)
        work()
        if errors := [error for _ in items if (error := ended.get())]:
            raise errors[0]
        return [results[index] for index in range(len(items))]

    def join(self) -> None:
        """A thread that is inside the driver when the interpreter ends aborts the process."""
        while self._threads:
            self._idle.clear()
            thread, inbox = self._threads.popitem()
            inbox.put(None)
            thread.join()

    def disown(self) -> None:
        """In the child of a fork, queued jobs must never run: they would enter the driver."""
        self._cores = []

    def _take_core(self) -> bool:
        try:
            self._cores.pop()
        except IndexError:
            return False
        return True

    def _work_off(self) -> None:
        while True:
            try:
                with contextlib.suppress(IndexError):
                    while True:
                        self._backlog.popleft()()
            finally:
                self._cores.append(None)
            # A job may have come just before the release, and found no core.
            if not (self._backlog and self._take_core()):
                return

    def _serve(self, inbox: SimpleQueue[Callable[[], object] | None]) -> None:
        while job := inbox.get():
            try:
                job()
            except Exception:
                log("error", "a background job failed", exc_info=True)
            del job  # It may hold a request's arrays.
            if inbox.empty():
                self._idle.append(inbox)
