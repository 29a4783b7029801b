"""Times the longest pause of the event loop while a model is loaded, compiled, run and closed.

The process imports nothing beforehand and has an empty cache, as at a service's first start.
"""

import argparse
import asyncio
import atexit
import os
import shutil
import tempfile
import time

import clsched

_TICK_SECONDS = 1e-3
_CLIENTS = 8


async def main(model: str) -> None:
    phase, longest = "load", dict.fromkeys(["load", "compile", "run", "close"], 0.0)

    async def tick() -> None:
        while True:
            start, during = time.perf_counter(), phase
            await asyncio.sleep(_TICK_SECONDS)
            longest[during] = max(longest[during], time.perf_counter() - start - _TICK_SECONDS)

    async def begin(name: str) -> None:
        nonlocal phase
        phase = name
        await asyncio.sleep(3 * _TICK_SECONDS)

    ticking = asyncio.create_task(tick())
    await begin("load")
    async with clsched.Engine(model) as engine:
        import numpy as np

        inputs = {
            spec.name: np.ones([1, *(_extent(spec, n) for n in spec.shape[1:])], spec.dtype)
            for spec in engine.inputs
        }
        await begin("compile")
        await engine.run(inputs)
        await begin("run")
        for _ in range(3):
            await asyncio.gather(*(engine.run(inputs) for _ in range(_CLIENTS)))
        await begin("close")
    await begin("close")
    ticking.cancel()
    print(", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in longest.items()))


def _extent(spec: clsched.TensorSpec, declared: int | str | None) -> int:
    return declared if isinstance(declared, int) else 224 if len(spec.shape) == 4 else 128


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("model", help="an ONNX file")
    # It is removed at exit, after any build that is still running in the background.
    os.environ["CLSCHED_CACHE"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["CLSCHED_CACHE"])
    asyncio.run(main(parser.parse_args().model))
