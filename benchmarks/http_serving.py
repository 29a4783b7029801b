"""Time `clsched serve` over loopback with binary tensors, beside FastAPI with ONNX Runtime.

The servers take turns, and share the machine with the clients. Every answer is checked.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvloop

import clsched
from benchmarks import samples
from benchmarks.http_load import Exchange, load
from benchmarks.peers.own import request_times

_OWN = "clsched serve"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    samples.add_arguments(parser, ["dlrm"], [1])
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    parser.add_argument("--warm", type=float, default=15, help="seconds before clsched's turns")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--max-batch", type=int, help="clsched's")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for sample in samples.make_samples(options, Path(folder)):
            uvloop.run(compare(sample, options))


async def compare(sample: samples.Sample, options: argparse.Namespace) -> None:
    inputs, exchanges = sample.inputs(), _exchanges(sample, options.clients)
    async with clsched.Engine(
        sample.model, device=options.device, portable=options.portable, max_batch=options.max_batch
    ) as engine:
        await engine.warmup(inputs)  # The server finds the tuned choices in the cache.
        with _servers(sample.model, options) as ports:
            for name, port in ports.items():
                # Plans for batches are compiled in the background, once they are wanted.
                load(port, exchanges, options.warm if name.startswith(_OWN) else options.seconds)
            direct, alone, crowded = [], {name: [] for name in ports}, {name: [] for name in ports}
            for _ in range(options.turns):
                await asyncio.sleep(0.1)
                direct += await request_times(engine, inputs, options.seconds / 4)
                for name, port in ports.items():
                    await asyncio.sleep(0.1)  # ONNX Runtime's threads spin for a while.
                    alone[name] += load(port, exchanges[:1], options.seconds / 4)[1]
                    crowded[name].append(load(port, exchanges, options.seconds))
        print(f"{sample.model.stem}, batch {sample.batch}, on {engine.device.name}")
    print(f"{'':44}{'1 client':>10}{f'{options.clients} at once':>14}{'range':>18}{'p99':>10}")
    rates = {}
    for name, turns in crowded.items():
        each = sorted(rate for rate, _ in turns)
        rates[name] = statistics.median(each)
        p99 = statistics.quantiles([t for _, times in turns for t in times], n=100)[-1]
        print(
            f"{name:44}{statistics.median(alone[name]) * 1e3:7.3f} ms{rates[name]:12,.0f}/s"
            f"{f'{each[0]:,.0f} to {each[-1]:,.0f}':>18}{p99 * 1e3:7.1f} ms"
        )
    base = statistics.median(direct)
    added = statistics.median(alone[_OWN]) - base
    print(f"HTTP adds {added * 1e3:.3f} ms to the {base * 1e3:.3f} ms of engine.run.")
    best = max((rate for name, rate in rates.items() if not name.startswith(_OWN)), default=0)
    for name in (name for name in rates if best and name.startswith(_OWN)):
        print(f"{name} has {rates[name] / best:.2f} times the best peer's rate.")


def _exchanges(sample: samples.Sample, count: int) -> list[Exchange]:
    """Each client has other values, so that a mixed-up answer shows."""
    session, exchanges = samples.onnxruntime_session(sample.model, threads=1), []
    for number in range(count):
        inputs = {
            name: array * array.dtype.type(1 + number / count) if array.dtype.kind == "f" else array
            for name, array in sample.inputs().items()
        }
        exchanges.append(Exchange.of(sample.model.stem, inputs, session.run(None, inputs)))
    return exchanges


@contextlib.contextmanager
def _servers(model: Path, options: argparse.Namespace) -> Iterator[dict[str, int]]:
    """Their ports, by name."""
    own = ["clsched", "serve", model, *["--portable"] * options.portable]
    own += ["--device", options.device] if options.device else []
    own += ["--max-batch", options.max_batch] if options.max_batch else []
    cores = sorted(os.sched_getaffinity(0))
    commands = {_OWN: [own]}
    if len(cores) > 1:
        commands[f"{_OWN} --workers {len(cores)}"] = [[*own, "--workers", len(cores)]]
    if not options.no_peer:
        peer = ["benchmarks.http_peer", model, "--threads"]
        commands["FastAPI, one process"] = [[*peer, 1]]
        commands["FastAPI, one process with all cores"] = [[*peer, len(cores)]]
        commands["FastAPI, one process with a pool"] = [[*peer, 1, "--pooled"]]
        commands["FastAPI, a process for each core"] = [[*peer, 1]] * len(cores)
        commands["FastAPI, a process pinned to each core"] = [
            [*peer, 1, "--core", n] for n in cores
        ]
    with contextlib.ExitStack() as stack:
        ports = {}
        for name, workers in commands.items():
            with socket.create_server(("127.0.0.1", 0)) as probe:
                ports[name] = probe.getsockname()[1]
            for arguments in workers:
                stack.enter_context(_started([*arguments, "--port", ports[name]]))
        yield ports


@contextlib.contextmanager
def _started(arguments: Sequence[object]) -> Iterator[None]:
    command, lines = [sys.executable, "-m", *map(str, arguments)], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            for line in child.stdout:
                if "listening" in line:
                    break
                lines.append(line)
            else:
                raise SystemExit("".join(lines))
            yield
        finally:
            child.terminate()


if __name__ == "__main__":
    main()
