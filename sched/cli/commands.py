"""Each command's arguments. Its work is imported when it runs, which keeps `--help` quick."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import clsched
from clsched.cli import options, text
from clsched.cli.options import Refusal

if TYPE_CHECKING:
    from clsched.cli.arrays import Arrays


def devices(as_json: options.Json = False) -> None:
    """List the OpenCL devices, best first, and try each."""
    from attrs import asdict

    found = clsched.devices()
    if as_json:
        print(json.dumps([asdict(device) for device in found], indent=2))
    elif found:
        text.print_table(
            [">#", "Device", "Kind", "Platform", "Driver", ">Units", ">Memory", "State"],
            [
                [
                    *(d.index, d.name, d.kind.upper(), d.platform, d.driver, d.compute_units),
                    *(text.size(d.memory_bytes), d.problem or "works"),
                ]
                for d in found
            ],
        )
    chosen = clsched.open_device()  # With none that works, its error says what to install.
    if not as_json:
        print(f"\nThe default is {chosen.name} ({chosen.cl_device.platform.name}).")


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save as .npz, .npy or .json."),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = "fp32",
    queues: options.Queues = None,
    portable: options.Portable = False,
) -> None:
    """Run a model once, and print or save its outputs."""
    from clsched.cli import arrays
    from clsched.cli.destination import Destination
    from clsched.cli.inputs import declared, files_among, read_inputs

    destination = None
    if output:
        destination = Destination(output, arrays.WRITERS, force, [model, *files_among(inputs)])

    async def work(engine: clsched.Engine) -> None:
        if output and output.suffix.lower() == ".npy" and len(engine.outputs) > 1:
            raise Refusal(f"the model has {len(engine.outputs)} outputs: save them as .npz")
        given = read_inputs(engine.inputs, inputs or [])
        if missing := [spec for spec in engine.inputs if spec.name not in given]:
            raise Refusal(f"give each input as NAME=FILE. Missing are {declared(missing)}")
        results = await engine.run(given)
        if destination:
            with destination.open() as file:
                arrays.WRITERS[destination.suffix](file, results)
        print(arrays.to_json(results) if as_json else arrays.summary(results, values=not output))

    _open(_engine(model, device, precision, queues, None, portable), work)


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    sizes: options.Sizes = None,
    clients: Annotated[
        list[int] | None,
        Option(min=1, max=4096, metavar="N", help="How many at once: 1, then 16, unless given."),
    ] = None,
    seconds: Annotated[
        float, Option(min=0, metavar="S", help="To measure for each number of clients.")
    ] = 3,
    as_json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = "fp32",
    queues: options.Queues = None,
    max_batch: options.MaxBatch = None,
    portable: options.Portable = False,
) -> None:
    """Measure latency and throughput. Inputs that are not given are generated."""
    from clsched.cli.bench import measure

    async def work(engine: clsched.Engine, example: Arrays) -> None:
        await measure(engine, example, clients or [1, 16], seconds, as_json)

    engine = _engine(model, device, precision, queues, max_batch, portable)
    _open(engine, _on_example(work, inputs, batch, sizes))


def tune(
    model: options.Model,
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    sizes: options.Sizes = None,
    device: options.Device = None,
    precision: options.Precision = "fp32",
    queues: options.Queues = None,
    max_batch: options.MaxBatch = None,
    portable: options.Portable = False,
) -> None:
    """Time a model's candidate kernels, and store the best."""
    from clsched.cli.tune import tune_with_progress

    engine = _engine(model, device, precision, queues, max_batch, portable)
    _open(engine, _on_example(tune_with_progress, inputs, batch, sizes))


def explain(
    model: options.Model,
    inputs: options.Inputs = None,
    batch: options.Batch = None,
    sizes: options.Sizes = None,
    timeline: Annotated[
        Path | None,
        Option(metavar="FILE.svg", help="Time each step, and draw the queues."),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
    device: options.Device = None,
    precision: options.Precision = "fp32",
    queues: options.Queues = None,
    max_batch: options.MaxBatch = None,
    portable: options.Portable = False,
) -> None:
    """Show a model's plan: fusions, queues, memory and batching."""
    from clsched.cli.destination import Destination
    from clsched.cli.explain import show_plan
    from clsched.cli.inputs import files_among

    picture = None
    if timeline:
        picture = Destination(timeline, [".svg"], force, [model, *files_among(inputs)])

    async def work(engine: clsched.Engine, example: Arrays) -> None:
        await show_plan(engine, example, picture, as_json)

    engine = _engine(model, device, precision, queues, max_batch, portable)
    _open(engine, _on_example(work, inputs, batch, sizes))


def _engine(
    model: Path,
    device: str | None,
    precision: options.Precision,
    queues: int | None,
    max_batch: int | None,
    portable: bool,
) -> clsched.Engine:
    try:
        return clsched.Engine(
            model,
            device=device,
            precision=precision,
            queues=queues,
            max_batch=max_batch,
            portable=portable,
        )
    except ValueError as error:
        raise Refusal(str(error)) from error


def _open(engine: clsched.Engine, work: Callable[[clsched.Engine], Awaitable[None]]) -> None:
    import asyncio

    async def main() -> None:
        async with engine:
            await work(engine)

    asyncio.run(main())


def _on_example(
    work: Callable[[clsched.Engine, Arrays], Awaitable[None]],
    files: list[str] | None,
    batch: int | None,
    sizes: list[str] | None,
) -> Callable[[clsched.Engine], Awaitable[None]]:
    """Give `work` the inputs in the files, and generated ones for the rest."""
    from clsched.cli.generate import generate_inputs
    from clsched.cli.inputs import described, read_inputs

    async def prepared(engine: clsched.Engine) -> None:
        given = read_inputs(engine.inputs, files or [])
        made = generate_inputs(engine.inputs, given, batch, sizes or [])
        try:
            await work(engine, given | made)
        except (clsched.InputError, clsched.ModelError) as error:
            if made:
                error.add_note(
                    f"(These inputs were generated: {described(made)}. "
                    "Set their shapes with --size, or give files as NAME=FILE.)"
                )
            raise

    return prepared
