"""Makes up the inputs that a user did not give."""

import math
from collections.abc import Sequence

import numpy as np

from clsched import TensorSpec
from clsched.cli.arrays import Array, Arrays
from clsched.cli.options import Refusal

_IMAGE_EXTENT, _OTHER_EXTENT = 224, 128
_MAX_ELEMENTS = 2**31


def generate_inputs(
    specs: Sequence[TensorSpec], given: Arrays, batch: int | None, sizes: Sequence[str]
) -> Arrays:
    """A varying extent is what `sizes` or a given input says, else `batch` or a usual one."""
    missing = [spec for spec in specs if spec.name not in given]
    shapes, extents = _parsed(sizes, missing)
    known = shapes | {name: array.shape for name, array in given.items()}
    for spec in specs:
        for dim, extent in zip(spec.shape or (), known.get(spec.name, ()), strict=False):
            if isinstance(dim, str):
                extents.setdefault(dim, extent)
    unshaped = [spec for spec in missing if spec.name not in shapes]
    shapes |= {spec.name: _shape(spec, extents, batch or 1) for spec in unshaped}
    rows = [shapes[spec.name][axis] for spec in unshaped for axis in _batch_axes(spec)]
    if batch and batch not in rows:
        raise Refusal(f"--batch {batch} has no effect: the model or the inputs fix that extent")
    rng = np.random.default_rng(0)
    return {spec.name: _drawn(spec, shapes[spec.name], rng) for spec in missing}


def _parsed(
    sizes: Sequence[str], specs: Sequence[TensorSpec]
) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
    inputs = [spec.name for spec in specs]
    varying = [dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)]
    shapes, extents = {}, {}
    for item in sizes:
        name, _, typed = item.rpartition("=")
        numbers = typed.strip("()[], ").replace("x", ",").split(",")
        if not name or not all(number.strip().isdecimal() for number in numbers):
            raise Refusal(f"--size takes EXTENT=N or INPUT=N,N,..., not {item}")
        if name in varying and len(numbers) == 1:
            extents[name] = int(numbers[0])
        elif name in inputs:
            shapes[name] = tuple(map(int, numbers))
        else:
            raise Refusal(
                f"--size {item} fits nothing. The generated inputs are {inputs}, "
                f"and their varying extents {list(dict.fromkeys(varying))}"
            )
    return shapes, extents


def _batch_axes(spec: TensorSpec) -> list[int]:
    shape = spec.shape or ()
    named = [axis for axis, dim in enumerate(shape) if "batch" in str(dim).lower()]
    return named or [0][: len(shape)]


def _shape(spec: TensorSpec, extents: dict[str, int], batch: int) -> tuple[int, ...]:
    """Adds its choices to `extents`, so that other inputs agree with them."""
    if spec.shape is None:
        raise Refusal(f"input {spec.name!r} declares no shape: add --size {spec.name}=N,N,...")
    shape = []
    for axis, dim in enumerate(spec.shape):
        usual = batch if axis in _batch_axes(spec) else _usual(spec.shape, axis)
        if isinstance(dim, str):
            shape.append(extents.setdefault(dim, usual))
        else:
            shape.append(usual if dim is None else dim)
    return tuple(shape)


def _usual(shape: Sequence[int | str | None], axis: int) -> int:
    if "channel" in str(shape[axis]).lower():
        return 3
    is_image = len(shape) == 4 and "seq" not in str(shape[axis]).lower()
    return _IMAGE_EXTENT if is_image else _OTHER_EXTENT


def _drawn(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """1 is a valid token, index, length and mask nearly everywhere."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise Refusal(f"input {spec.name!r} would have more than {_MAX_ELEMENTS:,} elements")
    if spec.dtype.kind in "biu" or "mask" in spec.name:
        return np.ones(shape, spec.dtype)
    return rng.standard_normal(shape, np.float32).astype(spec.dtype, copy=False)
