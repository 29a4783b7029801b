"""Writes a file whole or not at all, and over no other unless told to."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from clsched.cli.options import Refusal


class Destination:
    def __init__(
        self, path: Path, suffixes: Collection[str], force: bool, sources: Iterable[Path]
    ) -> None:
        """Refuses now what would be refused after the work."""
        self.path, self.suffix, self._force = path, path.suffix.lower(), force
        self._target = target = Path(os.path.realpath(os.path.expanduser(path)))
        if self.suffix not in suffixes:
            raise Refusal(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
        if not target.parent.is_dir():
            raise Refusal(f"cannot write {path}: there is no folder {target.parent}")
        if not os.access(target if target.exists() else target.parent, os.W_OK):
            raise Refusal(f"cannot write {path}: permission denied")
        if not target.exists():
            return
        if not target.is_file():
            raise Refusal(f"cannot write {path}: it is not a regular file")
        if any(source.exists() and source.samefile(target) for source in sources):
            raise Refusal(f"cannot write {path}: this command reads it")
        if not force and target.stat().st_size:
            raise Refusal(f"{path} exists: add --force to replace it")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        target = self._target
        draft = target.with_name(f".clsched-{uuid.uuid4().hex}")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not self._force and target.exists() and target.stat().st_size:
                raise Refusal(f"{self.path} was written by something else meanwhile, and is kept")
            draft.replace(target)
        except OSError as error:
            raise Refusal(f"cannot write {self.path}: {error.strerror or error}") from error
        finally:
            draft.unlink(missing_ok=True)
