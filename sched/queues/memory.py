"""A device's one memory budget: weights, slots, and outputs that stay on the device."""

import math
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pyopencl as cl
from attrs import define, field

from clsched.device import Device, api
from clsched.errors import InputError, ModelError, Overloaded
from clsched.log import log
from clsched.queues.script import Binding, Script
from clsched.queues.slot import Capacity, Slot
from clsched.queues.weights import Recipe
from clsched.tensor import DType, Storage

_IDLE_SLOTS = 256
_IDLE_SHARE = 8
"""Idle slots, the latest few aside, keep at most one part in this many of the budget."""
_SPARED_SLOTS = 4
_STALL_SECONDS = 10.0
"""How long to wait for slots that users' host steps hold, since those may await the waiter."""


@define
class _Weight:
    buffer: cl.Buffer
    nbytes: int
    users: int = 0


@define
class _Resident:
    """A script whose weights are on the device."""

    weights: dict[Storage, cl.Buffer]
    idle: list[Slot] = field(factory=list)
    lent: int = 0


class _Output(cl.Buffer):
    """Unlike its base, it can be watched with a weak reference."""


class Memory:
    """Drivers allocate lazily and may crash when that fails, so this refuses first."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._largest: int = device.cl_device.max_mem_alloc_size
        self._queue = device.new_queue()
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)
        self._growing = threading.Lock()
        self._short = False
        """While one request waits for room, no other may take what is given back."""
        self._weights: dict[bytes | None, _Weight] = {}
        self._residents: dict[Script, _Resident] = {}
        self._idle: dict[Slot, None] = {}
        """The least recently used first."""
        self._lent = 0
        self._stalled: float | None = None
        """Since when requests have been waiting for room, with no slot given back."""
        self._bytes = Counter[str]()
        self._dropped: deque[int] = deque()
        """The sizes of collected outputs. The collector can run under any lock, so takes none."""
        self._trash: deque[Callable[[], None]] = deque()
        """Freeing is slow, so it is left until the lock is released, and never to a loop."""
        self._sweeping = threading.Lock()

    def usage(self) -> dict[str, int]:
        with self._lock:
            self._used()
            return {kind: self._bytes[kind] for kind in ("weights", "activations", "outputs")}

    def admit(self, binding: Binding) -> None:
        """Raise unless a request could run if it had the device to itself."""
        budget, name = self._device.memory_budget, self._device.name
        weights = [binding.sizes(weight.nbytes) for weight in binding.script.weights]
        capacity = Capacity.of(binding)
        needed = sum(weights) + capacity.nbytes
        largest = max([0, *weights, *capacity.allocations()])
        blamed = ModelError if sum(weights) > budget or largest in weights else InputError
        if largest > self._largest:
            raise blamed(
                f"a tensor needs {_size(largest)}, and {name} allows {_size(self._largest)} for one"
            )
        if needed > budget:
            raise (ModelError if sum(weights) > budget else InputError)(
                f"the weights need {_size(sum(weights))} and a request of these shapes "
                f"{_size(needed - sum(weights))}, beyond the memory budget of {_size(budget)} "
                f"on {name}"
            )

    def take_idle(self, binding: Binding) -> Slot | None:
        """A slot that is large enough, if there is one already."""
        with self._lock:
            resident = self._residents.get(binding.script)
            if resident is None or self._short:
                return None
            for slot in reversed(resident.idle):
                if slot.binding is binding or slot.capacity.holds(binding):
                    resident.idle.remove(slot)
                    del self._idle[slot]
                    resident.lent += 1
                    self._lent += 1
                    return slot
        return None

    def take(self, binding: Binding) -> Slot:
        """A slot, which may mean loading weights and waiting for room. Blocks."""
        if slot := self.take_idle(binding):
            return slot
        self.admit(binding)
        with self._growing:
            self._device.check()
            return self.take_idle(binding) or self._new_slot(binding)

    def give_back(self, slot: Slot, *, broken: bool = False) -> None:
        """The device must be done with the slot."""
        with self._lock:
            resident = self._residents[slot.script]
            resident.lent -= 1
            self._lent -= 1
            resident.idle.append(slot)
            self._idle[slot] = None
            if broken:
                self._free(slot)
            if slot.script.retired:
                self._evict(slot.script)
            self._stalled = None
            if self._short:
                self._returned.notify_all()
        self._sweep_soon()

    def retire(self, script: Script) -> None:
        with self._lock:
            script.retired = True
            self._evict(script)
        self._sweep_soon()

    def sweep(self) -> None:
        """Hand back to the driver what no longer counts towards the budget. Blocks."""
        with self._sweeping:
            while self._trash:
                self._trash.popleft()()

    def outputs(self, binding: Binding) -> dict[str, Any]:
        """An array for each output that stays on the device."""
        shapes, views = binding.output_shapes, binding.script.plan.outputs
        return {name: self.array(shapes[name], views[name].dtype) for name in binding.script.kept}

    def array(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A pyopencl array for the caller to keep. It counts until it is garbage."""
        from pyopencl.array import Array

        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self._largest:
            raise InputError(f"{self._device.name} allows {_size(self._largest)} for one tensor")
        with self._lock:
            self._make_room(nbytes, wait=False)
            buffer = _Output(self._device.context, cl.mem_flags.READ_WRITE, max(nbytes, 16))
            self._bytes["outputs"] += nbytes
            weakref.finalize(buffer, self._dropped.append, nbytes)
        self._sweep_soon()
        return Array(self._device.queue, shape, dtype, data=buffer)

    def _sweep_soon(self) -> None:
        if self._trash:
            self._device.workers.queue(self.sweep)

    def _new_slot(self, binding: Binding) -> Slot:
        script, queue = binding.script, api.handle(self._queue)
        with self._lock:
            capacity = self._outgrow(binding)
            recipe = Recipe(binding, self._weights)
            held = {weight: self._weights[weight.key].buffer for weight in recipe.reused}
            self._count_users(recipe.reused, 1)
            reserved = recipe.peak_bytes() + capacity.nbytes
            try:
                self._trim()
                self._make_room(reserved, wait=True)
            except Overloaded:
                self._count_users(recipe.reused, -1)
                raise
            self._bytes["reserved"] += reserved
        slot = None
        try:
            self.sweep()
            recipe.make(self._device, queue, held)
            weights = {weight: held[weight] for weight in script.weights}
            slot = Slot(self._device, binding, capacity, weights, queue)
            return slot
        finally:
            with self._lock:
                self._bytes["reserved"] -= reserved
                if slot:
                    self._settle(binding, slot, weights)
                self._count_users(recipe.reused, -1)
            self._sweep_soon()

    def _outgrow(self, binding: Binding) -> Capacity:
        """Replace a slot that is too small, with room to spare so that growth is rare."""
        exact = Capacity.of(binding)
        resident = self._residents.get(binding.script)
        if not resident or not resident.idle:
            return exact
        old = resident.idle[0].capacity
        self._free(resident.idle[0])

        def grown(had: int, needs: int) -> int:
            return had if had >= needs else max(needs, min(had + had // 4, self._largest))

        roomy = Capacity(
            tuple(map(grown, old.buffers, exact.buffers, strict=True)),
            tuple(map(grown, old.staging, exact.staging, strict=True)),
            exact.nests,
        )
        return roomy if self._used() + roomy.nbytes <= self._device.memory_budget else exact

    def _settle(self, binding: Binding, slot: Slot, weights: dict[Storage, cl.Buffer]) -> None:
        if slot.script not in self._residents:
            for weight, buffer in weights.items():
                if weight.key not in self._weights:
                    self._weights[weight.key] = _Weight(buffer, binding.sizes(weight.nbytes))
                    self._bytes["weights"] += self._weights[weight.key].nbytes
            self._count_users(weights, 1)
            self._residents[slot.script] = _Resident(weights)
        self._residents[slot.script].lent += 1
        self._lent += 1
        self._bytes["activations"] += slot.capacity.nbytes

    def _count_users(self, weights: Iterable[Storage], change: int) -> None:
        for storage in weights:
            weight = self._weights[storage.key]
            weight.users += change
            if not weight.users:
                del self._weights[storage.key]
                self._bytes["weights"] -= weight.nbytes
                self._trash.append(partial(api.free, weight.buffer))

    def _used(self) -> int:
        while self._dropped:
            self._bytes["outputs"] -= self._dropped.pop()
        return self._bytes.total()

    def _trim(self) -> None:
        spare = self._device.memory_budget // _IDLE_SHARE
        for count, slot in enumerate(reversed([*self._idle])):
            spare -= slot.capacity.nbytes
            if count >= _IDLE_SLOTS or (spare < 0 and count >= _SPARED_SLOTS):
                self._free(slot)

    def _make_room(self, nbytes: int, *, wait: bool) -> None:
        """Idle slots go first, since weights take longer to bring back."""
        while self._used() + nbytes > self._device.memory_budget:
            if self._idle:
                self._free(next(iter(self._idle)))
            elif unused := [s for s, resident in self._residents.items() if not resident.lent]:
                log("info", "evicted a plan's weights", device=self._device.name)
                self._evict(unused[0])
            elif wait and self._lent:
                self._await_return(nbytes)
            else:
                raise self._shortage(nbytes, "Drop outputs that were kept on the device")

    def _await_return(self, nbytes: int) -> None:
        patience = None
        if all(script.calls_user for script, each in self._residents.items() if each.lent):
            self._stalled = self._stalled or time.monotonic()
            patience = self._stalled + _STALL_SECONDS - time.monotonic()
            if patience <= 0:
                raise self._shortage(nbytes, "Have fewer requests wait in host steps at once")
        self._short = True
        self._returned.wait(patience)
        self._short = False

    def _shortage(self, nbytes: int, advice: str) -> Overloaded:
        return Overloaded(
            f"{_size(nbytes)} more are needed on {self._device.name}, but {_size(self._used())} of "
            f"its memory budget of {_size(self._device.memory_budget)} are in use. "
            f"{advice}, or raise the budget."
        )

    def _free(self, slot: Slot) -> None:
        self._residents[slot.script].idle.remove(slot)
        del self._idle[slot]
        self._bytes["activations"] -= slot.capacity.nbytes
        self._trash.append(slot.close)

    def _evict(self, script: Script) -> None:
        if resident := self._residents.get(script):
            for slot in [*resident.idle]:
                self._free(slot)
            if not resident.lent:
                self._count_users(self._residents.pop(script).weights, -1)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB"
