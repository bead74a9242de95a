"""One request, from its body to the last byte of its answer.

Invariant: a request leaves the engine when its client leaves or the server stops, whether it is
queued, in prefill or decoding; and until then its client hears something every few seconds.
"""

from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from woodstar.runtime.events import Finished, Result, Token
from woodstar.runtime.generation import Generation
from woodstar.runtime.replies.constraint import Unenforceable
from woodstar.runtime.server.admission import STOPPING, Ticket
from woodstar.runtime.server.monitor import Record
from woodstar.runtime.server.prompts import Job
from woodstar.runtime.server.protocols.parameters import Parameters
from woodstar.runtime.server.protocols.writer import Writer
from woodstar.runtime.server.refusals import Refusal, dumps, failure
from woodstar.runtime.server.service import Service

# What a request holds, each above what was measured.
PROMPT_TOKEN_BYTES, ANSWER_TOKEN_BYTES, LOGPROB_BYTES = 56, 192, 900
SAMPLE_BYTES, GRAMMAR_BYTES, SCHEMA_CHARACTER_BYTES = 16 << 10, 256 << 10, 64

_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_WHOLE = [(b"content-type", b"application/json")]


class Exchange(Response):
    def __init__(
        self, service: Service, parameters: type[Parameters], writer: type[Writer]
    ) -> None:
        super().__init__()
        self._service, self._parameters, self._writer_type = service, parameters, writer
        self._generation: Generation | None = None
        self._stopped = self._begun = self._spoke = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises only while a status can still be sent."""
        self._send = send
        with self._service.admission.enter(self._stop) as ticket:
            job = await self._read(Request(scope, receive), ticket)
            await self._run(job, ticket, scope["path"], receive)

    async def _read(self, request: Request, ticket: Ticket) -> Job:
        service = self._service
        body = await service.read(request, ticket)
        job = await service.prepare(partial(self._prepare, body))
        if job is None or self._stopped or await request.is_disconnected():
            raise Refusal(STOPPING, 503) if self._stopped else Refusal("the client has left", 408)
        each = SAMPLE_BYTES
        if job.ask.rules.need_grammar:
            each += GRAMMAR_BYTES + SCHEMA_CHARACTER_BYTES * len(repr(job.ask.rules))
        ticket.hold(2 * len(body) + PROMPT_TOKEN_BYTES * len(job.ids) + each * job.ask.sampling.n)
        return job

    def _prepare(self, body: bytes) -> Job | None:
        if self._stopped:
            return None
        return self._service.prompter.prepare(self._parameters.parse(body).ask())

    async def _run(self, job: Job, ticket: Ticket, path: str, receive: Receive) -> None:
        engine, refusal = self._service.engine, None
        writer = self._writer_type(job, engine.name, engine.tokenizer)
        self._generation = engine.generate(job.ids, job.ask.sampling, constraint=job.constraint)
        with self._service.monitor.follow(self._generation.id, path, len(job.ids)) as record:
            async with self._generation as generation, anyio.create_task_group() as group:
                group.start_soon(self._watch, receive)
                group.start_soon(self._keep_alive, writer, record)
                try:
                    await self._answer(generation, writer, ticket, record)
                except Exception as error:
                    theirs = isinstance(error, Unenforceable)
                    refusal = Refusal(str(error)) if theirs else failure(error)
                    record.state = "failed" if refusal.status != 503 else "cancelled"
                group.cancel_scope.cancel()
        if refusal and not self._begun:
            raise refusal
        if refusal and job.ask.stream:
            await self._write(writer.failure(refusal), last=True)
        # Otherwise the answer is left unfinished, which a client sees as a broken connection.

    async def _answer(
        self, generation: Generation, writer: Writer, ticket: Ticket, record: Record
    ) -> None:
        ask, prompt_bytes = writer.ask, ticket.held
        logprob_bytes = LOGPROB_BYTES * (1 + ask.sampling.top_logprobs)
        unsent: list[str] = []
        if ask.stream:
            await self._begin(_STREAM)
        async for event in generation:
            record.take(event)
            if isinstance(event, Finished) and event.choice.finish_reason == "cancelled":
                continue
            if isinstance(event, Result) and record.state == "cancelled":
                if self._service.admission.closed:
                    raise Refusal(STOPPING, 503)
                return
            frames = writer.take(event)
            if ask.stream:
                unsent += frames
            elif isinstance(event, Result):
                await self._write_whole(dumps(writer.whole(event)).encode())
            # A burst of tokens is one write, since each write wakes a client beside the engine.
            if unsent and not generation.ready:
                await self._write("".join(unsent), last=isinstance(event, Result))
                unsent.clear()
            if isinstance(event, Token):
                kept = logprob_bytes * sum(len(reply.tokens) for reply in writer.replies)
                size = prompt_bytes + ANSWER_TOKEN_BYTES * record.completion_tokens + kept
                ticket.hold(size, refusable=kept > 0)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stop()

    async def _keep_alive(self, writer: Writer, record: Record) -> None:
        """An unstreamed answer waits twice as long, since its status goes out with this."""
        interval = self._service.settings.keep_alive_s
        await anyio.sleep(0 if writer.ask.stream else interval)
        while True:
            await anyio.sleep(interval)
            if not writer.ask.stream:
                await self._begin(_WHOLE)
                await self._write(" ")  # JSON may begin with any amount of space
            elif not self._spoke:
                await self._write(f": {record.progress()}\n\n{writer.ping()}")
            self._spoke = False

    def _stop(self) -> None:
        self._stopped = True
        if self._generation:
            self._generation.cancel()

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, text: str, last: bool = False) -> None:
        self._spoke = True
        await self._send(
            {"type": "http.response.body", "body": text.encode(), "more_body": not last}
        )

    async def _write_whole(self, body: bytes) -> None:
        await self._begin([*_WHOLE, (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})
