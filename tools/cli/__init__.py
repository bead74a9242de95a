"""The `woodstar` command. Results go to stdout; progress, notices and errors go to stderr."""

import os
import signal
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # closed; else the next file to be opened would become it
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    try:
        from woodstar.tools.cli.app import dispatch  # here, so that Ctrl-C is caught meanwhile

        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 1
    finally:
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except OSError:  # Python would try again on its way out, and complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
