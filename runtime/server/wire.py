"""Sends an answer: as server-sent events, or as one JSON document.

Invariant: an iterator in the data is written as a list, item by item, so that the answer is never
whole in memory.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeAlias

import anyio
from anyio.lowlevel import checkpoint
from starlette.types import Send

from woodstar.runtime.server.refusals import Json, dumps

Frame: TypeAlias = Json | str  # an event's or a document's data, or text to send as it is
CHUNK_CHARACTERS = 32 << 10

_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_WHOLE = [(b"content-type", b"application/json")]


class Wire:
    def __init__(self, send: Send, *, stream: bool) -> None:
        self._send, self._stream = send, stream
        self._unsent: deque[Iterator[str]] = deque()
        self._writing = anyio.Lock(fast_acquire=True)
        self.begun = False  # whether the status has gone out
        self.spoke = False  # whether anything has since this was last cleared
        self.torn = False  # whether a write failed part way, so that nothing can follow it

    @property
    def busy(self) -> bool:
        return self._writing.locked()

    def queue(self, frames: Iterable[Frame]) -> None:
        self._unsent.extend(map(self._spelled, frames))

    async def end(self, frames: Iterable[Frame]) -> None:
        self.queue(frames)
        await self.flush(last=True)

    async def flush(self, *, last: bool = False) -> None:
        async with self._writing:
            chunk, size = list[str](), 0
            try:
                while self._unsent:
                    for text in self._unsent.popleft():
                        chunk.append(text)
                        if (size := size + len(text)) > CHUNK_CHARACTERS:
                            await self._write("".join(chunk), last=False)
                            chunk, size = [], 0
                            await checkpoint()  # Sending yields only to a slow client.
            except Exception:
                self.torn = True
                raise
            if chunk or last or (self._stream and not self.begun):
                await self._write("".join(chunk), last=last)

    def _spelled(self, frame: Frame) -> Iterator[str]:
        if isinstance(frame, str):
            return iter([frame])
        if not self._stream:
            return _encoded(frame)
        name = f"event: {frame['type']}\n" if "type" in frame else ""
        return chain([f"{name}data: "], _encoded(frame), ["\n\n"])

    async def _write(self, text: str, *, last: bool) -> None:
        body = text.encode()
        if not self.begun:
            self.begun = True
            length = [(b"content-length", b"%d" % len(body))] * last
            headers = _STREAM if self._stream else _WHOLE + length
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.spoke |= bool(body)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _encoded(value: Any) -> Iterator[str]:
    try:
        yield dumps(value)
    except TypeError:  # It is an iterator, or holds one.
        if isinstance(value, dict):
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else '{'}{dumps(key)}:"
                yield from _encoded(item)
            yield "}"
        else:
            yield "["
            for index, item in enumerate(value):
                yield "," * bool(index)
                yield from _encoded(item)
            yield "]"
