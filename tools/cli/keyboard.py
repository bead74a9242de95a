"""Where a chat's lines come from: a line editor on a terminal, or else a pipe."""

import io
import sys
from collections.abc import Iterable

from anyio.to_thread import run_sync

from woodstar.traces.errors import WoodstarError


class Piped:
    interactive = False

    def __init__(self) -> None:
        # Unbuffered: a thread that waits inside a buffered reader would hold its lock at exit.
        self._input = io.FileIO(sys.stdin.fileno(), closefd=False)

    async def read(self, prompt: str, default: str = "") -> str | None:
        """One line, or None at the end of the input."""
        line = await run_sync(self._input.readline, abandon_on_cancel=True)
        try:
            return line.decode("utf-8-sig") if line else None
        except UnicodeDecodeError:
            raise WoodstarError("standard input is not UTF-8 text") from None


class _Interrupted(Exception):
    pass


class Editor:
    interactive = True

    def __init__(self, commands: Iterable[str]) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.key_binding import KeyBindings

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session = PromptSession[str](
            key_bindings=keys,
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            interrupt_exception=_Interrupted,
        )

    async def read(self, prompt: str, default: str = "") -> str | None:
        """One message; "" after Ctrl-C, and None after Ctrl-D."""
        try:
            return await self._session.prompt_async(
                prompt, default=default, handle_sigint=False, set_exception_handler=False
            )
        except _Interrupted:
            if not self._session.default_buffer.text:
                print("(Ctrl-D or /exit leaves the chat)", file=sys.stderr)
            return ""
        except EOFError:
            return None
