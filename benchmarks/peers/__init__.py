"""The engines that the benchmark knows. Each is imported only in its own process."""

import importlib
import importlib.util
import shutil
from dataclasses import dataclass, field
from typing import Any

from benchmarks.peers.base import Job, Runner

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}
"""The relative errors that clsched promises."""
_PEER_ROUNDED = 5e-2
"""Peers round in more places, and only have to show that they run the same model."""


@dataclass(frozen=True)
class Peer:
    package: str
    runner: str
    """MODULE.CLASS within this package."""
    settings: dict[str, Any] = field(default_factory=dict)
    tolerance: float = TOLERANCES["fp32"]
    cuda: bool = False

    def installed(self) -> bool:
        found = importlib.util.find_spec(self.package) is not None
        return found and (not self.cuda or shutil.which("nvidia-smi") is not None)

    def load(self) -> type[Runner]:
        module, name = self.runner.split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def start(self, job: Job) -> Runner:
        return self.load()(job, **self.settings)


def _cuda_graph(tolerance: float, **settings: Any) -> Peer:
    return Peer("torch", "pytorch.CudaGraph", settings, tolerance, cuda=True)


PEERS = {
    "onnxruntime": Peer("onnxruntime", "native.OnnxRuntime"),
    "openvino": Peer("openvino", "native.OpenVino"),
    "tinygrad": Peer("tinygrad", "tiny.Tinygrad"),
    "torch-eager": Peer("torch", "pytorch.Eager", tolerance=_PEER_ROUNDED),
    "torch-graph-fp32": _cuda_graph(TOLERANCES["fp32"], precision="fp32"),
    "torch-graph-tf32": _cuda_graph(_PEER_ROUNDED, precision="tf32"),
    "torch-graph-fp16": _cuda_graph(_PEER_ROUNDED, precision="fp16"),
    "torch-compile-fp16": _cuda_graph(_PEER_ROUNDED, precision="fp16", compiled=True),
}


def ours(precision: str, **settings: Any) -> Peer:
    return Peer(
        "clsched", "own.Clsched", {"precision": precision, **settings}, TOLERANCES[precision]
    )
