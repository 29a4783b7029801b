"""Matches the files on a command line to a model's inputs."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from clsched import TensorSpec
from clsched.cli import text
from clsched.cli.arrays import Array, Arrays, read
from clsched.cli.options import Refusal
from clsched.errors import listed


def read_inputs(specs: Sequence[TensorSpec], arguments: Sequence[str]) -> Arrays:
    names = [spec.name for spec in specs]
    inputs: Arrays = {}
    for argument in arguments:
        name, path = _split(argument, names)
        for key, array in _assigned(read(path, name), name, path, names).items():
            if key in inputs:
                raise Refusal(f"input {key!r} is given twice, the second time by {argument}")
            inputs[key] = array
    return inputs


def files_among(arguments: Sequence[str] | None) -> list[Path]:
    """Every path that the arguments could name, whatever the model's inputs are called."""
    parts = [argument.split("=") for argument in arguments or ()]
    return [_path("=".join(part[n:])) for part in parts for n in range(len(part))]


def described(arrays: Arrays) -> str:
    return ", ".join(text.tensor(name, a.dtype, a.shape) for name, a in arrays.items())


def declared(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(text.tensor(spec.name, spec.dtype, spec.shape) for spec in specs)


def _split(argument: str, names: Collection[str]) -> tuple[str | None, Path]:
    """Both a name and a path may contain "="."""
    if name := max((n for n in names if argument.startswith(f"{n}=")), key=len, default=None):
        if argument == f"{name}=":
            raise Refusal(f"a file must follow {argument}, with no space")
        return name, _path(argument.removeprefix(f"{name}="))
    if "=" in argument and not _path(argument).exists():
        raise Refusal(
            f"{argument} is no file, and the model has no input {argument.partition('=')[0]!r}. "
            f"It takes {listed(names)}"
        )
    return None, _path(argument)


def _path(typed: str) -> Path:
    """Most shells leave the ~ in NAME=~/FILE as it is."""
    return Path(os.path.expanduser(typed))


def _assigned(
    contents: Array | Arrays, name: str | None, path: Path, names: Sequence[str]
) -> Arrays:
    if isinstance(contents, dict):
        if name in contents:
            return {name: contents[name]}
        if not name and contents.keys() <= set(names):
            return contents
        # numpy.savez calls an array that it is given no name for arr_0.
        if len(contents) != 1 or not (name or "arr_0" in contents):
            wanted = f"not {name!r}" if name else f"but the model takes {listed(names)}"
            advice = "" if name else f". Pick its arrays with NAME={path}"
            raise Refusal(f"{path} holds {listed(contents)}, {wanted}{advice}")
        (contents,) = contents.values()
    if not name and len(names) != 1:
        raise Refusal(f"say which input {path} is, as NAME={path}. There are {listed(names)}")
    return {name or names[0]: contents}
