"""The settings of one compilation."""

from collections.abc import Mapping
from typing import Literal

from attrs import field, frozen

type Precision = Literal["fp32", "fp16"]


@frozen(eq=False)
class Options:
    precision: Precision = "fp32"
    queues: int | None = None
    """How many compute queues to spread branches over. None spreads them only where it pays."""
    choices: Mapping[str, str] = field(factory=dict)
    """A candidate for some of the keys in `Plan.decisions`. Unknown ones are ignored."""
    device_inputs: frozenset[str] = frozenset()
    """Inputs that are on the device already."""
    device_outputs: frozenset[str] = frozenset()
    """Outputs that stay on the device."""
