"""A device's command queues, lent to one request at a time."""

import itertools

import pyopencl as cl

from clsched.device import Device
from clsched.queues.slot import Slot


class Lane:
    """Real queues for those of a plan. No request's commands queue behind another's."""

    def __init__(self, device: Device, number: int, *, profiled: bool) -> None:
        self.number = number
        self.device = device
        self.profiled = profiled
        self.queues: list[cl.CommandQueue] = []

    def attach(self, slot: Slot) -> None:
        while len(self.queues) < len(slot.queues):
            self.queues.append(self.device.new_queue(profiled=self.profiled))
        for handle, queue in zip(slot.queues.values(), self.queues, strict=False):
            handle.value = queue.int_ptr
        slot.lane = self


class Lanes:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._numbers = itertools.count()
        self._free: dict[bool, list[Lane]] = {False: [], True: []}

    def take(self, *, profiled: bool) -> Lane:
        try:
            return self._free[profiled].pop()
        except IndexError:
            return Lane(self._device, next(self._numbers), profiled=profiled)

    def give_back(self, lane: Lane) -> None:
        self._free[lane.profiled].append(lane)
