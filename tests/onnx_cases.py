"""Many single ONNX nodes in one model, so that their kernels are built together."""

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser
from onnx.helper import make_node

from clsched.onnx import load
from support import CPU, GPU, onnx_model, onnxruntime_outputs, reference, run

KINDS = pytest.mark.parametrize("facts", [CPU, GPU], ids=["cpu", "gpu"])


def parsed(text):
    """A model from its graph in ONNX's text format. Its functions are in the domain "own"."""
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "own": 1]> model {text}')


def together(cases, inputs, opset=21, varying=(), outputs=1, first=()):
    """One model for many (operator, operands, attributes). An operand is a name or a constant."""
    nodes, constants = [], {}
    for number, (operator, operands, attributes) in enumerate(cases):
        names = [x if isinstance(x, str) else f"c{number}_{n}" for n, x in enumerate(operands)]
        constants |= {n: x for n, x in zip(names, operands, strict=True) if not isinstance(x, str)}
        domain, _, operator = operator.rpartition("::")
        results = [f"y{number}_{n}" for n in range(outputs)]
        nodes.append(make_node(operator, names, results, domain=domain, **attributes))
    names = [name for node in nodes for name in node.output]
    return typed(
        onnx_model([*first, *nodes], inputs, names, constants, opset=opset, varying=varying)
    )


def typed(model):
    """An output whose type ONNX cannot infer takes that of the last input."""
    for output in model.graph.output:
        if not output.type.tensor_type.elem_type:
            output.type.tensor_type.elem_type = model.graph.input[-1].type.tensor_type.elem_type
    return model


def check_cases(cases, inputs, *, want=None, opset=21, varying=(), outputs=1, **options):
    """Both the kernels and the references must agree with ONNX Runtime, or with `want`."""
    model = together(cases, inputs, opset, varying, outputs)
    want = want or onnxruntime_outputs(model, inputs).values()
    got, folded = run(model, inputs, **options), reference(load(model.SerializeToString()), inputs)
    each = [case for case in cases for _ in range(outputs)]
    for case, expected, *results in zip(each, want, got.values(), folded.values(), strict=True):
        for result in results:
            np.testing.assert_allclose(
                result, expected, 2e-5, 2e-5, err_msg=str(case[::2]), strict=True
            )


def subgraph(nodes, inputs, outputs, constants=None):
    """Inputs and outputs are names of float32 tensors, or map names to dtypes."""

    def described(names):
        dtypes = names if isinstance(names, dict) else dict.fromkeys(names, "float32")
        return [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), None)
            for n, t in dtypes.items()
        ]

    tensors = [numpy_helper.from_array(np.asarray(a), n) for n, a in (constants or {}).items()]
    return helper.make_graph(nodes, "body", described(inputs), described(outputs), tensors)
