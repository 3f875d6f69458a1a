"""Removes the JSON Schema keywords that llguidance refuses although they constrain nothing.

pydantic and zod write many such keywords. One that does constrain, and can't be enforced, is kept,
so that llguidance refuses the schema and names it.
"""

import re
from typing import Any
from urllib.parse import unquote

# JSON Schema treats any other format as an annotation.
_ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_FORMAT_SYNONYMS = {"url": "uri", **{f"uuid{version}": "uuid" for version in range(1, 9)}}
# Values for which a keyword has no effect
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
}
# Keywords that have no effect unless another one is present
_IDLE_WITHOUT = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
_ANNOTATIONS = {"title", "description", "$comment", "examples", "default"}
_HOLD_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_HOLD_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def without_idle_keywords(schema: Any, root: Any = None) -> Any:
    root = schema if root is None else root
    if isinstance(schema, list):
        return [without_idle_keywords(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):  # zod's `undefined`, which nothing matches
        return False
    kept = {
        name: value
        for name, value in schema.items()
        if value not in _IDLE_VALUES.get(name, ()) and _IDLE_WITHOUT.get(name, name) in schema
    }
    for name in kept.keys() & _HOLD_SCHEMAS:
        kept[name] = without_idle_keywords(kept[name], root)
    for name in kept.keys() & _HOLD_NAMED_SCHEMAS:
        if isinstance(named := kept[name], dict):
            kept[name] = {key: without_idle_keywords(each, root) for key, each in named.items()}
    _simplify_format(kept)
    _simplify_alternatives(kept, root)
    _spell_out_property_names(kept, root)
    return kept


def follow_reference(root: Any, reference: str) -> Any:
    """Resolve a `$ref` within its own schema. Returns None if there is no such target."""
    for part in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(index): each for index, each in enumerate(root)}
        key = part.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _simplify_format(schema: dict[str, Any]) -> None:
    if not isinstance(given := schema.get("format"), str):
        return
    schema["format"] = _FORMAT_SYNONYMS.get(given, given)
    if schema["format"] not in _ENFORCED_FORMATS:
        del schema["format"]
    elif _LOOK_AROUND.search(str(schema.get("pattern"))):
        del schema["pattern"]  # zod repeats a format as a regex that Rust can't read


def _simplify_alternatives(schema: dict[str, Any], root: Any) -> None:
    """Rewrite two kinds of union that llguidance refuses. The result allows no new values."""
    if "anyOf" not in schema and _is_tagged_union(schema.get("oneOf"), root):
        schema["anyOf"] = schema.pop("oneOf")
    # pydantic's Decimal is a number, or a string whose pattern Rust can't read.
    branches = schema.get("anyOf")
    if isinstance(branches, list) and all(isinstance(each, dict) for each in branches):
        readable = [each for each in branches if not _LOOK_AROUND.search(str(each.get("pattern")))]
        if any(each.get("type") == "number" for each in readable):
            schema["anyOf"] = readable


def _is_tagged_union(branches: Any, root: Any) -> bool:
    """Whether one required property tells the branches apart, so that no value fits two."""
    tags: dict[str, list[Any]] = {}
    for branch in branches if isinstance(branches, list) else ():
        if isinstance(branch, dict) and isinstance(target := branch.get("$ref"), str):
            branch = follow_reference(root, target)
        if not isinstance(branch, dict) or branch.get("type") != "object":
            return False
        properties = branch.get("properties")
        required = branch.get("required")
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return False
        for key, each in properties.items():
            if key in required and isinstance(each, dict) and isinstance(each.get("const"), str):
                tags.setdefault(key, []).append(each["const"])
    return any(len(set(values)) == len(branches) for values in tags.values())


def _spell_out_property_names(schema: dict[str, Any], root: Any) -> None:
    """Replace `propertyNames` if it allows any string, an enum's values, or a pattern's matches."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and isinstance(target := names.get("$ref"), str):
        names = follow_reference(root, target)
    names = {} if names is True else names
    if not isinstance(names, dict):
        return
    rules = {name: value for name, value in names.items() if name not in {"type", *_ANNOTATIONS}}
    _simplify_format(rules)
    values = schema.get("additionalProperties", True)
    if rules and schema.keys() & {"properties", "patternProperties"}:
        return
    if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        schema["properties"] = {key: values for key in rules["enum"] if isinstance(key, str)}
    elif rules.keys() == {"pattern"}:
        schema["patternProperties"] = {str(rules["pattern"]): values}
    elif rules:
        return
    del schema["propertyNames"]
    if rules:
        schema["additionalProperties"] = False
