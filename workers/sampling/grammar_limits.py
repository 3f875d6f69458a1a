"""Limits on a grammar's shape, checked before llguidance sees it.

llguidance recurses once for each reference, and writes out all the text that a grammar forces, so
a few characters could cost it a whole stack or many seconds.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from camshaft.protocol.messages import Grammar

MAX_NESTING = 120  # the depth of a schema's JSON. llguidance's own reader stops at 128
MAX_RULES = 2048  # the targets of a schema's `$ref`s, or the rules of a grammar
MAX_PROPERTIES = 2048  # in one object
MAX_REPEATS = 10_000  # the repeats that a pattern demands, with nested counts multiplied

_RULE = re.compile(r"^[ \t]*[\w.?!-]+(?:\[[^\]\n]{0,200}\])?[ \t]*:", re.MULTILINE)
# An escape, a simple class, a parenthesis, a count such as {3} or {3,9}, or any other character.
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\[\]\\])*\]|\{ *(\d{1,18})[ ,\d]*\}|.", re.DOTALL)


def check_limits(grammar: Grammar) -> None:
    if grammar.kind == "json":
        _check_schema(grammar.source)
    elif grammar.kind != "choice":
        _check_repeats(grammar.source)
    if grammar.kind == "grammar":
        _check("its number of rules", len(_RULE.findall(grammar.source)), MAX_RULES)


def _check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise ValueError(f"{what} is {amount}; the limit is {limit}.")


def _check_schema(source: str) -> None:
    try:
        objects = list(_objects_in(json.loads(source), depth=1))
    except RecursionError:
        raise ValueError(f"its nesting is deeper than the limit of {MAX_NESTING}.") from None
    references = {each["$ref"] for each in objects if isinstance(each.get("$ref"), str)}
    _check("the number of definitions that it refers to", len(references), MAX_RULES)
    for each in objects:
        if isinstance(properties := each.get("properties"), dict):
            _check("the number of properties in one object", len(properties), MAX_PROPERTIES)
        if isinstance(pattern := each.get("pattern"), str):
            _check_repeats(pattern)


def _objects_in(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    if not isinstance(value, dict | list):
        return
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value:
        yield from _objects_in(child, depth + 1)


def _check_repeats(pattern: str) -> None:
    max_repeats = [1]  # for each open parenthesis, the most repeats of anything inside it
    last = 1  # the repeats in the piece that a count would apply to
    for piece in _PATTERN_PIECE.finditer(pattern):
        if piece[1]:
            last *= max(int(piece[1]), 1)
            _check("the number of repeats that a pattern demands", last, MAX_REPEATS)
        elif piece[0] == "(":
            max_repeats.append(last := 1)
        elif piece[0] == ")" and len(max_repeats) > 1:
            last = max_repeats.pop()
        elif piece[0] != " ":
            last = 1
        max_repeats[-1] = max(max_repeats[-1], last)
