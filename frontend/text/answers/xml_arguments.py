"""Reads the arguments of a call in Qwen's XML, where a value has no quotes to tell its type."""

import json
import re
from collections.abc import Callable
from typing import Any

from camshaft.frontend.text.answers.cursor import Cursor, MismatchError, Parsing
from camshaft.frontend.text.answers.events import CallArguments
from camshaft.frontend.text.answers.syntaxes import XmlCall
from camshaft.frontend.text.answers.values import Write, read_whole_value, string_piece, to_json
from camshaft.protocol.schemas import follow_reference

_KEY = re.compile(r"[^<>\n]*")
_MAX_REFERENCES = 64  # followed for one parameter, since definitions may refer to each other
_JSON_TYPES = {dict: "object", list: "array", bool: "boolean", type(None): "null", str: "string"}
_JSON_TYPES |= {int: "number", float: "number"}


def read_xml_arguments(cursor: Cursor, tags: XmlCall, schema: Any, write: Write) -> Parsing[None]:
    next_parameter, end = f"<{tags.parameter}=", f"</{tags.function}>"
    write(CallArguments("{"))
    comma = ""
    while True:
        yield from cursor.space()
        if (yield from cursor.expect(next_parameter, end)) == end:
            return write(CallArguments("}"))
        key = (yield from cursor.run(_KEY)).strip()
        yield from cursor.expect(">")
        write(CallArguments(f"{comma}{to_json(key)}: "))
        comma = ", "
        if (types := _allowed_types(schema, key)) == {"string"}:
            write(CallArguments('"'))
            yield from _read_text(cursor, tags, lambda text: write(string_piece(text)))
            write(CallArguments('"'))
        else:
            pieces: list[str] = []
            yield from _read_text(cursor, tags, pieces.append)
            write(_typed("".join(pieces), types))


def _read_text(cursor: Cursor, tags: XmlCall, give: Callable[[str], None]) -> Parsing[None]:
    """One line break at each end belongs to the tags. Further white space is the value's."""
    closers = f"\n</{tags.parameter}>", f"</{tags.parameter}>"
    yield from cursor.accept("\n")
    while closer := (yield from cursor.pass_until(closers, give)):
        taken = cursor.take(len(closer)) + (yield from cursor.space())
        for follower in (f"<{tags.parameter}=", f"</{tags.function}>"):
            if (yield from cursor.is_at(follower)):
                return
        # The value only mentions the tag. Its last line break may precede the real one.
        is_real_one_next = taken.endswith("\n") and (yield from cursor.is_at(closers[1]))
        give(taken[:-1] if is_real_one_next else taken)
    raise MismatchError


def _typed(text: str, types: set[str]) -> CallArguments:
    """Text that isn't a value of an allowed type stays a string, for the tool to judge."""
    if (value := read_whole_value(text)) is not None:
        found = _JSON_TYPES[type(json.loads(value))]
        if found != "string" and (found in types or "string" not in types):
            return CallArguments(value)
    return CallArguments(to_json(text), text)


def _allowed_types(schema: Any, key: str) -> set[str]:
    """Empty if the schema doesn't say."""
    types: set[str] = set()
    properties = follow_reference(schema, "#/properties")
    unseen, references = [properties.get(key)] if isinstance(properties, dict) else [], 0
    while unseen:
        if not isinstance(part := unseen.pop(), dict):
            continue
        types.update(str(name) for name in _listed(part.get("type")))
        values = [*_listed(part.get("enum")), *_listed(part.get("const"))]
        types.update(_JSON_TYPES.get(type(value), "string") for value in values)
        unseen += [each for name in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(name))]
        if isinstance(target := part.get("$ref"), str) and references < _MAX_REFERENCES:
            references += 1
            unseen.append(follow_reference(schema, target))
    return {"number" if name == "integer" else name for name in types}


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
