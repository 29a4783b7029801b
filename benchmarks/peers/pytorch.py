"""PyTorch, on the modules that export_models.py exports. It cannot run other files."""

import math
import os
import statistics
import sys
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.peers.base import Job, Runner, repeated, timed

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")  # Many processes compile at once.

import torch
from torch import Tensor, nn

from benchmarks.export_models import MODELS


def _module(job: Job, precision: str) -> tuple[nn.Module, list[np.ndarray]]:
    """The seeded module, and the job's inputs in the order of its arguments."""
    if job.model.stem not in MODELS:
        raise NotImplementedError("not one of export_models.py")
    sys.modules["kernels"] = None  # transformers would take our folder for its optional package.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    spec = MODELS[job.model.stem]()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    return spec.model.eval().requires_grad_(False), [job.inputs[name] for name in spec.inputs]


class Eager(Runner):
    """As PyTorch comes: on CUDA, if there is one, its convolutions use tf32."""

    def __init__(self, job: Job) -> None:
        self._threads = job.threads
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.where = torch.cuda.get_device_name() if self._device == "cuda" else "cpu"
        module, self._inputs = _module(job, "tf32")
        self._module = module.to(self._device)

    def settle(self) -> None:
        torch.set_num_threads(self._threads)

    def run(self) -> Sequence[np.ndarray]:
        with torch.inference_mode():
            tensors = [torch.from_numpy(array).to(self._device) for array in self._inputs]
            return [self._module(*tensors).cpu().numpy()]


class Halved(nn.Module):
    """Computes in fp16 and channels last, between the model's own dtypes and layouts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.half().to(memory_format=torch.channels_last)

    def forward(self, *inputs: Tensor) -> Tensor:
        def halved(x: Tensor) -> Tensor:
            layout = torch.channels_last if x.dim() == 4 else torch.preserve_format
            return x.to(torch.float16, memory_format=layout) if x.is_floating_point() else x

        result = self.module(*[halved(x) for x in inputs])
        return result.to(torch.float32, memory_format=torch.contiguous_format)


def forward_for(
    job: Job, precision: str, compiled: bool, device: str = "cuda"
) -> tuple[Callable[..., Tensor], list[np.ndarray]]:
    module, inputs = _module(job, precision)
    module = (Halved(module) if precision == "fp16" else module).to(device).eval()
    if compiled:
        from torch._inductor import config

        config.freezing = True
        return torch.compile(module, dynamic=False), inputs
    return module, inputs


class Replay:
    """A stream and a CUDA graph that holds the model and both transfers, from pinned memory."""

    def __init__(self, forward: Callable[..., Tensor], inputs: Sequence[np.ndarray]) -> None:
        self._forward = forward
        self._stream = torch.cuda.Stream()
        self._sources = [torch.from_numpy(array) for array in inputs]
        self._pinned = [source.pin_memory() for source in self._sources]
        self._arrays = [(p.numpy(), a) for p, a in zip(self._pinned, inputs, strict=True)]
        self._resident = [source.cuda() for source in self._sources]
        self._stage = self._stage_serially
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(3):  # Compiling and cuDNN's search cannot be captured.
                result = forward(*self._resident)
        self._stream.synchronize()
        self._result = torch.empty(result.shape, dtype=result.dtype, pin_memory=True)
        self._output = self._result.numpy()
        self._whole = self._captured(self._request)
        self._compute = self._captured(lambda: forward(*self._resident))

    def _request(self) -> None:
        for resident, pinned in zip(self._resident, self._pinned, strict=True):
            resident.copy_(pinned, non_blocking=True)
        self._result.copy_(self._forward(*self._resident), non_blocking=True)

    def _captured(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            work()
        return graph

    def _stage_serially(self) -> None:
        for pinned, array in self._arrays:
            np.copyto(pinned, array)

    def _stage_on_threads(self) -> None:
        for pinned, source in zip(self._pinned, self._sources, strict=True):
            pinned.copy_(source)

    def adopt_thread(self) -> None:
        """Call once on the thread that will run requests."""
        torch.cuda.set_stream(self._stream)

    def choose_staging(self) -> float:
        """Returns a request's seconds when it is staged on one thread."""
        costs = {}
        for stage in (self._stage_serially, self._stage_on_threads):
            self._stage = stage
            costs[stage] = statistics.median(timed(self.run, 0.08))
        self._stage = min(costs, key=costs.__getitem__)
        return costs[self._stage_serially]

    def run(self) -> Sequence[np.ndarray]:
        self._stage()
        self._whole.replay()
        self._stream.synchronize()
        return [self._output.copy()]

    def device_time(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._compute.replay()  # Keeps the device busy while the timed one is launched.
        start.record(self._stream)
        self._compute.replay()
        end.record(self._stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3


class CudaGraph(Runner):
    def __init__(self, job: Job, precision: str, compiled: bool = False) -> None:
        self._threads, self._serial_seconds = job.threads, math.nan
        self.where = torch.cuda.get_device_name()
        self._replay = Replay(*forward_for(job, precision, compiled))
        self._replay.adopt_thread()

    def settle(self) -> None:
        torch.set_num_threads(self._threads)
        self._serial_seconds = self._replay.choose_staging()

    def figures(self) -> dict[str, float]:
        return {"serial_ms": self._serial_seconds * 1e3}

    def run(self) -> Sequence[np.ndarray]:
        return self._replay.run()

    def device_times(self, seconds: float) -> list[float]:
        return repeated(self._replay.device_time, seconds)
