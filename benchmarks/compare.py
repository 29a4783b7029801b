"""Times clsched beside the peers that are installed, NumPy in to NumPy out, and checks outputs."""

import argparse
import itertools
import json
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks import samples
from benchmarks.cells import Cell, Worker
from benchmarks.peers import PEERS, Peer, ours
from benchmarks.report import print_report

_ROUNDS = 5
_PAUSE = 0.03
"""Between turns, for the last engine's threads to stop spinning."""
_CACHES = (
    "CLSCHED_CACHE",
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "POCL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    samples.add_arguments(parser, ["resnet50"], [1])
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed")
    add("--precision", nargs="*", choices=["fp32", "fp16"], default=["fp32"], help="clsched's")
    add("--queues", type=int, nargs="+", default=[0], help="a column each; 0 leaves it to clsched")
    add(
        "--tune",
        choices=["off", "alone", "parallel"],
        default="alone",
        help="`parallel` is quicker, but tunes while other processes use the device",
    )
    add("--threads", type=int, default=samples.cores(), help="for the peers' work on the host")
    add("--seconds", type=float, default=1.0, help="of timing for each cell")
    add("--first", action="store_true", help="also time first results, cold and warm, one by one")
    add("--processes", type=int, default=2 * samples.cores(), help="that prepare at once")
    add("--timeout", type=float, default=600, help="seconds until a preparation is given up")
    add("--json", type=Path, help="written again as results come")
    return parser.parse_args(argv)


def _engines(options: argparse.Namespace) -> dict[str, Peer]:
    engines = {}
    for precision, queues in itertools.product(options.precision, options.queues):
        name = f"clsched-{precision}" + (f"-q{queues}" if queues else "")
        settings = {"queues": queues or None, "portable": options.portable, "tune": options.tune}
        engines[name] = ours(precision, **settings)
    installed = [name for name, peer in PEERS.items() if peer.installed()]
    return engines | {n: PEERS[n] for n in (installed if options.peers is None else options.peers)}


def _time_together(rows: Sequence[Sequence[Cell]], options: argparse.Namespace) -> None:
    """Prepare all at once. Then the engines of each row take turns on a quiet machine."""
    teams = [[Worker(cell, options.threads, options.device) for cell in row] for row in rows]
    workers = list(itertools.chain(*teams))
    try:
        deadline = time.monotonic() + options.timeout
        for worker in workers:
            worker.answer(deadline - time.monotonic())
        for team in teams:
            for worker in team:
                worker.ask(options.timeout, "settle")
            for _, worker in itertools.product(range(_ROUNDS), team):
                time.sleep(_PAUSE)
                if answer := worker.ask(options.timeout, "time", options.seconds / _ROUNDS):
                    worker.cell.times += answer[0]
                    worker.cell.device_times += answer[1]
            for worker in team:
                worker.cell.figures |= worker.ask(options.timeout, "check") or {}
    finally:
        _end(workers)


def _time_first_results(cell: Cell, options: argparse.Namespace) -> None:
    """Two new processes in turn, with caches that are empty for the first."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: f"{folder}/{name}" for name in _CACHES}
        peer = cell.peer
        if peer.package == "clsched":
            peer = ours(**peer.settings | {"tune": "off"})
        for state in ("cold", "warm"):
            trial = Cell(cell.sample, cell.name, peer)
            worker = Worker(trial, options.threads, options.device, environment)
            try:
                start, check = worker.answer(options.timeout), worker.ask(options.timeout, "check")
            finally:
                _end([worker])
            if trial.failure:
                cell.failure = f"{state} start: {trial.failure}"
                return
            cell.figures |= {
                "import_s": start["import_s"],
                f"{state}_s": start["first_s"],
                f"{state}_peak_mb": check["peak_mb"],
                "error": max(cell.figures["error"], check["error"]),
            }


def _end(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.join()


def _save(cells: Sequence[Cell], path: Path | None) -> None:
    if path:
        packages = sorted({cell.peer.package for cell in cells if cell.times} - {"clsched"})
        document = {
            "command": sys.argv[1:],
            "machine": {"platform": platform.platform(), "cores": samples.cores()},
            "versions": {package: version(package) for package in packages},
            "cells": [cell.record() for cell in cells],
        }
        path.write_text(json.dumps(document, indent=1))


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if clsched failed or was wrong anywhere."""
    options = _arguments(argv)
    engines = _engines(options)
    cells: list[Cell] = []
    with tempfile.TemporaryDirectory() as folder:
        drawn = samples.make_samples(options, Path(folder))
        rows = [[Cell(sample, *engine) for engine in engines.items()] for sample in drawn]
        step = max(1, options.processes // max(len(engines), 1))
        for start in range(0, len(rows), step):
            wave = rows[start : start + step]
            _time_together(wave, options)
            for cell in itertools.chain(*wave):
                if options.first and not cell.failure:
                    _time_first_results(cell, options)
                cells.append(cell)
            _save(cells, options.json)
            print(f"{len(cells)} of {len(rows) * len(engines)} cells done", file=sys.stderr)
    print_report([cell.record() for cell in cells])
    return int(any(c.failure or c.wrong for c in cells if c.peer.package == "clsched"))
