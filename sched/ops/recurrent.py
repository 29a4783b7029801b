"""The recurrence of an RNN, a GRU or an LSTM: one launch for a whole sequence."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from attrs import frozen

from clsched.ctype import computed_dtype, literal, value_type
from clsched.errors import InputError
from clsched.extent import Sizes, ceil_div, typical
from clsched.graph import AxisMap, Call, Primitive
from clsched.kernel import DeviceInfo
from clsched.ops.functions import FUNCTIONS
from clsched.ops.workspace import Workspace, team_size
from clsched.site import Site
from clsched.tensor import Array, TensorType

BLOCK = 16
"""The units are padded to a multiple of this."""

type Cell = Literal["rnn", "gru", "gru_linear", "lstm"]
"""A "gru_linear" applies its reset gate after the product with the hidden state."""

GATES: dict[Cell, int] = {"rnn": 1, "gru": 3, "gru_linear": 3, "lstm": 4}


@frozen
class Activation:
    """One of `FUNCTIONS`, with the arguments after its first."""

    function: str
    parameters: tuple[float, ...] = ()


@frozen
class Recurrence(Primitive):
    """Gates are in ONNX's order, and each direction has its `backward` and its `activations`.

    The inputs are:
    - the inputs' share of each gate, with biases: (steps, batch, directions, gates, units);
    - the recurrent weights: (directions, gates, units, hidden);
    - the initial hidden state, and an LSTM's cell state: each (batch, directions, units);
    - if `extras`, peepholes or the bias within the reset gate: (directions, 3 or 1, units);
    - if `ragged`, each sample's length.
    The outputs are each step's hidden state and the last states: (steps or 1, batch, ...).
    """

    cell: Cell
    hidden: int
    backward: tuple[bool, ...]
    activations: tuple[tuple[Activation, ...], ...]
    clip: float | None = None
    coupled: bool = False
    """Whether an LSTM forgets as much as it admits."""
    extras: bool = False
    ragged: bool = False

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def bounds_range(self) -> bool:  # type: ignore[override]
        return all(a.function in ("sigmoid", "tanh") for each in self.activations for a in each)

    def _operands[T](self, inputs: Sequence[T]) -> tuple[T, T, list[T], T | None, T | None]:
        projected, weights, *rest = inputs
        lengths = rest.pop() if self.ragged else None
        extras = rest.pop() if self.extras else None
        return projected, weights, rest, extras, lengths

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        projected, _, initial, _, _ = self._operands(inputs)
        counts = (projected.shape[0], *(1 for _ in initial))
        return [TensorType(projected.dtype, (count, *initial[0].shape)) for count in counts]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        projected, weights, initial, extras, lengths = self._operands(
            [array.astype(np.float64) for array in inputs]
        )
        steps, batch, directions, _, units = projected.shape
        extras = np.zeros((directions, 3, units)) if extras is None else extras
        states, outputs = np.stack(initial), np.zeros((steps, batch, directions, units))
        for sample, direction in np.ndindex(batch, directions):
            length = steps if lengths is None else int(lengths[sample])
            if not 0 <= length <= steps:
                raise InputError(_bad_length(length, steps))
            state = states[:, sample, direction]
            for time in range(length)[:: -1 if self.backward[direction] else 1]:
                x = projected[time, sample, direction]
                state[:] = self._step(direction, x, weights[direction], extras[direction], state)
                outputs[time, sample, direction] = state[0]
        return [outputs, *states[:, None]]

    def _step(
        self, direction: int, x: Array, weights: Array, extras: Array, state: Array
    ) -> Sequence[Array]:
        def activated(number: int, argument: Array) -> Array:
            limit = self.clip if self.clip and number < 2 else np.inf
            chosen = self.activations[direction][number]
            function = FUNCTIONS[chosen.function].reference
            return np.asarray(function(np.clip(argument, -limit, limit), *chosen.parameters))

        old = state[0]
        products = weights @ old[: self.hidden]
        sums = x + products
        if self.cell == "rnn":
            return [activated(0, sums[0])]
        if self.cell == "lstm":
            admit = activated(0, sums[0] + extras[0] * state[1])
            keep = 1 - admit if self.coupled else activated(0, sums[2] + extras[2] * state[1])
            content = keep * state[1] + admit * activated(1, sums[3])
            return [activated(0, sums[1] + extras[1] * content) * activated(2, content), content]
        keep, reset = activated(0, sums[:2])
        if self.cell == "gru":
            recalled = weights[2] @ (reset * old)[: self.hidden]
        else:
            recalled = reset * (products[2] + extras[0])
        return [(1 - keep) * activated(1, x[2] + recalled) + keep * old]

    def lower(self, site: Site) -> None:
        projected, weights, initial, extras, lengths = self._operands(site.inputs)
        steps, batch, directions, _, units = projected.shape
        code, device, dtype = site.code(), site.device, computed_dtype(projected.dtype)
        blocked = weights.split(2, units // BLOCK, BLOCK).transposed((0, 2, 4, 1, 3))
        gate_by_gate = (0, 1, 3, 2, 4) if device.is_cpu else None
        # Samples share the loads of weights, once there are tiles enough for every compute unit.
        spare = typical(batch * directions) // device.compute_units
        rows = 4 if spare >= 4 else 2 if spare >= 2 else 1
        threads, tiles = team_size(code, units, 512), ceil_div(batch, rows) * directions
        work = Workspace.of(code, tiles, threads, 3 * rows * units * dtype.itemsize)

        def activation(number: int, argument: str, kind: str) -> str:
            def text(chosen: Activation) -> str:
                numbers = (f"(({kind}){literal(np.array(p, dtype))})" for p in chosen.parameters)
                return str(FUNCTIONS[chosen.function].floats).format(argument, *numbers, T=kind)

            return _per_direction(text(each[number]) for each in self.activations)

        def bad_length(sizes: Sizes, length: int) -> str:
            return _bad_length(length, sizes(steps))

        launch = code.launch(
            "recurrent",
            tiles=tiles,
            threads=threads,
            local_bytes=work.local_bytes,
            flops=2 * projected.size * self.hidden,
            op=self,
            work=work,
            real=value_type(dtype),
            width=BLOCK if device.is_cpu else 1,
            gates_at_once=_gates_at_once(self.gates, rows, device),
            block=BLOCK,
            rows=rows,
            steps=steps,
            batch=batch,
            units=units,
            clip=self.clip and literal(np.array(self.clip, dtype)),
            activation=activation,
            per_direction=_per_direction,
            projected=code.read(projected),
            weights=code.read(site.arranged(blocked, gate_by_gate)),
            initial=[code.read(view) for view in initial],
            extras=extras and code.read(extras),
            lengths=lengths and code.read(lengths),
            fault=lengths and code.write(site.check(bad_length)),
            outputs=[code.write(view) for view in site.outputs],
        )
        site.emit(launch)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        initial = self._operands(call.inputs)[2]
        batch_axes = [1, None, *(0 for _ in initial), *[None] * self.extras, *[0] * self.ragged]
        return [
            tuple(1 if axis == batch else None for axis in range(value.rank))
            for value, batch in zip(call.inputs, batch_axes, strict=True)
        ]


def _gates_at_once(gates: int, rows: int, device: DeviceInfo) -> int:
    """On a CPU, an even share whose sums leave four registers for the operands."""
    if not device.is_cpu:
        return gates
    most = max(1, (device.vector_registers - 4) // (rows * BLOCK // device.vector_width))
    return int(ceil_div(gates, ceil_div(gates, most)))


def _per_direction(expressions: Iterable[object]) -> str:
    first, *second = dict.fromkeys(expressions)
    return f"(direction ? ({second[0]}) : ({first}))" if second else f"({first})"


def _bad_length(length: int, steps: int) -> str:
    return f"a sequence's length is {length}, but there are {steps} steps"
