"""Recognises spelled-out ops that have a kernel of their own."""

from collections.abc import Mapping

from clsched.graph import Value


def recognise(outputs: Mapping[str, Value]) -> dict[str, Value]:
    return dict(outputs)
