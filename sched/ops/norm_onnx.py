"""ONNX's normalisations that use a tensor's own statistics."""

from collections.abc import Sequence

from clsched.errors import ShapeError
from clsched.graph import Value
from clsched.ops.converter import OnnxNode, converts, numpy_dtype
from clsched.ops.elementwise import Cast, apply
from clsched.ops.norm import Normalize
from clsched.ops.reduce import Reduce
from clsched.ops.views import Reshape
from clsched.tensor import normal_axis


def _affine(x: Value, scale: Value, bias: Value | None) -> Value:
    result = apply("mul", Cast(scale.dtype)(x), scale)
    result = result if bias is None else apply("add", result, bias)
    if result.shape != x.shape:
        raise ShapeError(f"the scale or the bias does not broadcast to {x.shape}")
    return result


@converts("LayerNormalization")
def _layer_norm(
    node: OnnxNode, x: Value, scale: Value, bias: Value | None = None
) -> Sequence[Value]:
    axes, epsilon = range(normal_axis(node["axis"], x.rank), x.rank), node["epsilon"]
    result = _affine(Normalize(axes, epsilon)(x), scale, bias)
    if node.output_count == 1:
        return [result]
    average, stashed = Reduce("mean", axes, keepdims=True), Cast(numpy_dtype(node["stash_type"]))(x)
    mean = average(stashed)
    variance = average(apply("square", apply("sub", stashed, mean)))
    return [result, mean, apply("div", 1, apply("sqrt", apply("add", variance, epsilon)))]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_norm(node: OnnxNode, x: Value, scale: Value) -> Value:
    """The second name is ONNX Runtime's, and has no schema to give defaults."""
    axes = range(normal_axis(node.get("axis", -1), x.rank), x.rank)
    return _affine(Normalize(axes, node.get("epsilon", 1e-5), centre=False)(x), scale, None)


@converts("InstanceNormalization")
def _instance_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    by_channel = Reshape((x.shape[1], *(1,) * (x.rank - 2)))
    normal = Normalize(range(2, x.rank), node["epsilon"])(x)
    return _affine(normal, by_channel(scale), by_channel(bias))


@converts("GroupNormalization")
def _group_norm(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    samples, channels, *space = x.shape
    groups = node["num_groups"]
    if groups <= 0 or channels % groups != 0:
        raise ShapeError(f"{channels} channels do not make {groups} groups")
    grouped = Reshape((samples, groups, channels // groups, *space))(x)
    # Before opset 21 there is one scale for each group, and from then on one for each channel.
    spread = Reshape((groups, channels // groups if node.opset >= 21 else 1, *(1,) * len(space)))
    normal = Normalize(range(2, grouped.rank), node["epsilon"])(grouped)
    return Reshape(x.shape)(_affine(normal, spread(scale), spread(bias)))
