"""The one way from a thread into an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from clsched.device.workers import Workers

_T = TypeVar("_T")


class Outcome(Generic[_T]):
    """Set on any thread and awaited by one task.

    The setter writes `done` and then reads `alarm`, while the task writes `alarm` and then reads
    `done`. So at least one sees the other, and no wake-up is lost.
    """

    __slots__ = ("alarm", "done", "error", "value")
    value: _T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.alarm: tuple[Any, anyio.Event] | None = None

    def arm(self) -> anyio.Event:
        """An event for the next `wake`. Look at the state again before awaiting it."""
        event = anyio.Event()
        self.alarm = current_loop(), event
        return event

    async def wait(self) -> _T:
        event = self.arm()
        if self.done:
            event.set()
        await event.wait()
        return self.result()

    def result(self) -> _T:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback leads back here.

    def succeed(self, value: _T) -> None:
        if not self.done:
            self.value, self.done = value, True

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error, self.done = error, True


def current_loop() -> Any:
    """asyncio's loop or trio's token."""
    return anyio.lowlevel.current_token().native_token


def call_soon(loop: Any, function: Callable[[], object]) -> None:
    """Unlike `anyio.from_thread`, this does not wait for the loop."""
    with contextlib.suppress(RuntimeError):  # The loop has ended, and its tasks with it.
        if isinstance(loop, asyncio.AbstractEventLoop):
            loop.call_soon_threadsafe(function)
        else:
            loop.run_sync_soon(function)


def wake(outcomes: Iterable[Outcome[Any]]) -> None:
    """One wake-up for each loop, however many of its tasks are waiting."""
    events: dict[Any, list[anyio.Event]] = {}
    for outcome in outcomes:
        if alarm := outcome.alarm:
            events.setdefault(alarm[0], []).append(alarm[1])
    for loop, each in events.items():
        call_soon(loop, partial(_set_all, each))


def fail_all(outcomes: Iterable[Outcome[Any]], error: Exception) -> None:
    """Each gets its own exception, since raising one changes it."""
    outcomes = list(outcomes)
    for index, outcome in enumerate(outcomes):
        outcome.fail(copy.copy(error) if index else error)
    wake(outcomes)


def settle(outcome: Outcome[_T], function: Callable[[], _T]) -> None:
    try:
        outcome.succeed(function())
    except Exception as error:
        outcome.fail(error)
    wake([outcome])


async def offload(workers: Workers, function: Callable[[], _T]) -> _T:
    """Call a blocking function. Cancellation abandons it, and the process waits for it at exit."""
    outcome = Outcome[_T]()
    workers.start(partial(settle, outcome, function))
    return await outcome.wait()


def _set_all(events: Iterable[anyio.Event]) -> None:
    for event in events:
        event.set()
