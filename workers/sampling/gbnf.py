"""Translates llama.cpp's GBNF into the Lark that llguidance compiles.

llguidance has a converter, but it garbles escapes such as `\\u00e9`, and makes each simple rule a
terminal of its own. Terminals match greedily, so `root ::= text "END"` could never end. Here a
grammar without recursion becomes a single terminal, which accepts exactly what GBNF does.
"""

import contextlib
import json
import re
from graphlib import CycleError, TopologicalSorter

_RULE_START = re.compile(r"^[ \t]*([\w-]+)[ \t]*::=", re.MULTILINE)
_PIECE = re.compile(
    r"""(?P<blank>\s+|\#[^\n]*)
    | "(?P<literal>(?:\\.|[^"\\])*)"
    | \[(?P<negation>\^?)(?P<members>(?:\\.|[^\]\\])*)\]
    | (?P<name>[\w-]+)(?P<defines>[ \t]*::=)?
    | (?P<token><[^<>\s]+>)
    | (?P<operator>[()|*+?.]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?[\s\S]"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{each: each for each in '\\"[]-'}}

Rules = dict[str, list[re.Match[str]]]  # the pieces of each rule's right side


def is_gbnf(source: str) -> bool:
    return bool(_RULE_START.search(source))


def gbnf_to_lark(source: str) -> str:
    rules = _read_rules(source)
    terminals = _rules_without_recursion(rules)
    # In Lark a terminal's name is in capitals. The number keeps `a-b` and `a_B` apart.
    names = {}
    for number, name in enumerate(rules):
        spelt = f"r{number}_{re.sub('[^A-Za-z0-9]', '_', name)}"
        names[name] = spelt.upper() if name in terminals else spelt.lower()
    lines = [f"{names[name]}: {_write_rule(pieces, names)}" for name, pieces in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(source: str) -> Rules:
    rules: Rules = {}
    pieces = None
    starts = {found.start(1) for found in _RULE_START.finditer(source)}
    for piece in _PIECE.finditer(source):
        if piece["defines"] and piece.start() in starts:
            pieces = rules[piece["name"]] = []
        elif piece["blank"]:
            continue
        elif pieces is None or piece["defines"] or piece["unknown"]:
            line = source.count("\n", 0, piece.start()) + 1
            raise ValueError(f"line {line} has {piece[0]!r}, which GBNF doesn't allow there.")
        else:
            pieces.append(piece)
    for name in ("root", *(piece["name"] for pieces in rules.values() for piece in pieces)):
        if name and name not in rules:
            raise ValueError(f"it has no rule named {name!r}.")
    return rules


def _rules_without_recursion(rules: Rules) -> set[str]:
    """Finds the rules that can be terminals: they lead to no cycle and to no special token."""
    order = TopologicalSorter[str]()
    for name, pieces in rules.items():
        order.add(name, *(piece["name"] for piece in pieces if piece["name"]))
        if any(piece["token"] for piece in pieces):
            order.add(name, name)  # a cycle, so that it is never ready
    with contextlib.suppress(CycleError):  # it still yields all that no cycle holds up
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        order.done(*ready)
        found.update(ready)
    return found


def _write_rule(pieces: list[re.Match[str]], names: dict[str, str]) -> str:
    words = ["("]
    for word in (*(_write_piece(piece, names) for piece in pieces), ")"):
        if word in "|)" and words[-1] in "(|":
            words.append('""')  # an empty alternative
        words.append(word)
    return " ".join(words[1:-1])


def _write_piece(piece: re.Match[str], names: dict[str, str]) -> str:
    if piece["name"]:
        return names[piece["name"]]
    if piece["literal"] is not None:
        text = "".join(map(_unescape, re.findall(_CHARACTER, piece["literal"])))
        return json.dumps(text, ensure_ascii=False)
    if piece["members"] is not None:
        ranges = (
            "-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in ends if end)
            for ends in _RANGE.findall(piece["members"])
        )
        return f"/[{piece['negation']}{''.join(ranges)}]/"
    return "/(?s:.)/" if piece[0] == "." else "".join(piece[0].split())


def _unescape(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not an escape in GBNF.")
    return _ESCAPES[character[1]]
