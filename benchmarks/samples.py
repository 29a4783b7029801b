"""Models, seeded inputs for them, and ONNX Runtime's outputs to check against."""

import argparse
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

type Arrays = dict[str, np.ndarray]

CONVOLUTIONAL = ("resnet50", "googlenet", "mobilenet_v2", "inception_v3", "squeezenet1_1", "unet")
FAMILIES = (
    *("dinov2_small", "swin_t", "llama", "wav2vec2_base", "deeplabv3", "ssdlite", "lstm"),
    *("gpt2", "t5", "whisper_encoder", "vit", "distilbert"),
)
"""From export_transformers.py."""
PUBLISHED = {"minilm": "onnx/model.onnx", "minilm_quantised": "onnx/model_quantized.onnx"}
"""Files of Xenova/all-MiniLM-L6-v2."""
FOLDER = Path(os.environ.get("MODELS", "models"))
_INDEX_BOUND = 1000
"""Integer inputs are mostly tokens or rows of a table."""


@dataclass(frozen=True)
class Sample:
    """Its arrays stay on disk, so that they count in no process's memory before it needs them."""

    model: Path
    batch: int
    stem: Path
    name: str

    def inputs(self) -> Arrays:
        return _loaded(f"{self.stem}.inputs.npz")

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        """The worst output's relative L2 error."""
        expected = _loaded(f"{self.stem}.outputs.npz").values()
        return max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))

    def row(self, number: int) -> Arrays:
        """The inputs of a request of one sample."""
        return {name: array[number : number + 1].copy() for name, array in self._inputs.items()}

    def row_error(self, number: int, outputs: Sequence[np.ndarray]) -> float:
        expected = [array[number : number + 1] for array in self._outputs.values()]
        return max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))

    @cached_property
    def allowance(self) -> float:
        """In a quantised model ties round either way. This error is a cosine of 0.99."""
        import onnx

        nodes = onnx.load(self.model, load_external_data=False).graph.node
        return 0.14 if any(node.op_type.endswith("QuantizeLinear") for node in nodes) else 0.0

    @cached_property
    def _inputs(self) -> Arrays:
        return self.inputs()

    @cached_property
    def _outputs(self) -> Arrays:
        return _loaded(f"{self.stem}.outputs.npz")


def _loaded(path: str) -> Arrays:
    with np.load(path) as archive:
        return dict(archive)


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape:
        raise ValueError(f"an output has the shape {got.shape}, not {want.shape}")
    exact = want.astype(np.float64)
    error = np.linalg.norm(got - exact) / max(np.linalg.norm(exact), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def cores() -> int:
    return os.process_cpu_count() or 1


def model_files(models: Sequence[str], folder: Path) -> list[Path]:
    """A path stands for itself. A name is a file in `folder`, made if it is missing."""
    names = [f"{model}.script" if model in FAMILIES else model for model in models]
    paths = [Path(name) if name.endswith(".onnx") else folder / f"{name}.onnx" for name in names]
    missing = {model: path for model, path in zip(models, paths, strict=True) if not path.exists()}
    for model in missing:
        if model.endswith(".onnx"):
            raise SystemExit(f"{model} does not exist")
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(_make, missing, missing.values()))
    return paths


def _make(name: str, path: Path) -> None:
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", PUBLISHED[name]), path)
        return
    # As a script, since from the root this project's kernels/ would hide Hugging Face's.
    script = "export_transformers.py" if name in FAMILIES else "export_models.py"
    command = [sys.executable, str(Path(__file__).with_name(script)), str(path.parent), name]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"})
    if not path.exists():
        raise SystemExit(f"{path} is missing and could not be exported: try `make models`")


def exported_inputs(model: Path) -> list[Arrays]:
    """The inputs that export_transformers.py left beside a model, if it is one of those."""
    name = model.name.partition(".")[0]
    paths = [model.with_name(f"{name}.{number}.npz") for number in (0, 1)]
    return [_loaded(str(path)) for path in paths if name in FAMILIES and path.exists()]


def onnxruntime_session(model: Path, threads: int, saved: Path | None = None) -> Any:
    """With `saved`, it writes the model there with its own fused operators."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if saved:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(saved)
    # Otherwise its 8-bit products saturate on x86 without VNNI, and can be 30% off.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def add_arguments(
    parser: argparse.ArgumentParser, models: Sequence[str], batches: Sequence[int]
) -> None:
    """What to run, and on which device."""
    add = parser.add_argument
    add("models", nargs="*", default=models, help="ONNX files, minilm, or names from export_*.py")
    add("--folder", type=Path, default=FOLDER, help="of named models; default: $MODELS or models")
    add("--batch", type=int, nargs="+", default=batches)
    add("--extent", nargs="+", default=[], metavar="NAME=N", help="default: 128, or 224 in images")
    add("--device", help="clsched's")
    add("--portable", action="store_true", help="let clsched use only standard OpenCL")


def make_samples(options: argparse.Namespace, folder: Path) -> list[Sample]:
    extents = {name: int(n) for name, n in (item.split("=") for item in options.extent)}
    paths = model_files(options.models, options.folder)
    stems = Counter(path.stem for path in paths)  # Exporters call most files model.onnx.
    samples = [
        Sample(path, batch, folder / str(n), path.stem if stems[path.stem] == 1 else str(path))
        for n, (path, batch) in enumerate(itertools.product(paths, options.batch))
    ]
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_write, samples, [extents] * len(samples)))
    return samples


def _write(sample: Sample, extents: Mapping[str, int]) -> None:
    session = onnxruntime_session(sample.model, threads=1)
    rng = np.random.default_rng(0)
    specs = session.get_inputs()
    if given := exported_inputs(sample.model):  # Their extents depend on each other.
        inputs = {spec.name: _repeated(given[-1][spec.name], spec, sample.batch) for spec in specs}
    else:
        inputs = {spec.name: _drawn(spec, sample, extents, rng) for spec in specs}
    np.savez(f"{sample.stem}.inputs.npz", **inputs)
    np.savez(f"{sample.stem}.outputs.npz", *session.run(None, inputs))


def _repeated(array: np.ndarray, spec: Any, batch: int) -> np.ndarray:
    return array if isinstance(spec.shape[0], int) else np.resize(array, (batch, *array.shape[1:]))


def _drawn(
    spec: Any, sample: Sample, extents: Mapping[str, int], rng: np.random.Generator
) -> np.ndarray:
    if sample.batch != 1 and spec.shape and isinstance(spec.shape[0], int):
        print(f"{sample.model.name}: {spec.name!r} has a fixed first extent", file=sys.stderr)
    usual = 224 if len(spec.shape) == 4 else 128
    shape = [
        dim if isinstance(dim, int) else extents.get(dim, usual if axis else sample.batch)
        for axis, dim in enumerate(spec.shape)
    ]
    name = spec.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype("float32" if name == "float" else name)
    if "mask" in spec.name:
        mask = np.ones(shape, dtype)
        mask[..., shape[-1] - shape[-1] // 8 :] = 0  # Engines skip a mask that hides nothing.
        return mask
    if dtype.kind == "f":
        return rng.standard_normal(shape, np.float32).astype(dtype)
    bound = 2 if "type" in spec.name or dtype.kind == "b" else _INDEX_BOUND
    return rng.integers(bound, size=shape).astype(dtype)
