"""ONNX's gathers and scatters."""

from clsched.errors import ModelError, ShapeError
from clsched.graph import AxisMap, Value
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.counting import positions
from clsched.ops.elementwise import apply
from clsched.ops.gather import Gather
from clsched.ops.indexed import GatherAt, ScatterAt
from clsched.ops.views import Reshape, Take, all_axes_but
from clsched.tensor import Shape, normal_axis


@converts("Gather")
def _gather(node: OnnxNode, source: Value, indices: Value) -> Value:
    return Gather(node.get("axis", 0))(source, indices)


def _element_places(node: OnnxNode, tensor: Value, indices: Value) -> AxisMap:
    if indices.rank != tensor.rank:
        raise ShapeError(f"the indices {indices.shape} need the rank of {tensor.shape}")
    return all_axes_but(normal_axis(node.get("axis", 0), tensor.rank), tensor.rank)


@converts("GatherElements")
def _gather_elements(node: OnnxNode, source: Value, indices: Value) -> Value:
    return GatherAt(_element_places(node, source, indices), indices.shape)(source, indices)


def _tuples(tensor: Value, indices: Value, batch: int) -> tuple[AxisMap, Shape, list[Value]]:
    """The places, the loop and the index tensors of an ND op."""
    last = indices.rank - 1
    if not 0 <= batch <= last or batch + indices.shape[last] > tensor.rank:
        raise ShapeError(f"the indices {indices.shape} do not suit the shape {tensor.shape}")
    if indices.shape[:batch] != tensor.shape[:batch]:
        raise ShapeError(f"{indices.shape} and {tensor.shape} differ in their batch axes")
    count = int(indices.shape[last])
    inner = tensor.shape[batch + count :]
    spread = Reshape((*indices.shape[:last], *(1,) * len(inner)))
    places = (*range(batch), *(None,) * count, *range(last, last + len(inner)))
    parts = [spread(Take(last, number, 1)(indices)) for number in range(count)]
    return places, (*indices.shape[:last], *inner), parts


@converts("GatherND")
def _gather_nd(node: OnnxNode, source: Value, indices: Value) -> Value:
    places, loop, parts = _tuples(source, indices, node.get("batch_dims", 0))
    return GatherAt(places, loop)(source, *parts)


def _reduction(node: OnnxNode) -> str | None:
    name: str = node.get("reduction", "none")
    return None if name == "none" else name


@converts("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode, tensor: Value, indices: Value, updates: Value) -> Value:
    if indices.shape != updates.shape:
        raise ShapeError(f"the indices {indices.shape} and updates {updates.shape} differ")
    places = _element_places(node, tensor, indices)
    return ScatterAt(places, _reduction(node))(tensor, updates, indices)


@converts("ScatterND")
def _scatter_nd(node: OnnxNode, tensor: Value, indices: Value, updates: Value) -> Value:
    places, loop, parts = _tuples(tensor, indices, 0)
    if updates.shape != loop:
        raise ShapeError(f"the updates must have the shape {loop}, not {updates.shape}")
    return ScatterAt(places, _reduction(node))(tensor, updates, *parts)


@converts("TensorScatter")
def _tensor_scatter(
    node: OnnxNode, cache: Value, updates: Value, starts: Value | None = None
) -> Value:
    axis, mode = normal_axis(node.get("axis", -2), cache.rank), node.get("mode", "linear")
    if axis == 0 or mode not in ("linear", "circular"):
        raise ModelError(f"TensorScatter has no mode {mode!r} along axis {axis}")
    length = updates.shape[axis]
    if updates.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]):
        raise ShapeError(f"the update {updates.shape} does not suit the cache {cache.shape}")
    places = positions(length, 0, cache.rank - axis)
    if starts is not None:
        places = apply("add", Reshape((cache.shape[0], *(1,) * (cache.rank - 1)))(starts), places)
    if mode == "circular":
        places = apply("mod", places, cache.shape[axis])
    return ScatterAt(all_axes_but(axis, cache.rank))(cache, updates, places)
