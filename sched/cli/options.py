"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from clsched import Error


class Refusal(Error):
    """A command cannot do what was asked."""


Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    Argument(
        metavar="NAME=FILE",
        help="Inputs in .npy, .npz or JSON files. NAME= may be left out if the file names its "
        "arrays or the model has one input.",
        show_default=False,
    ),
]

Device = Annotated[
    str | None,
    Option(metavar="NAME", help="A number or part of a name from `clsched devices`."),
]
Precision = Annotated[
    Literal["fp32", "fp16"], Option(help="fp16 stores halves and accumulates in float32.")
]
Queues = Annotated[
    int | None, Option(min=1, metavar="N", help="Compute queues. 1 runs the steps in turn.")
]
MaxBatch = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most rows that requests merge into. 1 turns that off."),
]
Portable = Annotated[bool, Option("--portable", help="Use only standard OpenCL.")]

Batch = Annotated[
    int | None, Option(min=1, metavar="N", help="Rows in generated inputs: 1 unless given.")
]
Sizes = Annotated[
    list[str] | None,
    Option(
        "--size",
        metavar="NAME=N[,N...]",
        help="For generated inputs: a varying extent, as in sequence=64, or an input's whole "
        "shape, as in image=1,3,480,640. Repeatable.",
    ),
]

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Force = Annotated[bool, Option("--force", help="Replace the file to be written if it exists.")]
