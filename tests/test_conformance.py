"""ONNX's node tests, its back-end interface, and the tables that say what is supported."""

import random

import numpy as np
import pytest
from conformance import FAILED, PASSED, UNCOUNTED, WRONG, all_cases, is_plain, judge
from onnx_cases import parsed

from clsched import DeviceError, InputError, onnx_backend
from clsched.device import open_device
from tools import write_tables

SAMPLE = 100


@pytest.fixture(scope="module")
def cases():
    return all_cases()


def test_node_cases(cases):
    whole = open_device().cl_device.platform.name.startswith("Intel")
    names = sorted(cases) if whole else random.Random(0).sample(sorted(cases), SAMPLE)
    outcomes = [judge(cases[name], cases) for name in names]
    assert [outcome for outcome in outcomes if outcome.verdict in (WRONG, FAILED)] == []
    plain = [outcome.verdict for outcome in outcomes if is_plain(cases[outcome.name])]
    assert plain.count(PASSED) >= (0.96 if whole else 0.9) * len(plain)


def test_the_judge_notices_wrong_and_folded_results(cases):
    def judged(name, **changes):
        return judge(type(cases[name])(**vars(cases[name]) | changes), cases).verdict

    assert judged("test_neg", data_sets=cases["test_abs"].data_sets) == WRONG
    assert judged("test_if") == UNCOUNTED
    assert judged("test_training_dropout_zero_ratio") == UNCOUNTED


def test_the_backend_interface():
    model = parsed("(float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }")
    prepared = onnx_backend.prepare(model)
    assert prepared.run([[3, 5], [1, 1]])[0].tolist() == [2, 4]
    assert prepared.run({"b": [1], "a": [7]})["y"].tolist() == [6]
    with pytest.raises(InputError, match="not 1 inputs"):
        prepared.run(np.float32([1]))
    prepared.close()
    assert onnx_backend.run_node(model.graph.node[0], [np.int32([5]), np.int32([7])])[0] == -2
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(parsed("(float a) => (float y) { y = own.Op(a) }"))
    with pytest.raises(DeviceError, match="'CPU'"):
        onnx_backend.prepare(model, "CUDA")


def test_the_operators_page_is_current():
    """Run tools/write_tables.py if this or the next test fails."""
    assert write_tables.OPERATORS.read_text("utf-8") == write_tables.operators_page()


def test_the_schemas_are_those_of_the_onnx_package():
    assert write_tables.SCHEMAS.read_text("utf-8") == write_tables.schema_lines()
