"""Keeps threads that compute in Python from holding up an event loop.

One turn of a loop gives up the interpreter several times, and by default each time waits 5 ms to
get it back from a busy thread. And importing or compiling makes so many objects that last, that
it would set off a full garbage collection, which stops every thread and frees next to nothing.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator

_SECONDS = 0.5e-3
_PATIENCE = 3
"""The middle generation is collected so many times less often, and with it the oldest."""
_lock = threading.Lock()
_before: list[tuple[float, tuple[int, int, int]]] = []
"""The application's switch interval and thresholds, once for each thread that is at work."""


@contextlib.contextmanager
def short_turns() -> Iterator[None]:
    with _lock:
        _before.append(_before[0] if _before else (sys.getswitchinterval(), gc.get_threshold()))
        seconds, (young, middle, old) = _before[0]
        sys.setswitchinterval(min(_SECONDS, seconds))
        patient = young, min(_PATIENCE * middle, 2**31 - 1), old
        if len(_before) == 1:
            gc.set_threshold(*patient)
    try:
        yield
    finally:
        with _lock:
            seconds, thresholds = _before.pop()
            if not _before:
                # The interpreter rounds down to microseconds.
                sys.setswitchinterval(seconds + 1e-7)
                if gc.get_threshold() == patient:  # Else the application has set its own.
                    gc.set_threshold(*thresholds)
