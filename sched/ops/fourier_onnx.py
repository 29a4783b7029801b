"""ONNX's DFT and STFT."""

from clsched.ctype import computed_dtype
from clsched.errors import ModelError, ShapeError
from clsched.graph import Value
from clsched.ops.axes_onnx import single_extent
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.fourier import transform
from clsched.ops.pad import resized_with_zeros
from clsched.ops.strided import Frames
from clsched.ops.views import Reshape, Take, Transpose
from clsched.tensor import inverse, normal_axis


def _widened(signal: Value) -> Value:
    if signal.rank < 2 or signal.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal's last axis has 1 or 2 parts, unlike that of {signal.shape}")
    return Cast(computed_dtype(signal.dtype))(signal)


def _forward(node: OnnxNode, x: Value) -> Value:
    spectrum = transform(x, -1)
    return Take(x.rank - 2, 0, x.shape[-2] // 2 + 1)(spectrum) if node["onesided"] else spectrum


@converts("DFT")
def _dft(
    node: OnnxNode, signal: Value, length: Value | None = None, axis: Value | None = None
) -> Value:
    rank = signal.rank
    along = normal_axis(int(single_extent(axis)) if axis else node.get("axis", -2), rank)
    if along == rank - 1:
        raise ModelError("the last axis holds the parts of complex numbers")
    order = (*(other for other in range(rank - 1) if other != along), along, rank - 1)
    x = Transpose(order)(_widened(signal))
    mirrored = node["inverse"] and node["onesided"]
    n = int(single_extent(length) if length else 2 * (x.shape[-2] - 1) if mirrored else x.shape[-2])
    if n < 1:
        raise ShapeError(f"a transform cannot have the length {n}")
    if mirrored:
        # Each frequency below the middle stands for its mirror image too.
        x = resized_with_zeros(x, rank - 2, n // 2 + 1)
        twice = apply("mul", positions(n // 2 + 1, 0, 2), 2)
        x = apply("where", apply("equal", apply("mod", twice, n), 0), x, apply("mul", x, 2))
    x = resized_with_zeros(x, rank - 2, n)
    result = apply("div", transform(x, 1), n) if node["inverse"] else _forward(node, x)
    result = Take(rank - 1, 0, 1)(result) if mirrored else result
    return Cast(signal.dtype)(Transpose(inverse(order))(result))


@converts("STFT")
def _stft(
    node: OnnxNode,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
) -> Value:
    x = _widened(Reshape((*signal.shape, 1))(signal) if signal.rank == 2 else signal)
    n = int(single_extent(length) if length else window.size if window else x.shape[1])
    frames = Frames(1, n, int(single_extent(step)))(x)
    if window is not None:
        frames = apply("mul", frames, Reshape((n, 1))(Cast(x.dtype)(window)))
    return Cast(signal.dtype)(_forward(node, frames))
