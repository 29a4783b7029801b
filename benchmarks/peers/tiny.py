"""tinygrad's OpenCL back end with its JIT. It takes its library from OPENCL_PATH."""

import os
from collections.abc import Sequence

import numpy as np

from benchmarks.peers.base import Job, Runner

os.environ["DEV"] = "CL"

from tinygrad import Device, Tensor, TinyJit
from tinygrad.nn.onnx import OnnxRunner


class Tinygrad(Runner):
    def __init__(self, job: Job) -> None:
        self._inputs = job.inputs
        model = OnnxRunner(job.model)

        def forward(**inputs: Tensor) -> list[Tensor]:
            return [output.contiguous().realize() for output in model(inputs).values()]

        self._forward = TinyJit(forward, prune=True)  # Pruning does constant work only once.
        self.where = Device["CL"].device_name

    def settle(self) -> None:
        for _ in range(2):  # The second call captures, and the third replays.
            self.run()

    def run(self) -> Sequence[np.ndarray]:
        tensors = {name: Tensor(array).realize() for name, array in self._inputs.items()}
        return [output.numpy() for output in self._forward(**tensors)]
