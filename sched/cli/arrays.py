"""Arrays in .npy, .npz and JSON files."""

import io
import json
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from clsched.cli import text
from clsched.cli.options import Refusal

type Array = NDArray[Any]
type Arrays = dict[str, Array]

_DAMAGE = (ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def read(path: Path, wanted: str | None = None) -> Array | Arrays:
    """The file's one array, or its arrays by name: only `wanted`, if it has that.

    Its contents tell its format, whatever it is called.
    """
    contents = path.read_bytes()
    try:
        if contents.startswith(npy.MAGIC_PREFIX):
            return _from_npy(io.BytesIO(contents))
        if contents.startswith(b"PK"):
            return _from_npz(contents, wanted)
        return _from_json(contents, wanted)
    except _DAMAGE as error:
        raise Refusal(f"cannot read {path}: {error}") from error


def _from_npy(file: Any) -> Array:
    try:
        array: Array = npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds pickled Python objects, which are unsafe to load. Save arrays of "
                "numbers, as in numpy.savez(file, name=array)"
            ) from error
        raise
    if file.read(1):
        raise ValueError("more follows its first array. Save several arrays with numpy.savez")
    return array


def _from_npz(contents: bytes, wanted: str | None) -> Arrays:
    if not zipfile.is_zipfile(io.BytesIO(contents)):
        raise ValueError("it is a zip archive that is cut short")
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        members = _unique([(n[:-4], n) for n in archive.namelist() if n.endswith(".npy")])
        if not members:
            raise ValueError("it is a zip archive, such as torch.save writes, with no .npy in it")
        return {n: _from_npy(archive.open(members[n])) for n in _chosen(members, wanted)}


def _from_json(contents: bytes, wanted: str | None) -> Array | Arrays:
    if not contents.strip():
        raise ValueError("it is empty")
    if contents.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the data with `git lfs pull`")
    try:
        value = json.loads(contents, object_pairs_hook=_unique, parse_float=_finite)
    except UnicodeDecodeError as error:
        raise ValueError("it is not .npy, .npz or JSON") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not .npy or .npz, nor valid JSON: {error}") from error
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    if isinstance(value, dict):
        return {name: _numbers(repr(name), value[name]) for name in _chosen(value, wanted)}
    return _numbers("it", value)


def _chosen(names: Collection[str], wanted: str | None) -> Collection[str]:
    return [wanted] if wanted and wanted in names else names


def _finite(literal: str) -> float:
    if abs(number := float(literal)) == float("inf"):
        raise ValueError(f"the number {literal:.40} is too large")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} more than once")
    return dict(pairs)


def _numbers(subject: str, value: Any) -> Array:
    items = np.array(value, object)
    flat = items.ravel().tolist()
    for index, item in enumerate(flat):
        if isinstance(item, list):
            raise ValueError(f"{subject} is not an array: its rows differ in length or depth")
        if not isinstance(item, int | float):
            place = [int(n) for n in np.unravel_index(index, items.shape)]
            where = f" at {place}" if place else ""
            raise ValueError(f"{subject} has {json.dumps(item):.40}{where}, which is no number")
    array = np.array(value)
    if array.dtype.kind == "O":
        raise ValueError(f"{subject} has an integer of more than 64 bits")
    if array.dtype.kind == "f" and any(isinstance(n, int) and float(n) != n for n in flat):
        raise ValueError(f"{subject} has an integer that cannot be exact beside its other numbers")
    return array


def _standard(array: Array) -> Array:
    """.npy has no bfloat16, float8 or int4, but float32 holds them all exactly."""
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _write_npy(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    (array,) = arrays.values()
    npy.write_array(file, _standard(array))


def _write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """numpy.savez takes names as keywords, so it cannot save "file" or "allow_pickle"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, _standard(array))


def _write_json(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    file.write(f"{to_json(arrays)}\n".encode())


WRITERS: dict[str, Callable[[BinaryIO, Mapping[str, Array]], None]] = {
    ".npz": _write_npz,
    ".npy": _write_npy,
    ".json": _write_json,
}


def to_json(arrays: Mapping[str, Array]) -> str:
    return json.dumps({name: _standard(array).tolist() for name, array in arrays.items()})


def summary(arrays: Mapping[str, Array], *, values: bool) -> str:
    lines = []
    for name, array in arrays.items():
        lines.append(text.tensor(name, array.dtype, array.shape))
        if values:
            lines.append(np.array2string(array, threshold=100, precision=6))
    return "\n".join(lines)
