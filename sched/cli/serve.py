"""`clsched serve`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from clsched.cli import options

_TOKEN = "CLSCHED_TOKEN"


def serve(
    models: Annotated[
        list[Path],
        Argument(metavar="MODEL...", help="ONNX files, or folders laid out as Triton's."),
    ],
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    workers: Annotated[
        int, Option(min=1, metavar="N", help="Processes, each with a share of the cores.")
    ] = 1,
    token: Annotated[
        str | None,
        Option(metavar="TEXT", help=f"Require this bearer token. {_TOKEN} keeps it out of `ps`."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another name by which loopback is called. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call. Repeatable.")
    ] = None,
    read_only: Annotated[
        bool, Option("--read-only", help="Refuse requests to load and unload.")
    ] = False,
    max_body: Annotated[
        int, Option(min=1, metavar="BYTES", help="The largest body, also once decompressed.")
    ] = 64 << 20,
    max_waiting: Annotated[
        int, Option(min=1, metavar="N", help="Requests that may wait for one model.")
    ] = 1024,
    drain: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long requests may go on after SIGTERM.")
    ] = 25,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Option(help="debug logs every request.")
    ] = "info",
    device: options.Device = None,
    precision: options.Precision = "fp32",
    queues: options.Queues = None,
    max_batch: options.MaxBatch = None,
    portable: options.Portable = False,
) -> None:
    """Serve models over HTTP, with the Open Inference Protocol."""
    try:
        from clsched.serve import Server, process
        from clsched.serve.workers import supervise
    except ModuleNotFoundError as error:
        raise options.Refusal(
            f"{error.name} is missing: install clsched with its extra, as in clsched[serve]"
        ) from None

    # typer would take an empty variable for an unset one, and leave the server open to all.
    token = os.environ.get(_TOKEN) if token is None else token
    make = partial(
        Server,
        models,
        token=token,
        max_body=max_body,
        allow_hosts=allow_host or (),
        allow_origins=allow_origin or (),
        read_only=read_only,
        max_waiting=max_waiting,
        device=device,
        precision=precision,
        queues=queues,
        max_batch=max_batch,
        portable=portable,
    )
    try:
        server = make()
    except ValueError as error:
        raise options.Refusal(str(error)) from None
    settings = process.Settings(host, port, drain, log_level, has_token=token is not None)
    with process.logs(log_level):
        if workers == 1:
            process.serve_alone(server, settings)
        else:
            supervise(make, settings, workers)
