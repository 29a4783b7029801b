"""Runs a user's host steps under their request's task, so that they are cancelled with it."""

import inspect
import math
from typing import Any

import anyio
import anyio.to_thread

from clsched.dispatch.tenant import Request
from clsched.errors import ModelError
from clsched.queues import Chore


async def do_chores(request: Request, loop: Any) -> None:
    """Returns when the request is done."""
    async with anyio.create_task_group() as group:
        while not request.done:
            alarm = request.arm(loop)
            while request.chores:
                group.start_soon(_do, request.chores.pop(0))
            await alarm
        group.cancel_scope.cancel()


async def _do(chore: Chore) -> None:
    """It must reply whatever happens, or the flight would wait for ever."""
    result: object = ModelError("its host step was cancelled")
    try:
        # In a list, since trio takes a coroutine from a thread for a mistake. Steps that wait
        # for each other must not run out of the application's few threads.
        (called,) = await anyio.to_thread.run_sync(
            lambda: [chore.call()], abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf)
        )
        result = await called if inspect.isawaitable(called) else called
    except Exception as error:
        result = error
    finally:
        chore.reply(result)
