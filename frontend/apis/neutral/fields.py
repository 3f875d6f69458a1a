"""Reads the fields that mean the same in every dialect."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, without_nulls
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.sampling_params import SamplingParams

_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() - {"logprobs", "output_kind"}
_INTEGER_PARAMS = {
    field.name
    for params in (SamplingParams, PoolingParams)
    for field in dataclasses.fields(params)
    if field.type in (int, int | None)
}
# What llama.cpp, SGLang, TabbyAPI and older vLLM call each field of `structured_outputs`
_CONSTRAINT_FIELDS = {
    **dict.fromkeys(("json_schema", "guided_json"), "json"),
    **dict.fromkeys(("grammar", "ebnf", "grammar_string", "guided_grammar"), "grammar"),
    **dict.fromkeys(("regex", "regex_pattern", "guided_regex"), "regex"),
    "guided_choice": "choice",
}
# Other engines' constraints that can't be enforced, and the values with which they change nothing
_UNSUPPORTED_CONSTRAINTS: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "banned_strings": ([], ""),
    "banned_tokens": ([], ""),
    "custom_logit_processor": (),
    "grammar_lazy": (False,),
    "guided_decoding": (),
    "guided_whitespace_pattern": ("",),
    "logits_processors": ([],),
    "stop_regex": ([], ""),
    "structural_tag": (),
}
_ANY_OBJECT = {"json_object": True}


def required(body: Json, name: str) -> Any:
    if name not in body:
        raise InvalidRequestError(f"The request has no {name}.", name)
    return body[name]


def flag(body: Json, name: str, default: bool = False) -> bool:
    return checks.boolean(name, body.get(name, default))


def text(body: Json, name: str, default: str | None = None) -> str:
    return checks.text(name, required(body, name) if default is None else body.get(name, default))


def count(body: Json, name: str) -> int:
    """It is 0 if it was left out."""
    return checks.integer(name, _int_if_whole(body.get(name, 0)), 0, checks.INT32[1])


def section(body: Json, name: str) -> Json:
    """A field that is an object. It is empty if it was left out."""
    if not isinstance(given := body.get(name, {}), dict):
        checks.refuse(name, given, "an object")
    return without_nulls(given)


def objects(name: str, given: Any, limit: int | None = None) -> list[Json]:
    listed = checks.items(name, given, limit)
    for each in listed:
        if not isinstance(each, dict):
            checks.refuse(name, each, "made of objects")
    return list(map(without_nulls, listed))


def tidy(body: Json, unsupported: Mapping[str, Iterable[Any]]) -> Json:
    """`unsupported` has fields that would change the answer, with the values that don't."""
    for name in unsupported.keys() & body.keys():
        if body[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
    return body | {name: _int_if_whole(body[name]) for name in _INTEGER_PARAMS & body.keys()}


def _int_if_whole(value: Any) -> Any:
    """Turn 16.0 into 16. JSON has one kind of number, and data frames write integers that way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def sampling(body: Json) -> Json:
    """Returns the keywords of `SamplingParams`."""
    tidy(body, _UNSUPPORTED_CONSTRAINTS)
    given = {name: body[name] for name in _SAMPLING_FIELDS & body.keys()}
    if (constraint := _only_constraint(body)) is not None:
        given["structured_outputs"] = constraint
    return given | {"stop": None} if given.get("stop") == "" else given


def _only_constraint(body: Json) -> Any:
    """Returns the body's constraint as `structured_outputs`. Two that differ are refused."""
    found = {name: shape for name, shape in _constraints(body) if shape is not None}
    if any(isinstance(shape, dict) and shape.get("json") is not None for shape in found.values()):
        # Clients ask for JSON in one field, and give its schema in another.
        found = {name: shape for name, shape in found.items() if shape != _ANY_OBJECT}
    first = next(iter(found), "")
    for name, shape in found.items():
        if shape != found[first]:
            raise InvalidRequestError(f"Give {first} or {name}, not both.", first)
    return found.get(first)


def _constraints(body: Json) -> Iterator[tuple[str, Any]]:
    """Yields each field that may constrain the answer, whichever API or engine it is from."""
    if "response_format" in body:
        yield "response_format", _answer_format("response_format", section(body, "response_format"))
    # In another dialect these three names may mean something else, so only objects are read.
    if isinstance(given := body.get("output_format"), dict) and given:  # Anthropic's, in beta
        yield "output_format", _answer_format("output_format", without_nulls(given))
    for name in ("text", "output_config"):
        if isinstance(body.get(name), dict) and (given := section(section(body, name), "format")):
            yield f"{name}.format", _answer_format(f"{name}.format", given)
    if (ollamas := body.get("format")) == "json" or isinstance(ollamas, dict):
        yield "format", _ANY_OBJECT if ollamas == "json" else {"json": ollamas}
    for prefix, holder in (("", body), ("nvext.", section(body, "nvext"))):  # NVIDIA's NIM
        for name, kind in _CONSTRAINT_FIELDS.items():
            if holder.get(name, "") != "":  # front ends send an empty box as ""
                yield prefix + name, {kind: holder[name]}
    yield "structured_outputs", body.get("structured_outputs")


def _answer_format(name: str, given: Json) -> Json | None:
    """Reads an object such as `response_format`, in which engines put the schema differently."""
    if (kind := given.get("type")) not in ("text", "json_object", "json_schema"):
        checks.refuse(name, kind, "of type text, json_object or json_schema")
    schema = next((given[key] for key in ("schema", "value") if key in given), None)
    if wrapper := section(given, "json_schema"):
        is_bare_schema = "schema" not in wrapper and wrapper.keys() - {
            "name",
            "description",
            "strict",
        }
        schema = given["json_schema"] if is_bare_schema else wrapper.get("schema", schema)
    elif kind == "json_schema" and schema is None and "json_schema" not in given:
        checks.refuse(name, given, "an object with a schema")
    if kind == "text":
        return checks.refuse(name, given, "of type json_schema") if schema else None
    is_unconstrained = schema is None or (kind, schema) == ("json_object", {})
    return _ANY_OBJECT if is_unconstrained else {"json": schema}


def priority(body: Json) -> int | None:
    if (given := body.get("priority")) is None:
        return None
    return checks.priority(_int_if_whole(given))


def cache_salt(body: Json) -> bytes:
    salt = text(body, "cache_salt", "").encode()
    return salt and sha256(salt).digest()


def end_user(body: Json) -> str:
    """Who the client says that it asks for. Only a digest is kept, since the field may be long."""
    user = body.get("safety_identifier") or body.get("user")
    return sha256(user.encode()).hexdigest()[:16] if user and isinstance(user, str) else ""
