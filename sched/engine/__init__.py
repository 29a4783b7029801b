"""The public face of a model: open, run, stream, close.

Naming `clsched.Engine` inside a coroutine imports this file on the event loop, so all that is
slow to import is imported while the engine opens, on a thread.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from clsched.engine.settings import Kept, ModelSource, Settings, require_positive
from clsched.errors import DeviceError, EngineClosed
from clsched.outcome import backend_of, current_loop, defer_interrupts, offload
from clsched.turns import short_turns

if TYPE_CHECKING:
    from clsched.compiler.options import Precision
    from clsched.device import Device, DeviceChoice
    from clsched.engine.explain import Explanation
    from clsched.engine.model import Model, Turns
    from clsched.engine.sources import Source
    from clsched.engine.stats import Stats
    from clsched.engine.stream import Results
    from clsched.engine.trace import Trace
    from clsched.plan import Plan
    from clsched.queues.timeline import Span
    from clsched.tensor import TensorSpec

_OPENING = "is still opening"


class Engine:
    """Runs one model. Use it as `async with Engine(model) as engine`."""

    def __init__(
        self,
        model: ModelSource,
        *,
        device: DeviceChoice | Sequence[DeviceChoice] = None,
        precision: Precision = "fp32",
        queues: int | None = None,
        max_batch: int | None = None,
        max_waiting: int = 4096,
        portable: bool = False,
        name: str | None = None,
        facts: Mapping[str, Any] | None = None,
        choices: Mapping[str, str] | None = None,
    ) -> None:
        several = isinstance(device, Sequence) and not isinstance(device, str)
        devices: Any = device if several else [device]
        self._source = model
        self._settings = Settings(
            tuple(devices),
            precision,
            queues,
            max_batch,
            max_waiting,
            portable,
            name,
            facts or {},
            choices,
        )
        self._settings.check()
        self._model: Model | None = None
        self._state = "is not open: use `async with Engine(...) as engine`"

    async def __aenter__(self) -> Self:
        if self._model is not None or self._state == _OPENING:
            raise RuntimeError("the engine is open already")
        before, self._state = self._state, _OPENING
        try:
            model = await offload(_on_new_thread, partial(self._load, backend_of(current_loop())))
        finally:
            closed = self._state != _OPENING
            self._state = self._state if closed else before
        if closed:
            raise EngineClosed("the engine was closed while it was opening")
        self._model = model
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        # Ctrl-C may have struck anywhere, even between a flight's departure and its take-off.
        await self._close(wait=error is None or isinstance(error, Exception))

    async def aclose(self) -> None:
        """Fail the unfinished requests with `EngineClosed`, and free the device's memory."""
        await self._close(wait=True)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._open.graph.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._open.graph.outputs

    @property
    def name(self) -> str:
        return self._open.name

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(runner.device for runner in self._open.runners)

    @property
    def device(self) -> Device:
        """The first of `devices`."""
        return self.devices[0]

    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        priority: int = 0,
        keep_on_device: Kept = False,
    ) -> dict[str, Any]:
        """The outputs by name: NumPy arrays, or pyopencl arrays for those in `keep_on_device`."""
        return await self._open.run(inputs, operator.index(priority), keep_on_device)

    def stream(
        self, source: Source, *, priority: int = 0, keep_on_device: Kept = False, in_flight: int = 8
    ) -> AbstractAsyncContextManager[Results]:
        """The outputs for each of the source's inputs, in order. Use it with `async with`.

        At most `in_flight` items are taken from the source before their results are.
        """
        model = self._open
        from clsched.engine.stream import streamed

        require_positive("in_flight", in_flight)
        if isinstance(source, Mapping):
            raise TypeError("a stream takes an iterable of requests: pass one request to `run`")
        urgency = operator.index(priority)

        async def run(inputs: Mapping[str, Any], turns: Turns) -> dict[str, Any]:
            return await self._open.run(inputs, urgency, keep_on_device, turns)

        return streamed(model, run, source, int(in_flight))

    async def warmup(
        self,
        inputs: Mapping[str, Any],
        *,
        tune: bool = True,
        keep_on_device: Kept = False,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        """Compile and tune for these shapes, and for the batches that they can be joined into.

        `progress` is told the share that is done, from 0 to 1.
        """
        model = self._open
        from clsched.engine.warmup import warm_up

        await warm_up(model, inputs, keep_on_device, tune, progress or (lambda share: None))

    async def explain(self, inputs: Mapping[str, Any]) -> Explanation:
        """How such a request runs, and whether it is batched."""
        example = await self._open.example(inputs)
        from clsched.engine.explain import explain

        return await explain(*example)

    async def plan(self, inputs: Mapping[str, Any]) -> Plan:
        """The compiler's own plan for such a request. Its form may change between releases."""
        runner, case, _ = await self._open.example(inputs)
        return await runner.plan(case)

    async def profile(self, inputs: Mapping[str, Any]) -> list[Span]:
        """Run one request, and time each of its steps. That slows it down."""
        runner, case, arrays = await self._open.example(inputs)
        spans: list[Span] = []
        await runner.execute(case, arrays, partial(runner.submit, 0, spans))
        return spans

    def trace(self) -> Trace:
        """Within `with engine.trace() as trace`, record all that runs on the engine's devices."""
        dispatchers = [runner.dispatcher for runner in self._open.runners]
        from clsched.engine.trace import Trace

        return Trace(dispatchers)

    def stats(self) -> Stats:
        return self._open.stats()

    @property
    def _open(self) -> Model:
        if self._model is None:
            raise EngineClosed(f"the engine {self._state}")
        return self._model

    async def _close(self, *, wait: bool) -> None:
        model, self._model, self._state = self._model, None, "was closed"
        if model:
            await model.close(wait=wait)

    @short_turns()
    def _load(self, backend: str) -> Model:
        from clsched.device import open_device

        def open_early() -> None:
            """Drivers start while the rest is imported. The model reports any error."""
            with suppress(DeviceError):
                for choice in self._settings.devices:
                    open_device(choice)

        _on_new_thread(open_early)
        import anyio.lowlevel

        from clsched.engine import explain, stream, trace, warmup  # noqa: F401
        from clsched.engine.model import Model

        anyio.run(anyio.lowlevel.checkpoint, backend=backend)  # It imports that at first use.
        defer_interrupts(Model.run, backend)  # All engines on a device share its schedule.
        return Model(self._source, self._settings)


def _on_new_thread(job: Callable[[], None]) -> None:
    """The process waits for it, since ending while a thread is inside a driver aborts."""
    threading.Thread(target=job, name="clsched", daemon=False).start()
