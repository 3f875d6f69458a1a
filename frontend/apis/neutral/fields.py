"""Reads the fields that mean the same in every dialect."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, without_nulls
from camshaft.frontend.requests import checks
from camshaft.frontend.sampling_params import SamplingParams

_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() - {"logprobs", "output_kind"}
_WHOLE_NUMBERS = (
    *("n", "max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "top_k"),
    *("seed", "logprobs", "top_logprobs", "prompt_logprobs", "thinking_token_budget"),
    *("dimensions", "truncate_prompt_tokens", "top_n"),
)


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
    return checks.integer(name, body.get(name, 0), 0, checks.INT32[1])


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
    # JSON has one kind of number, and data frames write 16 as 16.0.
    whole = {name: body[name] for name in _WHOLE_NUMBERS if isinstance(body.get(name), float)}
    return body | {name: int(value) for name, value in whole.items() if value.is_integer()}


def sampling(body: Json, shape: Json | None = None, shape_field: str = "") -> Json:
    """The keywords of `SamplingParams`. `shape` is a format that the dialect's own field gave."""
    given = {name: body[name] for name in _SAMPLING_FIELDS & body.keys()}
    if shape:
        if "structured_outputs" in given:
            raise InvalidRequestError(f"Give {shape_field} or structured_outputs.", shape_field)
        given["structured_outputs"] = shape
    return given | {"stop": None} if given.get("stop") == "" else given


def answer_format(name: str, kind: Any, schema: Any) -> Json | None:
    """As the fields of `structured_outputs`."""
    if kind not in ("text", "json_object", "json_schema"):
        checks.refuse(name, kind, "of type text, json_object or json_schema")
    if kind == "json_schema" and schema is not None:
        return {"json": schema}
    return None if kind == "text" else {"json_object": True}


def priority(body: Json) -> int | None:
    if (given := body.get("priority")) is None:
        return None
    return checks.priority(int(given) if isinstance(given, float) and given.is_integer() else given)


def cache_salt(body: Json) -> bytes:
    salt = text(body, "cache_salt", "").encode()
    return salt and sha256(salt).digest()


def end_user(body: Json) -> str:
    """Who the client says that it asks for. Only a digest is kept, since the field may be long."""
    user = body.get("safety_identifier") or body.get("user")
    return sha256(user.encode()).hexdigest()[:16] if user and isinstance(user, str) else ""
