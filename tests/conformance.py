"""Runs the onnx package's node tests through `clsched.onnx_backend`.

    python tests/conformance.py [REGEX]

prints each case whose name matches and that does not pass, and then the counts.
"""

import collections
import contextlib
import re
import sys
import warnings
from unittest import mock

import numpy as np
from attrs import frozen
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import clsched
from clsched import compiler, onnx_backend
from clsched.compiler.known import Known
from clsched.kernel import Launch
from clsched.onnx.schemas import all_schemas
from clsched.plan import HostCall

PASSED, REFUSED, UNCOUNTED, WRONG, FAILED = "passed", "refused", "uncounted", "WRONG", "FAILED"

SHAPE_INPUTS = {
    "AffineGrid": {1},
    "BlackmanWindow": {0},
    "CenterCropPad": {1},
    "Col2Im": {1, 2},
    "ConstantOfShape": {0},
    "CumProd": {1},
    "CumSum": {1},
    "DFT": {1, 2},
    "Expand": {1},
    "HammingWindow": {0},
    "HannWindow": {0},
    "MaxUnpool": {2},
    "MelWeightMatrix": {0, 1},
    "OneHot": {1},
    "Pad": {1, 3},
    "Range": {0, 1, 2},
    "Reshape": {1},
    "Resize": {1, 2, 3},
    "STFT": {1, 3},
    "Slice": {1, 2, 3, 4},
    "Split": {1},
    "Squeeze": {1},
    "Tile": {1},
    "TopK": {1},
    "Unpack": {1},
    "Unsqueeze": {1},
    "Upsample": {1},
    **{name: {1} for name in all_schemas() if name.startswith("Reduce")},
}
"""The inputs that fix a shape or an axis. A case does not count if any other was folded."""

NOISE = dict.fromkeys(("test_dft_inverse", "test_dft_inverse_opset19"), 1e-6)
"""Wider absolute tolerances. These cases expect 1.9e-7, NumPy's rounding, where 0 is exact."""


@frozen
class Outcome:
    name: str
    verdict: str
    detail: str = ""


def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # The cases' own arithmetic overflows on purpose.
        return {case.name: case for case in collect_testcases(None)}


def is_plain(case):
    """Whether it takes and gives only tensors of NumPy's own real types."""
    plain = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1)} - {TensorProto.STRING}
    graph = case.model.graph
    return all(info.type.tensor_type.elem_type in plain for info in (*graph.input, *graph.output))


def judge(case, cases):
    """Run one case. It only passes if it is right and device kernels computed it."""
    plans, folded = [], []
    with _recording(compiler, "Plan", plans), _recording(Known, "of", folded):
        try:
            ((inputs, expected),) = case.data_sets
            outputs = onnx_backend.run_model(case.model, list(inputs))
        except clsched.ModelError as error:
            return Outcome(case.name, REFUSED, str(error))
        except Exception as error:
            return Outcome(case.name, FAILED, f"{type(error).__name__}: {error}")
    try:
        atol = max(case.atol, NOISE.get(case.name, 0))
        Runner.assert_similar_outputs(list(map(_array, expected)), outputs, case.rtol, atol)
    except AssertionError as error:
        return Outcome(case.name, WRONG, " ".join(str(error).split()))
    graph_inputs = {info.name for info in case.model.graph.input}
    original = cases.get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case)
    if names := ({op.name for op, _ in folded} & graph_inputs) - _shape_inputs(original.model):
        return Outcome(case.name, UNCOUNTED, f"the inputs {sorted(names)} were folded")
    if any(output.size for output in outputs) and not _on_device(plans):
        return Outcome(case.name, UNCOUNTED, "no kernel computed its outputs")
    return Outcome(case.name, PASSED)


def _array(item):
    return numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)


@contextlib.contextmanager
def _recording(module, name, made):
    original = getattr(module, name)

    def make(*arguments, **keywords):
        made.append(original(*arguments, **keywords))
        return made[-1]

    with mock.patch.object(module, name, make):
        yield


def _shape_inputs(model):
    return {
        name
        for node in model.graph.node
        for position, name in enumerate(node.input)
        if position in SHAPE_INPUTS.get(node.op_type, ())
    }


def _on_device(plans):
    """Whether kernels ran, and no plan had a host step write one of its outputs."""
    actions = [step.action for plan in plans for step in plan.steps]
    by_host = {view.storage for a in actions if isinstance(a, HostCall) for view in a.writes}
    results = {view.storage for plan in plans for view in plan.outputs.values()}
    return any(isinstance(action, Launch) for action in actions) and not by_host & results


def main(pattern=""):
    cases, counts, plain = all_cases(), collections.Counter(), collections.Counter()
    for name in filter(re.compile(pattern).search, cases):
        outcome = judge(cases[name], cases)
        counts[outcome.verdict] += 1
        plain[outcome.verdict] += is_plain(cases[name])
        if outcome.verdict != PASSED:
            print(f"{outcome.verdict:9} {name}: {outcome.detail[:300]}", flush=True)
    print(f"All cases: {dict(counts)}\nThose of plain tensor types: {dict(+plain)}")
    return counts[WRONG] + counts[FAILED] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
