"""Copies of a stream's items, since a source may write to its arrays again for the next one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl
from attrs import define, field

from clsched.device import api
from clsched.engine.inputs import converted, is_clean, is_on_device, is_quick, named
from clsched.engine.model import Model
from clsched.outcome import offload
from clsched.queues import LARGE_BYTES
from clsched.queues.copies import BRIEF_BYTES, Copier, Fill, Pinned
from clsched.tensor import Array, TensorSpec


@define
class Snapshot:
    inputs: dict[str, Any] = field(factory=dict)
    blocks: list[Array] = field(factory=list)
    """The memory that holds its large inputs. Pinned, it saves staging them later."""


class Snapshots:
    """One task or thread takes them, while the event loop gives blocks back."""

    def __init__(self, model: Model, in_flight: int) -> None:
        self._model = model
        self._specs = model.graph.inputs
        self._device = model.runners[0].device
        self._on_cpu = model.runners[0].plans.info.is_cpu
        self._spares: list[Array] = []
        self._most_spares = in_flight * len(self._specs)

    async def take(self, inputs: Mapping[str, Any]) -> Snapshot:
        begin, quick = self._beginning(inputs)
        snapshot, fills = begin() if quick else await offload(self._device.workers.start, begin)
        if fills:
            copier = self._device.part(Copier)
            if self._on_cpu or sum(part.nbytes for _, (part,) in fills) > BRIEF_BYTES:
                await offload(self._device.workers.start, partial(copier.fill, fills))
            else:
                await copier.start(fills).polled()
        return snapshot

    def take_here(self, inputs: Mapping[str, Any]) -> Snapshot:
        """Blocks. The thread may be abandoned, so it leaves the driver to the device's own."""
        begin, quick = self._beginning(inputs)
        snapshot, fills = begin() if quick else self._device.workers.call(begin)
        if fills:
            self._device.part(Copier).fill(fills)
        return snapshot

    def give_back(self, snapshot: Snapshot) -> None:
        """The device must be done with it."""
        self._spares += snapshot.blocks

    def _beginning(
        self, inputs: Mapping[str, Any]
    ) -> tuple[Callable[[], tuple[Snapshot, list[Fill]]], bool]:
        """A function that does all but the large copies, and whether it is quick."""
        if self._device.forked:
            self._device.check()
        values = [*named(self._specs, inputs).values()]
        blocks = [
            self._spare(value.nbytes) if is_clean(spec, value) else None
            for spec, value in zip(self._specs, values, strict=True)
        ]
        quick = all(
            block is not None or (is_quick(value) and not is_on_device(value))
            for value, block in zip(values, blocks, strict=True)
        )
        return partial(self._begin, values, blocks), quick

    def _begin(
        self, values: Sequence[Any], blocks: Sequence[Array | None]
    ) -> tuple[Snapshot, list[Fill]]:
        snapshot, fills = Snapshot(), list[Fill]()
        for spec, value, block in zip(self._specs, values, blocks, strict=True):
            snapshot.inputs[spec.name] = self._copy(spec, value, block, snapshot, fills)
        return snapshot, fills

    def _copy(
        self,
        spec: TensorSpec,
        value: Any,
        block: Array | None,
        snapshot: Snapshot,
        fills: list[Fill],
    ) -> Any:
        runner = self._model.runners_for([value])[0]
        device = runner.device
        array = value if is_clean(spec, value) else converted(spec, value, device)
        if is_on_device(array):
            target = runner.plans.memory.array(array.shape, array.dtype)
            if array.size:
                size, events = array.nbytes, array.events
                api.submit(events)
                cl.enqueue_copy(
                    device.queue, target.data, array.base_data, byte_count=size, wait_for=events
                ).wait()
            return target
        if array.nbytes < LARGE_BYTES:
            return array.copy()
        if block is None and (block := self._spare(array.nbytes)) is None:
            shared = runner.plans.info.is_cpu
            block = np.empty(array.nbytes, np.uint8) if shared else device.pinned(array.nbytes)
        snapshot.blocks.append(block)
        fills.append((block, [array]))
        return block[: array.nbytes].view(array.dtype).reshape(array.shape).view(Pinned)

    def _spare(self, nbytes: int) -> Array | None:
        """Of the smallest that fit, the last one used: it may still be in the host's caches."""
        if nbytes < LARGE_BYTES:
            return None
        del self._spares[: -self._most_spares]
        fitting = [(b.size, -place) for place, b in enumerate(self._spares) if b.size >= nbytes]
        return self._spares.pop(-min(fitting)[1]) if fitting else None
