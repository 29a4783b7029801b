"""Moves views out of the way: out of chains that would copy, and from between ops that can fuse."""

from collections.abc import Mapping, Sequence

from clsched.extent import Extent, product, same, same_shape
from clsched.graph import Call, Value
from clsched.ops.elementwise import Pointwise
from clsched.ops.views import Expand, Reshape, Transpose
from clsched.tensor import Shape, View, inverse

_MAX_VIEWS = 6
"""How long a chain of views an elementwise op is moved across."""


def fewer_views(call: Call, _: Mapping[Value, int]) -> Value | None:
    """Merge views that other rules have made neighbours, and reshapes around a transpose."""
    source = call.inputs[0].call if isinstance(call.op, Reshape | Transpose) else None
    if source is None:
        return None
    if type(source.op) is type(call.op):
        return call.op(*call.inputs)
    if isinstance(source.op, Transpose) and _merged_axes(source.inputs[0]):
        return call.op(transposed(source.inputs[0], source.op.permutation))
    return _split_first(call.outputs[0], source)


def _split_first(value: Value, source: Call) -> Value | None:
    """A reshape that splits axes, moved ahead of a transpose to where they were merged."""
    if not isinstance(source.op, Transpose):
        return None
    (inner,) = source.inputs
    if inner.call is None or not isinstance(inner.call.op, Reshape):
        return None
    if (groups := _groups(value.shape, source.outputs[0].shape)) is None:
        return None
    axes = [axis for n in inverse(source.op.permutation) for axis in groups[n]]
    return Transpose(inverse(axes))(Reshape([value.shape[axis] for axis in axes])(inner))


def transposed(value: Value, permutation: Sequence[int]) -> Value:
    """`Transpose`, moved ahead of a reshape that merges axes, where it may cancel another."""
    groups = _merged_axes(value)
    if groups is None or value.call is None:
        return Transpose(permutation)(value)
    finer = Transpose([axis for n in permutation for axis in groups[n]])(value.call.inputs[0])
    return Reshape([value.shape[n] for n in permutation])(finer)


def _merged_axes(value: Value) -> list[list[int]] | None:
    """If the value is a reshape that splits no axis: the source's axes in each of its own."""
    if value.call is None or not isinstance(value.call.op, Reshape):
        return None
    return _groups(value.call.inputs[0].shape, value.shape)


def _groups(shape: Shape, coarse: Shape) -> list[list[int]] | None:
    if not coarse:
        return None
    axis = 0
    groups: list[list[int]] = []
    for extent in coarse:
        covered: Extent = 1
        groups.append([])
        while axis < len(shape) and not same(covered, extent):
            covered *= shape[axis]
            groups[-1].append(axis)
            axis += 1
        if not same(covered, extent):
            return None
    groups[-1] += range(axis, len(shape))
    return groups if all(same(extent, 1) for extent in shape[axis:]) else None


def reshaped_broadcast(value: Value, old: Shape, new: Shape) -> Value | None:
    """What broadcasts to `new` as `value` does to `old`, which is reshaped to it, if anything."""
    view = View.fresh(value.dtype, value.shape).broadcast(old).reshaped(new)
    if view is None:
        return None
    pairs = zip(new, view.strides, strict=True)
    shape = [1 if same(stride, 0) else extent for extent, stride in pairs]
    return Reshape(shape)(value)


def elementwise_before_views(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """f(view(x), y) becomes view(f(x, inverse(y))) if f can then join the kernel that makes x."""
    result = call.outputs[0]
    if not isinstance(call.op, Pointwise) or result.size == 0:
        return None
    narrow = [
        v.call.inputs[0] if v.call and isinstance(v.call.op, Expand) else v for v in call.inputs
    ]
    if narrow != list(call.inputs):
        return Expand(result.shape)(call.op(*narrow))

    def can_join(value: Value) -> bool:
        op = value.call.op if value.call and not value.key and uses[value] <= 1 else None
        return op is not None and (op.takes_epilogue or isinstance(op, Pointwise))

    whole = [value for value in call.inputs if same_shape(value.shape, result.shape)]
    if any(map(can_join, whole)):
        return None
    for value in whole:
        views: list[Call] = []
        while value.call and isinstance(value.call.op, Reshape | Transpose):
            if uses[value] > max(1, call.inputs.count(value)) or len(views) == _MAX_VIEWS:
                break
            views.append(value.call)
            value = value.call.inputs[0]
        if views and can_join(value) and (moved := _across(call, views)):
            return moved
        # Such a reshape may have to copy, which f's kernel can do on the way.
        shuffled = [type(view.op) for view in views[:2]] == [Reshape, Transpose]
        if shuffled and (moved := _across(call, views[:1])):
            return moved
    return None


def _across(call: Call, views: Sequence[Call]) -> Value | None:
    inputs = list(call.inputs)
    for view in views:
        (source,), (result,) = view.inputs, view.outputs
        for number, value in enumerate(inputs):
            if value is result:
                inputs[number] = source
            elif same(value.size, 1):
                inputs[number] = Reshape(())(value)
            elif isinstance(view.op, Transpose):
                padded = Reshape((1,) * (result.rank - value.rank) + value.shape)(value)
                inputs[number] = Transpose(inverse(view.op.permutation))(padded)
            elif _must_copy(value, source.shape):
                return None
            elif before := reshaped_broadcast(value, result.shape, source.shape):
                inputs[number] = before
            else:
                return None
    value = call.op(*inputs)
    for view in reversed(views):
        value = view.op(value)
    return value


def _must_copy(value: Value, shape: Shape) -> bool:
    """Whether a transpose of a row-major tensor has no strides under that shape."""
    if value.key or value.call is None or not isinstance(value.call.op, Transpose):
        return False
    view = View.fresh(value.dtype, value.call.inputs[0].shape).transposed(value.call.op.permutation)
    return same(view.size, product(shape)) and view.reshaped(shape) is None
