"""The `woodstar` command. Results go to stdout; progress, notices and errors go to stderr."""

import os
import signal
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # It is closed, and the next file would get its number.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    try:
        from woodstar.tools.cli.app import dispatch  # Ctrl-C during this import is caught.

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 1
    finally:
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except OSError:  # Python would flush again at exit, and print the error.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
