"""Run a graph or an ONNX model on the engine, and compare it with something independent."""

import anyio
import numpy as np
import pytest

import clsched
from clsched.builder import GraphBuilder
from clsched.compiler import Options, compile_plan
from clsched.compiler.trace import trace
from clsched.graph import Value, evaluate
from clsched.kernel import DeviceInfo, Launch
from clsched.tensor import TensorType

CPU = {"kind": "cpu", "ptx": 0}
GPU = {"kind": "gpu", "ptx": 0, "vector_width": 4, "max_threads": 256, "local_bytes": 32768}
SMALL_GPU = {**GPU, "max_threads": 64, "local_bytes": 16384, "fp64": False}
"""Values for `facts`, with which any device runs the kernels of another kind."""
EACH_KIND = pytest.mark.parametrize(
    "facts", [None, CPU, GPU, SMALL_GPU], ids=["own", "cpu", "gpu", "small"]
)

DEVICES = {
    "gpu": DeviceInfo(),
    "cpu": DeviceInfo("cpu", "cpu", 4, vector_width=8, fp64=True, concurrent_writes=True),
    "hopper": DeviceInfo("hopper", "gpu", 132, 1024, 227 << 10, ptx=90, concurrent_writes=True),
}
"""For tests that only compile."""

TOLERANCE = {"fp32": 1e-5, "fp16": 1e-2}


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def with_non_finite(rng, array, count=3):
    """A copy with so many of each infinity, and of NaNs."""
    spoiled = array.copy()
    places = rng.choice(array.size, 3 * count, replace=False)
    spoiled.flat[places] = np.repeat([np.inf, -np.inf, np.nan], count)
    return spoiled


def graph_of(function, *arrays, varying=(0,)):
    """The graph of `function(builder, *tensors)` and its inputs. The axes `varying` may vary.

    Inputs are named x0, x1... and outputs y0, y1...
    """
    builder = GraphBuilder()
    inputs = {f"x{number}": array for number, array in enumerate(arrays)}
    tensors, examples = [], {}
    for name, array in inputs.items():
        dims = [f"d{axis}_{n}" if axis in varying else n for axis, n in enumerate(array.shape)]
        examples |= {d: n for d, n in zip(dims, array.shape, strict=True) if isinstance(d, str)}
        tensors.append(builder.input(name, dims, array.dtype))
    results = function(builder, *tensors)
    for number, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        builder.output(f"y{number}", result)
    return builder.build(**examples), inputs


def engine_for(model, *, facts=None, **options):
    """An engine whose compiler sees `facts` in place of those fields of its `DeviceInfo`."""
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    return clsched.Engine(model, facts=facts, **options)


def run_each(model, requests, **options):
    """The outputs of several requests in turn, on one engine."""

    async def main():
        async with engine_for(model, **options) as engine:
            return [await engine.run(inputs) for inputs in requests]

    return anyio.run(main)


def run(model, inputs, **options):
    return run_each(model, [inputs], **options)[0]


def reference(graph, inputs):
    """The outputs by the ops' NumPy references, before any of the compiler's passes."""
    values = {n: Value(TensorType(a.dtype, a.shape), runtime=True) for n, a in inputs.items()}
    outputs = trace(graph, values)
    arrays = evaluate(list(outputs.values()), {values[name]: inputs[name] for name in inputs})
    return dict(zip(outputs, arrays, strict=True))


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


def assert_close(got, want, tolerance=TOLERANCE["fp32"]):
    """Arrays, or dicts of them: floats by relative L2 error, and all else exactly."""
    if isinstance(want, dict):
        assert list(got) == list(want)
        for name in want:
            assert_close(got[name], want[name], tolerance)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    inexact = np.isfinite(want) if want.dtype.kind == "f" else np.zeros(want.shape, bool)
    np.testing.assert_array_equal(got[~inexact], want[~inexact])
    error = relative_error(got[inexact], want[inexact])
    assert error <= tolerance, f"the relative error is {error:.2e}"


def check(function, *arrays, varying=(0,), tolerance=None, **options):
    """Run `function(builder, *tensors)` and compare it with the references."""
    graph, inputs = graph_of(function, *arrays, varying=varying)
    outputs = run(graph, inputs, **options)
    assert_close(outputs, reference(graph, inputs), tolerance or _tolerance(options))
    return outputs


def plan_for(graph, inputs, device=None, **options):
    """Compile without a device."""
    shapes = [inputs[spec.name].shape for spec in graph.inputs]
    return compile_plan(graph, shapes, device or DeviceInfo(), Options(**options))


def launches(plan):
    return [step.action for step in plan.steps if isinstance(step.action, Launch)]


def onnx_model(nodes, inputs, outputs=None, constants=None, *, opset=21, varying=()):
    """A model of `onnx.helper` nodes. `inputs` and `constants` map names to arrays.

    The outputs are the last node's unless they are named.
    """
    from onnx import helper, numpy_helper, shape_inference

    def described(name, array):
        dims = [f"d{axis}_{n}" if axis in varying else n for axis, n in enumerate(array.shape)]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, dims)

    nodes = nodes if isinstance(nodes, list) else [nodes]
    graph = helper.make_graph(
        nodes,
        "test",
        [described(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(n) for n in outputs or nodes[-1].output if n],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (constants or {}).items()],
    )
    domains = {node.domain for node in nodes} - {""}
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=imports, ir_version=10)
    )


def onnxruntime_outputs(model, inputs):
    """`model` is a ModelProto or a path."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def check_onnx(model, inputs, *, tolerance=None, **options):
    """Run an ONNX model and compare it with ONNX Runtime."""
    outputs = run(model, inputs, **options)
    assert_close(outputs, onnxruntime_outputs(model, inputs), tolerance or _tolerance(options))
    return outputs


def _tolerance(options):
    return TOLERANCE[options.get("precision", "fp32")]
