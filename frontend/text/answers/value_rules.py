"""Turns a JSON schema into Lark rules for its values, as Gemma, Python or Qwen's XML writes them.

llguidance compiles schemas only for JSON. Our parsers accept JSON wherever a value has quotes, so a
part of a schema that isn't translated here is left to llguidance, which enforces or refuses it. The
rules may allow less than the schema does, and never more.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from camshaft.frontend.text.answers.syntaxes import XmlCall
from camshaft.frontend.text.answers.values import BARE_KEY, GEMMA_KEY, to_json
from camshaft.frontend.text.answers.xml_arguments import JSON_TYPES, KEY, allowed_types
from camshaft.protocol.messages import JSON_LAYOUT
from camshaft.protocol.schemas import follow_reference, without_idle_keywords

_MAX_WORK = 16 << 20  # in characters written. References can make a small schema cost any amount
_WORK_OF_A_BRANCH = 100
ANY_TEXT = "/(?s:.*)/"
_COMMA = "/, ?/"
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that this module translates, for each type
_KEYWORDS: dict[str, set[str]] = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "boolean": set(),
    "null": set(),
}
_SIMPLE = {"type", "enum"}.union(*_KEYWORDS.values())
# JSON Schema's other keywords that constrain. Any that isn't listed is only an annotation.
_CONSTRAINING = _SIMPLE | {
    *("$ref", "$dynamicRef", "$recursiveRef", "anyOf", "oneOf", "allOf", "not", "if", "const"),
    *("prefixItems", "additionalItems", "contains", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_HOLD_SCHEMAS |= {"anyOf", "oneOf", "allOf"}

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_IPV6_RUNS = [
    f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else "" for most in range(8)
]
_IN_URI = r"([\w.~:/?@!$&'()*+,;=-]|%[\da-fA-F]{2})*"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [
            f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
            *(f"{_IPV6_RUNS[n]}::{_IPV6_RUNS[7 - n]}" for n in range(8)),
        ]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:{_IN_URI}(#{_IN_URI})?",
}
# In a schema's regex these classes are ASCII. In llguidance's they are Unicode.
_IN_LARK = {r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]", r"\D": "[^0-9]", r"\W": "[^0-9a-zA-Z_]"}
_IN_LARK |= {"/": r"\/", "\n": r"\n", "\r": r"\r"}


class UnenforceableError(Exception):
    """No rule can be written for a part of a schema. The message says which part."""


def literal(text: str) -> str:
    return to_json(text).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return "/" + re.sub(r"(?s)\\.|.", lambda piece: _IN_LARK.get(piece[0], piece[0]), pattern) + "/"


def either(choices: Iterable[str]) -> str:
    if not (listed := list(dict.fromkeys(choices))):
        raise UnenforceableError("a part of it allows no value")
    return f"({' | '.join(listed)})"


class Rules:
    """A Lark grammar under construction. Each distinct body is named once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.comment = ""  # ends each new line, so that an error can be traced to a tool
        self._names: dict[str, str] = {}
        self._count = self._work = 0

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise UnenforceableError("its alternatives and references are too many to spell out")

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}{self.comment}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def shortest(self, body: str) -> str:
        """Names a lazy terminal, which ends as soon as it matches."""
        return self._named("shortest", body, "[lazy]")

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        self.charge(len(body))
        if (key := f"{prefix} {body}") not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


class ValueRules:
    """The rules for one tool's arguments. Each method returns a Lark expression."""

    def __init__(self, rules: Rules, parameters: Any, raw_quote: str = "") -> None:
        """Values are in Gemma's syntax if there is a `raw_quote`, and otherwise in Python's."""
        self._rules = rules
        self._quote = raw_quote
        self._given = without_idle_keywords(parameters or {"additionalProperties": False})
        self._new_references: dict[str, str] = {}  # each `$ref`, and its new target in `_root`
        self._root: dict[str, Any] = {"$defs": {}}
        self._rule_of: dict[str, str] = {}  # by `$ref`
        self._arguments = self._normalize(self._given)

    def in_json(self) -> str:
        return self._json(self._arguments is not False and self._arguments | {"type": "object"})

    def in_braces(self) -> str:
        return either(map(self._simple_value, self._objects()))

    def as_keywords(self) -> str:
        """Returns the rule for Python's keyword arguments: `a=1, b=2`."""
        objects = map(_require_translatable, self._objects())
        return either(self._members(each, "=") for each in objects)

    def in_tags(self) -> str:
        def parameter(key: str, schema: Any) -> str:
            if not KEY.fullmatch(key) or key != key.strip():
                raise UnenforceableError(f"the model's syntax can't spell the key {key!r}")
            start = literal(f"\n{XmlCall.PARAMETER_START}{key}>\n")
            return self._rules.rule(f"{start} {self._tagged_value(schema)}")

        choices = []
        for arguments in map(_require_translatable, self._objects()):
            listed, required, others = _properties(arguments)
            parts = [parameter(k, each) + "?" * (k not in required) for k, each in listed.items()]
            if others is not False:
                key = self._other_key(r"[^<>\s]([^<>\n]*[^<>\s])?", listed)
                start = f"{literal(chr(10) + XmlCall.PARAMETER_START)} {key} />\\n/"
                parts.append(f"({self._rules.terminal(start)} {self._tagged_value(others)})*")
            choices.append(" ".join(parts) or '""')
        return either(choices)

    def _objects(self) -> list[dict[str, Any]]:
        return self._branches(self._arguments, only="object")

    def _normalize(self, schema: Any) -> Any:
        """Returns a copy without annotations, whose references point into `_root`."""
        if isinstance(schema, list):
            return list(map(self._normalize, schema))
        if not isinstance(schema, dict):
            return {} if schema is True else schema
        kept = {name: value for name, value in schema.items() if name in _CONSTRAINING}
        for name in kept.keys() & _HOLD_SCHEMAS:
            kept[name] = self._normalize(kept[name])
        for name in kept.keys() & {"properties", "patternProperties"}:
            kept[name] = {key: self._normalize(each) for key, each in kept[name].items()}
        if "const" in kept and "enum" not in kept:
            kept["enum"] = [kept.pop("const")]
        if "$ref" in kept:
            kept["$ref"] = self._new_reference(kept["$ref"])
        return kept["allOf"][0] if kept.keys() == {"allOf"} and len(kept["allOf"]) == 1 else kept

    def _new_reference(self, reference: str) -> str:
        if reference not in self._new_references:
            target = follow_reference(self._given, reference)
            if target is None or reference.partition("/")[0] != "#":
                raise UnenforceableError(f"the $ref {reference!r} isn't a path within the schema")
            name = f"part{len(self._new_references)}"
            self._new_references[reference] = f"#/$defs/{name}"
            self._root["$defs"][name] = self._normalize(target)
        return self._new_references[reference]

    def _json(self, schema: Any) -> str:
        if schema is False:
            raise UnenforceableError("a part of it allows no value")
        used: dict[str, Any] = {}
        unseen = [schema]
        while unseen:
            for name in re.findall(r'"\$ref": "#/\$defs/(\w+)"', json.dumps(unseen.pop())):
                if name not in used:
                    used[name] = self._root["$defs"].get(name, {})
                    unseen.append(used[name])
        whole = {**schema, "$defs": used, "x-guidance": JSON_LAYOUT}
        return self._rules.rule(f"%json {json.dumps(whole)}")

    def _branches(self, schema: Any, only: str = "") -> list[dict[str, Any]]:
        """Splits a schema into alternatives, keeping those of the type `only` if that is given.

        Each has one type, unless it has keywords that aren't in `_SIMPLE`.
        """
        self._rules.charge(_WORK_OF_A_BRANCH)
        if schema is False:
            return []
        if isinstance(stated := schema.get("type", only), str) and only in ("", stated):
            if schema.keys() - {"type"} == {"$ref"}:
                return self._branches(follow_reference(self._root, schema["$ref"]), stated)
            if schema.keys() - {"type"} == {"anyOf"}:
                return [part for each in schema["anyOf"] for part in self._branches(each, stated)]
        if schema.keys() - _SIMPLE or isinstance(schema.get("items"), list):
            return [{"type": only, **schema} if only else schema]
        self._rules.charge(len(schema.get("enum", ())))
        types = schema.get("type", list(_KEYWORDS))
        branches = []
        for kind in [types] if isinstance(types, str) else types:
            branch = {name: schema[name] for name in schema if name in _KEYWORDS[kind]}
            if "enum" in schema:
                kinds = (kind, "integer") if kind == "number" else (kind,)
                branch["enum"] = [v for v in schema["enum"] if JSON_TYPES[type(v)] in kinds]
            if branch.get("enum", True) and only in ("", kind):
                branches.append({"type": kind, **branch})
        return branches

    def _value(self, schema: Any) -> str:
        # A schema may refer to itself, as the empty one does by its items, so it is named first.
        if schema is not False and schema.keys() <= {"$ref"}:
            if (reference := schema.get("$ref", "")) not in self._rule_of:
                name = self._rule_of[reference] = self._rules.new_name()
                self._rules.define(name, either(map(self._simple_value, self._branches(schema))))
            return self._rule_of[reference]
        if schema is not False and schema.keys() == {"anyOf"}:
            return either(self._value(each) for each in schema["anyOf"] if each is not False)
        return self._rules.rule(either(map(self._simple_value, self._branches(schema))))

    def _simple_value(self, schema: dict[str, Any]) -> str:
        match None if _untranslated_keywords(schema) else schema["type"]:
            case "boolean" | "null":
                return either(map(literal, _spellings(schema)))
            case "string" if self._quote:
                quote = literal(self._quote)
                return self._rules.terminal(f"{quote} {self._raw(schema, [self._quote])} {quote}")
            case "string" if schema.keys() == {"type"}:
                return self._rules.terminal(r"""/'([^'\\]|\\.)*'/ | /"([^"\\]|\\.)*"/""")
            case "string" if "enum" in schema:
                plain = (text for text in schema["enum"] if not {"'", "\\"} & set(text))
                quoted = [*map(to_json, schema["enum"]), *(f"'{text}'" for text in plain)]
                return self._rules.terminal(either(map(literal, quoted)))
            case "string":  # a regex can't be checked through escapes, except by llguidance in JSON
                text = self._raw(schema, ["'", "\\"])
                if not schema.keys() & {"pattern", "format"}:
                    text = rf"""/([^'\\]|\\[nrt'"\\]){_lengths(schema)}/"""
                return either([self._rules.terminal(f"/'/ {text} /'/"), self._json(schema)])
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case "object":
                return f'"{{" {self._members(schema, ":")} "}}"'
        return self._json(schema)

    def _items(self, schema: dict[str, Any]) -> str:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        if most == 0 or (schema.get("items") is False and not least):
            return '""'
        item = self._value(schema.get("items", {}))
        count = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        further = "" if most == 1 else f" ({_COMMA} {item}){{{count}}}"
        return f"({item}{further})" + "?" * (not least)

    def _members(self, schema: dict[str, Any], equals: str) -> str:
        listed, required, others = _properties(schema)
        rules = self._rules
        keys = list(listed)
        if self._quote:  # Gemma's template sorts them, so the model does too
            keys.sort(key=str.lower)
        members = [(self._key(key, equals), listed[key], key in required) for key in keys]
        if others is not False:
            members.append((self._key_among_others(listed, equals), others, False))
        # `some` is one or more of the members so far, with commas between them.
        some, may_be_empty = "", True
        for index, (key, value, is_required) in enumerate(members):
            start = rules.terminal(f"{key} {literal(equals)} / ?/")
            member = rules.rule(f"{start} {self._value(value)}")
            if index == len(keys):
                member = rules.rule(f"{member} ({_COMMA} {member})*")
            choices = [f"{some} ({_COMMA} {member})" + "?" * (not is_required)] if some else []
            some = rules.rule(either(choices + [member] * may_be_empty))
            may_be_empty &= not is_required
        return some + "?" * may_be_empty if some else '""'

    def _key(self, key: str, equals: str) -> str:
        bare = GEMMA_KEY if self._quote else BARE_KEY
        is_bare = bare.fullmatch(key) and key == key.strip() and key[:1] not in "'"
        if is_bare and (self._quote or equals == "="):
            return literal(key)
        return self._simple_value({"type": "string", "enum": [key]})

    def _key_among_others(self, listed: Iterable[str], equals: str) -> str:
        if self._quote:
            pattern = r"""[^:=,{}\[\]<>"'\s]([^:=,{}\[\]<>"\n]*[^:=,{}\[\]<>"\s])?"""
            return self._other_key(pattern, listed)
        if equals == "=":
            return self._other_key(r"\w+", listed)
        key = self._other_key(r"""[^"'\\]*""", listed)
        return f"""("\\"" {key} "\\"" | "'" {key} "'")"""

    def _other_key(self, pattern: str, listed: Iterable[str]) -> str:
        taken = " | ".join(map(literal, listed))
        return self._rules.terminal(regex(pattern) + (f" & ~({taken})" if taken else ""))

    def _tagged_value(self, schema: Any) -> str:
        """Returns the rule for an XML value and its end tag, since only that ends a string."""
        branches = self._branches(schema)
        end = literal(XmlCall.PARAMETER_END)
        choices = []
        is_no_other = _unlike_other_types(branches)
        for branch in branches:
            if "string" in (allowed_types(branch, self._root) or {"string"}):
                markers = [XmlCall.START, XmlCall.END, *XmlCall.INNER_TAGS]
                text = self._raw(_require_translatable(branch), markers, is_no_other)
                body = rf"({text} /\n/ | ({text} & ~/(?s:.*)\n/)) {end}"
                choices.append(self._rules.terminal(body))
            elif not _untranslated_keywords(branch) and branch["type"] in ("boolean", "null"):
                words = either(map(literal, _spellings(branch)))
                choices.append(self._rules.terminal(rf"{words} /\n?/ {end}"))
            else:
                choices.append(self._json(branch) + " " + self._rules.terminal(rf"/\n?/ {end}"))
        return either(choices)

    def _raw(self, schema: dict[str, Any], markers: list[str], *conditions: str) -> str:
        """Returns a terminal for a string without escapes, which therefore can't hold `markers`."""
        no_marker = f"~({ANY_TEXT} {either(map(literal, markers))} {ANY_TEXT})"
        parts = [*filter(None, conditions), no_marker, f"/(?s:.{_lengths(schema)})/"]
        if "enum" in schema:
            parts.append(either(map(literal, schema["enum"])))
        if "format" in schema:
            parts.append(regex(_FORMATS[schema["format"]]))
        if pattern := schema.get("pattern"):  # it may match anywhere, unless it is anchored
            anchors = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
            before, after = ("" if anchor in anchors else ANY_TEXT for anchor in "^$")
            parts.append(f"({before} {regex(pattern)} {after})")
        return self._rules.terminal(" & ".join(parts))


def _require_translatable(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses a schema that only llguidance could enforce, where JSON can't be written."""
    if keywords := _untranslated_keywords(schema):
        raise UnenforceableError(f"the model's syntax has no way to enforce {keywords} there")
    return schema


def _untranslated_keywords(branch: dict[str, Any]) -> list[str]:
    """Returns the branch's keywords that this module can't translate."""
    keywords = branch.keys() - _SIMPLE
    if isinstance(branch.get("items"), list):
        keywords.add("items")
    if "enum" in branch and branch.get("type") in ("array", "object"):
        keywords.add("enum")
    return sorted(keywords)


def _properties(schema: dict[str, Any]) -> tuple[dict[str, Any], set[str], Any]:
    """Returns the listed properties, the required names, and the schema of any other property.

    Beside listed properties, others are allowed only if the schema says so explicitly.
    """
    listed = dict(schema.get("properties", {}))
    required = schema.get("required", [])
    others = schema.get("additionalProperties", False if listed else {})
    listed |= {key: schema.get("additionalProperties", {}) for key in required if key not in listed}
    possible = {key: each for key, each in listed.items() if each is not False or key in required}
    return possible, set(required), others if len(possible) == len(listed) else False


def _lengths(schema: dict[str, Any]) -> str:
    """Returns a string's length limits as a regex quantifier."""
    least = schema.get("minLength", 0)
    most = schema.get("maxLength")
    return f"{{{int(least)},{'' if most is None else int(most)}}}"


def _spellings(schema: dict[str, Any]) -> list[str]:
    """Returns booleans or null in both JSON and Python, since templates show models either."""
    values = schema.get("enum", [None] if schema["type"] == "null" else [True, False])
    return [*map(json.dumps, values), *map(repr, values)]


def _unlike_other_types(branches: list[dict[str, Any]]) -> str:
    """Returns a condition that keeps an XML string from beginning like another allowed type.

    Such a string would be parsed as that type, and so escape that type's constraints.
    """
    starts = {"object": "{", "array": r"\[(", "number": "0-9-", "integer": "0-9-"}
    ruled = [each.get("type") for each in branches if each.keys() - {"type"}]
    found = [f"[{start}]" for kind, start in starts.items() if kind in ruled or None in ruled]
    return rf"~/\s*({'|'.join(found)})(?s:.*)/" if found else ""
