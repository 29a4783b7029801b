"""Models as a Ray Serve application. It needs the extra `ray`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from clsched import DeviceError
from clsched.serve.app import PathLike, Server


class Replica:
    """Has engines of its own, and answers both handles and the Open Inference Protocol."""

    # Ray awaits an asynchronous constructor and destructor.
    async def __init__(  # type: ignore[misc]
        self, models: PathLike | Iterable[PathLike], **options: Any
    ) -> None:
        # A request to load or unload would reach only one of the replicas.
        self.server = await Server(models, read_only=True, **options).__aenter__()

    async def __del__(self) -> None:
        if hasattr(self, "server"):
            await self.server.__aexit__()

    async def __call__(
        self, request: Request | Mapping[str, Any], *, model: str | None = None, priority: int = 0
    ) -> Response | dict[str, Any]:
        """Ray's proxy passes a `Request`, and a handle passes the inputs."""
        if isinstance(request, Request):
            return _Forwarded(self.server)
        return await self.server.run(request, model=model, priority=priority)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self.server.ready:
            raise DeviceError("this replica's device was lost")


class _Forwarded(Response):
    """Ray calls a response as an ASGI app, with the request's body still unread."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


ModelDeployment = serve.deployment(Replica, name="clsched", max_ongoing_requests=128)
"""`bind` takes `Server`'s arguments. Ray's default of 5 requests at once would starve batching."""
