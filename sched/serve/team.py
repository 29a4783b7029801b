"""Carries to all worker processes what one of them was asked: to load, unload or report."""

import asyncio
import contextlib
import pickle
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from clsched import Error
from clsched.serve.app import Chore, Server
from clsched.serve.replies import Refused


class Team:
    """Each worker has a Unix socket, in a folder that only this user can enter."""

    def __init__(self, server: Server, sockets: Sequence[str]) -> None:
        self._server = server
        self._sockets = sockets
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @contextlib.asynccontextmanager
    async def joined(self, number: int) -> AsyncIterator[None]:
        async with await asyncio.start_unix_server(self._answer, self._sockets[number]):
            self._server.everywhere = self._everywhere
            yield

    async def _everywhere(self, chore: Chore, model: str) -> list[Any]:
        if chore == "report":
            return await self._ask_all(chore, model)
        # The first worker passes on all changes, so that they come in one order everywhere.
        results: list[Any] = await _ask(self._sockets[0], chore, model, pass_on=True)
        return results

    async def _ask_all(self, chore: Chore, model: str) -> list[Any]:
        asked = (_ask(socket, chore, model, pass_on=False) for socket in self._sockets)
        return list(map(_unwrapped, await asyncio.gather(*asked, return_exceptions=True)))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            chore, model, pass_on = pickle.loads(await reader.read())
            result: object
            try:
                if pass_on:
                    async with self._turns[model]:
                        result = await self._ask_all(chore, model)
                else:
                    result = await self._server.here(chore, model)
            except Error as error:
                result = error
            writer.write(pickle.dumps(result))


async def _ask(socket: str, chore: Chore, model: str, *, pass_on: bool) -> Any:
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
        with contextlib.closing(writer):
            writer.write(pickle.dumps((chore, model, pass_on)))
            writer.write_eof()
            return _unwrapped(pickle.loads(await reader.read()))
    except OSError, EOFError:
        raise Refused(503, "a worker gave no answer: see the server's log") from None


def _unwrapped(result: Any) -> Any:
    if isinstance(result, BaseException):
        raise result
    return result
