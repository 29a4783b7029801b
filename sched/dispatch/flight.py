"""One or more requests on their way through a plan."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from clsched.device import Device
from clsched.dispatch.tenant import Request
from clsched.outcome import wake
from clsched.queues import LARGE_BYTES, Binding, Chore, Replay
from clsched.queues.copies import Copier
from clsched.queues.lanes import Lane
from clsched.queues.slot import Slot
from clsched.tensor import Array, Storage


class Flight:
    def __init__(self, requests: list[Request], binding: Binding, *, alone: bool) -> None:
        self.requests = requests
        self.binding = binding
        self.tenant = requests[0].tenant
        self.priority = requests[0].priority
        self.began = time.perf_counter()
        self.alone = alone
        """Whether it has had the device to itself."""
        self.slot: Slot | None = None
        self.lane: Lane | None = None
        self.replay: Replay | None = None
        self.escorted = False
        """Whether it depends on an event loop."""
        self.abandoned = False
        self.parked = False
        """It waits for a user's host step, and leaves the device to others."""
        self._kept: dict[str, Any] = {}

    def board(self, slot: Slot, lane: Lane, kept: dict[str, Any]) -> Replay:
        """`kept` has a pyopencl array for each output that stays on the device."""
        plan, requests = self.binding.script.plan, self.requests
        self._kept = kept
        inputs: dict[Storage, Sequence[Array]] = {}
        events = []
        for name, pieces in plan.inputs.items():
            first = requests[0].inputs[name]
            if isinstance(first, np.ndarray):
                parts = inputs[pieces[0]] = [request.inputs[name] for request in requests]
                if len(pieces) > 1:
                    sizes = [self.binding.sizes(piece.size) for piece in pieces]
                    inputs.update(zip(pieces, _recut(parts, sizes), strict=True))
            elif first.size:
                slot.bring(pieces[0], first.base_data)
                events += first.events
        for name, array in kept.items():
            if array.size:
                slot.bring(plan.outputs[name].storage, array.base_data)
        replay = self.replay = Replay(slot, lane, self.binding, inputs, self._ask, alone=self.alone)
        if events:
            replay.after(events)
        return replay

    def outputs(self, device: Device) -> list[dict[str, Any]]:
        """For each request, arrays that nothing else refers to."""
        replay, requests = self.replay, self.requests
        assert replay is not None
        results: list[dict[str, Any]] = [{} for _ in requests]
        for name, view in replay.script.plan.outputs.items():
            if name in self._kept:
                results[0][name] = self._kept[name]
                continue
            whole = replay.contents(view.storage).reshape(self.binding.output_shapes[name])
            fresh = replay.is_fresh(view.storage)
            if len(requests) == 1 and (fresh or whole.nbytes < LARGE_BYTES):
                results[0][name] = whole if fresh else whole.copy()
                continue
            parts = self._parts(name, whole)
            # A part keeps the whole alive, which only a loan's bounds make harmless.
            lent = fresh and not replay.script.info.is_cpu
            if not (lent and parts[0] is not whole and all(p.flags.c_contiguous for p in parts)):
                parts = device.part(Copier).copies(parts)
            for result, part in zip(results, parts, strict=True):
                result[name] = part
        return results

    def abandon(self) -> None:
        self.abandoned = True
        if self.replay:
            self.replay.interrupt()

    def _parts(self, name: str, whole: Array) -> list[Array]:
        merger = self.requests[0].merger if len(self.requests) > 1 else None
        if merger is None or (axis := merger.axis(name)) is None:
            return [whole] * len(self.requests)
        each = whole.shape[axis] // sum(request.rows for request in self.requests)
        lead, parts, stop = (slice(None),) * axis, [], 0
        for request in self.requests:
            start, stop = stop, stop + request.rows * each
            parts.append(whole[(*lead, slice(start, stop))])
        return parts

    def _ask(self, chore: Chore) -> None:
        request = self.requests[0]
        request.chores.append(chore)
        wake([request])


def _recut(parts: Sequence[Array], sizes: Sequence[int]) -> Iterator[list[Array]]:
    """The parts' elements in runs of these sizes."""
    left = [part.reshape(-1) for part in reversed(parts)]
    for size in sizes:
        run = []
        while size:
            part = left.pop()
            if part.size > size:
                left.append(part[size:])
                part = part[:size]
            run.append(part)
            size -= part.size
        yield run
