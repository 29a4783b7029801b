"""A plan: the plain data that one request replays."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from attrs import frozen

from clsched.extent import Extent, Scope, typical
from clsched.kernel import DeviceInfo, Launch
from clsched.tensor import Array, Storage, View

# Compute queues count from 0.
UPLOAD_QUEUE, DOWNLOAD_QUEUE, HOST = -1, -2, -3

SCHEDULE = "schedule"
"""Starts the key of the decision between queue assignments, which only a whole request can time."""

FAULT_WORDS = 4
"""The int32s of a check's cell: a flag, padding, and the offending value as an int64."""


@frozen(eq=False)
class Upload:
    """Copy a whole storage from the host to the device."""

    storage: Storage


@frozen(eq=False)
class Download:
    """Copy a whole storage from the device to the host."""

    storage: Storage


@frozen(eq=False)
class HostCall:
    """`function(sizes, *arrays)` gets the regions `reads`, and returns the arrays for `writes`.

    Each of `writes` is the whole of a storage in row-major order. `work` counts the elements
    that the compiler's own functions touch; it is None for a user's, which may block or be async.
    """

    function: Callable[..., Sequence[Array] | Awaitable[Sequence[Array]]]
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    work: Extent | None = None


type Action = Launch | Upload | Download | HostCall


@frozen(eq=False)
class Step:
    """An action in its place.

    Steps on one queue are enqueued in the plan's order; steps on `HOST` have no order among
    themselves. `waits` are earlier steps elsewhere that must end first. `flush` marks the steps
    whose event is awaited from outside their queue.
    """

    action: Action
    label: str
    """The graph node that it came from: a user's text."""
    decision: str | None = None
    """The key of the tuning decision that chose it."""
    queue: int = 0
    waits: tuple[int, ...] = ()
    flush: bool = False


@frozen(eq=False)
class Plan:
    """Valid for every shape that `scope.bind` accepts. A request ends when all its steps have.

    No launch or transfer is empty. An input that no step touches is not needed.
    """

    steps: tuple[Step, ...]
    inputs: Mapping[str, tuple[Storage, ...]]
    """Row-major, in one or more pieces. On the host at first, unless compiled as on the device."""
    outputs: Mapping[str, View]
    """Each the row-major whole of its own storage. On the host at the end, likewise."""
    buffers: tuple[tuple[Storage, ...], ...]
    """A slot's device buffers: the storages that take turns in each, all from its first byte.

    Inputs and outputs that stay on the device are in none: the request brings their buffers.
    """
    nests: Mapping[int, tuple[int, ...]]
    """For some of `buffers`, others that lie end to end in it, and are used between its turns."""
    weights: Mapping[Storage, Callable[[], Array] | Launch]
    """How to fill each weight: from a host array, or by a launch that reads other weights.

    Those that no step reads are only needed to make others.
    """
    faults: Storage | None
    """A cell for each of `checks`, downloaded with the outputs. Zero it again after a fault."""
    checks: tuple[Callable[..., str], ...]
    """`check(sizes, value)` words the `InputError` for a raised flag."""
    decisions: Mapping[str, tuple[str, ...]]
    """The candidates that were open to each tuning decision, the default first."""
    element_counts: tuple[Extent, ...]
    """The size of every tensor that a kernel indexes. None may pass `MAX_ELEMENTS`."""
    scope: Scope

    def device_waits(self, step: Step) -> list[int]:
        """The step's waits that have an OpenCL event."""
        return [index for index in step.waits if self.steps[index].queue != HOST]


def allocations(sizes: Sequence[int], nests: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """The bytes of each buffer that lies in no other, from what each one's own turns need."""
    outer = dict(enumerate(sizes))
    for host, guests in nests.items():
        outer[host] = max(outer[host], sum(outer.pop(guest) for guest in guests))
    return outer


def seconds_of(action: Action, device: DeviceInfo) -> float:
    """A rough duration."""
    if isinstance(action, Launch):
        return action.seconds(device)
    if isinstance(action, HostCall):
        return 1e-3 if action.work is None else 1e-5 + typical(action.work) * 2e-9
    return 5e-6 + typical(action.storage.nbytes) / 2e10


def device_reads(action: Action) -> tuple[View, ...]:
    if isinstance(action, Download):
        return (View.whole(action.storage, (action.storage.size,)),)
    return action.reads if isinstance(action, Launch) else ()


def device_writes(action: Action) -> tuple[View, ...]:
    if isinstance(action, Upload):
        return (View.whole(action.storage, (action.storage.size,)),)
    return action.writes if isinstance(action, Launch) else ()


def device_regions(action: Action) -> tuple[View, ...]:
    return (*device_reads(action), *device_writes(action))
