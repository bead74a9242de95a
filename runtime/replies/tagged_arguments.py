"""Reads arguments that stand bare between tags.

Nothing in a bare value is escaped, so a tag there may be markup or text, and a model may drop or
repeat one. A tag counts as markup by its place and by what follows it. Invariant: where both
readings stay possible the call is malformed, since a wrong guess would give a client wrong
arguments to run.
"""

import re
from typing import Any

from woodstar.runtime.replies.parts import Tool, as_json
from woodstar.runtime.replies.progress import Members, Progress
from woodstar.runtime.replies.schemas import Arguments, typed
from woodstar.runtime.replies.source import Malformed, Mark, Reading, Source
from woodstar.runtime.replies.syntax import Syntax, Tagging, take_name

_MOST_PADDING = 40
_LINE_BREAK = Mark(r"[ \t]{0,8}", r"\r{0,1}", r"\n")
_LINE_START = re.compile(r"\n[ \t]*\Z")
_OPENING_TAG = Mark("<", r"[^/\s]")
_UNSURE_END = re.compile(r"\s*(?:<(?:[/|].*)?\s*)?\Z")  # It may be padding, or a misspelt closer.
_LAST_TAG = re.compile(
    r"(?:</ ?(?P<name>[^\s<>=]*)[^<>\n]{0,64}>?|(?P<token><\|\w+\|>)\w*(?:<\|\w+\|>)?)\s*\Z"
)
_SAID_TYPE = re.compile(r"""(?:string|type)\s*=\s*["']?(\w+)""")


class TaggedArguments:
    """Reads one call's arguments, and stops before the tags that close the call."""

    def __init__(
        self, source: Source, syntax: Syntax, tagging: Tagging, tool: Tool, progress: Progress
    ) -> None:
        self.source, self.syntax, self.tagging = source, syntax, tagging
        self._tool, self._progress = tool, progress
        self._schema = Arguments(tool.parameters)
        self._members = Members(progress)
        self._key = ""
        self.repaired = False  # A value was ended without its closer.
        self.holds_tags = False  # A value holds a tag as text, or its closer was repeated.
        self.may_hide_one = False  # A value may hold another, whose opener was dropped.
        self.overruns: list[str] = []  # What values hold after a closer that stood as markup does.

    def read(self) -> Reading[dict[str, Any]]:
        source, tagging = self.source, self.tagging
        while opened := (yield from self._open()):
            self._key, said = opened
            if "=" in self._key and self._key not in self._schema.properties:
                raise Malformed  # The key ran on into the rest of its tag.
            self._progress.argument = self._key
            types = self._schema.types(self._key, said)
            value = _Value(self, self._key, self._members.open(self._key), types)
            self._members.close(self._key, (yield from value.read()))
            yield from source.take_all(tagging.close)
        given, declared = self._members.values.keys(), self._schema.properties.keys()
        if self.repaired and (self.holds_tags or self._tool.strict):
            raise Malformed
        if (self.may_hide_one or self.overruns) and (
            not declared or any(map(self._may_be_hidden, declared - given))
        ):
            raise Malformed
        return self._members.values

    def _may_be_hidden(self, key: str) -> bool:
        """Whether an argument that is missing could be inside another's value."""
        types, closer = self._schema.types(key), self.tagging.literals[0]
        if self.may_hide_one or "string" in types or any(key in each for each in self.overruns):
            return True
        stretches = (stretch for each in self.overruns for stretch in each.split(closer))
        return not all(isinstance(typed(stretch, types), str) for stretch in stretches)

    def expects(self, key: str) -> bool:
        """Whether this key could open another argument of the call."""
        declared = self._schema.properties
        return (
            key != self._key
            and key not in self._members.values
            and (key in declared or not declared)
        )

    def needs_exact_closer(self, key: str) -> bool:
        """Whether a grammar held this value, and took a closer in mid-line for more of it."""
        return self._tool.strict and self.tagging.on_own_lines and self._schema.is_bounded(key)

    def _open(self) -> Reading[tuple[str, str | None] | None]:
        """Crosses a value's opener. Returns its key, and the type that it names."""
        source, tagging = self.source, self.tagging
        opened = None
        while True:
            start = source.at
            mark = yield from source.take(tagging.key, *(() if opened else (tagging.stem,)))
            if mark is None:
                return opened
            if mark is tagging.stem:
                continue
            fields = source.found.groupdict()
            key, said = fields["key"].strip(), _SAID_TYPE.search(fields.get("attributes", ""))
            if opened and opened[0] != key:
                source.at = start
                return opened
            opened = key, said[1] if said else None
            leads = yield from source.take_all(*tagging.leads)
            if tagging.leads and not leads:
                raise Malformed
            if leads and tagging.leads[-1] not in leads:
                yield from source.take_padding("\n" * tagging.newlines)


class _Value:
    """Finds where one value ends. A string is told as far as it is sure to go."""

    def __init__(
        self, call: TaggedArguments, key: str, progress: Progress, types: frozenset[str]
    ) -> None:
        self._call, self._key, self._progress, self._types = call, key, progress, types
        self._source, self._syntax, self._tagging = call.source, call.syntax, call.tagging
        self._start = self._told = self._source.at
        self._line_break = ""  # What came between the opener and the value.
        self._lookalikes = 0  # Openers in running text, each of which explains a closer.
        self._nested = 0  # Openers that stand as markup does, each of which needs a closer.
        self._overran = False  # It went on past a closer that stood as markup does.
        self._overrun_at = 0  # Where the first of those ended that was a value's closer.

    def read(self) -> Reading[Any]:
        source = self._source
        if self._tagging.on_own_lines and (yield from source.sees(_LINE_BREAK)):
            self._line_break = source.found[0].lstrip(" \t")
            source.cross()
            self._start = self._told = source.at
        end, closed = yield from self._find_end()
        text = source.text(self._start, end)
        if self._overrun_at:
            self._call.overruns.append(source.text(self._overrun_at, end))
        if text.startswith(self._tagging.last_tokens) or text.endswith(self._tagging.first_tokens):
            raise Malformed  # One control token of a tag may have been repeated.
        if not closed:
            text = self._without_misspelt_closer(text)
        elif source.text(end - 1, end) != "\n" and self._call.needs_exact_closer(self._key):
            raise Malformed
        if self._tagging.on_own_lines or not closed:
            # Closers that were dropped may have left their line breaks behind.
            text = self._without_padding(text, 1 if closed else 2 * self._tagging.newlines)
        self._call.repaired |= not closed
        if self._told == self._start:
            value = typed(text, self._types)
            if not isinstance(value, str):
                self._progress.syntax(as_json(value))
                return value
            self._progress.syntax('"')
        self._progress.characters(text[self._told - self._start :])
        self._progress.syntax('"')
        return text

    def _without_misspelt_closer(self, text: str) -> str:
        """A value that lacks its closer may end in a tag that was written in the closer's place."""
        closer = self._tagging.literals[0]
        if not (tag := _LAST_TAG.search(text)):
            if text.rstrip().endswith(closer.removeprefix("</")):
                raise Malformed
            return text
        name, value = tag["name"], text[: tag.start()]
        if name and f"<{name}" in value:
            return text
        stem = re.sub(r"(?:s|_?\d+)$", "", name or "")
        meant = name == self._key or (len(stem) >= len("param") and stem in closer)
        meant |= tag["token"] in self._tagging.first_tokens
        # A tag that lies further back than this may have been told already.
        if not (meant and value.strip() and len(text) - len(value.rstrip()) <= _MOST_PADDING):
            raise Malformed
        return value

    def _without_padding(self, text: str, newlines: int) -> str:
        cut = max(len(text) - _MOST_PADDING, 0)
        padding = rf"(?:{self._line_break or chr(10)}[ \t]*){{0,{newlines}}}\Z"
        return text[:cut] + re.sub(padding, "", text[cut:], count=1)

    def _tell(self) -> None:
        if not self._types <= {"string", "null"} or "string" not in self._types:
            return
        source = self._source
        last = source.text(max(self._told, source.at - _MOST_PADDING), source.at)
        end = source.at - len(last) + len(_UNSURE_END.split(last, maxsplit=1)[0])
        if self._told == self._start:
            first = source.text(self._start, min(end, self._start + _MOST_PADDING)).strip()
            if len(first) <= len("null") * ("null" in self._types):
                return
            self._progress.syntax('"')
        self._progress.characters(source.text(self._told, end))
        self._told = end

    def _find_end(self) -> Reading[tuple[int, bool]]:
        """Where the value ends, and whether its own closer is there."""
        source, syntax, tagging = self._source, self._syntax, self._tagging
        openers = (tagging.key, tagging.stem, *tagging.leads, *syntax.openers)
        marks = (tagging.close, *openers, tagging.lookalike, *syntax.closers)
        while mark := (yield from source.scan(marks, self._tell)):
            end, as_markup = source.at, self._stands_as_markup()
            if self._overran and as_markup and mark in openers:
                raise Malformed
            if mark is tagging.close:
                if (yield from self._closes(as_markup)):
                    return end, True
            elif mark is tagging.key:
                if (yield from self._opens_next(as_markup)):
                    source.at = end
                    return end, False
            elif mark in syntax.closers:
                if (yield from self._ends_call(closed=False)):
                    return end, False
                self._overran |= as_markup
            elif mark in syntax.openers:
                yield from self._skip_quoted_call()
            else:
                source.cross()
                self._lookalikes += mark not in tagging.leads
                self._call.may_hide_one |= as_markup and mark is not tagging.lookalike
                self._call.may_hide_one |= mark in tagging.leads
            self._call.holds_tags = True
        raise Malformed

    def _stands_as_markup(self) -> bool:
        """Whether the tag that comes next is placed as the template would place it."""
        before = self._source.before(_MOST_PADDING)
        if self._line_break:
            return bool(_LINE_START.search(before))
        return before[-1] not in " \"'`" or self._source.at == self._start

    def _closes(self, as_markup: bool) -> Reading[bool]:
        source, tagging, call = self._source, self._tagging, self._call
        source.cross()
        if self._nested:
            self._nested -= 1
            return False
        after, explained = source.at, self._lookalikes > 0
        self._lookalikes -= explained
        if (yield from source.take(tagging.close)):
            if explained or not as_markup:
                source.at = after
                return False
            call.holds_tags = True
            yield from source.take_all(tagging.close)
        after = source.at
        while (mark := (yield from source.take(tagging.key, tagging.stem))) is tagging.stem:
            pass
        another_opens = yield from source.take(_OPENING_TAG)
        source.at = after
        if mark or (yield from self._ends_call(closed=True)):
            return True
        if as_markup and not explained:
            self._overran, self._overrun_at = True, self._overrun_at or after
            if another_opens:  # It may be an argument whose opener is misspelt.
                raise Malformed
        return False

    def _opens_next(self, as_markup: bool) -> Reading[bool]:
        """Whether this is the next argument's opener, after a dropped closer."""
        source = self._source
        key = source.found["key"].strip()
        source.cross()
        if self._line_break and (yield from source.sees(_LINE_BREAK)):
            as_markup = True
        if as_markup and not self._nested and self._call.expects(key):
            return True
        self._nested += as_markup
        self._lookalikes += not as_markup
        self._call.may_hide_one |= not self._line_break and self._call.expects(key)
        yield from source.take_all(*self._tagging.leads)
        return False

    def _ends_call(self, *, closed: bool) -> Reading[bool]:
        """Whether the call ends here. If not, moves past what had to be read to know that."""
        source, syntax = self._source, self._syntax
        start = source.at
        closers = yield from source.take_all(*syntax.closers)
        after = source.at
        if not (yield from source.skip_space()):
            ends = closed or not source.cut_off
        elif (yield from self._sees_call()):
            ends = True
        elif closers and (yield from source.sees(*syntax.openers)):
            if not closed:
                raise Malformed
            ends = True
        elif not closers:
            source.at, ends = after, False
        else:
            # Words follow. They are the value's if another closer comes before another call.
            on_new_line = "\n" in source.text(after, source.at)
            mark = yield from self._scan_to_argument_or_call()
            if closed and mark is self._tagging.key:
                raise Malformed
            if closed:
                # A value that could quote a call's whole ending would have quoted other tags too.
                sure = len(closers) >= min(len(syntax.closers), 2) and not self._call.holds_tags
                ends = mark is not self._tagging.close and (
                    bool(mark) or sure or not source.cut_off
                )
            else:
                ends = mark is None and not source.cut_off and (on_new_line or len(closers) > 1)
        if ends:
            source.at = start
        return ends

    def _scan_to_argument_or_call(self) -> Reading[Mark | None]:
        source, openers = self._source, self._syntax.openers
        marks = (self._tagging.close, self._tagging.key, *openers)
        while (mark := (yield from source.scan(marks))) in openers:
            if (yield from self._sees_call()):
                break
            yield from source.take_all(*openers)
        return mark

    def _sees_call(self) -> Reading[bool]:
        source, start = self._source, self._source.at
        there = yield from self._take_call_head()
        source.at = start
        return there

    def _take_call_head(self) -> Reading[bool]:
        """Crosses what opens a call. Returns whether arguments or closers follow, as they must."""
        source, syntax = self._source, self._syntax
        opened = yield from source.take_all(*syntax.wrappers)
        if not (opened or (yield from source.sees(*syntax.openers))):
            return False
        named = yield from take_name(source, syntax)
        after = source.at
        follows = yield from source.take(self._tagging.stem, *syntax.closers)
        source.at = after
        return bool(named and follows)

    def _skip_quoted_call(self) -> Reading[None]:
        """A whole call in a value is text, up to the first tag that closes a call."""
        source, syntax = self._source, self._syntax
        if (yield from self._take_call_head()):
            yield from source.scan(syntax.closers, self._tell)
            yield from source.take_all(*syntax.closers)
