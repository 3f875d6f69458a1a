"""Reads the arguments of a call in Qwen's XML, where a value has neither quotes nor escapes.

Only the schema tells a value's type, and only its position tells the call's own tag from one inside
a value. A tag is *in place* if it begins a line, or if the value has no lines of its own. Where a
tag is ambiguous, the call is rejected.
"""

import json
import re
from difflib import get_close_matches
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing
from camshaft.frontend.text.answers.syntaxes import NAME, CallSyntax, XmlCall
from camshaft.frontend.text.answers.values import add_member, read_whole_value, to_json, to_object
from camshaft.protocol.schemas import follow_reference

KEY = re.compile(r"[^<>\n]*")
_END_TAG = re.compile(r"</([\w-]+)>$")
_MAX_REFERENCES = 64  # followed for one parameter, since definitions may refer to each other
JSON_TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null", str: "string"}
JSON_TYPES |= {int: "integer", float: "number"}


class XmlArguments:
    def __init__(self, cursor: Cursor, syntax: CallSyntax, schema: Any) -> None:
        self._cursor = cursor
        self._schema = schema
        self._closers = syntax.closers
        self._after_call = *syntax.closers, *syntax.openers, XmlCall.START
        self._properties = properties_of(schema)
        self._keys: set[str] = set()  # the parameters read so far

    def read(self) -> Parsing[str]:
        """Reads from after the function's name to after its end tag. Returns a JSON object."""
        cursor = self._cursor
        members = dict[str, str]()
        while True:
            yield from cursor.space()
            if (yield from cursor.accept(XmlCall.END)):
                return to_object(members)
            if members and (yield from cursor.is_next(*self._closers)):  # the end tag is left out
                return to_object(members)
            self._keys.add(key := (yield from self._read_key()))
            types = allowed_types(self._properties.get(key), self._schema)
            add_member(members, key, _to_typed_json((yield from self._read_text()), types))

    def _read_key(self) -> Parsing[str]:
        yield from self._cursor.expect(XmlCall.PARAMETER_START)
        key = yield from self._cursor.run(KEY)
        yield from self._cursor.expect(">")
        return key.strip()

    def _read_text(self) -> Parsing[str]:
        """Reads a parameter's value. One line break at each end belongs to the tags."""
        cursor = self._cursor
        has_own_lines = yield from cursor.accept("\n")
        stops = "<function", "<parameter", XmlCall.END, XmlCall.PARAMETER_END
        # The value may be XML itself. These count the elements that it has opened and not closed.
        functions = parameters = 0
        text: list[str] = []
        while True:
            pieces: list[str] = []
            if not (tag := (yield from cursor.pass_until(stops, pieces.append))):
                raise MismatchError
            before = "".join(pieces).rstrip(" \t")
            is_in_place = not has_own_lines or before.endswith("\n") or not (text or before)
            text += pieces
            if tag == "<function":
                if (yield from cursor.looks_like(self._read_start_of_call())):
                    text.append((yield from self._read_quoted_call()))
                    continue
                functions += 1
            elif tag == "<parameter":
                if (yield from self._is_next_parameter(is_in_place)):
                    return self._unclosed_value("".join(text))
                parameters += 1
            elif tag == XmlCall.END:
                if not functions and (yield from cursor.looks_like(self._read_end_of_call())):
                    return self._unclosed_value("".join(text))
                functions = max(functions - 1, 0)
            elif (yield from self._ends_value(is_in_place, parameters > 0)):
                cursor.take(len(tag))
                return "".join(text).removesuffix("\n")
            else:
                parameters = max(parameters - 1, 0)
            text.append(cursor.take(len(tag)))

    def _is_next_parameter(self, is_in_place: bool) -> Parsing[bool]:
        """Checks whether a tag inside a value begins another parameter, and so ends this one."""
        cursor = self._cursor
        place = cursor.place
        if not (yield from cursor.accept(XmlCall.PARAMETER_START)):
            return False
        key = (yield from cursor.run(KEY)).strip()
        cursor.rewind(place)
        is_awaited = key not in self._keys and (
            key in self._properties or (is_in_place and not self._properties)
        )
        if is_awaited != is_in_place:
            raise MismatchError
        return is_awaited

    def _ends_value(self, is_in_place: bool, has_open_element: bool) -> Parsing[bool]:
        """Checks whether the end tag here closes the parameter, or is part of the value's text."""
        cursor = self._cursor
        place = cursor.place
        cursor.take(len(XmlCall.PARAMETER_END))
        yield from cursor.space()
        if (yield from cursor.is_next(XmlCall.PARAMETER_START)):
            if has_open_element and not is_in_place:
                raise MismatchError
            is_end = True
        elif (yield from cursor.is_next(XmlCall.END)):
            is_end = not has_open_element or (
                yield from cursor.looks_like(self._read_end_of_call())
            )
        else:
            is_end = yield from cursor.is_next(*self._closers)
            if is_in_place and not (is_end or has_open_element):
                raise MismatchError  # the next parameter's tag is probably damaged
        cursor.rewind(place)
        return is_end

    def _unclosed_value(self, text: str) -> str:
        """Accepts a value that has no end tag, unless it ends with a misspelt one."""
        end = XmlCall.PARAMETER_END
        tail = text.rstrip().rpartition("\n")[2][-len(end) - 2 :]
        is_unmatched = (tag := _END_TAG.search(text.rstrip())) and f"<{tag[1]}" not in text
        if is_unmatched or (set(tail) & set("<>") and get_close_matches(tail, [end], cutoff=0.7)):
            raise MismatchError
        return text.removesuffix("\n")

    def _read_start_of_call(self) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.expect(XmlCall.START)
        yield from cursor.run(NAME)
        yield from cursor.expect(">")
        yield from cursor.space()
        yield from cursor.expect(XmlCall.PARAMETER_START, XmlCall.END)

    def _read_quoted_call(self) -> Parsing[str]:
        """Reads a whole call inside a value as text, so that its tags end nothing."""
        pieces: list[str] = []
        yield from self._cursor.pass_until((XmlCall.END,), pieces.append)
        return "".join(pieces) + (yield from self._cursor.expect(XmlCall.END))

    def _read_end_of_call(self) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.expect(XmlCall.END)
        yield from cursor.space()
        if (yield from cursor.peek()) or cursor.is_cut:
            yield from cursor.expect(*self._after_call)


def properties_of(schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict) and isinstance(target := schema.get("$ref"), str):
        schema = follow_reference(schema, target)
    properties = follow_reference(schema, "#/properties")
    return properties if isinstance(properties, dict) else {}


def allowed_types(schema: Any, root: Any) -> set[str]:
    """Returns the JSON types that a part of the schema `root` names, which may be none."""
    types: set[str] = set()
    unseen = [schema]
    references = 0
    while unseen:
        if not isinstance(part := unseen.pop(), dict):
            continue
        types.update(str(name) for name in _listed(part.get("type")))
        values = [*_listed(part.get("enum")), *([part["const"]] if "const" in part else [])]
        types.update(JSON_TYPES.get(type(value), "string") for value in values)
        unseen += [each for name in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(name))]
        if isinstance(target := part.get("$ref"), str) and references < _MAX_REFERENCES:
            references += 1
            unseen.append(follow_reference(root, target))
    return types | {"integer"} if "number" in types else types


def _to_typed_json(text: str, types: set[str]) -> str:
    """Converts text to JSON of an allowed type, or else to a string for the tool to judge."""
    if types != {"string"} and (value := read_whole_value(text)) is not None:
        found = JSON_TYPES[type(json.loads(value))]
        if found != "string" and (found in types or "string" not in types):
            return value
    return to_json(text)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
