"""The parameters of structured output, and their conversion to the workers' `Grammar`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from camshaft.errors import InvalidRequestError, refuse_unknown_names
from camshaft.frontend.requests import checks
from camshaft.protocol.messages import Grammar

MAX_GRAMMAR_CHARACTERS = 1 << 18
_NAME = "structured_outputs"


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The format that an answer must have. Set exactly one field: see docs/structured_output.md."""

    json: Any = None  # a schema: a dictionary, its text, or a pydantic model
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        given = [f.name for f in fields(self) if getattr(self, f.name) not in (None, False)]
        if len(given) != 1:
            checks.refuse(_NAME, given, "exactly one of json, json_object, regex, choice, grammar")
        if self.json is not None:
            self.json = _schema_text(self.json)
        if self.choice is not None:
            self.choice = [checks.text("choice", c) for c in checks.items("choice", self.choice)]
            if not self.choice:
                checks.refuse("choice", [], "a list with something in it")
        if (size := len(checks.text(given[0], self.to_grammar().source))) > MAX_GRAMMAR_CHARACTERS:
            problem = (
                f"The {given[0]} has {size} characters; the limit is {MAX_GRAMMAR_CHARACTERS}."
            )
            raise InvalidRequestError(problem, _NAME)

    def to_grammar(self) -> Grammar:
        if self.regex is not None:
            return Grammar("regex", self.regex)
        if self.choice is not None:
            return Grammar("choice", json.dumps(self.choice))
        if self.grammar is not None:
            return Grammar("grammar", self.grammar)
        return Grammar("json", self.json or '{"type": "object"}')


def read_structured_outputs(value: Any) -> StructuredOutputsParams:
    """Return a validated copy of a `StructuredOutputsParams`, or build one from a mapping."""
    if isinstance(value, StructuredOutputsParams):
        return replace(value)
    if not isinstance(value, Mapping):
        checks.refuse(_NAME, value, "a StructuredOutputsParams, or an object with its fields")
    given = {str(name): each for name, each in value.items() if each is not None}
    known = StructuredOutputsParams.__dataclass_fields__
    refuse_unknown_names(given, known, "field of structured_outputs", InvalidRequestError)
    return StructuredOutputsParams(**given)


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str) and schema.strip():
        return schema
    if not isinstance(schema, Mapping):
        checks.refuse("json", schema, "a JSON schema")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The schema is not JSON: {error}.", _NAME) from None
