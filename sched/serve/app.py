"""The ASGI app: its routes, and its life from opening to closing."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from clsched import Engine, EngineClosed, Error, InputError, ModelError
from clsched.errors import listed
from clsched.log import log
from clsched.serve import describe, messages
from clsched.serve.access import Access
from clsched.serve.calls import Call, Calls
from clsched.serve.codec import JSON_LENGTH
from clsched.serve.folders import find_models
from clsched.serve.inference import infer
from clsched.serve.metrics import Metrics, exposition
from clsched.serve.replies import Refused, Reply, error_reply, json_reply
from clsched.serve.repository import Model, Version

type PathLike = str | os.PathLike[str]
Chore = Literal["load", "unload", "report"]
type _Headers = Mapping[bytes, bytes]
type _Handler = Callable[[Scope, _Headers, Receive], Awaitable[Reply]]
_NOT_READY = 400


class Server:
    """Serves ONNX files and Triton's folders. `engine_options` go to each `Engine`.

    As an ASGI server's own app, it opens and closes itself. An app that mounts it does that,
    with `lifespan=server.lifespan` or `async with server`.
    """

    def __init__(
        self,
        models: PathLike | Iterable[PathLike],
        *,
        token: str | None = None,
        max_body: int = 64 << 20,
        allow_hosts: Collection[str] = (),
        allow_origins: Collection[str] = (),
        read_only: bool = False,
        max_waiting: int = 1024,
        **engine_options: Any,
    ) -> None:
        if max_body < 1:
            raise ValueError(f"max_body must be a positive number of bytes, not {max_body!r}")
        self._options = {"max_waiting": max_waiting, **engine_options}
        Engine(b"", **self._options)  # Checks them.
        self._paths = list(map(Path, [models] if isinstance(models, str | os.PathLike) else models))
        self._read_only = read_only
        self._access = Access(token, allow_hosts, allow_origins)
        self._calls = Calls(max_body)
        self._models: dict[str, Model] = {}
        self._metrics = Metrics(self._models)
        self._json_thread = ThreadPoolExecutor(1, "clsched-json")
        self._is_open = False
        self.everywhere: Callable[[Chore, str], Awaitable[list[Any]]] = self._only_here
        """Does a chore in each of the processes that share the port."""
        self._inference = _Endpoint(self._infer, self._access, metrics=self._metrics)
        self._shortcuts: dict[str, dict[str, str]] = {}
        """The usual paths for inference. Routing would be a fifth of such a request's cost here."""
        self._app: ASGIApp = Router(
            self._routes(), redirect_slashes=False, default=self._unknown, lifespan=self.lifespan
        )
        if allow_origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origins=[*self._access.origins],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=[JSON_LENGTH.decode()],
            )

    async def __aenter__(self) -> Self:
        if self._models:
            raise RuntimeError("the server is open already")
        try:
            for name, path in (await asyncio.to_thread(find_models, self._paths)).items():
                self._models[name] = Model(name, path, self._options)
                await self._models[name].load()
                if not self._access.origins:
                    self._shortcuts[f"/v2/models/{name}/infer"] = {"model": name}
        except BaseException:
            await self.__aexit__()
            raise
        self._is_open = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Refuse new requests, and close each engine once those that use it have ended."""
        self._is_open = False
        try:
            await asyncio.gather(*(model.unload() for model in self._models.values()))
        finally:
            self._models.clear()
            self._calls.close()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        async with self:
            yield

    @property
    def ready(self) -> bool:
        """Whether it is open, and every loaded model still has a device."""
        versions = (each for model in self._models.values() for each in model.versions.values())
        return self._is_open and not any(version.failure for version in versions)

    async def run(
        self, inputs: Mapping[str, Any], *, model: str | None = None, priority: int = 0
    ) -> dict[str, Any]:
        """`Engine.run` on a model's highest version. The only model needs no name."""
        if model is None and len(self._models) > 1:
            raise InputError(f"name one of the models {listed(self._models)}")
        name = next(iter(self._models), "") if model is None else model
        with self._model(name).version(None) as version:
            return await version.engine.run(inputs, priority=priority)

    async def here(self, chore: Chore, model: str) -> object:
        if chore == "report":
            return self._metrics.collect()
        await (self._model(model).load() if chore == "load" else self._model(model).unload())
        return None

    async def _only_here(self, chore: Chore, model: str) -> list[Any]:
        return [await self.here(chore, model)]

    def abandon_requests(self) -> None:
        """Answer all unanswered HTTP requests with 503, for when time to drain has run out."""
        for call in self._calls.open:
            call.interrupt(Refused(503, "the server stopped before the request ended"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_direct_post = scope.get("method") == "POST" and not scope.get("root_path")
        if is_direct_post and (parameters := self._shortcuts.get(scope["path"])):
            scope["path_params"] = parameters
            return await self._inference(scope, receive, send)
        scope.setdefault("app", self)  # With one, the router raises where it would send text.
        try:
            await self._app(scope, receive, send)
        except HTTPException as error:
            await error_reply(error).to(send)

    def _routes(self) -> list[Route]:
        def route(method: str, path: str, handler: _Handler, *, public: bool = False) -> Route:
            return Route(path, _Endpoint(handler, self._access, public=public), methods=[method])

        routes = []
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{model_version}"):
            routes += [
                Route(f"{model}/infer", self._inference, methods=["POST"]),
                route("GET", f"{model}/ready", self._model_ready),
                route("GET", f"{model}/config", self._model_config),
                route("GET", model, self._model_metadata),
            ]
        return [
            *routes,
            route("GET", "/v2", self._server_metadata),
            route("GET", "/v2/", self._server_metadata),
            route("GET", "/v2/health/live", self._live, public=True),
            route("GET", "/v2/health/ready", self._ready, public=True),
            route("POST", "/v2/repository/index", self._index),
            route("POST", "/v2/repository/models/{model}/load", self._load),
            route("POST", "/v2/repository/models/{model}/unload", self._unload),
            route("GET", "/metrics", self._scrape),
        ]

    async def _unknown(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        hint = "Inference is POST /v2/models/NAME/infer"
        raise HTTPException(404, f"there is no endpoint {scope['path'][:200]!r}. {hint}")

    async def _infer(self, scope: Scope, headers: _Headers, receive: Receive) -> Reply:
        with self._addressed(scope)[1] as version, Call(self._calls, receive) as call:
            return await infer(version, call, headers, self._json_thread)

    async def _live(self, *_: object) -> Reply:
        return json_reply({"live": True})

    async def _ready(self, *_: object) -> Reply:
        return json_reply({"live": True, "ready": self.ready}, 200 if self.ready else _NOT_READY)

    async def _model_ready(self, scope: Scope, *_: object) -> Reply:
        model, number = self._model(scope["path_params"]["model"]), _number(scope)
        ready = bool(model.versions) and not model.version(number).failure
        return json_reply({"name": model.name, "ready": ready}, 200 if ready else _NOT_READY)

    async def _server_metadata(self, *_: object) -> Reply:
        return json_reply(describe.server(read_only=self._read_only))

    async def _model_metadata(self, scope: Scope, *_: object) -> Reply:
        return json_reply(describe.model_metadata(*self._addressed(scope)))

    async def _model_config(self, scope: Scope, *_: object) -> Reply:
        return json_reply(describe.model_config(*self._addressed(scope)))

    async def _scrape(self, *_: object) -> Reply:
        return exposition(await self.everywhere("report", ""))

    async def _index(self, scope: Scope, headers: _Headers, receive: Receive) -> Reply:
        only_ready = (await self._message(headers, receive, messages.Index)).ready
        rows = describe.index(self._models.values())
        return json_reply([row for row in rows if row["state"] == "READY" or not only_ready])

    async def _load(self, scope: Scope, headers: _Headers, receive: Receive) -> Reply:
        if (await self._message(headers, receive, messages.Control)).parameters:
            raise InputError("a model is loaded from the server's files, with no parameters")
        try:
            await self._control("load", scope)
        except ModelError as error:
            raise Refused(400, str(error)) from error
        return json_reply({})

    async def _unload(self, scope: Scope, headers: _Headers, receive: Receive) -> Reply:
        await self._message(headers, receive, messages.Control)
        await self._control("unload", scope)
        return json_reply({})

    async def _message[T](self, headers: _Headers, receive: Receive, kind: type[T]) -> T:
        with Call(self._calls, receive, messages.MAX_CONTROL) as call:
            return messages.parsed(await call.body(headers) or b"{}", kind)

    async def _control(self, chore: Chore, scope: Scope) -> None:
        if self._read_only:
            raise Refused(403, "this server is read-only: it does not load or unload on request")
        await self.everywhere(chore, self._model(scope["path_params"]["model"]).name)

    def _addressed(self, scope: Scope) -> tuple[Model, Version]:
        model = self._model(scope["path_params"]["model"])
        return model, model.version(_number(scope))

    def _model(self, name: str) -> Model:
        if not self._is_open:
            raise EngineClosed(
                "the server is not open. An app that mounts it needs lifespan=server.lifespan"
            )
        if name not in self._models:
            raise Refused(404, f"unknown model {name!r}. The server has {listed(self._models)}")
        return self._models[name]


class _Endpoint:
    """A handler as an ASGI app, with the checks before it and its errors as replies."""

    def __init__(
        self,
        handler: _Handler,
        access: Access,
        *,
        public: bool = False,
        metrics: Metrics | None = None,
    ) -> None:
        self._handler = handler
        self._access = access
        self._public = public
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, headers = time.perf_counter(), dict(scope["headers"])
        try:
            self._access.check_browser(headers, scope.get("server"))
            if not self._public:
                self._access.check_token(headers)
            reply = await self._handler(scope, headers, receive)
        except Exception as error:
            reply = error_reply(error)
            fields = {"path": scope["path"][:200], "status": reply.status}
            if isinstance(error, Error):
                log("info", "refused", **fields, cause=str(error)[:500])
            else:
                log("error", "internal error", **fields, exc_info=error)
        if self._metrics:
            seconds = time.perf_counter() - start
            self._metrics.record(scope["path_params"]["model"], reply.status, seconds)
        await reply.to(send)


def _number(scope: Scope) -> str | None:
    number: str | None = scope["path_params"].get("model_version")
    return number
