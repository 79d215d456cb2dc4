"""The ASGI application: its paths, and the life of one request."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import json
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mcsd_jax.serve.access import check_access
from mcsd_jax.serve.bodies import MAX_ANSWERS, MAX_BODY_BYTES, ChatBody, TextBody, parse_body
from mcsd_jax.serve.capacity import Capacity, Share
from mcsd_jax.serve.connection import SILENCE_SECONDS
from mcsd_jax.serve.errors import NOTHING_IS_STORED, ApiError, as_api_error
from mcsd_jax.serve.replies import Json, Writer
from mcsd_jax.serve.response_body import ResponseBody
from mcsd_jax.serve.response_writer import ResponseWriter
from mcsd_jax.serve.sending import Pacer, Sender
from mcsd_jax.serve.translator import Completion, Translator
from mcsd_jax.serve.worker import Worker
from mcsd_jax.text.parser_process import ABANDONED
from mcsd_jax.text.transcript import Spelling

Result = TypeVar("Result")

BodyKind = type[ChatBody] | type[TextBody] | type[ResponseBody]

_COMPLETIONS: dict[str, BodyKind] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponseBody,
}
_STORED_PATHS = ("/v1/responses/", "/v1/conversations")
_MAX_ARRIVING_BYTES = 256 << 20
# This many bytes of each request's body do not count towards `_MAX_ARRIVING_BYTES`, the limit for all bodies being
# received. So large bodies cannot shut out a small one.
_SMALL_BODY_BYTES = 64 << 10
_CLIENT_LEFT = 499  # This is the status under which proxies count such requests.


class App:
    """Answers HTTP requests. `queue` is how many answers may wait while every slot is taken."""

    def __init__(
        self, worker: Worker, translator: Translator, *, model: str, queue: int, api_key: str | None
    ) -> None:
        self._worker = worker
        self._model = model
        self._api_key = api_key
        self._translator = translator
        self._spelling = Spelling(translator.resolver.tokenizer)
        self._places = Capacity(worker.slots + queue, "the queue is full; try again later")
        self._arriving_bytes = Capacity(
            _MAX_ARRIVING_BYTES, "too many large bodies are arriving; try again later"
        )
        # There is a thread for each place in the queue, so no request waits while other requests' grammars compile.
        self._threads = concurrent.futures.ThreadPoolExecutor(self._places.total, "translator")
        self._pause_lock = asyncio.Lock()
        self._card = {
            "id": model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mcsd",
        }
        self._card["max_model_len"] = translator.context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = scope["path"]
        status = 200
        try:
            check_access(
                request.method, request.headers, self._api_key, is_public=path == "/health"
            )
            if path not in _COMPLETIONS:
                await self._page(request.method, path)(scope, receive, send)
                return
            status = await self._complete(request, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            await _json_response(failure.body, status)(scope, receive, send)
        if path in _COMPLETIONS:
            self._worker.metrics.requests.labels(status).inc()

    def _page(self, method: str, path: str) -> Response:
        if method in ("GET", "HEAD"):
            if path == "/health":
                self._require_ready()
                progress = self._worker.compiler.progress
                return _json_response(
                    {"status": "ok"} | ({"compiling": progress} if progress else {})
                )
            if path == "/metrics":
                return Response(
                    generate_latest(self._worker.metrics.registry), media_type=CONTENT_TYPE_LATEST
                )
            if path == "/v1/models":
                return _json_response({"object": "list", "data": [self._card]})
            if path == f"/v1/models/{self._model}":
                return _json_response(self._card)
        if path.startswith(_STORED_PATHS):
            raise ApiError(404, f"there is no such path: {NOTHING_IS_STORED}")
        raise ApiError(404, f"there is no such path; see /v1/models, {', '.join(_COMPLETIONS)}")

    async def _complete(self, request: Request, send: Send) -> int:
        """Answers a completion request, and returns the HTTP status for the metrics."""
        if request.method != "POST":
            raise ApiError(405, "this path takes only POST")
        self._require_ready()
        data = await self._read(request)
        with self._places.share(1) as places:
            return await _while_connected(
                request, self._answer(_COMPLETIONS[request.scope["path"]], data, places, send)
            )

    async def _answer(self, kind: BodyKind, data: bytes, places: Share, send: Send) -> int:
        work, writer = await self._on_thread(self._prepare, kind, data)
        places.resize(len(work.tasks))
        pacer = Pacer(self._pause_lock)
        sender = Sender(send, pacer, streams=work.body.stream)
        async with contextlib.aclosing(self._choices(work, writer, pacer, places)) as choices:
            if work.body.stream:
                return await _stream(choices, writer, sender)
            ended = [choice async for choice in choices]
        await sender.whole(writer.whole(ended))
        return 200

    def _prepare(self, kind: BodyKind, data: bytes) -> tuple[Completion, Writer]:
        """Parses a request's body. Returns the work that it asks for, and the writer of its reply.

        A request to `/v1/responses` is first converted to a chat completion.
        """
        body = parse_body(kind, data)
        if isinstance(body, ResponseBody):
            work = self._work(body.as_chat())
            return work, ResponseWriter(body, work, self._model, self._spelling)
        work = self._work(body)
        return work, Writer(work, self._model, self._spelling)

    def _work(self, body: ChatBody | TextBody) -> Completion:
        if body.model not in (None, self._model):
            raise ApiError(
                404, f"the model here is {self._model!r}", "model_not_found", param="model"
            )
        count = body.n * (len(body.prompt) if isinstance(body, TextBody) else 1)
        max_count = min(MAX_ANSWERS, self._places.total)
        if count > max_count:
            raise ApiError(
                400,
                f"a request may ask for {max_count} answers, and this one asks for {count}",
                param="n",
            )
        return self._translator.work(body)

    async def _choices(
        self, work: Completion, writer: Writer, pacer: Pacer, places: Share
    ) -> AsyncGenerator[Json]:
        """Yields the entries of the reply's `choices`: each one complete, or for a stream, chunk by chunk."""
        body = work.body
        has_logprobs = work.top_logprobs is not None
        if work.echoes:
            scores = await self._worker.scores(work.tasks[:: body.n]) if has_logprobs else None
            if not work.generates:
                places.resize(1)
            for index in range(len(work.tasks)):
                await pacer.run(
                    writer.echo, index, [] if scores is None else scores[index // body.n]
                )
                if not work.generates and (choice := await pacer.run(writer.choice, index, None)):
                    yield choice
        if work.generates:
            watches_tokens = (
                has_logprobs or body.return_token_ids or body.stream_options.continuous_usage_stats
            )
            answers = self._worker.answers(
                work.tasks,
                streams=body.stream,
                watches_tokens=watches_tokens,
                when_answered=places.shrink,
            )
            async with contextlib.aclosing(answers):
                async for index, progress in answers:
                    if choice := await pacer.run(writer.choice, index, progress):
                        yield choice

    async def _on_thread(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Runs a function on a worker thread.

        Cancelling the caller aborts any grammar that the function is compiling.
        """
        abandoned = threading.Event()
        context = contextvars.copy_context()
        context.run(ABANDONED.set, abandoned)
        try:
            return await asyncio.wrap_future(
                self._threads.submit(context.run, function, *arguments)
            )
        finally:
            abandoned.set()

    async def _read(self, request: Request) -> bytes:
        too_large = ApiError(413, f"a body may have {MAX_BODY_BYTES} bytes")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        try:
            with self._arriving_bytes.share(0) as share:
                async with asyncio.timeout(SILENCE_SECONDS):
                    async for chunk in request.stream():
                        data += chunk
                        if len(data) > MAX_BODY_BYTES:
                            raise too_large
                        share.resize(max(len(data) - _SMALL_BODY_BYTES, 0))
        except TimeoutError:
            raise ApiError(408, f"the body took over {SILENCE_SECONDS} seconds to arrive") from None
        return bytes(data)

    def _require_ready(self) -> None:
        if not self._worker.ready.is_set():
            raise ApiError(
                503, f"the server is still compiling: {self._worker.compiler.progress}", "starting"
            )


async def _stream(choices: AsyncGenerator[Json], writer: Writer, sender: Sender) -> int:
    """Streams the choices as server-sent events, and returns the HTTP status for the metrics."""
    keeping_alive = asyncio.ensure_future(sender.keep_alive())
    try:
        async for choice in choices:
            await sender.events(writer.events(choice))
    except Exception as error:
        if not sender.has_begun:
            raise
        failure = as_api_error(error)
        await sender.events(writer.failure_events(failure), is_last=True)
        return failure.status
    finally:
        keeping_alive.cancel()
    await sender.events(writer.last_events(), is_last=True)
    return 200


async def _while_connected(request: Request, sending: Coroutine[None, None, int]) -> int:
    """Runs `sending`, and cancels it if the client leaves.

    The body has been read by now, so the only message that ASGI can still deliver is a disconnect.
    """
    sender = asyncio.ensure_future(sending)
    listener = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([sender, listener], return_when=asyncio.FIRST_COMPLETED)
        return sender.result() if sender.done() else _CLIENT_LEFT
    finally:
        sender.cancel()
        listener.cancel()


def _json_response(content: Json, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(json.dumps(content), status, headers, "application/json")
