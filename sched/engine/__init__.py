"""The public face of a model: open, run, stream, close.

Naming `clsched.Engine` inside a coroutine imports this file on the event loop, so all that is
slow to import is imported while the engine opens, on a thread.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import anyio.to_thread

from clsched.engine.settings import ModelSource, Settings
from clsched.errors import EngineClosed

if TYPE_CHECKING:
    from clsched.compiler.options import Precision
    from clsched.device import Device, DeviceChoice
    from clsched.engine.model import Model
    from clsched.plan import Plan
    from clsched.queues.timeline import Span
    from clsched.tensor import TensorSpec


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
            {} if choices is None else choices,
        )
        self._settings.check()
        self._model: Model | None = None
        self._state = "is not open: use `async with Engine(...) as engine`"

    async def __aenter__(self) -> Self:
        if self._model is not None:
            raise RuntimeError("the engine is open already")
        self._model = await anyio.to_thread.run_sync(self._load, abandon_on_cancel=True)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Fail the unfinished requests with `EngineClosed`, and free the device's memory."""
        model, self._model, self._state = self._model, None, "was closed"
        if model:
            await model.close()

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
        keep_on_device: Collection[str] | bool = False,
    ) -> dict[str, Any]:
        """The outputs by name: NumPy arrays, or pyopencl arrays for those in `keep_on_device`."""
        return await self._open.run(inputs, operator.index(priority), keep_on_device)

    async def plan(self, inputs: Mapping[str, Any]) -> Plan:
        """The plan that serves such inputs when they run alone."""
        return (await self._open.binding(inputs)).script.plan

    async def profile(self, inputs: Mapping[str, Any]) -> list[Span]:
        """Run one request, and time each of its steps."""
        spans: list[Span] = []
        await self._open.run(inputs, 0, False, spans)
        return spans

    @property
    def _open(self) -> Model:
        if self._model is None:
            raise EngineClosed(f"the engine {self._state}")
        return self._model

    def _load(self) -> Model:
        from clsched.engine.model import Model

        return Model(self._source, self._settings)
