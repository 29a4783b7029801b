"""ONNX's standard back-end interface, `onnx.backend.base.Backend`. Its calls block."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from anyio.from_thread import start_blocking_portal
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from onnx.backend import base

import clsched

__all__ = [
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class PreparedModel(base.BackendRep):
    """An engine on an event loop of its own. It closes when it is dropped, or by `close`."""

    def __init__(self, model: ModelProto, **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            engine = clsched.Engine(model.SerializeToString(), **options)
            self._engine = stack.enter_context(self._portal.wrap_async_context_manager(engine))
            self.close = weakref.finalize(self, stack.pop_all().close)
        self._outputs = [info.name for info in model.graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order. The outputs can be indexed either way."""
        if not isinstance(inputs, Mapping):
            names = [spec.name for spec in self._engine.inputs]
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(names):
                raise clsched.InputError(f"the model takes {names}, not {len(listed)} inputs")
            inputs = dict(zip(names, listed, strict=True))
        outputs = self._portal.call(self._engine.run, {n: _array(x) for n, x in inputs.items()})
        named = base.namedtupledict("Outputs", self._outputs)
        return named(*(outputs[name] for name in self._outputs))


def _array(item: Any) -> Any:
    return numpy_helper.to_array(item) if isinstance(item, TensorProto) else item


class Backend(base.Backend):
    """ONNX's device "CPU" stands for arrays in host memory: the best OpenCL device computes.

    `engine_options` is a dict of `Engine`'s keywords, such as `device` and `precision`.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs).close()
        except clsched.ModelError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise clsched.DeviceError(f"pass 'CPU', not {device!r}, and see `engine_options`")
        return PreparedModel(model, **kwargs.get("engine_options", {}))

    @classmethod
    def run_model(
        cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        with contextlib.closing(cls.prepare(model, device, **kwargs)) as prepared:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(_array(item)) for name, item in given.items()}
        results = [name for name in node.output if name]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        if outputs_info:
            outputs = [_info(name, *info) for name, info in zip(results, outputs_info, strict=True)]
        sources = [_info(name, array.dtype, array.shape) for name, array in arrays.items()]
        opset = kwargs.get("opset_version", 1 if node.domain else defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, sources, outputs),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        if not outputs_info:
            model = shape_inference.infer_shapes(model)
        if not all(output.type.WhichOneof("value") for output in model.graph.output):
            raise clsched.ModelError(
                f"ONNX cannot infer the types of this {node.op_type}'s outputs: check its inputs "
                "and attributes, or pass outputs_info"
            )
        return cls.run_model(model, arrays, device, **kwargs)


def _info(name: str, dtype: np.dtype[Any], shape: Sequence[int]) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
