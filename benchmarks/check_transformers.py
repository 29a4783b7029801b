"""Checks transformers, a recommender and other families against ONNX Runtime, in fp32 and fp16."""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import clsched
from benchmarks import samples
from benchmarks.report import print_table
from benchmarks.samples import FAMILIES, Arrays

NAMES = ("bert", "dlrm", *samples.PUBLISHED, *FAMILIES)
LIMITS = {"fp32": 1e-4, "fp16": 1e-2}
LEAST_COSINE = 0.99
"""Between a quantised model's sentence embeddings and ONNX Runtime's."""
LEAST_MATCHED = {"fp32": 1.0, "fp16": 0.9}
"""Of a detector's boxes. Near ties change their order, and in fp16 which ones are kept."""


def _texts(rng: np.random.Generator) -> Iterator[Arrays]:
    for shape in ((3, 19), (1, 128)):
        mask = np.ones(shape, np.int64)
        mask[-1, -5:] = 0
        ids, types = rng.integers(1000, 20000, shape), rng.integers(2, size=shape)
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def _cases(name: str, folder: Path) -> tuple[list[Path], list[Arrays]]:
    """A name's files, and inputs of two shapes."""
    rng, (path,) = np.random.default_rng(0), samples.model_files([name], folder)
    if name in FAMILIES:
        samples.onnxruntime_session(path, 1, saved=folder / f"{name}.optimised.onnx")
        return sorted(folder.glob(f"{name}.*.onnx")), samples.exported_inputs(path)
    if name != "dlrm":
        return [path], list(_texts(rng))
    return [path], [
        {
            "dense": rng.standard_normal((batch, 13), np.float32),
            "sparse": rng.integers(10_000, size=(batch, 26)),
        }
        for batch in (3, 256)
    ]


def _least_cosine(got: np.ndarray, want: np.ndarray, mask: np.ndarray) -> float:
    a, b = ((tokens * mask[..., None]).sum(1) for tokens in (got, want))
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def _matched(got: list[np.ndarray], want: list[np.ndarray]) -> tuple[float, float]:
    """The share of the expected detections that were found, and the error among those."""
    (boxes, _, labels), (true_boxes, _, true_labels) = got, want
    sides = (true_boxes[:, 2:] - true_boxes[:, :2]).max(1)
    apart = np.abs(true_boxes[:, None] - boxes).max(2)
    apart[true_labels[:, None] != labels] = np.inf
    found, nearest = apart.min(1) <= 0.05 * sides + 1, apart.argmin(1)
    errors = (
        samples.relative_error(a[nearest][found], b[found]) for a, b in zip(got, want, strict=True)
    )
    return float(found.mean()), max(errors)


async def _check(
    name: str, path: Path, requests: list[Arrays], options: argparse.Namespace
) -> list[str]:
    """A cell for each precision."""
    session = samples.onnxruntime_session(path, samples.cores())
    expected = [session.run(None, inputs) for inputs in requests]
    cells = []
    for precision in options.precision:
        settings = {"device": options.device, "portable": options.portable}
        try:
            async with clsched.Engine(path, precision=precision, **settings) as engine:
                results = [[*(await engine.run(inputs)).values()] for inputs in requests]
        except clsched.Error as error:
            cells.append(f"{error!r:.200} WRONG")
            continue
        runs = list(zip(results, expected, requests, strict=True))
        if name == "minilm_quantised":
            cosine = min(_least_cosine(a[0], b[0], x["attention_mask"]) for a, b, x in runs)
            good, text = cosine >= LEAST_COSINE, f"cosine {cosine:.4f}"
        elif name == "ssdlite":
            shares, errors = zip(*(_matched(got, want) for got, want, _ in runs), strict=True)
            if precision == "fp32":  # Boxes may swap places only with others of the same score.
                errors += tuple(samples.relative_error(got[1], want[1]) for got, want, _ in runs)
            good = min(shares) >= LEAST_MATCHED[precision] and max(errors) < LIMITS[precision]
            text = f"{max(errors):.1e} on the {min(shares):.0%} of boxes in common"
        else:
            worst = max(
                max(map(samples.relative_error, got, want, strict=True)) for got, want, _ in runs
            )
            good, text = worst < LIMITS[precision], f"{worst:.1e}"
        cells.append(text if good else f"{text} WRONG")
    return cells


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.check_transformers", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--folder", type=Path, default=samples.FOLDER, help="of exported models")
    parser.add_argument("--precision", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--device", help="clsched's")
    parser.add_argument("--portable", action="store_true", help="use only standard OpenCL")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names:
        paths, requests = _cases(name, options.folder)
        for path in paths:
            rows.append([path.stem, *asyncio.run(_check(name, path, requests, options))])
    limits = [f"{precision}, under {LIMITS[precision]:.0e}" for precision in options.precision]
    print_table("Relative L2 error against ONNX Runtime", ["model", *limits], rows)
    return int(any(cell.endswith("WRONG") for row in rows for cell in row))


if __name__ == "__main__":
    raise SystemExit(main())
