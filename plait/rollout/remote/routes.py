"""A server's HTTP routes."""

import asyncio
import dataclasses
import hmac
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from plait.errors import PlaitError
from plait.rollout.protocol import Sampling
from plait.rollout.remote import wire
from plait.rollout.remote.service import Service

MAX_BODY_BYTES = 16 << 20
MAX_GROUP = 4096
ONE_TOKEN = Sampling(max_new_tokens=1)


class Weights(BaseModel):
    version: int
    checksum: str | None  # None until the last part of an update
    source: dict[str, Any]
    span: tuple[int, int | None] = (0, None)  # the tensors in this part


class Prefill(BaseModel):
    checksum: str
    prompt: list[int]


class Generate(Prefill):
    sampling: Sampling
    seeds: Annotated[list[list[int]], Field(max_length=MAX_GROUP)]
    handoff: dict[str, Any] | None = None


def app(service: Service, role: str, hosts: set[str], token: str) -> FastAPI:
    """With a `token`, every route but /health needs it. Without, a request must name one of `hosts`."""
    api = FastAPI(openapi_url=None)
    api.add_middleware(_Gate, hosts=hosts, token=token)

    def answer(work: Callable[[], Awaitable[Any]]) -> StreamingResponse:
        return StreamingResponse(_stream(service, work), media_type="application/x-ndjson")

    def sample(body: Prefill, sampling: Sampling, seed: list[int], **extra: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(service.sample(body.checksum, body.prompt, sampling, seed, **extra))

    def require(wanted: str) -> None:
        if role != wanted:
            raise PlaitError(f"Its role is {role}, not {wanted}.")

    @api.exception_handler(PlaitError)
    async def refuse(request: Request, error: PlaitError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 400)

    @api.get("/health")
    async def health() -> dict[str, Any]:
        return {}

    @api.get("/info")
    async def info() -> dict[str, Any]:
        engine = service.engine
        return {
            "protocol": wire.PROTOCOL,
            "model": wire.identity(engine.model),
            "numerics": "exact" if engine.exact else "native",
            "role": role,
            "version": service.version,
            "checksum": service.checksum,
        }

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @api.post("/weights")
    async def update(body: Weights) -> StreamingResponse:
        return answer(
            lambda: asyncio.wrap_future(service.update(body.version, body.checksum, body.source, slice(*body.span)))
        )

    @api.post("/prefill")
    async def prefill(body: Prefill) -> StreamingResponse:
        async def work() -> Any:
            require("prefill")
            return (await sample(body, ONE_TOKEN, [0], kv_transfer_params={"do_remote_decode": True}))[1]

        return answer(work)

    @api.post("/generate")
    async def generate(body: Generate) -> StreamingResponse:
        async def work() -> Any:
            if body.handoff:  # one request brings the prompt's KV over, and the group finds it in the prefix cache
                require("decode")
                await sample(body, ONE_TOKEN, [0], kv_transfer_params=body.handoff)
            results = await asyncio.gather(*(sample(body, body.sampling, seed) for seed in body.seeds))
            return [wire.encode(completion) for completion, _ in results]

        return answer(work)

    return api


async def _stream(service: Service, work: Callable[[], Awaitable[Any]]) -> AsyncIterator[str]:
    task, beats = asyncio.ensure_future(work()), service.beats
    try:
        while not (await asyncio.wait([task], timeout=1))[0]:
            if service.beats != beats:
                beats = service.beats
                yield "\n"
        yield json.dumps({"result": task.result()}) + "\n"
    except PlaitError as error:
        yield json.dumps({"error": str(error)}) + "\n"
    finally:
        task.cancel()


@dataclasses.dataclass
class _Gate:
    """Refuses a request before its body is read. The host's name keeps web pages from reaching a loopback server."""

    app: Any
    hosts: set[str]
    token: str

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        refusal = self._refusal(Request(scope))
        await (self.app if refusal is None else JSONResponse({"error": refusal[1]}, refusal[0]))(scope, receive, send)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        headers = request.headers
        if self.token and request.scope["path"] != "/health":
            if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.token}".encode()):
                return 401, f"It needs its token in {wire.TOKEN_VARIABLE}."
        elif not self.token and (request.url.hostname not in self.hosts or "origin" in headers):
            return 403, "Without a token, it answers only programs that call it by a loopback name."
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, f"A request must state its length, of at most {MAX_BODY_BYTES} bytes."
        return None
