"""When each step of a profiled replay ran."""

from typing import Literal

import pyopencl as cl
from attrs import frozen

from clsched.device import api
from clsched.kernel import Launch
from clsched.plan import DOWNLOAD_QUEUE, HOST, UPLOAD_QUEUE, Action, HostCall, Upload
from clsched.queues.replay import Replay

type StepKind = Literal["launch", "upload", "download", "host"]


@frozen
class Span:
    """A step as it ran. Times are in seconds on the clock of `time.perf_counter`."""

    step: int
    kind: StepKind
    label: str
    """The node, input or output that it came from."""
    kernel: str
    """A launch's name, else empty."""
    queue: str
    lane: int
    """Which of the device's sets of queues the request had."""
    waits: tuple[int, ...]
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def step_kind(action: Action) -> StepKind:
    if isinstance(action, Launch | HostCall):
        return "launch" if isinstance(action, Launch) else "host"
    return "upload" if isinstance(action, Upload) else "download"


def queue_name(queue: int) -> str:
    names = {HOST: "host", UPLOAD_QUEUE: "upload", DOWNLOAD_QUEUE: "download"}
    return names.get(queue, f"compute {queue}")


def spans_of(replay: Replay) -> list[Span]:
    """One span for each step. That of a large upload includes the staging that it overlaps."""
    events, moments = replay.slot.events, cl.profiling_info
    # A command is stamped as queued just after the host read its own clock, never before.
    # Intel's runtime gives markers no such stamp.
    lags = (
        (api.timestamp(events[n], moments.QUEUED) or api.timestamp(events[n], moments.SUBMIT))
        - time
        for n, time in replay.enqueue_times.items()
    )
    lag = min(lags, default=0.0)
    spans = []
    for index, step in enumerate(replay.script.plan.steps):
        start, end = replay.host_times.get(index, (None, 0.0))
        if step.queue != HOST:
            end = api.timestamp(events[index], moments.END) - lag
        if start is None:
            start = api.timestamp(events[index], moments.START) - lag
        kernel = step.action.name if isinstance(step.action, Launch) else ""
        place = queue_name(step.queue), replay.lane.number, step.waits
        spans.append(Span(index, step_kind(step.action), step.label, kernel, *place, start, end))
    return spans
