"""Why a request gets no answer, in the error form of the protocol that it spoke."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any, TypeAlias

from starlette.responses import Response
from starlette.types import Scope

from woodstar.traces.errors import WoodstarError

Json: TypeAlias = dict[str, Any]

# status: the error's type for OpenAI, and for Anthropic
_TYPES = {
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("invalid_request_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("server_error", "overloaded_error"),
}
_INVALID = ("invalid_request_error", "invalid_request_error")
_HEADERS: dict[int, Mapping[str, str]] = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"connection": "close"},  # uvicorn closes it after an exception, and would not say so
}

# ASCII only, since text from a client may hold half a character, which UTF-8 cannot carry.
dumps = json.JSONEncoder(separators=(",", ":")).encode


class Refusal(WoodstarError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def for_openai(self) -> Json:
        kind = _TYPES.get(self.status, _INVALID)[0]
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> Json:
        kind = _TYPES.get(self.status, _INVALID)[1]
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, scope: Scope) -> Response:
        anthropic = scope["path"].startswith("/v1/messages") or any(
            name == b"anthropic-version" for name, _ in scope["headers"]
        )
        body = self.for_anthropic() if anthropic else self.for_openai()
        return Response(dumps(body), self.status, _HEADERS.get(self.status), "application/json")


def unsupported(param: str, detail: str = "") -> Refusal:
    message = f"{param[:100]} {detail[:100]}".rstrip() + " is not supported"
    return Refusal(message, param=param[:100], code="unsupported_parameter")


def failure(error: Exception) -> Refusal:
    """Logs what went wrong on our side. A message that is not ours could quote the prompt."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, WoodstarError):
        cause = str(error)
    else:
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} in {last.name}, line {last.lineno}"
    logging.getLogger("woodstar").error("a request failed: %s", cause)
    return Refusal(cause, 500)
