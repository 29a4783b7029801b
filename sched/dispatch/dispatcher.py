"""Sees each flight to its end.

Where it can, a request's own task enqueues it and polls for its end. Otherwise a worker thread
drives the flight, so that it depends on no event loop.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from clsched.device import Device
from clsched.dispatch.chores import do_chores
from clsched.dispatch.escort import Escort
from clsched.dispatch.flight import Flight
from clsched.dispatch.schedule import Schedule
from clsched.dispatch.tenant import Request, Tenant
from clsched.errors import DeviceError, Error
from clsched.log import log
from clsched.outcome import Outcome, current_loop, fail_all, wake
from clsched.queues import Lanes, Memory, Replay
from clsched.queues.slot import Slot
from clsched.queues.timeline import Span, spans_of

_PAUSE_SECONDS = 0.1
"""The longest that a slice is held back, since the urgent flight's loop may be blocked."""


class Dispatcher:
    """One for each device. Any thread and any event loop may call it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory = device.part(Memory)
        self.schedule = Schedule(device, self._pump)
        self.escort = Escort(self.schedule)
        self.recorders: list[
            Callable[[Dispatcher, Tenant, Sequence[Request], list[Span]], None]
        ] = []
        self._slices = (20e-3, 2e-3) if device.is_cpu else (3e-3, 0.25e-3)
        self._lanes = Lanes(device)
        self._turn = threading.Lock()
        device.on_failure.append(self._fail_everything)

    async def run(self, request: Request) -> dict[str, Any]:
        loop = current_loop()
        try:
            if flights := self.schedule.submit(request, loop):
                own = request.flight if request.flight in flights else None
                if len(flights) > 1 or not own:
                    self._hand_over([flight for flight in flights if flight is not own], loop)
                if own:
                    await self._accompany(own, loop)
                    # Those of a batch go on in the same turn of the loop, and so can meet again.
                    if request.done and len(own.requests) == 1:
                        return request.result()
            if request.binding.script.calls_user:
                await do_chores(request, loop)
            await request.arm(loop)
            while duty := request.duty:
                request.duty = None
                await self._accompany(duty, loop)
                await request.arm(loop)
            return request.result()
        finally:
            if not request.done:
                self.schedule.cancel(request)
            if request.duty:
                self._hand_over([request.duty])

    def close(self, tenant: Tenant, refusal: Error) -> Outcome[None]:
        """Fail a tenant's requests. The outcome says when the device is done with them."""
        emptied = Outcome[None]()
        fail_all(self.schedule.close(tenant, refusal, emptied), type(refusal)(*refusal.args))
        return emptied

    def _fail_everything(self) -> None:
        error = DeviceError(f"{self.device.name}: {self.device.failure}")
        fail_all(self.schedule.withdraw_all(), error)

    def _pump(self, loop: Any) -> None:
        self._hand_over(self.schedule.choose(), loop)

    def _hand_over(self, flights: Sequence[Flight], loop: Any = None) -> None:
        """To workers, or to their own tasks if this is called on their loop."""
        for flight in flights:
            if loop is None or not self.escort.recruit(flight, loop):
                flight.escorted = False
                self.device.workers.start(partial(self._drive, flight))

    async def _accompany(self, flight: Flight, loop: Any) -> None:
        """Do on the request's own task whatever is quick, and leave the rest to a worker."""
        binding, flight.escorted = flight.binding, True
        try:
            if self.escort.may_enqueue(flight) and (slot := self.memory.take_idle(binding)):
                replay = self._board(flight, slot)
                if not (binding.light or flight.alone):
                    await replay.stage()
                if not flight.abandoned:
                    replay.advance(self._slice(flight))
                if replay.enqueued and await self.escort.poll(flight, replay, loop):
                    self._land(flight, replay, loop)
                    return
        except Exception as error:
            self.device.workers.start(partial(self._abort, flight, error))
        except BaseException:
            self.device.workers.start(partial(self._abort, flight, None))
            raise
        else:
            self._hand_over([flight])

    def _drive(self, flight: Flight) -> None:
        try:
            replay = flight.replay
            if replay is None and not flight.abandoned:
                replay = self._board(flight, self.memory.take(flight.binding))
            while replay and not replay.enqueued and not flight.abandoned:
                if replay.blocked:
                    self._await_host(flight, replay)
                if self.schedule.is_contested(flight):
                    self._advance_in_turn(flight, replay)
                else:
                    self._give_way(flight, replay, backlog=1)
                    if not flight.abandoned:
                        replay.advance(self._slice(flight))
            if replay and not flight.abandoned:
                self._land(flight, replay, None)
                return
        except Exception as error:
            self._abort(flight, error)
        else:
            self._abort(flight, None)

    def _board(self, flight: Flight, slot: Slot) -> Replay:
        flight.slot = slot
        profiled = bool(self.recorders) or flight.requests[0].spans is not None
        lane = flight.lane = self._lanes.take(profiled=profiled)
        return flight.board(slot, lane, self.memory.outputs(flight.binding))

    def _slice(self, flight: Flight) -> float:
        if self.schedule.is_contested(flight):
            return self._slices[1]
        return math.inf if flight.binding.script.measured < self._slices[0] else self._slices[0]

    def _await_host(self, flight: Flight, replay: Replay) -> None:
        if replay.chores:
            self.schedule.park(flight)
        replay.receive()
        flight.parked = False

    def _advance_in_turn(self, flight: Flight, replay: Replay) -> None:
        """Urgent work then finds one slice ahead of it, rather than one of every flight."""
        has_turn = self._turn.acquire(timeout=_PAUSE_SECONDS)
        try:
            self._give_way(flight, replay, backlog=0)
            if not flight.abandoned:
                replay.advance(self._slices[1], stages=False)
                replay.pace(0)
        finally:
            if has_turn:
                self._turn.release()

    def _give_way(self, flight: Flight, replay: Replay, backlog: int) -> None:
        """A driver runs what it was given in order, so urgent work only gets in between slices."""
        replay.pace(backlog)
        self.schedule.await_more_urgent(flight, _PAUSE_SECONDS)

    def _land(self, flight: Flight, replay: Replay, loop: Any) -> None:
        """On a worker, or on the loop whose task has seen it end."""
        replay.wait(ended=loop is not None)
        if flight.alone:  # A cold start or a busy loop must not make a plan look long for good.
            script = replay.script
            script.measured = min(time.perf_counter() - flight.began, 2 * script.measured + 1e-4)
        results = flight.outputs(self.device)
        if replay.lane.profiled:
            spans = spans_of(replay)
            if (wanted := flight.requests[0].spans) is not None:
                wanted += spans
            for record in [*self.recorders]:
                record(self, flight.tenant, flight.requests, spans)
        following = self._retire(flight)
        for request, outputs in zip(flight.requests, results, strict=True):
            request.succeed(outputs)
        if loop is None or len(flight.requests) > 1:
            wake(flight.requests)
        self._hand_over(following, loop)

    def _abort(self, flight: Flight, error: Exception | None) -> None:
        """Answer the requests at once, but keep the slot until the device is done with it."""
        if isinstance(error, cl.Error):
            error = DeviceError(f"{self.device.name}: {error}")
        if len(flight.requests) > 1:
            self.schedule.retry(flight, alone=error is not None)
        elif error:
            log("debug", "request failed", model=flight.tenant.name, error=str(error))
            fail_all(flight.requests, error)
        broken = isinstance(error, DeviceError)
        try:
            if flight.replay:
                flight.replay.drain()
        except DeviceError:
            broken = True
        if broken and not self.device.failure:
            try:
                self.device.probe()
            except DeviceError as loss:
                log("error", "device lost", device=self.device.name, error=str(loss))
                self.device.fail(f"the device was lost ({loss}). Open a new engine.")
        self._hand_over(self._retire(flight, broken=broken))

    def _retire(self, flight: Flight, *, broken: bool = False) -> list[Flight]:
        """Give back what a flight held. Returns the flights that take its place."""
        if flight.replay:
            flight.replay.release()
        if flight.slot:
            self.memory.give_back(flight.slot, broken=broken)
        if flight.lane and not broken:
            self._lanes.give_back(flight.lane)
        flight.slot = flight.lane = flight.replay = None
        return self.schedule.retire(flight)
