"""Users' regular expressions and grammars, rewritten for the place where their text will stand."""

import json
import re
from contextlib import suppress
from functools import partial

from llguidance import regex_to_lark

from woodstar.runtime.replies.lark import ANYTHING, either, quote, runs
from woodstar.runtime.replies.parts import as_json

_CLASS = r"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\]"
_ESCAPE = r"\\(?:[pPxu]\{[^}]*\}|[pP].|x..|u....|.)"
_ATOM = rf"{_CLASS}|{_ESCAPE}|[^|()*+?^$]"  # It matches one character.
_TOKEN = re.compile(rf"(?s)\(\?(?:P?<\w+>|[a-zA-Z-]*[:)])|\{{[\d,]+\}}|(?P<atom>{_ATOM})|.")
_RUN = re.compile(rf"\^({_ATOM})(?:([*+])|\{{(\d+)(,?)(\d*)\}})\$")
_LARK_TOKEN = re.compile(
    r'(?P<comment>//.*|#.*)|(?P<string>"(?:\\.|[^"\\])*")(?P<case>i\b)?|/(?P<regex>(?:\\.|[^/\\])+)/(?P<flags>[a-z]*)'
    r"|%import +common\.(?P<imported>\w+)(?: *-> *(?P<alias>\w+))?"
    r"|(?P<label>-> *\w+)|(?:(?m:^)[?!])?\b(?P<rule>_?[a-z]\w*)|%?\w+"
)
_ESCAPED_IN_JSON = '"\\\n\r\t'
# Lark's common terminals that match a character which JSON escapes.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
}

_OCTET, _GROUP = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]{1,4}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([zZ]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_SHORTENED_IPV6 = "|".join(
    (f"({_GROUP}:){{{left}}}" if left else ":")
    + (f"(:|(:{_GROUP}){{1,{7 - left}}})" if left < 7 else ":")
    for left in range(8)
)
# The formats that llguidance knows in JSON, for strings that stand bare.
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"({_GROUP}:){{7}}{_GROUP}|{_SHORTENED_IPV6}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})*",
}


def matching(regex: str) -> str:
    """Text that a schema's regex matches whole."""
    return f"/{regex_to_lark(regex, 'dw')}/"


def containing(pattern: str) -> str:
    """Text in which a schema's `pattern` is found."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in (found[0] for found in _TOKEN.finditer(pattern)):
        depth += token.count("(") - token.count(")") if token[0] in "()" else 0
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    forms = []
    for tokens in branches:
        start, end = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inner = "".join(tokens[start : len(tokens) - end])
        forms.append(f"{ANYTHING * (not start)} {inner and matching(inner)} {ANYTHING * (not end)}")
    return either(forms)


def as_run(pattern: str) -> tuple[str, int, int | None] | None:
    """The atom and the bounds of a pattern that only repeats one character class."""
    if not (run := _RUN.fullmatch(pattern)):
        return None
    atom, sign, least, comma, most = run.groups()
    if sign:
        return atom, int(sign == "+"), None
    return atom, int(least), (int(most) if most else None) if comma else int(least)


def in_json(regex: str, flags: str = "") -> str:
    """The regex of the same texts, as they are written inside a JSON string."""
    dot_all = "s" in flags or re.search(r"\(\?[a-z]*s", regex)

    def rewrite(token: re.Match[str]) -> str:
        if not (atom := token["atom"]):
            return token[0]
        if atom == ".":
            atom = r"[\s\S]" if dot_all else r"[^\n]"
        elif len(atom) == 1:
            atom = atom if atom.isalnum() else rf"\x{{{ord(atom):x}}}"
        forms = [rf'[{atom}&&[^"\\\x00-\x1f]]']
        forms += [
            re.escape(json.dumps(c)[1:-1])
            for c in _ESCAPED_IN_JSON
            if _admits(token[0], c, bool(dot_all))
        ]
        return f"(?:{'|'.join(forms)})"

    return _TOKEN.sub(rewrite, regex)


def _admits(atom: str, character: str, dot_all: bool) -> bool:
    try:
        return bool(re.fullmatch(atom, character, re.DOTALL if dot_all else 0))
    except re.error:  # Python lacks Unicode's classes, which rarely hold these characters.
        return atom.startswith(("[^", r"\P"))


def embedded(definition: str, before: str, after: str, *, json_string: bool) -> str:
    """A user's Lark grammar, between two literals and perhaps inside a JSON string.

    The lexer never looks back, so it can run from one of the user's terminals into an escape or
    into `after`. A grammar without recursion is therefore made a single terminal.
    """

    def rewrite(token: re.Match[str], rule_prefix: str) -> str:
        if name := token["rule"]:
            return rule_prefix + (name.upper() if rule_prefix.isupper() else name)
        if token["label"] or token["comment"]:
            return ""
        return _token_in_json(token) if json_string else token[0]

    flat, nested = (
        _LARK_TOKEN.sub(partial(rewrite, rule_prefix=p), definition) for p in ("R_", "r_")
    )
    whole = f"%lark {{\nstart: text\ntext[lazy]: {quote(before)} R_START {quote(after)}\n{flat}\n}}"
    if "%ignore" not in flat and runs(whole):
        return whole
    return f"%lark {{\nstart: {quote(before)} r_start {quote(after)}\n{nested}\n}}"


def _token_in_json(token: re.Match[str]) -> str:
    if token["string"]:
        with suppress(ValueError):  # llguidance will name the fault.
            escaped = as_json(json.loads(token["string"]))[1:-1]
            return as_json(escaped) + (token["case"] or "")
    if token["regex"]:
        return f"/{in_json(token['regex'], token['flags'])}/{token['flags']}"
    if regex := _COMMON.get(token["imported"]):
        return f"{token['alias'] or token['imported']}: /{in_json(regex)}/"
    return token[0]
