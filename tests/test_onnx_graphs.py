"""What the importer makes of a model's structure: order, names, functions and limits."""

import re

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper
from onnx.helper import make_node
from onnx_cases import subgraph

from clsched import InputError, ModelError
from clsched.kernel import DeviceInfo, program_source
from clsched.onnx import load
from support import (
    assert_close,
    check_onnx,
    launches,
    normal,
    onnx_model,
    onnxruntime_outputs,
    plan_for,
    run,
)

X = {"x": np.float32([[1, -2, 3], [-4, 5, -6]])}


def model_of(nodes, functions=(), opset=21):
    """From "x" to "y", with nothing checked or inferred."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 3]) for name in "xy")
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    graph = helper.make_graph(nodes, "g", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def function(name, nodes, **keywords):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["a"], ["b"], nodes, opsets, **keywords)


def call(name, source, result, **attributes):
    return make_node(name, [source], [result], domain="own", **attributes)


def refusal(model):
    with pytest.raises(ModelError) as caught:
        load(model.SerializeToString())
    return str(caught.value)


def test_one_error_lists_every_unsupported_operator():
    branch = subgraph([call("InBranch", "x", "r")], [], ["r"])
    nodes = [
        make_node("NoSuchOp", ["x"], ["p"]),
        make_node("NoSuchOp", ["p"], ["q"]),
        make_node("Bernoulli", ["q"], ["c"], dtype=TensorProto.BOOL),
        make_node("If", ["c"], ["i"], then_branch=branch, else_branch=branch),
        make_node("Mish", ["i"], ["m"]),
        call("F", "m", "y"),
    ]
    functions = [function("F", [call("InFunction", "a", "b")]), function("Unused", nodes[:1])]
    listed = refusal(model_of(nodes, functions, 17)).partition("unsupported operators: ")[2]
    assert listed == "Bernoulli, Mish (in opset 17), NoSuchOp, own::InBranch, own::InFunction"


def test_another_fault_does_not_hide_the_list():
    nodes = [
        make_node("Constant", [], ["s"], value_string="text"),
        make_node("StringSplit", ["s"], ["t", "n"]),
        call("Last", "t", "y"),
    ]
    assert re.search("StringSplit, own::Last; also, .*string tensors", refusal(model_of(nodes)))


@pytest.mark.parametrize(
    "nodes, cause",
    [
        ([make_node("Add", ["x", "y"], ["y"], "self")], "cycle through node 'self'"),
        (
            [make_node("Neg", [a], [b], b) for a, b in ("qy", "pq", "qp")],
            "cycle through node '[pq]'",
        ),
        ([make_node("Neg", ["z"], ["y"])], "computes the tensor 'z'"),
        ([make_node("Neg", ["x"], ["z"])], "computes the tensor 'y'"),
        ([make_node("Neg", ["x"], ["y"])] * 2, "defines 'y' a second time"),
        ([make_node("Neg", ["x", "x"], ["y"], "n")], "'n': Neg in opset 21 cannot have 2 inputs"),
        ([make_node("Add", ["", "x"], ["y"], "n")], "'n': Add in opset 21 needs its input 0"),
        ([make_node("Concat", ["x"], ["y"])], "needs the attribute 'axis'"),
        ([make_node("Softmax", ["x"], ["y"], axis=1.5)], "needs int for 'axis'"),
        ([make_node("ReduceMax", ["x"], ["y"], keepdims=2)], "needs 0 or 1 for 'keepdims'"),
        ([make_node("Relu", ["x"], ["y"], alpha=1.5)], "has no attribute 'alpha'"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(nodes, cause):
    assert re.search(cause, refusal(model_of(nodes)))


def test_a_cycle_through_a_subgraph():
    branch = subgraph([make_node("Neg", ["y"], ["r"])], [], ["r"])
    node = make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)
    assert "cycle" in refusal(model_of([node]))


def test_opsets_out_of_reach():
    assert "Add (in opset 6)" in refusal(model_of([make_node("Add", ["x", "x"], ["y"])], opset=6))
    assert "Neg (in opset 999)" in refusal(model_of([make_node("Neg", ["x"], ["y"])], opset=999))


@pytest.mark.parametrize("depth, cause", [(30, "nested over 24"), (5000, "nested over 100")])
def test_absurd_nesting(depth, cause):
    def field(number, contents):
        length, digits = len(contents), b""
        while length > 127:
            length, digits = length >> 7, digits + bytes([length & 127 | 128])
        return bytes([number << 3 | 2]) + digits + bytes([length]) + contents

    graph = b""  # Written by hand, since protobuf's own library cannot go so deep.
    for _ in range(depth):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    with pytest.raises(ModelError, match=cause):
        load(model_of([]).SerializeToString() + field(7, graph))


def test_functions_that_recurse_or_multiply():
    assert "recursive" in refusal(
        model_of([call("F", "x", "y")], [function("F", [call("F", "a", "b")])])
    )
    tower = [function("F0", [make_node("Neg", ["a"], ["b"])])]
    for level in range(1, 21):
        steps = (call(f"F{level - 1}", *pair) for pair in ("ap", "pq", "qb"))
        tower.append(function(f"F{level}", list(steps)))
    assert "over 1000000 nodes" in refusal(model_of([call("F20", "x", "y")], tower))


def test_functions_with_attributes_and_names_of_their_own():
    leaky, inner = make_node("LeakyRelu", ["a"], ["x"]), call("Leak", "a", "y")
    leaky.attribute.append(helper.make_attribute_ref("alpha", 1, ref_attr_name="slope"))
    inner.attribute.append(helper.make_attribute_ref("slope", 1, ref_attr_name="outer"))
    default = helper.make_attribute("slope", 0.5)
    functions = [
        function("Leak", [leaky, make_node("Add", ["x", "a"], ["b"])], attribute_protos=[default]),
        function("Outer", [inner, call("Leak", "y", "b")], attributes=["outer"]),
    ]
    nodes = [call("Outer", "x", "a", outer=0.25), call("Leak", "a", "y", slope=3.0)]
    want = X["x"] * np.where(X["x"] > 0, 8, 1.25 * 1.5 * 4).astype(np.float32)
    assert_close(run(model_of(nodes, functions), X)["y"], want)


def test_nodes_out_of_order():
    check_onnx(model_of([make_node("Exp", ["p"], ["y"]), make_node("Neg", ["x"], ["p"])]), X)


def test_weights_listed_as_inputs_and_outputs_that_no_node_makes():
    inputs = {**X, "w": np.float32([1, 2, 3])}
    nodes = [make_node("Add", ["x", "w"], ["y"]), make_node("Identity", ["y"], ["z"])]
    model = onnx_model(nodes, inputs, ["y", "z"], {"w": inputs["w"]})
    model.graph.output.extend(model.graph.input)
    outputs = check_onnx(model, X)
    assert not np.shares_memory(outputs["y"], outputs["z"])
    assert not np.shares_memory(outputs["x"], X["x"])


def test_an_output_of_another_dtype_than_declared_is_refused():
    with pytest.raises(ModelError, match=r"'y' is declared as float32, but .* int64"):
        run(model_of([make_node("Cast", ["x"], ["y"], to=TensorProto.INT64)]), X)


def test_outputs_that_are_bare_names():
    nodes = [make_node("NonZero", ["x"], ["p"]), make_node("Neg", ["x"], ["y"])]
    for names in (["y"], ["p", "y"]):
        model = model_of(nodes)
        model.graph.output.extend(ValueInfoProto(name=name) for name in names)
        assert load(model.SerializeToString()).outputs[0].dtype == np.float32
        assert_close(run(model, X), onnxruntime_outputs(model, X))
    model = model_of([make_node("SequenceConstruct", ["x"], ["y"])])
    model.graph.output[0].ClearField("type")
    with pytest.raises(ModelError, match="'y' is no tensor"):
        run(model, X)


def test_a_weight_that_is_listed_twice():
    model = onnx_model(make_node("Add", ["x", "w"], ["y"]), X, constants={"w": X["x"]})
    model.graph.initializer.append(model.graph.initializer[0])
    check_onnx(model, X)
    model.graph.initializer[1].raw_data = (X["x"] + 1).tobytes()
    with pytest.raises(ModelError, match="'w' a second time, with other contents"):
        run(model, X)


NAMES = ['"; } kernel void', "*/ #error\n", "{{ 1 / 0 }}{% raw %}", "%s{0}\\", "名前\0"]


@pytest.mark.parametrize("text", NAMES)
def test_names_stay_text(rng, text):
    x, w, i, c, y = (f"{text}{number}" for number in range(5))
    nodes = [make_node("MatMul", [x, w], [c], text), make_node("Gather", [c, i], [y], text + "g")]
    inputs = {x: X["x"], i: np.array([1, 0])}
    model = onnx_model(nodes, inputs, constants={w: (weights := normal(rng, 3, 4))})
    model.graph.name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = text
    assert_close(run(model, inputs), {y: (X["x"] @ weights)[::-1]})
    plan = plan_for(load(model.SerializeToString()), inputs)
    assert text not in program_source(launches(plan), DeviceInfo())
    with pytest.raises(InputError, match=re.escape(repr(text + "g"))):
        run(model, inputs | {i: np.array([1, 2])})


@pytest.mark.parametrize(
    "node",
    [
        make_node("Clip", ["x"], ["y"], min=-1.5),
        make_node("Pad", ["x"], ["y"], pads=[0, 1, 1, 0], value=7.0),
        make_node("Slice", ["x"], ["y"], starts=[1], ends=[3], axes=[1]),
        make_node("TopK", ["x"], ["y", "places"], k=2),
    ],
    ids=lambda node: node.op_type,
)
def test_attributes_that_later_became_inputs(node):
    check_onnx(onnx_model(node, X, opset=9), X)
