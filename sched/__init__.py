"""An async task-graph engine for OpenCL."""

import importlib
from typing import TYPE_CHECKING

from clsched.errors import DeviceError, EngineClosed, Error, InputError, ModelError, Overloaded

if TYPE_CHECKING:
    from clsched import ops
    from clsched.builder import GraphBuilder
    from clsched.device import Device, DeviceListing, devices
    from clsched.engine import Engine
    from clsched.graph import Graph
    from clsched.tensor import TensorSpec

__all__ = [
    "Device",
    "DeviceError",
    "DeviceListing",
    "Engine",
    "EngineClosed",
    "Error",
    "Graph",
    "GraphBuilder",
    "InputError",
    "ModelError",
    "Overloaded",
    "TensorSpec",
    "devices",
    "ops",
]

# These load on first use, so that the command's help needs neither NumPy nor OpenCL.
_HOMES = {
    "Device": "device",
    "DeviceListing": "device",
    "Engine": "engine",
    "Graph": "graph",
    "GraphBuilder": "builder",
    "TensorSpec": "tensor",
    "devices": "device",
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
