"""A Jinja chat template, run in a sandbox with the settings and helpers that transformers gives.

A template comes with a download, so it is untrusted: it sees only its own copy of plain data, and
whatever it raises becomes one line. Its time, and the length of what it builds, are bounded. Unlike
in transformers it may append to a list, as Kimi's do.
"""

import json
from collections.abc import Mapping, Sized
from datetime import datetime
from functools import cached_property
from time import thread_time
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from woodstar.runtime.text.tokenizer import MAX_CHARACTERS
from woodstar.traces.errors import WoodstarError

MAX_SECONDS = 10  # of this thread's CPU time, so a busy machine refuses nothing more
_DEADLINE = "the deadline"  # a variable that no template can name
_TOO_LONG = f"the prompt is longer than the limit of {MAX_CHARACTERS:,} characters"


class Template:
    def __init__(self, source: str, origin: str) -> None:
        self.source, self.origin = source, origin

    @cached_property
    def compiled(self) -> jinja2.Template:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters.update(tojson=_to_json, bounded=_bounded)
        environment.globals.update(raise_exception=_raise, strftime_now=_strftime_now)
        try:
            return environment.from_string(_Bounding().visit(environment.parse(self.source)))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            at = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise self._fault(f"is not valid Jinja{at}", error) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        compiled, pieces, length = self.compiled, [], 0
        try:
            for piece in compiled.generate({**variables, _DEADLINE: thread_time() + MAX_SECONDS}):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    _raise(_TOO_LONG)
        except Exception as error:  # a template can raise anything
            raise self._fault("failed on these messages", error) from None
        return "".join(pieces)

    def _fault(self, what: str, error: Exception) -> WoodstarError:
        cause = " ".join(str(getattr(error, "message", error)).split())[:300]
        return WoodstarError(f"{self.origin} {what}: {cause or type(error).__name__}")


class _Sandbox(SandboxedEnvironment):
    """Also bounds the two operators that can fill the memory in one step."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and max(abs(left), abs(right)) > 1024:
            _raise("a power is too large")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and len(items) * times > MAX_CHARACTERS:
                _raise(_TOO_LONG)
        return super().call_binop(context, operator, left, right)


class _Bounding(NodeTransformer):
    """Puts `_bounded` in each body that can repeat, and around each value that a turn can keep."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        def bounded(value: nodes.Node) -> nodes.Expr:
            return nodes.Filter(value, "bounded", [], [], None, None, lineno=node.lineno)

        super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            node.body.insert(0, nodes.ExprStmt(bounded(nodes.Const(None)), lineno=node.lineno))
        elif isinstance(node, nodes.Assign):
            node.node = bounded(node.node)
        elif isinstance(node, nodes.Call):
            node.args = list(map(bounded, node.args))
        return node


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    if thread_time() > context[_DEADLINE]:
        _raise(f"it ran for longer than the limit of {MAX_SECONDS} seconds")
    if isinstance(value, str | list) and len(value) > MAX_CHARACTERS:
        _raise(_TOO_LONG)
    return value


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
