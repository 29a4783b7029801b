"""Records what runs on some devices, in the trace format that Perfetto opens."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from clsched.dispatch import Dispatcher, Request, Tenant
from clsched.queues.timeline import Span

MAX_SPANS = 1_000_000


class Recorded(NamedTuple):
    """One pass through a plan."""

    device: int
    model: str
    requests: tuple[int, ...]
    spans: list[Span]


class Trace:
    """Within `with`, each request that starts and ends is timed, whichever engine it is from."""

    def __init__(self, dispatchers: Sequence[Dispatcher]) -> None:
        self._dispatchers = dispatchers
        self._spans = 0
        self.batches: list[Recorded] = []

    @property
    def full(self) -> bool:
        """Whether it stopped at `MAX_SPANS`."""
        return self._spans >= MAX_SPANS

    def __enter__(self) -> Self:
        for dispatcher in self._dispatchers:
            dispatcher.recorders.append(self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.recorders.remove(self._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        with Path(path).open("w", encoding="utf-8") as file:
            json.dump({"traceEvents": list(self.events()), "displayTimeUnit": "ms"}, file)

    def events(self) -> Iterator[dict[str, Any]]:
        """A process for each device, a thread for each queue, and a flow for each wait."""
        for number, dispatcher in enumerate(self._dispatchers, 1):
            yield _named("process_name", dispatcher.device.name, pid=number)
        spans = sorted(
            (span.start, number, span.step)
            for number, batch in enumerate(self.batches)
            for span in batch.spans
        )
        ends: dict[tuple[int, str], list[float]] = {}
        tracks: dict[tuple[int, str, int], int] = {}
        placed: dict[tuple[int, int], dict[str, Any]] = {}
        for _, number, step in spans:
            batch = self.batches[number]
            span, pid = batch.spans[step], batch.device + 1
            name = "host steps" if span.kind == "host" else f"lane {span.lane}: {span.queue}"
            # Slices of one thread must not overlap, but host steps and staging do.
            rows = ends.setdefault((pid, name), [])
            row = next((n for n, end in enumerate(rows) if end <= span.start), len(rows))
            rows[row : row + 1] = [span.end]
            if (pid, name, row) not in tracks:
                tid = tracks[pid, name, row] = len(tracks) + len(self._dispatchers) + 1
                yield _named(
                    "thread_name", name + (f" ({row + 1})" if row else ""), pid=pid, tid=tid
                )
            start, seconds = span.start - spans[0][0], max(span.seconds, 1e-9)
            place = {"pid": pid, "tid": tracks[pid, name, row], "ts": start * 1e6}
            placed[number, step] = place | {"ts": (start + seconds / 2) * 1e6}
            details = {"model": batch.model, "requests": batch.requests, "kernel": span.kernel}
            kind = {"ph": "X", "name": span.label, "cat": span.kind, "dur": seconds * 1e6}
            yield kind | place | {"args": details}
        flows = itertools.count(1)
        for (number, step), place in placed.items():
            for earlier in self.batches[number].spans[step].waits:
                flow = {"name": "wait", "cat": "wait", "id": next(flows)}
                yield flow | {"ph": "s"} | placed[number, earlier]
                yield flow | {"ph": "f", "bp": "e"} | place

    def _record(
        self, dispatcher: Dispatcher, tenant: Tenant, requests: Sequence[Request], spans: list[Span]
    ) -> None:
        if not self.full:
            self._spans += len(spans)
            numbers = tuple(request.number for request in requests)
            device = self._dispatchers.index(dispatcher)
            self.batches.append(Recorded(device, tenant.name, numbers, spans))


def _named(kind: str, name: str, **place: int) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "args": {"name": name}, **place}
