"""Keeps threads that compute in Python from holding up an event loop.

One turn of a loop gives up the interpreter several times, and by default each time waits 5 ms to
get it back from a busy thread.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SECONDS = 0.5e-3
_lock = threading.Lock()
_before: list[float] = []
"""The application's switch interval, once for each thread that is at work."""


@contextlib.contextmanager
def short_turns() -> Iterator[None]:
    with _lock:
        _before.append(_before[0] if _before else sys.getswitchinterval())
        sys.setswitchinterval(min(_SECONDS, _before[0]))
    try:
        yield
    finally:
        with _lock:
            seconds = _before.pop()
            if not _before:
                # The interpreter rounds down to microseconds.
                sys.setswitchinterval(seconds + 1e-7)
