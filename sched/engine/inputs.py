"""Turns what callers pass into the arrays that a model takes, or says what is wrong with it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clsched.device import Device
from clsched.errors import InputError, listed
from clsched.queues import LARGE_BYTES
from clsched.queues.copies import Pinned
from clsched.tensor import MAX_ELEMENTS, Array, TensorSpec


def named(specs: Sequence[TensorSpec], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs in the model's order."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(
            f"inputs must map the names {listed(spec.name for spec in specs)} to arrays, "
            f"not be of type {type(inputs).__name__}"
        )
    if len(inputs) == len(specs):
        found = {spec.name: inputs[spec.name] for spec in specs if spec.name in inputs}
        if len(found) == len(specs):
            return found
    names = dict.fromkeys(spec.name for spec in specs)
    problems = []
    if missing := [name for name in names if name not in inputs]:
        problems.append(f"missing input {listed(missing)}")
    if unknown := [name for name in inputs if name not in names]:
        problems.append(f"unknown input {listed(unknown)}")
    raise InputError(f"{'; '.join(problems)}. The model takes {listed(names)}")


def is_clean(spec: TensorSpec, value: object) -> bool:
    kind = type(value)
    return (
        (kind is np.ndarray or kind is Pinned)
        and value.dtype == spec.dtype  # type: ignore[attr-defined]
        and value.flags.c_contiguous  # type: ignore[attr-defined]
    )


def clean_shapes(
    specs: Sequence[TensorSpec], inputs: Mapping[str, Any]
) -> tuple[tuple[int, ...], ...] | None:
    """The shapes of named inputs, if none needs converting."""
    shapes = []
    for spec in specs:
        if not is_clean(spec, value := inputs[spec.name]):
            return None
        shapes.append(value.shape)
    return tuple(shapes)


def is_on_device(value: object) -> bool:
    """Whether it is a pyopencl array. If so, someone has imported their slow module."""
    return isinstance(value, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


def is_quick(value: object) -> bool:
    """Whether converting it would not hold up an event loop."""
    if isinstance(value, list | tuple):
        return False
    return is_on_device(value) or getattr(value, "nbytes", 0) < LARGE_BYTES // 8


def converted(spec: TensorSpec, value: Any, device: Device) -> Any:
    """A contiguous array of the input's dtype, on the host or the device."""
    if is_on_device(value):
        return _device_array(spec, value, device)
    try:
        array = np.asarray(_plain(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not an array: {error}") from error
    check_shape(spec, array.shape)
    if array.size > MAX_ELEMENTS:  # A broadcast view can be, at no cost to the caller.
        raise InputError(f"input {spec.name!r} has more than {MAX_ELEMENTS:,} elements")
    if array.size * spec.dtype.itemsize > device.memory_budget:
        raise InputError(f"input {spec.name!r} is larger than the memory budget of {device.name}")
    return np.asarray(array, order="C") if array.dtype == spec.dtype else _cast(spec, array)


def _plain(value: Any) -> Any:
    """What NumPy can read without losing anything."""
    if hasattr(value, "detach"):  # A torch tensor. NumPy lacks its narrow floats.
        narrow = value.is_floating_point() and value.element_size() < 4
        return value.detach().float() if narrow else value.detach()
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError("it has masked values: use .filled()")
    return value


def check_shape(spec: TensorSpec, shape: Sequence[int]) -> None:
    if spec.shape is None or _fits(spec.shape, shape):
        return
    hint = ""
    if len(shape) >= 3 and _fits(spec.shape, (shape[0], shape[-1], *shape[1:-1])):
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        hint = f". It looks channels-last (NHWC) where NCHW is expected: use .transpose{order}"
    elif _fits(spec.shape, (1, *shape)):
        hint = ". It lacks the batch axis: use [None]"
    elif len(shape) == 3 and _fits(spec.shape, (1, shape[2], *shape[:2])):
        hint = ". It looks like one HWC image where NCHW is expected: use .transpose(2, 0, 1)[None]"
    wanted = ", ".join("?" if extent is None else str(extent) for extent in spec.shape)
    raise InputError(f"input {spec.name!r} has the shape {tuple(shape)}, not ({wanted}){hint}")


def _fits(declared: Sequence[int | str | None], shape: Sequence[int]) -> bool:
    return len(declared) == len(shape) and all(
        not isinstance(fixed, int) or fixed == extent
        for fixed, extent in zip(declared, shape, strict=True)
    )


def _cast(spec: TensorSpec, array: Array) -> Array:
    """Floats may be rounded to another float type. No integer may change, nor be made up."""
    if array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float64):
        raise InputError(f"input {spec.name!r} must hold numbers ({spec.dtype}), not {array.dtype}")
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype, order="C")
        if array.dtype.kind in "biu" or spec.dtype.kind in "biu":
            # Each test misses what the other sees: wrapped signs, and rounding of wide integers.
            changed = (result != array) | (result.astype(array.dtype) != array)
        else:
            changed = np.isfinite(array) & ~np.isfinite(result)
    if changed.any():
        raise InputError(
            f"input {spec.name!r} must be {spec.dtype}, which cannot hold its value "
            f"{array[changed].flat[0]}"
        )
    return result


def _device_array(spec: TensorSpec, array: Any, device: Device) -> Any:
    if array.context != device.context:
        raise InputError(
            f"input {spec.name!r} is in another OpenCL context. Make it with engine.device.queue, "
            "or pass a NumPy array"
        )
    if array.dtype != spec.dtype or not array.flags.c_contiguous:
        raise InputError(f"input {spec.name!r} is on the device, so must be row-major {spec.dtype}")
    return array.copy(device.queue) if array.offset and array.size else array
