"""ONNX's normal noise."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.ctype import is_float
from clsched.errors import ModelError
from clsched.graph import Op, Value
from clsched.ops.converter import BUILDERS, OnnxNode, numpy_dtype
from clsched.ops.elementwise import Cast, apply
from clsched.ops.noise import Key, standard_normal


@frozen(eq=False)
class _RandomNormal(Op):
    """Built at load, so that one generator serves all of a node's plans."""

    node: OnnxNode
    key: Key

    def expand(self, *inputs: Value) -> Sequence[Value]:
        node = self.node
        dtype = numpy_dtype(node["dtype"]) if node.get("dtype") else inputs[0].dtype
        if not is_float(dtype):
            raise ModelError(f"normal noise cannot be {dtype}")
        noise = standard_normal(self.key(), inputs[0].shape if inputs else node["shape"])
        return [Cast(dtype)(apply("add", apply("mul", noise, node["scale"]), node["mean"]))]


def _random_normal(node: OnnxNode) -> Op:
    seed = None if node.get("seed") is None else np.float32(node["seed"]).view(np.uint32)
    return _RandomNormal(node, Key(np.random.default_rng(seed)))


BUILDERS.update(RandomNormal=_random_normal, RandomNormalLike=_random_normal)
