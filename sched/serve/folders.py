"""Finds models and their versions among files and Triton's folders."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from clsched import ModelError
from clsched.log import log
from clsched.serve.config import Config, read_config

_VERSION = re.compile("0|[1-9][0-9]*")


def find_models(paths: Iterable[Path]) -> dict[str, Path]:
    """Each model's file or folder, by name."""
    models: dict[str, Path] = {}
    for given in paths:
        for path in _models_at(Path(os.path.abspath(given.expanduser()))):
            name = path.name if path.is_dir() else path.stem
            if models.setdefault(name, path) != path:
                raise ModelError(f"{models[name]} and {path} would both be named {name!r}")
    if not models:
        raise ModelError("there is no model to serve")
    return models


def find_versions(path: Path) -> tuple[Config, dict[str, Path]]:
    """The files to serve for one model, from the lowest version to the highest."""
    if not path.is_dir():
        return Config(), {"1": path}
    config, present = read_config(path), _versions(path)
    if config.stateful:
        raise ModelError(f"{path / 'config.pbtxt'}: sequence_batching is not supported")
    chosen = sorted(config.specific) or present[-(config.latest or 0) :]
    if not chosen:
        raise ModelError(f"{path} has no version: put the model in {path / '1' / 'model.onnx'}")
    return config, {str(version): _file(path / str(version), config) for version in chosen}


def _models_at(path: Path) -> list[Path]:
    if not path.exists():
        raise ModelError(f"{path} does not exist")
    if not path.is_dir() or _is_model(path):
        return [path]
    entries = _entries(path)
    folders = [entry for entry in entries if entry.is_dir() and _is_model(entry)]
    models = [folder for folder in folders if read_config(folder).is_onnx]
    models = models or [entry for entry in _onnx_entries(path) if entry.is_file()]
    if not models:
        raise ModelError(f"{path} holds no ONNX model, as NAME.onnx or NAME/1/model.onnx")
    if skipped := [entry.name for entry in entries if entry not in models]:
        log("warning", "not served, as they are not ONNX models", folder=str(path), names=skipped)
    return models


def _is_model(folder: Path) -> bool:
    versions = (folder / str(version) for version in _versions(folder))
    return any(map(_onnx_entries, versions)) or (
        (folder / "config.pbtxt").exists() and not any(map(_versions, _subfolders(folder)))
    )


def _file(version: Path, config: Config) -> Path:
    path = version / (config.filename or "model.onnx")
    if not config.filename and len(others := _onnx_entries(version)) == 1:
        path = others[0]
    if path.is_dir():
        path /= "model.onnx"
    if not path.exists():
        raise ModelError(f"{path} does not exist")
    return path


def _versions(folder: Path) -> list[int]:
    return sorted(int(each.name) for each in _subfolders(folder) if _VERSION.fullmatch(each.name))


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _onnx_entries(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix.lower() == ".onnx"]


def _entries(folder: Path) -> list[Path]:
    """Editors, macOS and Kubernetes leave hidden ones. An unreadable folder has none."""
    return sorted(folder.glob("[!.]*"))
