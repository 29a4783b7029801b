"""Decides which waiting request goes next, and sees each flight to its end.

On an idle device a request's own task enqueues it and, if it is short, polls for its end.
Otherwise a worker thread drives the flight, so that it depends on no event loop.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from clsched.device import Device
from clsched.device.workers import CORES
from clsched.dispatch.chores import do_chores
from clsched.dispatch.flight import Flight
from clsched.dispatch.tenant import Request, Tenant
from clsched.errors import DeviceError, Error
from clsched.log import log
from clsched.outcome import Outcome, call_soon, checkpoint, current_loop, fail_all, wake
from clsched.queues import LARGE_BYTES, Binding, Lanes, Memory, Replay
from clsched.queues.hands import relax
from clsched.queues.slot import Slot
from clsched.queues.timeline import Span, spans_of

_POLL_SECONDS = {"gpu": 5e-3, "cpu": 0.25e-3}
"""Shorter plans are polled for, since waking a sleeping thread and then the loop is slow.

On a CPU, polling takes a core from the kernels.
"""
_SPIN_SECONDS, _URGENT_SPIN_SECONDS = 300e-6, 600e-6
"""How long polling keeps the event loop from other tasks."""
_GLANCE_SECONDS = 1e-9
_BRIEF_SECONDS = 100e-6
_CONTEST_SECONDS = 1.0
"""How long lower priorities keep to short slices after a more urgent request."""
_PAUSE_SECONDS = 0.1
"""The longest that a slice is held back, since the urgent flight's loop may be blocked."""
ESCORT = True
_CROWD_SECONDS = 2e-3
_TENANT_FLIGHTS = 64
"""Bounds the slots held by requests that are waiting for users' host steps."""


class Dispatcher:
    """One for each device. Any thread and any event loop may call it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory = device.part(Memory)
        self.depth = 2 if device.is_cpu else 4
        """Flights at once: enough to overlap staging, upload, compute and download."""
        self.recorders: list[
            Callable[[Dispatcher, Tenant, Sequence[Request], list[Span]], None]
        ] = []
        self._slices = (20e-3, 2e-3) if device.is_cpu else (3e-3, 0.25e-3)
        self._lanes = Lanes(device)
        self._lock = threading.Lock()
        self._landed = threading.Condition(self._lock)
        self._turn = threading.Lock()
        self._paused = 0
        self._flights: list[Flight] = []
        self._queued: dict[Tenant, None] = {}
        self._clock = 0.0
        self._contest = (0, -math.inf)
        self._pump_due: tuple[Any, int] | None = None
        """The loop that will soon choose among the requests of some priority."""
        self._last_yield = 0.0
        self._unyielded = False
        """Whether an urgent request has ended without its loop having had a turn since."""
        device.on_failure.append(self._fail_everything)

    async def run(self, request: Request) -> dict[str, Any]:
        loop = current_loop()
        try:
            if flight := self._submit(request, loop):
                await self._accompany(flight, loop)
                # Those of one batch go on in the same turn of the loop, and so can meet again.
                if request.done and len(flight.requests) == 1:
                    return request.result()
            if request.binding.script.calls_user:
                await do_chores(request, loop)
            await request.arm(loop)
            return request.result()
        finally:
            if not request.done:
                self._cancel(request)

    def can_stream(self, request: Request) -> bool:
        """Whether a stream's own loop had best enqueue and poll for it, `depth - 1` at a time.

        Threads would take longer to hand each other the GIL than a GPU does for such a request.
        """
        script = request.binding.script
        short = script.measured < _POLL_SECONDS["gpu"] and not script.calls_user
        return short and not (request.merger or self.device.is_cpu)

    def others(self, tenant: Tenant) -> int:
        """How many requests other engines have here."""
        with self._lock:
            tenants = self._tenants() - {tenant}
            return sum(len(other.waiting) + other.running for other in tenants)

    def close(self, tenant: Tenant, refusal: Error) -> Outcome[None]:
        """Fail a tenant's requests. The outcome says when the device is done with them."""
        emptied = Outcome[None]()
        with self._lock:
            tenant.refusal = refusal
            if tenant.flights:
                tenant.emptied.append(emptied)
            else:
                emptied.succeed(None)
            requests = self._withdraw(tenant)
        fail_all(requests, type(refusal)(*refusal.args))
        return emptied

    # Choosing. Those without a `with self._lock` need it held.

    def _submit(self, request: Request, loop: Any) -> Flight | None:
        """Queue a request. Returns its flight if it starts at once."""
        tenant, priority = request.tenant, request.priority
        with self._lock:
            self.device.check()
            if tenant.refusal:
                raise type(tenant.refusal)(*tenant.refusal.args)
            if not tenant.flights and not tenant.waiting:
                tenant.used = max(tenant.used, self._clock)  # Idle time earns no credit.
            if not (self._flights or self._queued or self._is_crowded(request)):
                return self._depart([request], request.binding)
            full = tenant.add(request) and ESCORT
            self._queued[tenant] = None
            if self._pump_due == (loop, priority) and not full:
                return None
            if priority > self._lowest():
                self._contest = priority, time.perf_counter() + _CONTEST_SECONDS
            if not self._has_room(tenant, priority):
                return None
            if not full and self._expects_more(request):
                self._pump_due = loop, priority  # Let the tasks that are ready add their requests.
                call_soon(loop, self._pump)
                return None
            flights = self._choose()
            own = request.flight
        if own and len(own.requests) > 1 and (self.device.is_cpu or self._is_contested(own)):
            own = None
        self._hand_over([flight for flight in flights if flight is not own])
        return own

    def _is_crowded(self, request: Request) -> bool:
        return bool(request.merger) and time.perf_counter() < request.tenant.crowded_until

    def _expects_more(self, request: Request) -> bool:
        """Whether to hold it for one turn of the loop: its engine is busy, or was just now."""
        ahead = self._ahead(request.priority) if request.merger else ()
        return any(f.tenant is request.tenant for f in ahead) or self._is_crowded(request)

    def _pump(self) -> None:
        with self._lock:
            flights = self._choose()
        self._hand_over(flights)

    def _choose(self) -> list[Flight]:
        """By priority, and within one, whichever engine has had the least device time."""
        self._pump_due = None
        flights = []
        while self._queued:
            open_to = (t for t in self._queued if self._has_room(t, t.first().priority))
            tenant = min(open_to, key=lambda t: (-t.first().priority, t.used), default=None)
            if tenant is None:
                break
            flights.append(self._depart(*tenant.take()))
            if not tenant.waiting:
                del self._queued[tenant]
        return flights

    def _tenants(self) -> set[Tenant]:
        return {*self._queued, *(flight.tenant for flight in self._flights)}

    def _lowest(self) -> float:
        return min([flight.priority for flight in self._flights], default=math.inf)

    def _ahead(self, priority: int) -> list[Flight]:
        return [f for f in self._flights if f.priority >= priority and not f.parked]

    def _has_room(self, tenant: Tenant, priority: int) -> bool:
        """An engine with nothing in flight need not wait for another's long flights to end."""
        ahead = self._ahead(priority)
        if len(ahead) < self.depth:
            return tenant.flights < _TENANT_FLIGHTS
        return len(ahead) < 2 * self.depth and not tenant.flights

    def _depart(self, requests: list[Request], binding: Binding) -> Flight:
        flight = Flight(requests, binding, alone=not self._flights)
        if self._flights:
            self._flights[0].alone = False
        self._flights.append(flight)
        for request in requests:
            request.flight = flight
        tenant = flight.tenant
        tenant.flights += 1
        tenant.running += len(requests)
        if requests[0].counted:
            tenant.batches[len(requests)] += 1
        tenant.crowded_until = 0.0
        self._clock = tenant.used
        tenant.used += binding.script.seconds
        return flight

    def _cancel(self, request: Request) -> None:
        with self._lock:
            request.done = True
            request.tenant.remove(request)
            if not request.tenant.waiting:
                self._queued.pop(request.tenant, None)
            if flight := request.flight:
                # The first request's task does the chores of all. The others must start again.
                orphaned = request is flight.requests[0] and flight.binding.script.calls_user
                if orphaned or all(other.done for other in flight.requests):
                    flight.abandon()

    def _withdraw(self, tenant: Tenant) -> list[Request]:
        requests = [*tenant.waiting.values()]
        for request in requests:
            tenant.remove(request)
        self._queued.pop(tenant, None)
        for flight in self._flights:
            if flight.tenant is tenant:
                flight.abandon()
                requests += flight.requests
        return requests

    def _fail_everything(self) -> None:
        with self._lock:
            requests = [request for tenant in self._tenants() for request in self._withdraw(tenant)]
        fail_all(requests, DeviceError(f"{self.device.name}: {self.device.failure}"))

    # Flying.

    def _hand_over(self, flights: Sequence[Flight]) -> None:
        for flight in flights:
            self.device.workers.start(partial(self._drive, flight))

    async def _accompany(self, flight: Flight, loop: Any) -> None:
        """Do on the request's own task whatever is quick, and leave the rest to a worker."""
        binding, script = flight.binding, flight.binding.script
        try:
            if flight.is_light() and (slot := self.memory.take_idle(binding)):
                replay = self._board(flight, slot)
                if not (binding.light or flight.alone):
                    await replay.stage()
                if not flight.abandoned:
                    replay.advance(self._slice(flight))
                if replay.enqueued and self._is_worth_polling(flight, replay):
                    if not self._may_keep(flight, loop):
                        await checkpoint(loop)
                    while (spin := self._spin(flight)) and not flight.abandoned:
                        if replay.poll(spin):
                            self._land(flight, replay, ended=True)
                            return
                        if script.info.is_cpu or spin == _GLANCE_SECONDS:
                            relax()  # The runtime's thread or the source's may be waiting.
                        await checkpoint(loop)
        except Exception as error:
            self.device.workers.start(partial(self._abort, flight, error))
        except BaseException:
            self.device.workers.start(partial(self._abort, flight, None))
            raise
        else:
            self._hand_over([flight])

    def _is_worth_polling(self, flight: Flight, replay: Replay) -> bool:
        script = replay.script
        if script.measured >= _POLL_SECONDS[script.info.kind]:
            return False
        if flight.binding.light:
            return CORES > 1 or not script.info.is_cpu
        return replay.bytes_to_copy_out() < LARGE_BYTES

    def _may_keep(self, flight: Flight, loop: Any) -> bool:
        """An urgent request need not yield to the tasks of a flood, but never twice running.

        Nor need the briefest plans each time: a turn of the loop takes longer than they do.
        """
        script = flight.binding.script
        if script.measured < _BRIEF_SECONDS and flight.alone and not script.info.is_cpu:
            if flight.began - self._last_yield < _SPIN_SECONDS:
                return True
            self._last_yield = flight.began
        if len(self._flights) == 1 or self._unyielded or len(self._ahead(flight.priority)) > 1:
            self._unyielded = False
            return False
        self._unyielded = True
        call_soon(loop, partial(setattr, self, "_unyielded", False))
        return True

    def _spin(self, flight: Flight) -> float:
        """How long to poll without yielding. Not at all if the loop has better things to do."""
        if time.perf_counter() - flight.began > 2 * _POLL_SECONDS[flight.binding.script.info.kind]:
            return 0
        if len(flight.requests) == 1 and not flight.requests[0].streamed:
            if len(self._flights) == 1:
                return _SPIN_SECONDS
            if len(self._ahead(flight.priority)) == 1:
                return _URGENT_SPIN_SECONDS
        # The last place is left to a worker, lest a blocked loop hold up all others.
        spare = len(self._flights) < self.depth and not self._is_contested(flight)
        return _GLANCE_SECONDS if spare and not self.device.is_cpu else 0

    def _drive(self, flight: Flight) -> None:
        try:
            replay = flight.replay
            if replay is None and not flight.abandoned:
                replay = self._board(flight, self.memory.take(flight.binding))
            while replay and not replay.enqueued and not flight.abandoned:
                if replay.blocked:
                    self._await_host(flight, replay)
                if self._is_contested(flight):
                    self._advance_in_turn(flight, replay)
                else:
                    self._give_way(flight, replay, backlog=1)
                    if not flight.abandoned:
                        replay.advance(self._slice(flight))
            if replay and not flight.abandoned:
                self._land(flight, replay, ended=False)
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

    def _is_contested(self, flight: Flight) -> bool:
        priority, until = self._contest
        return flight.priority < priority and time.perf_counter() < until

    def _slice(self, flight: Flight) -> float:
        if self._is_contested(flight):
            return self._slices[1]
        return math.inf if flight.binding.script.measured < self._slices[0] else self._slices[0]

    def _await_host(self, flight: Flight, replay: Replay) -> None:
        if replay.chores:
            with self._lock:
                flight.parked = True
                self._landed.notify_all()
            self._pump()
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

        def is_clear() -> bool:
            return not any(other.replay for other in self._ahead(flight.priority + 1))

        replay.pace(backlog)
        if not is_clear():
            with self._lock:
                self._paused += 1
                self._landed.wait_for(is_clear, _PAUSE_SECONDS)
                self._paused -= 1

    def _land(self, flight: Flight, replay: Replay, *, ended: bool) -> None:
        replay.wait(ended=ended)
        if flight.alone:
            replay.script.measured = time.perf_counter() - flight.began
        results = flight.outputs(self.device)
        if replay.lane.profiled:
            spans = spans_of(replay)
            if (wanted := flight.requests[0].spans) is not None:
                wanted += spans
            for record in [*self.recorders]:
                record(self, flight.tenant, flight.requests, spans)
        if len(flight.requests) > 1:
            flight.tenant.crowded_until = time.perf_counter() + _CROWD_SECONDS
        following = self._retire(flight)
        for request, outputs in zip(flight.requests, results, strict=True):
            request.succeed(outputs)
        if not ended or len(flight.requests) > 1:
            wake(flight.requests)
        self._hand_over(following)

    def _abort(self, flight: Flight, error: Exception | None) -> None:
        """Answer the requests at once, but keep the slot until the device is done with it."""
        if isinstance(error, cl.Error):
            error = DeviceError(f"{self.device.name}: {error}")
        if len(flight.requests) > 1:
            self._retry(flight, alone=error is not None)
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

    def _retry(self, flight: Flight, *, alone: bool) -> None:
        """Queue a batch's requests again. Only alone can one at fault be told from the others."""
        with self._lock:
            if flight.tenant.refusal or self.device.failure:
                return
            for request in flight.requests:
                request.flight = None
                if alone:
                    request.merger = None
                if not request.done:
                    flight.tenant.add(request)
                    self._queued[flight.tenant] = None

    def _retire(self, flight: Flight, *, broken: bool = False) -> list[Flight]:
        """Give back what a flight held. Returns the flights that take its place."""
        if flight.replay:
            flight.replay.release()
        if flight.slot:
            self.memory.give_back(flight.slot, broken=broken)
        if flight.lane and not broken:
            self._lanes.give_back(flight.lane)
        flight.slot = flight.lane = flight.replay = None
        tenant = flight.tenant
        with self._lock:
            if flight not in self._flights:  # Ctrl-C came just as it landed.
                return []
            self._flights.remove(flight)
            tenant.flights -= 1
            tenant.running -= len(flight.requests)
            for request in flight.requests:
                if request.flight is flight:
                    request.flight = None
            if self._paused:
                self._landed.notify_all()
            if tenant.emptied and not tenant.flights:
                for outcome in tenant.emptied:
                    outcome.succeed(None)
                wake(tenant.emptied)
            return self._choose()
