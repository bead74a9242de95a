"""One request, from its body to the last byte of its answer.

Invariant: a request leaves the engine when its client leaves or the server stops, whether it is
queued, in prefill or decoding; and until then its client hears something every few seconds. One
that fails after its status has gone out is told why.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from woodstar.runtime.server.admission import Ticket, stopping
from woodstar.runtime.server.footprint import footprint
from woodstar.runtime.server.generations import Generations
from woodstar.runtime.server.log import CLIENT_LEFT, Outcome
from woodstar.runtime.server.prompts import Job
from woodstar.runtime.server.protocols.parameters import Parameters
from woodstar.runtime.server.protocols.writer import Writer
from woodstar.runtime.server.refusals import Refusal
from woodstar.runtime.server.service import Service
from woodstar.runtime.server.wire import Frame, Wire


class Handler(Response):
    def __init__(
        self, service: Service, parameters: type[Parameters], writer: type[Writer]
    ) -> None:
        super().__init__()
        self._service, self._parameters, self._writer_type = service, parameters, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises only while a status can still be sent."""
        service, engine = self._service, self._service.engine
        with service.admission.enter() as ticket:
            job, prompts_at_once = await self._read(Request(scope, receive), ticket)
            wire = Wire(send, stream=job.request.stream)
            with closing(self._writer_type(job, engine.name, engine.tokenizer)) as writer:
                work = Generations(service, scope["path"], job, ticket, writer, wire)
                ticket.on_close = lambda: work.end(stopping())
                async with anyio.create_task_group() as group:
                    group.start_soon(self._watch, receive, work)
                    group.start_soon(self._keep_alive, work, writer, wire)
                    await wire.flush()  # A stream's headers go out at once.
                    await work.run(prompts_at_once)
                    refusal = await self._conclude(work, writer, wire)
                    group.cancel_scope.cancel()
        Outcome.of(scope).notes.extend(_notes(job, work))
        if refusal and not wire.begun:
            raise refusal
        if refusal:
            refusal.record(scope)

    async def _read(self, request: Request, ticket: Ticket) -> tuple[Job, int]:
        service = self._service
        body = await service.read(request, ticket)
        job = await service.prepare(partial(self._prepare, body))
        if await request.is_disconnected():
            raise _client_left()
        service.admission.check_open()
        needs = footprint(job, len(body), service.admission.capacity)
        ticket.hold(needs.held, needs.running)
        return job, needs.prompts_at_once

    def _prepare(self, body: bytes) -> Job:
        self._service.admission.check_open()
        parameters = self._parameters.parse(body, self._service.settings.sampling)
        return self._service.prompter.prepare(parameters.to_request())

    async def _conclude(self, work: Generations, writer: Writer, wire: Wire) -> Refusal | None:
        """Write the end of the answer. If it failed after its status went out, write why."""
        if (refusal := work.refusal) is None:
            assert work.total
            try:
                await wire.end(writer.ending(work.total))
                return None
            except Exception as error:
                refusal = self._service.explain(error, accepted=True)
        if wire.begun and not wire.torn:
            await wire.end(writer.failure(refusal))
        return refusal

    async def _watch(self, receive: Receive, work: Generations) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        work.end(_client_left())

    async def _keep_alive(self, work: Generations, writer: Writer, wire: Wire) -> None:
        """An unstreamed answer waits twice as long, since its status goes out with this."""
        stream, interval = writer.request.stream, self._service.settings.keep_alive_s
        await anyio.sleep(0 if stream else interval)
        while True:
            await anyio.sleep(interval)
            if not wire.busy and not (stream and wire.spoke):
                filler: list[Frame] = [" "]  # JSON may begin with any amount of space.
                wire.queue([f": {work.progress()}\n\n", *writer.ping()] if stream else filler)
                await wire.flush()
            wire.spoke = False


def _client_left() -> Refusal:
    return Refusal("the client has left", CLIENT_LEFT, code="client_left")


def _notes(job: Job, work: Generations) -> Iterator[str]:
    if work.total:
        usage = work.total.usage
        prompt = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} reused)"
        yield f"{prompt}, {usage.completion_tokens} generated"
    if job.request.left_out:
        yield f"left out {', '.join(job.request.left_out):.100}"
