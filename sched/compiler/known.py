"""Run-time tensors whose contents a stage is traced with, such as a Reshape's shape."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.graph import SMALL, Op, Value, constant
from clsched.ops.counting import from_extents
from clsched.tensor import INT32, INT64, MAX_ELEMENTS, Array, DType, TensorSpec


@frozen
class Known(Op):
    """Gives the tensor `name`. Equal ones can share a plan.

    Integers that could be extents stay variables, so that a new value builds no new program:
    each arrives as the length of an input that has no elements.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    fixed: bytes
    varying: tuple[int, ...]
    """The flat positions of the variables."""

    @staticmethod
    def of(name: str, array: Array) -> tuple[Known, dict[str, Array]]:
        """The op for these contents, and its inputs."""
        flat, varying = array.flatten(), []
        if array.dtype in (INT32, INT64) and array.size <= SMALL:
            varying = [at for at, number in enumerate(flat.tolist()) if 1 < number < MAX_ELEMENTS]
        carriers = [np.empty((0, flat[at]), np.uint8) for at in varying]
        flat[varying] = 0
        known = Known(name, array.dtype, array.shape, flat.tobytes(), tuple(varying))
        return known, {s.name: x for s, x in zip(known.inputs, carriers, strict=True)}

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        names = (f"element {at} of {self.name}" for at in self.varying)
        return tuple(TensorSpec(name, np.uint8, (0, name)) for name in names)

    def expand(self, *inputs: Value) -> Sequence[Value]:
        contents = np.frombuffer(self.fixed, self.dtype).reshape(self.shape)
        if not inputs:
            return [constant(contents)]
        extents = contents.astype(object)
        for at, carrier in zip(self.varying, inputs, strict=True):
            extents[np.unravel_index(at, self.shape)] = carrier.shape[1]
        return [from_extents(extents, self.dtype)]
