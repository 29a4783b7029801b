"""The one way from a thread into an event loop.

It speaks to asyncio and trio directly: anyio is too slow to import on a loop, and its events
would double what a request costs.
"""

import asyncio
import contextlib
import copy
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any


class Outcome[T]:
    """Set on any thread and awaited by one task.

    The setter writes `done` and then reads `alarm`, while the task writes `alarm` and then reads
    `done`. So at least one sees the other, and no wake-up is lost.
    """

    __slots__ = ("alarm", "done", "error", "value")
    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.alarm: tuple[Any, Any] | None = None
        """The loop, with asyncio's future or trio's event."""

    def arm(self, loop: Any) -> Awaitable[object]:
        """Ends at the next `wake`, or soon if the outcome is set. It must be awaited."""
        native = isinstance(loop, asyncio.AbstractEventLoop)
        bell: Any = loop.create_future() if native else sys.modules["trio"].Event()
        self.alarm = loop, bell
        if self.done:
            wake([self])  # Awaiting a future that is done would let a cancellation pass.
        return bell if native else bell.wait()  # type: ignore[no-any-return]

    async def wait(self) -> T:
        await self.arm(current_loop())
        return self.result()

    def result(self) -> T:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # Its traceback leads back here.

    def succeed(self, value: T) -> None:
        if not self.done:
            self.value, self.done = value, True

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error, self.done = error, True


def current_loop() -> Any:
    """asyncio's loop or trio's token. As a guest of asyncio, trio runs outside any of its tasks."""
    if (loop := asyncio._get_running_loop()) and asyncio.current_task(loop):
        return loop
    return sys.modules["trio"].lowlevel.current_trio_token()


def checkpoint(loop: Any) -> Awaitable[object]:
    """Gives other tasks a turn."""
    if isinstance(loop, asyncio.AbstractEventLoop):
        return asyncio.sleep(0)
    return sys.modules["trio"].lowlevel.checkpoint()  # type: ignore[no-any-return]


def backend_of(loop: Any) -> str:
    return "asyncio" if isinstance(loop, asyncio.AbstractEventLoop) else "trio"


def defer_interrupts(function: Callable[..., object], backend: str) -> None:
    """Have Ctrl-C wait until the function yields, as it does under `asyncio.run`."""
    if backend == "trio":
        sys.modules["trio"].lowlevel.enable_ki_protection(function)  # It marks the code itself.


def call_soon(loop: Any, function: Callable[[], object]) -> None:
    """From any thread. Unlike `anyio.from_thread`, this does not wait for the loop."""
    with contextlib.suppress(RuntimeError):  # The loop has ended, and its tasks with it.
        if not isinstance(loop, asyncio.AbstractEventLoop):
            loop.run_sync_soon(function)
        elif loop is asyncio._get_running_loop():
            loop.call_soon(function)
        else:
            loop.call_soon_threadsafe(function)


def wake(outcomes: Iterable[Outcome[Any]]) -> None:
    """One wake-up for each loop, however many of its tasks are waiting."""
    bells: dict[Any, list[Any]] = {}
    for outcome in outcomes:
        if alarm := outcome.alarm:
            bells.setdefault(alarm[0], []).append(alarm[1])
    for loop, each in bells.items():
        call_soon(loop, partial(_ring, each))


def fail_all(outcomes: Iterable[Outcome[Any]], error: Exception) -> None:
    """Each gets its own exception, since raising one changes it."""
    outcomes = list(outcomes)
    for index, outcome in enumerate(outcomes):
        outcome.fail(copy.copy(error) if index else error)
    wake(outcomes)


async def offload[T](start: Callable[[Callable[[], None]], object], function: Callable[[], T]) -> T:
    """Call a blocking function on the thread that `start` finds for it.

    Cancellation abandons the call, or drops it if it has not begun.
    """
    outcome = Outcome[T]()
    start(partial(_settle, outcome, function))
    try:
        return await outcome.wait()
    finally:
        outcome.done = True


def _settle[T](outcome: Outcome[T], function: Callable[[], T]) -> None:
    if outcome.done:
        return
    try:
        outcome.succeed(function())
    except BaseException as error:  # Even SystemExit, lest the task wait for ever.
        outcome.fail(error)
    wake([outcome])


def _ring(bells: Iterable[Any]) -> None:
    for bell in bells:
        if not isinstance(bell, asyncio.Future):
            bell.set()
        elif not bell.done():
            bell.set_result(None)
