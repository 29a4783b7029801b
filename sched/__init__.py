"""An async task-graph engine for OpenCL."""

import importlib
from typing import TYPE_CHECKING

from clsched.errors import DeviceError, EngineClosed, Error, InputError, ModelError, Overloaded

if TYPE_CHECKING:
    from clsched import ops
    from clsched.builder import GraphBuilder, Traced
    from clsched.device import Device, DeviceListing, devices, open_device
    from clsched.engine import Engine
    from clsched.engine.explain import Explanation, PlanSummary, StepSummary
    from clsched.engine.stats import Stats
    from clsched.engine.trace import Trace
    from clsched.graph import Graph
    from clsched.queues.timeline import Span
    from clsched.tensor import TensorSpec

__all__ = [
    "Device",
    "DeviceError",
    "DeviceListing",
    "Engine",
    "EngineClosed",
    "Error",
    "Explanation",
    "Graph",
    "GraphBuilder",
    "InputError",
    "ModelError",
    "Overloaded",
    "PlanSummary",
    "Span",
    "Stats",
    "StepSummary",
    "TensorSpec",
    "Trace",
    "Traced",
    "devices",
    "open_device",
    "ops",
]

# These load on first use, so that the command's help needs neither NumPy nor OpenCL.
_HOMES = {
    "Device": "device",
    "DeviceListing": "device",
    "Engine": "engine",
    "Explanation": "engine.explain",
    "Graph": "graph",
    "GraphBuilder": "builder",
    "PlanSummary": "engine.explain",
    "Span": "queues.timeline",
    "Stats": "engine.stats",
    "StepSummary": "engine.explain",
    "TensorSpec": "tensor",
    "Trace": "engine.trace",
    "Traced": "builder",
    "devices": "device",
    "open_device": "device",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ops":
            return importlib.import_module("clsched.ops")
        if name not in _HOMES:
            raise AttributeError(f"module 'clsched' has no attribute {name!r}")
        return getattr(importlib.import_module(f"clsched.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
