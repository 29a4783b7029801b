"""Decides which waiting requests go next."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from clsched.device import Device
from clsched.dispatch.flight import Flight
from clsched.dispatch.tenant import Request, Tenant
from clsched.errors import Error
from clsched.outcome import Outcome, call_soon, wake
from clsched.queues import Binding

_CONTEST_SECONDS = 1.0
"""How long lower priorities keep to short slices after a more urgent request."""
_CROWD_SECONDS = 2e-3
"""Those who were answered together are likely to come back together within this time."""
_TENANT_FLIGHTS = 64
"""Bounds the slots held by requests that are waiting for users' host steps."""


class Schedule:
    """A device's waiting requests and its flights. The private methods need the lock held.

    Whoever is given flights must see them to `retire`.
    """

    def __init__(self, device: Device, pump: Callable[[Any], None]) -> None:
        """`pump(loop)` must start the flights of `choose`. It runs on that loop, unless None."""
        self.depth = 2 if device.is_cpu else 5
        """Flights at once: enough to overlap staging, upload, compute and download."""
        self.flights: list[Flight] = []
        self._device = device
        self._pump = pump
        self._lock = threading.Lock()
        self._landed = threading.Condition(self._lock)
        self._paused = 0
        self._queued: dict[Tenant, None] = {}
        self._clock = 0.0
        self._contest = (0, -math.inf)
        self._pump_due: tuple[Any, int] | None = None
        """The loop that will soon choose among the requests of some priority."""

    def submit(self, request: Request, loop: Any) -> list[Flight]:
        """Queue a request. Returns the flights that start now, which its own may be among."""
        tenant, priority = request.tenant, request.priority
        with self._lock:
            self._device.check()
            if tenant.refusal:
                raise type(tenant.refusal)(*tenant.refusal.args)
            if not tenant.flights and not tenant.waiting:
                tenant.used = max(tenant.used, self._clock)  # Idle time earns no credit.
            if not (self.flights or self._queued or self._is_crowded(request)):
                return [self._depart([request], request.binding)]
            full = tenant.add(request)
            self._queued[tenant] = None
            if not full and self._pump_due == (loop, priority):
                return []
            if any(priority > flight.priority for flight in self.flights):
                self._contest = priority, time.perf_counter() + _CONTEST_SECONDS
            if not self._has_room(tenant, priority):
                return []
            if not full and self._expects_more(request):
                self._pump_due = loop, priority  # Let the tasks that are ready add their requests.
                call_soon(loop, partial(self._pump, loop))
                return []
            return self._choose()

    def choose(self) -> list[Flight]:
        with self._lock:
            return self._choose()

    def others(self, tenant: Tenant) -> int:
        """How many requests other engines have here."""
        with self._lock:
            return sum(len(other.waiting) + other.running for other in self._tenants() - {tenant})

    def ahead(self, priority: int) -> list[Flight]:
        return [f for f in self.flights if f.priority >= priority and not f.parked]

    def is_contested(self, flight: Flight) -> bool:
        priority, until = self._contest
        return flight.priority < priority and time.perf_counter() < until

    def park(self, flight: Flight) -> None:
        with self._lock:
            flight.parked = True
            self._landed.notify_all()
        self._pump(None)

    def await_more_urgent(self, flight: Flight, seconds: float) -> None:
        """Block while a more urgent flight is on the device, but for no longer than this."""

        def is_clear() -> bool:
            return not any(other.replay for other in self.ahead(flight.priority + 1))

        if not is_clear():
            with self._lock:
                self._paused += 1
                self._landed.wait_for(is_clear, seconds)
                self._paused -= 1

    def cancel(self, request: Request) -> None:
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

    def close(self, tenant: Tenant, refusal: Error, emptied: Outcome[None]) -> list[Request]:
        """Returns the requests to fail. `emptied` is set when the device is done with them."""
        with self._lock:
            tenant.refusal = refusal
            if tenant.flights:
                tenant.emptied.append(emptied)
            else:
                emptied.succeed(None)
            return self._withdraw(tenant)

    def withdraw_all(self) -> list[Request]:
        with self._lock:
            return [request for tenant in self._tenants() for request in self._withdraw(tenant)]

    def retry(self, flight: Flight, *, alone: bool) -> None:
        """Queue a batch's requests again. Only alone can one at fault be told from the others."""
        with self._lock:
            if flight.tenant.refusal or self._device.failure:
                return
            for request in flight.requests:
                request.flight = None
                if alone:
                    request.merger = None
                if not request.done:
                    flight.tenant.add(request)
                    self._queued[flight.tenant] = None

    def retire(self, flight: Flight) -> list[Flight]:
        """Returns the flights that take its place."""
        tenant = flight.tenant
        with self._lock:
            if flight not in self.flights:  # Ctrl-C came just as it landed.
                return []
            self.flights.remove(flight)
            tenant.flights -= 1
            tenant.running -= len(flight.requests)
            if len(flight.requests) > 1:
                tenant.crowded_until = time.perf_counter() + _CROWD_SECONDS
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

    def _is_crowded(self, request: Request) -> bool:
        return bool(request.merger) and time.perf_counter() < request.tenant.crowded_until

    def _expects_more(self, request: Request) -> bool:
        """Whether to hold it for one turn of the loop: its engine is busy, or was just now."""
        ahead = self.ahead(request.priority) if request.merger else ()
        return any(f.tenant is request.tenant for f in ahead) or self._is_crowded(request)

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
        return {*self._queued, *(flight.tenant for flight in self.flights)}

    def _has_room(self, tenant: Tenant, priority: int) -> bool:
        """An engine with nothing in flight need not wait for another's long flights to end."""
        ahead = self.ahead(priority)
        if len(ahead) < self.depth:
            return tenant.flights < _TENANT_FLIGHTS
        return len(ahead) < 2 * self.depth and not tenant.flights

    def _depart(self, requests: list[Request], binding: Binding) -> Flight:
        flight = Flight(requests, binding, alone=not self.flights)
        if self.flights:
            self.flights[0].alone = False
        self.flights.append(flight)
        for request in requests:
            request.flight = flight
        tenant = flight.tenant
        tenant.flights += 1
        tenant.running += len(requests)
        if requests[0].counted:
            tenant.batches[len(requests)] += 1
        self._clock = tenant.used
        tenant.used += binding.script.seconds
        return flight

    def _withdraw(self, tenant: Tenant) -> list[Request]:
        requests = [*tenant.waiting.values()]
        for request in requests:
            tenant.remove(request)
        self._queued.pop(tenant, None)
        for flight in self.flights:
            if flight.tenant is tenant:
                flight.abandon()
                requests += flight.requests
        return requests
