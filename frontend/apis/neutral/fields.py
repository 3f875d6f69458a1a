"""Typed readers for the fields of a JSON body, and the fields that every dialect accepts."""

import dataclasses
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, TypeAlias

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, without_nulls
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.vllm_names import SAMPLING_PARAMETERS, by_name

# Fields that aren't implemented, and can't be ignored because they would change the answer. Each
# maps to the values that are accepted all the same, because they change nothing.
Unsupported: TypeAlias = dict[str, tuple[Any, ...]]

_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() - {"logprobs", "output_kind"}
_INTEGER_PARAMS = {
    field.name
    for params in (SamplingParams, PoolingParams)
    for field in dataclasses.fields(params)
    if field.type in (int, int | None)
}
# The names that llama.cpp, SGLang, TabbyAPI and older vLLM use for `structured_outputs`' fields
_CONSTRAINT_FIELDS = {
    **dict.fromkeys(("json_schema", "guided_json"), "json"),
    **dict.fromkeys(("grammar", "ebnf", "grammar_string", "guided_grammar"), "grammar"),
    **dict.fromkeys(("regex", "regex_pattern", "guided_regex"), "regex"),
    "guided_choice": "choice",
}
_UNSUPPORTED_SAMPLING: Unsupported = {
    **{  # whatever `SamplingParams` refuses
        name: missing.harmless
        for name, missing in by_name(SAMPLING_PARAMETERS).items()
        if missing.harmless is not None
    },
    # Constraints from other engines' APIs
    "banned_strings": ([], ""),
    "banned_tokens": ([], ""),
    "custom_logit_processor": (),
    "grammar_lazy": (False,),
    "guided_whitespace_pattern": ("",),
    "stop_regex": ([], ""),
    "structural_tag": (),
}
_ANY_OBJECT = {"json_object": True}
_SCHEMA_WRAPPER_FIELDS = {"name", "description", "strict"}  # beside `schema`, in `json_schema`


def required(body: Json, name: str) -> Any:
    if name not in body:
        raise InvalidRequestError(f"The request has no {name}.", name)
    return body[name]


def flag(body: Json, name: str, default: bool = False) -> bool:
    return checks.boolean(name, body.get(name, default))


def text(body: Json, name: str, default: str | None = None) -> str:
    return checks.text(name, required(body, name) if default is None else body.get(name, default))


def count(body: Json, name: str) -> int:
    """Read a non-negative integer, which defaults to 0."""
    return checks.integer(name, _int_if_whole(body.get(name, 0)), 0)


def section(body: Json, name: str) -> Json:
    """Read a nested object, which defaults to an empty one. Its nulls are dropped."""
    return without_nulls(checks.json_object(name, body.get(name, {})))


def objects(name: str, given: Any, limit: int | None = None) -> list[Json]:
    """Check that `given` is a list of objects, and drop their nulls."""
    listed = checks.items(name, given, limit)
    for each in listed:
        if not isinstance(each, dict):
            checks.refuse(name, each, "made of objects")
    return list(map(without_nulls, listed))


def normalize(body: Json, unsupported: Unsupported) -> Json:
    """Refuse unsupported fields, and return a copy whose integer parameters are `int`s."""
    _refuse_unsupported(body, unsupported)
    return body | {name: _int_if_whole(body[name]) for name in _INTEGER_PARAMS & body.keys()}


def _refuse_unsupported(body: Json, unsupported: Unsupported) -> None:
    for name in unsupported.keys() & body.keys():
        if body[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)


def _int_if_whole(value: Any) -> Any:
    """Turn 16.0 into 16. JSON has one kind of number, and data frames write integers that way."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def sampling(body: Json) -> Json:
    """Return the keywords for `SamplingParams` that the body gives."""
    _refuse_unsupported(body, _UNSUPPORTED_SAMPLING)
    given = {name: body[name] for name in _SAMPLING_FIELDS & body.keys()}
    if (constraint := _only_constraint(body)) is not None:
        given["structured_outputs"] = constraint
    return given | {"stop": None} if given.get("stop") == "" else given


def _only_constraint(body: Json) -> Any:
    """Return the body's constraint as a value of `structured_outputs`. Refuse two that differ."""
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
    """Yield (field name, constraint) for each way that any API or engine has to give one."""
    if "response_format" in body:
        yield "response_format", _answer_format("response_format", section(body, "response_format"))
    # In another dialect these three names may mean something else, so only objects are read.
    if isinstance(given := body.get("output_format"), dict) and given:  # Anthropic's, in beta
        yield "output_format", _answer_format("output_format", without_nulls(given))
    for name in ("text", "output_config"):
        if isinstance(body.get(name), dict) and (given := section(section(body, name), "format")):
            yield f"{name}.format", _answer_format(f"{name}.format", given)
    if (ollama_format := body.get("format")) == "json" or isinstance(ollama_format, dict):
        yield "format", _ANY_OBJECT if ollama_format == "json" else {"json": ollama_format}
    for prefix, holder in (("", body), ("nvext.", section(body, "nvext"))):  # NVIDIA's NIM
        for name, kind in _CONSTRAINT_FIELDS.items():
            if holder.get(name, "") != "":  # front ends send an empty box as ""
                yield prefix + name, {kind: holder[name]}
    yield "structured_outputs", body.get("structured_outputs")


def _answer_format(name: str, given: Json) -> Json | None:
    """Read an object such as `response_format`. Engines differ in where they put the schema."""
    if (kind := given.get("type")) not in ("text", "json_object", "json_schema"):
        checks.refuse(name, kind, "of type text, json_object or json_schema")
    schema = next((given[key] for key in ("schema", "value") if key in given), None)
    if wrapper := section(given, "json_schema"):
        is_bare_schema = "schema" not in wrapper and wrapper.keys() - _SCHEMA_WRAPPER_FIELDS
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
    """Return a digest of the end user's id, for fair sharing. The id itself may be long."""
    user = body.get("safety_identifier") or body.get("user")
    return sha256(user.encode()).hexdigest()[:16] if user and isinstance(user, str) else ""
