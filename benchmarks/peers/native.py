"""The native CPU engines."""

from collections.abc import Sequence

import numpy as np

from benchmarks.peers.base import Job, Runner
from benchmarks.samples import onnxruntime_session


class OnnxRuntime(Runner):
    def __init__(self, job: Job) -> None:
        self._inputs = job.inputs
        self._session = onnxruntime_session(job.model, job.threads)

    def run(self) -> Sequence[np.ndarray]:
        return self._session.run(None, self._inputs)


class OpenVino(Runner):
    """Install it with `--no-deps`, which leaves its telemetry package out."""

    def __init__(self, job: Job) -> None:
        import importlib.util

        if importlib.util.find_spec("openvino_telemetry"):
            raise RuntimeError("uninstall openvino-telemetry, which would report this run")
        import openvino

        core = openvino.Core()
        model = core.read_model(job.model)
        model.reshape({name: list(array.shape) for name, array in job.inputs.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # It would choose bf16 where the CPU has that.
            "INFERENCE_NUM_THREADS": job.threads,
        }
        self._inputs = job.inputs
        self._request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(self) -> Sequence[np.ndarray]:
        return self._request.infer(self._inputs, share_inputs=True).to_tuple()
