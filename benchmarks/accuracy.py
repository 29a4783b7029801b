"""Checks models against ONNX Runtime, in fp32 and in fp16."""

import argparse
import asyncio
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import clsched
from benchmarks import samples
from benchmarks.peers import TOLERANCES
from benchmarks.report import print_table


async def _error(sample: samples.Sample, precision: str, options: argparse.Namespace) -> float:
    inputs = sample.inputs()
    settings = {"device": options.device, "portable": options.portable, "max_batch": 1}
    async with clsched.Engine(sample.model, precision=precision, **settings) as engine:
        if options.tune:
            await engine.warmup(inputs)
        # Later requests find the buffers as the one before left them.
        return max([sample.error([*(await engine.run(inputs)).values()]) for _ in range(3)])


def _check(sample: samples.Sample, precision: str, options: argparse.Namespace) -> float:
    return asyncio.run(_error(sample, precision, options))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    samples.add_arguments(parser, samples.CONVOLUTIONAL, [1, 3, 32])
    parser.add_argument("--precision", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    rows, failed = [], False
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(samples.cores(), multiprocessing.get_context("spawn")) as pool,
    ):
        checks = {
            sample: {p: pool.submit(_check, sample, p, options) for p in options.precision}
            for sample in samples.make_samples(options, Path(folder))
        }
        for sample, by_precision in checks.items():
            rows.append([sample.name, str(sample.batch)])
            for precision, check in by_precision.items():
                if check.exception():
                    good, text = False, f"{check.exception()!r:.100}"
                else:
                    good, text = check.result() < TOLERANCES[precision], f"{check.result():.1e}"
                rows[-1].append(text if good else f"{text} WRONG")
                failed |= not good
    limits = [f"{precision}, under {TOLERANCES[precision]:.0e}" for precision in options.precision]
    print_table("Relative L2 error against ONNX Runtime", ["model", "batch", *limits], rows)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
