"""What the server says about itself and its models."""

from collections.abc import Iterable
from importlib import metadata

from clsched.serve.codec import Port
from clsched.serve.repository import Model, Version

_PLATFORM = "onnx_onnxv1"


def server(*, read_only: bool) -> dict[str, object]:
    extensions = ["binary_tensor_data", "model_configuration", "schedule_policy"]
    extensions += [] if read_only else ["model_repository"]
    return {"name": "clsched", "version": metadata.version("clsched"), "extensions": extensions}


def model_metadata(model: Model, version: Version) -> dict[str, object]:
    def tensors(ports: Iterable[Port]) -> list[object]:
        return [{"name": p.name, "datatype": p.datatype, "shape": p.shape} for p in ports]

    return {
        "name": model.name,
        "versions": list(model.versions),
        "platform": _PLATFORM,
        "inputs": tensors(version.codec.inputs.values()),
        "outputs": tensors(version.codec.outputs.values()),
    }


def model_config(model: Model, version: Version) -> dict[str, object]:
    """To Triton's clients, a max_batch_size of 0 means that `dims` has every axis."""

    def tensors(ports: Iterable[Port]) -> list[object]:
        return [{"name": p.name, "data_type": f"TYPE_{p.datatype}", "dims": p.shape} for p in ports]

    return {
        "name": model.name,
        "platform": _PLATFORM,
        "max_batch_size": 0,
        "input": tensors(version.codec.inputs.values()),
        "output": tensors(version.codec.outputs.values()),
    }


def index(models: Iterable[Model]) -> list[dict[str, str]]:
    rows = []
    for model in models:
        for number, version in model.versions.items():
            reason = version.failure or ""
            state = "UNAVAILABLE" if reason else "READY"
            rows.append({"name": model.name, "version": number, "state": state, "reason": reason})
        if not model.versions:
            rows.append({"name": model.name, "state": "UNAVAILABLE", "reason": "unloaded"})
    return rows
