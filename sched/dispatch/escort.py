"""When a request's own task sees its flight through, and how it polls for the end.

Waking a thread, and then the loop again, takes longer than a short plan does. Under load, threads
also take longer to hand each other the GIL than a GPU needs for a batch.
"""

import time
from functools import partial
from typing import Any

from clsched.device.workers import CORES
from clsched.dispatch.flight import Flight
from clsched.dispatch.schedule import Schedule
from clsched.dispatch.tenant import Request
from clsched.outcome import call_soon, checkpoint, wake
from clsched.queues import LARGE_BYTES, Replay
from clsched.queues.copies import BRIEF_BYTES
from clsched.queues.hands import relax

_POLL_SECONDS = {"gpu": 5e-3, "cpu": 0.25e-3}
"""Longer plans are waited for on a thread. On a CPU, polling takes a core from the kernels."""
_SPIN_SECONDS, _URGENT_SPIN_SECONDS = 300e-6, 600e-6
"""How long polling keeps the event loop from other tasks."""
_BRIEF_SECONDS = 100e-6
_IDLE_TURN_SECONDS = 120e-6
_NAP_SECONDS = 20e-6


class Escort:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._last_yield = 0.0
        self._unyielded = False
        """Whether an urgent request has ended without its loop having had a turn since."""

    def suits_stream(self, request: Request) -> bool:
        """Whether a stream had best submit no more such items at once than its loop can escort."""
        script = request.binding.script
        short = script.measured < _POLL_SECONDS["gpu"] and not script.calls_user
        return short and not (request.merger or script.info.is_cpu)

    def recruit(self, flight: Flight, loop: Any) -> bool:
        """Wake one of its tasks to escort it, if that sleeps on this, the running loop."""
        request, script = flight.requests[-1], flight.binding.script
        if request.done or not request.alarm or request.alarm[0] is not loop or script.calls_user:
            return False
        if script.measured >= _POLL_SECONDS["gpu"] or not self._may_share(flight):
            return False
        request.duty, flight.escorted = flight, True
        wake([request])
        return True

    def may_enqueue(self, flight: Flight) -> bool:
        """Whether that is quick, with the copies that come with it."""
        binding = flight.binding
        if binding.light and len(flight.requests) == 1:
            return True
        if binding.script.info.is_cpu or sum(binding.transfer_bytes) >= BRIEF_BYTES:
            return False
        return flight.alone or self._may_share(flight)

    async def poll(self, flight: Flight, replay: Replay, loop: Any) -> bool:
        """Whether the flight has ended. If not, it is for a worker to wait for."""
        script = replay.script
        limit = _POLL_SECONDS[script.info.kind]
        if script.measured >= limit or (script.info.is_cpu and CORES == 1):
            return False
        if not flight.binding.light and replay.bytes_to_copy_out() >= LARGE_BYTES:
            return False
        if self._spin(flight) is not None and not self._may_keep(flight, loop):
            await checkpoint(loop)
        while (spin := self._spin(flight)) is not None and not flight.abandoned:
            if replay.poll(spin):
                return True
            if (began := time.perf_counter()) - flight.began > 3 * limit:
                break
            if script.info.is_cpu:
                relax()  # The runtime's thread may be waiting for this core.
            await checkpoint(loop)
            if not spin and time.perf_counter() - began < _IDLE_TURN_SECONDS:
                # A loop that only polls would starve other threads: they wake too late for the GIL.
                time.sleep(_NAP_SECONDS)  # noqa: ASYNC251
        return False

    def _spin(self, flight: Flight) -> float | None:
        """How long to poll without yielding. None if the loop is not to poll at all."""
        schedule = self._schedule
        if len(flight.requests) == 1 and not flight.requests[0].streamed:
            if len(schedule.flights) == 1:
                return _SPIN_SECONDS
            if len(schedule.ahead(flight.priority)) == 1:
                return _URGENT_SPIN_SECONDS
        return 0 if self._may_share(flight) else None

    def _may_share(self, flight: Flight) -> bool:
        """One place is left to workers, lest a loop that is blocked hold up all others."""
        schedule = self._schedule
        if flight.binding.script.info.is_cpu or schedule.is_contested(flight):
            return False
        others = [other for other in schedule.flights if other.escorted and other is not flight]
        return len(others) < schedule.depth - 1

    def _may_keep(self, flight: Flight, loop: Any) -> bool:
        """An urgent request need not yield to the tasks of a flood, but never twice running.

        Nor need the briefest plans each time: a turn of the loop takes longer than they do.
        """
        script, schedule = flight.binding.script, self._schedule
        if script.measured < _BRIEF_SECONDS and flight.alone and not script.info.is_cpu:
            if flight.began - self._last_yield < _SPIN_SECONDS:
                return True
            self._last_yield = flight.began
        most_urgent = len(schedule.flights) > 1 and len(schedule.ahead(flight.priority)) == 1
        if self._unyielded or not most_urgent:
            self._unyielded = False
            return False
        self._unyielded = True
        call_soon(loop, partial(setattr, self, "_unyielded", False))
        return True
