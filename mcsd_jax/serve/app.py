"""The ASGI application: its paths, and the life of one request."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Coroutine, Iterator

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.serve.access import check_access
from mcsd_jax.serve.bodies import MOST_ANSWERS, MOST_BODY_BYTES, ChatBody, TextBody, parse_body
from mcsd_jax.serve.errors import ApiError, as_api_error
from mcsd_jax.serve.replies import Json, Writer
from mcsd_jax.serve.translator import Translator, Work
from mcsd_jax.serve.worker import Worker
from mcsd_jax.text.transcript import Spelling

_COMPLETIONS: dict[str, type[ChatBody | TextBody]] = {"/v1/chat/completions": ChatBody, "/v1/completions": TextBody}
_BODY_SECONDS = 30
_CLIENT_LEFT = 499  # This is the status under which proxies count such requests.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class App:
    """Answers HTTP requests. `queue` is how many answers may wait while every slot is taken."""

    def __init__(
        self, worker: Worker, resolver: Resolver, *, model: str, context: int, queue: int, api_key: str | None
    ) -> None:
        self._worker, self._model, self._api_key = worker, model, api_key
        self._translator, self._spelling = Translator(resolver, context), Spelling(resolver.tokenizer)
        self._room = self._most_open = worker.slots + queue
        self._card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "mcsd"}
        self._card["max_model_len"] = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path, status = Request(scope, receive), scope["path"], 200
        try:
            check_access(request.method, request.headers, self._api_key, is_public=path == "/health")
            if path not in _COMPLETIONS:
                await self._page(request.method, path)(scope, receive, send)
                return
            status = await self._complete(request, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            failure = as_api_error(error)
            await _json_response(failure.body, status := failure.status)(scope, receive, send)
        if path in _COMPLETIONS:
            self._worker.metrics.requests.labels(status).inc()

    def _page(self, method: str, path: str) -> Response:
        if method in ("GET", "HEAD"):
            if path == "/health":
                self._require_ready()
                return _json_response({"status": "ok"})
            if path == "/metrics":
                return Response(generate_latest(self._worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)
            if path == "/v1/models":
                return _json_response({"object": "list", "data": [self._card]})
            if path == f"/v1/models/{self._model}":
                return _json_response(self._card)
        raise ApiError(404, "there is no such path; see /v1/models, /v1/chat/completions and /v1/completions")

    async def _complete(self, request: Request, send: Send) -> int:
        """Sends a completion, and returns the status to count it under."""
        if request.method != "POST":
            raise ApiError(405, "this path takes only POST")
        self._require_ready()
        with self._places(1):
            body = await asyncio.to_thread(parse_body, _COMPLETIONS[request.scope["path"]], await _read(request))
            if body.model not in (None, self._model):
                raise ApiError(404, f"the model here is {self._model!r}", "model_not_found", param="model")
            count = body.n * (len(body.prompt) if isinstance(body, TextBody) else 1)
            if count > (most := min(MOST_ANSWERS, self._most_open)):
                raise ApiError(400, f"a request may ask for {most} answers, and this one asks for {count}", param="n")
            with self._places(count - 1):
                work = await asyncio.to_thread(self._translator.work, body)
                sending = self._stream(work, send) if body.stream else self._send_whole(work, request, send)
                return await _while_connected(request, sending)

    async def _send_whole(self, work: Work, request: Request, send: Send) -> int:
        writer = Writer(work, self._model, self._spelling)
        choices = sorted([choice async for choice in self._choices(work, writer)], key=lambda choice: choice["index"])
        await _json_response(writer.reply(choices, with_usage=True))(request.scope, request.receive, send)
        return 200

    async def _stream(self, work: Work, send: Send) -> int:
        """The status line waits for the first chunk, so that a request which fails at once gets its own status."""
        writer, options, has_begun = Writer(work, self._model, self._spelling), work.body.stream_options, False

        async def send_event(data: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        try:
            async with contextlib.aclosing(self._choices(work, writer)) as choices:
                async for choice in choices:
                    if not has_begun:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        has_begun = True
                    await send_event(json.dumps(writer.reply([choice], with_usage=options.continuous_usage_stats)))
        except Exception as error:
            if not has_begun:
                raise
            failure = as_api_error(error)
            await send_event(json.dumps(failure.body), more=False)
            return failure.status
        if options.include_usage:
            await send_event(json.dumps(writer.reply([], with_usage=True)))
        await send_event("[DONE]", more=False)
        return 200

    async def _choices(self, work: Work, writer: Writer) -> AsyncGenerator[Json]:
        """Yields each choice whole, or for a stream each chunk of each."""
        body, has_logprobs = work.body, work.top_logprobs is not None
        if work.echoes:
            scores = await self._worker.scores(work.tasks[:: body.n]) if has_logprobs else None
            for index in range(len(work.tasks)):
                writer.echo(index, [] if scores is None else scores[index // body.n])
                if not work.generates and (choice := writer.choice(index, None)):
                    yield choice
        if work.generates:
            watches_tokens = has_logprobs or body.return_token_ids or body.stream_options.continuous_usage_stats
            answers = self._worker.answers(work.tasks, streams=body.stream, watches_tokens=watches_tokens)
            async with contextlib.aclosing(answers):
                async for index, progress in answers:
                    if choice := writer.choice(index, progress):
                        yield choice

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Holds that many places among the answers that run or wait."""
        if count > self._room:
            raise ApiError(429, "the queue is full; try again later", "rate_limit_exceeded")
        self._room -= count
        try:
            yield
        finally:
            self._room += count

    def _require_ready(self) -> None:
        if not self._worker.ready.is_set():
            raise ApiError(503, "the server is still compiling", "starting")


async def _read(request: Request) -> bytes:
    too_large, data = ApiError(413, f"a body may have {MOST_BODY_BYTES} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body took over {_BODY_SECONDS} seconds to arrive") from None
    return bytes(data)


async def _while_connected(request: Request, sending: Coroutine[None, None, int]) -> int:
    """Runs `sending`, and cancels it if the client leaves. After the body, all that can be received is a disconnect."""
    sender, listener = asyncio.ensure_future(sending), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([sender, listener], return_when=asyncio.FIRST_COMPLETED)
        return sender.result() if sender.done() else _CLIENT_LEFT
    finally:
        sender.cancel()
        listener.cancel()


def _json_response(content: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(json.dumps(content), status, headers, "application/json")
