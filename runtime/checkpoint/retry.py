"""Tries a transfer again after the two faults that the Hub's client gives up on.

The client waits out rate limits, and backs off for any request whose reply it reads whole. In a
streamed reply it does not repeat a request that got a 5xx, and a broken body is left to its caller.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

PAUSES_S = (1, 2, 4, 8, 16)

_Result = TypeVar("_Result")


def with_retries(transfer: Callable[[], _Result]) -> _Result:
    for pause in PAUSES_S:
        try:
            return transfer()
        except HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        except httpx.TransportError:
            pass
        time.sleep(pause)
    return transfer()
