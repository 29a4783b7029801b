"""Tunes a model behind a progress bar."""

import time

from rich import progress
from rich.console import Console

from clsched import Engine
from clsched.cli import text
from clsched.cli.arrays import Arrays
from clsched.cli.inputs import described


async def tune_with_progress(engine: Engine, inputs: Arrays) -> None:
    print(f"{text.printable(engine.name)} on {engine.device.name}, with {described(inputs)}")
    start = time.perf_counter()
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    # Drawing takes time from the kernels that are being timed, so it is done seldom.
    with progress.Progress(
        "Tuning", *columns, console=Console(stderr=True), refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=1)
        await engine.warmup(inputs, progress=lambda share: bar.update(task, completed=share))
    if tuned := engine.stats().tuned:
        elapsed = text.duration(time.perf_counter() - start)
        print(f"Made {text.counted(tuned, 'choice')} in {elapsed}, for later runs on this device.")
    else:
        print("Nothing was left to tune.")
