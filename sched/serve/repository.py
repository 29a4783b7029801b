"""The given models: which are loaded, and replacing them while requests go on."""

import asyncio
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from clsched import Engine, ModelError
from clsched.errors import listed
from clsched.log import log
from clsched.serve.codec import Codec
from clsched.serve.folders import find_versions
from clsched.serve.replies import Refused


class Version:
    """An open engine. Requests use it within `with`, which keeps it open."""

    def __init__(self, number: str, engine: Engine, codec: Codec) -> None:
        self.number = number
        self.engine = engine
        self.codec = codec
        self._users = 0
        self._unused: asyncio.Event | None = None

    def __enter__(self) -> Version:
        self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._unused and not self._users:
            self._unused.set()

    @property
    def failure(self) -> str | None:
        """Why no request can succeed any more."""
        failures = [device.failure for device in self.engine.devices]
        return failures[0] if all(failures) else None

    async def drain(self) -> None:
        if self._users:
            self._unused = asyncio.Event()
            await self._unused.wait()


class Model:
    def __init__(self, name: str, path: Path, options: Mapping[str, Any]) -> None:
        self.name = name
        self.versions: dict[str, Version] = {}
        """Those that take requests, in rising order."""
        self._path = path
        self._options = options
        self._changing = asyncio.Lock()

    def version(self, number: str | None) -> Version:
        if not self.versions:
            raise Refused(404, f"the model {self.name!r} is not loaded")
        if number is None:
            return next(reversed(self.versions.values()))
        if number not in self.versions:
            served = listed(self.versions)
            raise Refused(404, f"{self.name!r} has no version {number!r}. It serves {served}")
        return self.versions[number]

    async def load(self) -> None:
        """Read the files again. The old versions serve until all the new ones are open."""
        async with self._changing:
            config, files = await asyncio.to_thread(find_versions, self._path)
            engines, versions = [], {}
            try:
                for number, file in files.items():
                    engine = await Engine(file, name=self.name, **self._options).__aenter__()
                    engines.append(engine)
                    codec = Codec(self.name, number, engine.inputs, engine.outputs, config)
                    versions[number] = Version(number, engine, codec)
            except BaseException as error:
                await _close(engines)
                if isinstance(error, ModelError):
                    raise ModelError(f"cannot load {self.name!r}: {error}") from error
                raise
            await self._replace(versions)

    async def unload(self) -> None:
        async with self._changing:
            if self.versions:
                await self._replace({})

    async def _replace(self, versions: dict[str, Version]) -> None:
        retired, self.versions = self.versions.values(), versions
        log("info", "serving" if versions else "unloading", model=self.name, versions=[*versions])
        try:
            for version in retired:
                await version.drain()
        finally:
            await _close(version.engine for version in retired)


async def _close(engines: Iterable[Engine]) -> None:
    await asyncio.gather(*(engine.aclose() for engine in engines))
