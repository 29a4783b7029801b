"""ONNX's reductions, and Softmax and its kin."""

from clsched.extent import product
from clsched.graph import Op, Value
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.reduce import ArgReduce, Reduce
from clsched.ops.softmax import Hardmax, Softmax
from clsched.ops.views import Reshape
from clsched.tensor import normal_axis

_KINDS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceProd": "prod",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceL1": "l1",
    "ReduceL2": "l2",
    "ReduceSumSquare": "sum_square",
    "ReduceLogSum": "log_sum",
    "ReduceLogSumExp": "log_sum_exp",
}


@converts(*_KINDS)
def _reduce(node: OnnxNode, source: Value, given: Value | None = None) -> Value:
    axes = node.get("axes", ()) if given is None else tuple(map(int, given.extents()))
    if not axes and not node.get("noop_with_empty_axes"):
        axes = range(source.rank)
    kind = _KINDS[node.op_type]
    if kind == "mean" and source.size == 0:
        kind = "sum"  # ONNX leaves it open. An exported EmbeddingBag needs ONNX Runtime's 0.
    return Reduce(kind, axes, bool(node.get("keepdims", 1)))(source)


@converts("ArgMax", "ArgMin")
def _arg_reduce(node: OnnxNode, source: Value) -> Value:
    kind = node.op_type.removeprefix("Arg").lower()
    keepdims, last = bool(node.get("keepdims", 1)), bool(node.get("select_last_index"))
    return ArgReduce(kind, node.get("axis", 0), keepdims, last)(source)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: OnnxNode, source: Value) -> Value:
    def along(axis: int) -> Op:
        if node.op_type == "Hardmax":
            return Hardmax(axis)
        return Softmax(axis, log=node.op_type == "LogSoftmax")

    if node.opset >= 13:
        return along(node.get("axis", -1))(source)
    # Earlier opsets treat all axes from `axis` on as one.
    axis = normal_axis(node.get("axis", 1), source.rank)
    rows = Reshape((*source.shape[:axis], product(source.shape[axis:])))(source)
    return Reshape(source.shape)(along(axis)(rows))
