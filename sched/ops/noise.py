"""Random numbers. The host draws a key for each request; the device hashes positions with it."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.extent import product
from clsched.graph import Primitive, Value
from clsched.ops.counting import Count
from clsched.ops.elementwise import Cast, apply
from clsched.ops.views import Reshape
from clsched.plan import HostCall
from clsched.site import Site
from clsched.tensor import FLOAT32, Array, Shape, TensorType

_BITS = 24
"""Of a float32's significand."""


@frozen(eq=False)
class Key(Primitive):
    """The generator's next 64 bits, each time that it runs."""

    generator: np.random.Generator

    foldable = False
    placeable = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(np.uint64, ())]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [self.generator.integers(2**64, size=(), dtype=np.uint64)]

    def lower(self, site: Site) -> None:
        site.host(HostCall(lambda _: self.reference(), (), tuple(site.outputs), work=1))


def standard_normal(key: Value, shape: Shape) -> Value:
    """float32 by the Box-Muller transform, from the SplitMix64 sequence that starts at `key`."""
    positions = Cast(np.uint64)(Reshape(shape)(Count(product(shape), 1)()))
    bits = apply("add", apply("mul", positions, 0x9E3779B97F4A7C15), key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = apply("mul", _folded(bits, shift), factor)
    bits = _folded(bits, 31)
    high = Cast(FLOAT32)(apply("shift_right", bits, 64 - _BITS))
    low = Cast(FLOAT32)(apply("bitwise_and", bits, 2**_BITS - 1))
    uniform = apply("mul", apply("add", high, 1), 2**-_BITS)
    radius = apply("sqrt", apply("mul", apply("log", uniform), -2))
    return apply("mul", radius, apply("cos", apply("mul", low, math.tau * 2**-_BITS)))


def _folded(bits: Value, shift: int) -> Value:
    return apply("bitwise_xor", bits, apply("shift_right", bits, shift))
