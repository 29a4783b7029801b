"""ONNX's RNN, GRU and LSTM: one product for all steps' inputs, and then the recurrence."""

from collections.abc import Sequence

from clsched.ctype import computed_dtype
from clsched.errors import ModelError, ShapeError
from clsched.extent import ceil_div
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.elementwise import Cast, apply
from clsched.ops.matmul import MatMul
from clsched.ops.pad import resized_with_zeros
from clsched.ops.recurrent import BLOCK, GATES, Activation, Cell, Recurrence
from clsched.ops.views import Expand, Reshape, Take, Transpose
from clsched.tensor import Shape

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_CELLS: dict[str, tuple[Cell, tuple[str, ...]]] = {
    "RNN": ("rnn", ("Tanh",)),
    "GRU": ("gru", ("Sigmoid", "Tanh")),
    "LSTM": ("lstm", ("Sigmoid", "Tanh", "Tanh")),
}
_ACTIVATIONS = {
    **{name: Activation(name) for name in ("relu", "tanh", "sigmoid", "softsign", "softplus")},
    "affine": Activation("affine", (1, 0)),
    "leakyrelu": Activation("prelu", (0.01,)),
    "thresholdedrelu": Activation("thresholded_relu", (1,)),
    "scaledtanh": Activation("scaled_tanh", (1, 1)),
    "hardsigmoid": Activation("hard_sigmoid", (0.2, 0.5)),
    "elu": Activation("elu", (1,)),
}


@converts(*_CELLS)
def _recurrent(
    node: OnnxNode,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
) -> Sequence[Value]:
    if x.rank != 3 or r.rank != 3:
        raise ShapeError(f"the input {x.shape} and the weights {r.shape} need 3 axes")
    cell = "gru_linear" if node.get("linear_before_reset") else _CELLS[node.op_type][0]
    backward, batch_first = _DIRECTIONS[node["direction"]], node.get("layout")
    directions, gates, hidden = len(backward), GATES[cell], int(r.shape[2])
    units, swap = BLOCK * ceil_div(hidden, BLOCK), Transpose((1, 0, 2))
    steps, batch, features = (x := swap(x) if batch_first else x).shape
    wide = Cast(computed_dtype(x.dtype))

    def by_gate(name: str, value: Value, count: int, *inner: int) -> Value:
        """(directions, count * hidden, ...) as (directions, count, units, ...)."""
        _require(name, value, (directions, count * hidden, *inner))
        split = Reshape((directions, count, hidden, *inner))(wide(value))
        return resized_with_zeros(split, 2, units)

    def state(name: str, value: Value | None) -> Value:
        if value is None:
            return Expand((batch, directions, units))(constant(0, wide.dtype))
        value = value if batch_first else swap(value)
        _require(f"{name}, with the batch first,", value, (batch, directions, hidden))
        return resized_with_zeros(wide(value), 2, units)

    columns = directions * gates * units
    matrix = Reshape((columns, features))(by_gate("W", w, gates, int(features)))
    projected = MatMul()(wide(x), Transpose((1, 0))(matrix))
    extras = peepholes and by_gate("P", peepholes, 3)
    if bias is not None:
        both = by_gate("B", bias, 2 * gates)
        own, recurrent = Take(1, 0, gates)(both), Take(1, gates, gates)(both)
        if cell == "gru_linear":
            extras = Take(1, 2, 1)(recurrent)
            recurrent = resized_with_zeros(Take(1, 0, 2)(recurrent), 1, gates)
        projected = apply("add", projected, Reshape((columns,))(apply("add", own, recurrent)))
    if lengths is not None:
        _require("sequence_lens", lengths, (batch,))

    recurrence = Recurrence(
        cell,
        hidden,
        backward,
        _activations(node, directions),
        node.get("clip"),
        bool(node.get("input_forget")),
        extras is not None,
        lengths is not None,
    )
    results = recurrence.expand(
        Reshape((steps, batch, directions, gates, units))(projected),
        by_gate("R", r, gates, hidden),
        state("initial_h", initial_h),
        state("initial_c", initial_c) if cell == "lstm" else None,
        extras,
        lengths,
    )
    every, *last = (Cast(x.dtype)(Take(3, 0, hidden)(result)) for result in results)
    last = [Reshape(value.shape[1:])(value) for value in last]
    if batch_first:
        return [Transpose((1, 0, 2, 3))(every), *last]
    return [Transpose((0, 2, 1, 3))(every), *map(swap, last)]


def _require(name: str, value: Value, shape: Shape) -> None:
    if value.shape != shape:
        raise ShapeError(f"{name} must have the shape {shape}, not {value.shape}")


def _activations(node: OnnxNode, directions: int) -> tuple[tuple[Activation, ...], ...]:
    """Those that take an alpha or a beta use up the node's lists in turn."""
    defaults = _CELLS[node.op_type][1]
    names, count = node.get("activations") or defaults * directions, len(defaults)
    if len(names) < count * directions or not all(name.lower() in _ACTIVATIONS for name in names):
        raise ModelError(f"{names} are not {count * directions} known activations")
    lists = [iter(node.get(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    chosen = [
        Activation(known.function, tuple(map(next, lists, known.parameters, strict=False)))
        for known in (_ACTIVATIONS[name.lower()] for name in names)
    ]
    return tuple(tuple(chosen[n * count : (n + 1) * count]) for n in range(directions))
