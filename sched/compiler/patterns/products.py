"""Matrix products with constant weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from attrs import frozen

from clsched.compiler.matching import either_way
from clsched.compiler.rewrite import live_calls, rewrite
from clsched.extent import same, same_shape
from clsched.graph import Call, Value, constant
from clsched.ops.elementwise import Pointwise, apply
from clsched.ops.matmul import LoopBatchMatMul, MatMul
from clsched.ops.views import Concat, Expand, Reshape, Take

_MAX_WEIGHTS = 1 << 26
"""Elements in one merged matrix. Larger products gain nothing, and must fit in one buffer."""


def _is_linear(call: Call) -> bool:
    return (
        isinstance(call.op, LoopBatchMatMul)
        and bool(call.inputs[1].key)
        and call.inputs[1].rank == 2
    )


def unflattened_product(call: Call, _: Mapping[Value, int]) -> Value | None:
    """A product needs no reshape that merges its rows, and the batch stays an axis without it."""
    rows = call.inputs[0] if _is_linear(call) else None
    if rows is None or rows.call is None or not isinstance(rows.call.op, Reshape):
        return None
    source = rows.call.inputs[0]
    if source.rank <= rows.rank or not same(source.shape[-1], rows.shape[-1]):
        return None
    return Reshape(call.outputs[0].shape)(MatMul()(source, call.inputs[1]))


@frozen(eq=False)
class _Layer:
    weights: Value
    bias: Value | None
    result: Value


def merge_siblings(outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Products of one input, such as a layer's queries, keys and values, become one."""
    calls = live_calls(outputs)
    users: defaultdict[Value, list[Call]] = defaultdict(list)
    for call in calls:
        for value in call.inputs:
            users[value].append(call)
    siblings: defaultdict[Value, list[_Layer]] = defaultdict(list)
    returned = set(outputs.values())
    for call in filter(_is_linear, calls):
        layer = _layer(call, users, returned)
        # A layer with an elementwise user keeps its own kernel, which that user joins.
        if not any(isinstance(user.op, Pointwise | Concat) for user in users[layer.result]):
            siblings[call.inputs[0]].append(layer)
    families = {
        layer.result: layers
        for layers in siblings.values()
        if len(layers) > 1 and sum(layer.weights.size for layer in layers) <= _MAX_WEIGHTS
        for layer in layers
    }
    products = {call.outputs[0]: call for call in calls if _is_linear(call)}
    parts: dict[Value, Value] = {}

    def rule(call: Call, _: Mapping[Value, int]) -> Value | None:
        result = call.outputs[0]
        if result in families and result not in parts:
            own = products.get(result) or next(products[v] for v in call.inputs if v in products)
            parts.update(_merged(own.inputs[0], families[result]))
        return parts.get(result)

    return rewrite(outputs, rule) if families else dict(outputs)


def _layer(call: Call, users: Mapping[Value, Sequence[Call]], outputs: set[Value]) -> _Layer:
    weights, (product,) = call.inputs[1], call.outputs
    if len(users[product]) == 1 and product not in outputs:
        result = users[product][0].outputs[0]
        for _, bias in either_way(result, "add"):
            if bias.key and same_shape(bias.shape, weights.shape[1:]):
                return _Layer(weights, bias, result)
    return _Layer(weights, None, product)


def _merged(source: Value, layers: Sequence[_Layer]) -> dict[Value, Value]:
    whole = MatMul()(source, Concat(1)(*(layer.weights for layer in layers)))
    if any(layer.bias for layer in layers):
        zero = constant(np.zeros(1), whole.dtype)
        biases = (layer.bias or Expand(layer.weights.shape[1:])(zero) for layer in layers)
        whole = apply("add", whole, Concat(0)(*biases))
    parts, start = {}, 0
    for layer in layers:
        count = int(layer.weights.shape[1])
        parts[layer.result] = Take(whole.rank - 1, start, count)(whole)
        start += count
    return parts
