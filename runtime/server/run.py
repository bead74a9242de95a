"""Runs the server in the engine's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import uvicorn

from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.engine import Engine
from woodstar.runtime.models import describe
from woodstar.runtime.options import Options
from woodstar.runtime.server.app import build_app
from woodstar.runtime.server.service import Service
from woodstar.runtime.server.settings import Settings
from woodstar.traces import system
from woodstar.traces.errors import WoodstarError

GRACE_S = 1  # for clients to take the last bytes, when the server stops


def with_room_to_serve(model: str | Path, options: Options, settings: Settings) -> Options:
    """Options for the engine that leave the server its share of the budget."""
    architecture = describe(open_checkpoint(model, weights=False))
    size = settings.set_aside(architecture.vocabulary, options.context or architecture.context)
    return replace(options, set_aside=options.set_aside + size)


def listen(settings: Settings) -> socket.socket:
    """Called before the model loads: a port in use is known at once, and early clients wait."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise WoodstarError(f"cannot listen on {settings.host}:{settings.port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serve(
    engine: Engine, settings: Settings, listener: socket.socket
) -> AsyncIterator[Service]:
    """Serves within the block. Leaving it ends every request, and tells their clients so."""
    service = Service(engine, settings)
    system.trim_heap()
    config = uvicorn.Config(
        build_app(service),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=GRACE_S,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield service
    finally:
        service.admission.close()
        server.should_exit = True
        with anyio.CancelScope(shield=True):
            await running


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's: uvicorn would raise them again before state is saved."""
        yield
