"""Decides which float32 tensors are stored as halves."""

from collections.abc import Sequence

import numpy as np

from clsched.compiler.fuse import Group
from clsched.compiler.rewrite import is_weight
from clsched.graph import Value
from clsched.tensor import FLOAT32

_LARGE = 1e4
"""Constants from here on are masks or the like: halves would overflow, or swallow the addend."""


def stored_as_half(groups: Sequence[Group]) -> set[Value]:
    """All but those that a large constant or an input reaches with no op bounding its range."""
    wide: dict[Value, bool] = {}

    def is_wide(value: Value) -> bool:
        if value not in wide:
            wide[value] = value.dtype == FLOAT32 and (not is_weight(value) or _is_large(value))
        return wide[value]

    for call in (call for group in groups for call in group.calls):
        inherited = not call.op.bounds_range and any(map(is_wide, call.inputs))
        for value in call.outputs:
            wide[value] = value.dtype == FLOAT32 and (inherited or call.op.needs_range(call))
    stored = (value for group in groups for value in group.outputs)
    return {value for value in stored if value.dtype == FLOAT32 and not wide[value]}


def _is_large(weight: Value) -> bool:
    contents = weight.array()
    return bool(np.any(np.isfinite(contents) & (np.abs(contents) >= _LARGE)))
