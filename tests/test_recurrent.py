"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest
from onnx_cases import KINDS, check_cases, together

from clsched import InputError
from clsched.onnx import load
from support import CPU, GPU, assert_close, launches, normal, onnxruntime_outputs, plan_for, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SETTINGS = [
    ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
    ("GRU", {"direction": "reverse", "clip": 0.7}),
    ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
    ("LSTM", {"direction": "bidirectional"}),
    (
        "LSTM",
        {
            "input_forget": 1,
            "clip": 0.9,
            "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
            "activation_alpha": [0.3, 0.1],
            "activation_beta": [0.4],
        },
    ),
]


def layer(rng, operator, attributes, *, steps=5, batch=3, hidden=19):
    """A case with every optional input, and those inputs."""
    directions, rows = (
        1 + (attributes.get("direction") == "bidirectional"),
        GATES[operator] * hidden,
    )
    weights = [
        normal(rng, directions, *shape) / hidden**0.5 for shape in ((rows, 7), (rows, hidden))
    ]
    inputs = {
        "x": normal(rng, steps, batch, 7),
        "lengths": rng.integers(1, steps + 1, batch).astype(np.int32),
        "h": normal(rng, directions, batch, hidden),
    }
    operands = ["x", *weights, normal(rng, directions, 2 * rows) / 4, "lengths", "h"]
    if operator == "LSTM":
        inputs["c"] = normal(rng, directions, batch, hidden)
        operands += ["c", normal(rng, directions, 3 * hidden)]
    return [(operator, operands, attributes | {"hidden_size": hidden})], inputs


@KINDS
@pytest.mark.parametrize("operator, attributes", SETTINGS)
def test_cells(rng, operator, attributes, facts):
    cases, inputs = layer(rng, operator, attributes, batch=7)
    check_cases(cases, inputs, outputs=2 + (operator == "LSTM"), facts=facts | {"compute_units": 2})


@pytest.mark.parametrize("vector_width, batch", [(4, 5), (8, 1), (8, 3), (8, 5), (16, 5)])
def test_gates_share_out_a_cpus_registers(rng, vector_width, batch):
    cases, inputs = layer(rng, "LSTM", {}, batch=batch, hidden=40)
    facts = CPU | {"vector_width": vector_width, "compute_units": 1}
    check_cases(cases, inputs, outputs=3, facts=facts)


@pytest.mark.oclgrind
@pytest.mark.parametrize("local_bytes", [64, 32768])
def test_state_in_either_memory(rng, local_bytes):
    cases, inputs = layer(rng, "GRU", {}, steps=3, batch=2, hidden=35)
    check_cases(
        cases, inputs, outputs=2, facts=GPU | {"local_bytes": local_bytes, "max_threads": 32}
    )


def test_launches_do_not_depend_on_the_length(rng):
    [(operator, operands, attributes)], _ = layer(rng, "LSTM", SETTINGS[3][1], hidden=16)
    requests = [{"x": normal(rng, steps, 2, 7)} for steps in (33, 60)]
    model = together([(operator, operands[:4], attributes)], requests[0], varying=(0,))
    graph = load(model.SerializeToString())
    first, second = ([each.name for each in launches(plan_for(graph, r))] for r in requests)
    assert first == second
    assert len(first) <= 3
    want = onnxruntime_outputs(model, requests[1])
    assert_close(run(model, requests[1], precision="fp16"), want, 5e-3)


def test_a_length_beyond_the_steps_is_refused(rng):
    cases, inputs = layer(rng, "RNN", {})
    with pytest.raises(InputError, match="length is 6, but there are 5"):
        run(together(cases, inputs), inputs | {"lengths": np.int32([1, 6, 2])})
