"""One engine's waiting requests on one device. The schedule's lock guards them."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from clsched.outcome import Outcome
from clsched.queues import Binding, Chore
from clsched.queues.timeline import Span

if TYPE_CHECKING:
    from clsched.dispatch.flight import Flight

numbers = itertools.count()
"""Requests' ids, in their order of arrival."""


class Merger(Protocol):
    """Joins requests whose inputs differ only along the first axis. It must not block."""

    most: int
    """The most rows in a batch."""

    def limit(self, wanted: int) -> int:
        """How many rows can be joined now, given that so many are waiting."""

    def bind(self, rows: Sequence[int]) -> Binding | None:
        """A binding for requests of so many rows each, if there is one."""

    def axis(self, output: str) -> int | None:
        """Where the rows are in an output. None if it is the same for every request."""


class Request(Outcome[dict[str, Any]]):
    __slots__ = (
        "binding",
        "chores",
        "counted",
        "duty",
        "flight",
        "inputs",
        "merger",
        "number",
        "priority",
        "rows",
        "spans",
        "streamed",
        "tenant",
    )

    def __init__(
        self, tenant: Tenant, binding: Binding, inputs: Mapping[str, Any], priority: int
    ) -> None:
        self.done, self.error, self.alarm = False, None, None  # Faster than calling the base.
        self.tenant = tenant
        self.binding = binding
        self.inputs = inputs
        self.priority = priority
        self.number = next(numbers)
        self.merger: Merger | None = None
        self.rows = 1
        self.counted = True
        """False for those that the engine makes up, to warm up and to tune."""
        self.streamed = False
        """Whether its event loop has the next items to see to."""
        self.flight: Flight | None = None
        self.duty: Flight | None = None
        """A flight that its task has been woken to escort. Only its own event loop sets this."""
        self.chores: list[Chore] = []
        self.spans: list[Span] | None = None
        """Set this to a list to have the request's steps timed."""


class Tenant:
    def __init__(self, name: str) -> None:
        self.name = name
        self.refusal: Exception | None = None
        """What requests get once it is closed."""
        self.waiting: dict[int, Request] = {}
        self.running = 0
        """Requests in flight."""
        self.flights = 0
        self.used = 0.0
        """Device time, on the dispatcher's clock."""
        self.crowded_until = 0.0
        """Until when those who were just answered together may come back together."""
        self.batches = Counter[int]()
        """How many flights carried each number of requests."""
        self.emptied: list[Outcome[None]] = []
        """Those who wait for its last flight to end."""
        self._order: list[tuple[int, int]] = []
        self._peers: dict[tuple[Merger, int], OrderedDict[int, Request]] = {}

    def add(self, request: Request) -> bool:
        """Returns whether there are now enough like it for a full batch."""
        self.waiting[request.number] = request
        heapq.heappush(self._order, (-request.priority, request.number))
        if request.merger:
            key = request.merger, request.priority
            if key not in self._peers:
                self._peers[key] = OrderedDict()
            (peers := self._peers[key])[request.number] = request
            return len(peers) * request.rows >= request.merger.most
        return False

    def remove(self, request: Request) -> None:
        if self.waiting.pop(request.number, None) and request.merger:
            key = request.merger, request.priority
            del self._peers[key][request.number]
            if not self._peers[key]:
                del self._peers[key]
        if len(self._order) > 2 * len(self.waiting) + 64:
            self._order = sorted((-r.priority, r.number) for r in self.waiting.values())

    def first(self) -> Request:
        """The oldest of the most urgent. There must be one."""
        while self._order[0][1] not in self.waiting:
            heapq.heappop(self._order)
        return self.waiting[self._order[0][1]]

    def take(self) -> tuple[list[Request], Binding]:
        """The first request, with as many of its peers as can join it."""
        first = self.first()
        requests, binding = [first], first.binding
        if (merger := first.merger) and len(peers := self._peers[merger, first.priority]) > 1:
            wanted = sum([peer.rows for peer in itertools.islice(peers.values(), merger.most)])
            limit, rows, joined = merger.limit(wanted), 0, []
            for peer in peers.values():
                if rows + peer.rows > limit:
                    break
                rows += peer.rows
                joined.append(peer)
            if len(joined) > 1 and (merged := merger.bind([peer.rows for peer in joined])):
                requests, binding = joined, merged
        for request in requests:
            self.remove(request)
        return requests, binding
