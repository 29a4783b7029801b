"""An engine's arguments, checked."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from clsched.compiler.options import Precision
    from clsched.device import DeviceChoice
    from clsched.graph import Graph

type ModelSource = str | os.PathLike[str] | bytes | Graph
type Kept = Collection[str] | bool
"""The outputs that stay on the device: by name, or all or none."""

MAX_QUEUES = 64


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


class Settings(NamedTuple):
    devices: tuple[DeviceChoice, ...]
    precision: Precision
    queues: int | None
    max_batch: int | None
    max_waiting: int
    portable: bool
    name: str | None
    facts: Mapping[str, Any]
    choices: Mapping[str, str] | None

    def check(self) -> None:
        if self.precision not in ("fp32", "fp16"):
            raise ValueError(f"precision must be 'fp32' or 'fp16', not {self.precision!r}")
        if not self.devices:
            raise ValueError("device must not be an empty list")
        for name in ("queues", "max_batch", "max_waiting"):
            value = getattr(self, name)
            if value is not None or name == "max_waiting":
                require_positive(name, value)
        if (self.queues or 0) > MAX_QUEUES:
            raise ValueError(f"queues must be at most {MAX_QUEUES}, not {self.queues}")
