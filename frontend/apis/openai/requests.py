"""Reads the body of a completion or chat request. Unknown fields are ignored."""

from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, without_nulls
from camshaft.frontend.apis.openai.tools import (
    ToolUse,
    read_response_format,
    read_tool_use,
    read_tools,
)
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Prompt, TextPrompt, TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.text.parsers import HermesParser
from camshaft.protocol.messages import Tenant

MAX_SEQUENCES = 1024  # prompts times n, in one request

_SAMPLING_FIELDS = SamplingParams.__dataclass_fields__.keys() - {"logprobs", "output_kind"}
_WHOLE_NUMBERS = (
    *("n", "max_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed"),
    *("logprobs", "top_logprobs", "prompt_logprobs"),
)
# Fields that would change the answer, and the values with which they change nothing
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "web_search_options": (),
}


class Served(NamedTuple):
    """What the server and the model add to a request."""

    sampling_defaults: Json
    max_tokens_cap: int | None
    tool_call_parser: str | None
    has_reasoning: bool


@dataclass(slots=True, kw_only=True)
class ApiRequest:
    prompts: list[Prompt]
    params: SamplingParams
    queue_timeout: float | None
    echo: bool
    return_token_ids: bool
    return_prompt_logprobs: bool
    stream: bool
    final_usage: bool
    continuous_usage: bool
    tool_use: ToolUse = field(default_factory=ToolUse)
    has_reasoning: bool = False
    priority: int = 0
    tenant: Tenant = field(default_factory=Tenant)


def parse_completion(body: Json, served: Served) -> ApiRequest:
    body = _tidy(body)
    if body.get("tools"):
        raise InvalidRequestError("tools are for /v1/chat/completions.", "tools")
    # OpenAI's field is a count here. Some clients send `false` for none.
    logprobs = None if body.get("logprobs") is False else body.get("logprobs")
    # OpenAI's default length for completions wins over the model's, as it does in vLLM.
    sampling = served.sampling_defaults | {"max_tokens": 16} | _given_sampling(body)
    sampling["logprobs"] = logprobs
    if flag(body, "echo") and logprobs is not None:
        sampling.setdefault("prompt_logprobs", logprobs)
    return _finish(body, _completion_prompts(body), _capped(sampling, served))


def parse_chat(body: Json, served: Served) -> ApiRequest:
    body = _tidy(body)
    sampling = {"max_tokens": None, **served.sampling_defaults, **_given_sampling(body)}
    if "max_completion_tokens" in body:
        limit = body["max_completion_tokens"]
        sampling["max_tokens"] = checks.integer("max_completion_tokens", limit, 0, checks.INT32[1])
    alternatives = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, checks.INT32[1])
    if flag(body, "logprobs"):
        sampling["logprobs"] = alternatives
    elif alternatives:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    tool_use = read_tool_use(body, served.tool_call_parser)
    if tool_use.grammar:  # the answer will be a call, so no other format applies
        sampling["structured_outputs"] = {"grammar": tool_use.grammar}
    if tool_use.parser is HermesParser or served.has_reasoning:
        sampling["skip_special_tokens"] = False  # the tags may be special tokens
    request = _finish(body, [chat_prompt(body)], _capped(sampling, served))
    request.tool_use, request.has_reasoning = tool_use, served.has_reasoning
    return request


def chat_prompt(body: Json) -> ChatPrompt:
    if flag(body, "add_special_tokens"):
        checks.refuse("add_special_tokens", True, "false, because the chat template adds them")
    continues = flag(body, "continue_final_message")
    variables = body.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        checks.refuse("chat_template_kwargs", variables, "an object")
    if "reasoning_effort" in body:
        variables = {"reasoning_effort": body["reasoning_effort"], **variables}
    return ChatPrompt(
        checks.items("messages", required(body, "messages")),
        flag(body, "add_generation_prompt", default=not continues),
        continues,
        variables,
        read_tools(body) or None,
    )


def text_prompt(body: Json, text: Any) -> TextPrompt:
    return TextPrompt(checks.text("prompt", text), flag(body, "add_special_tokens", default=True))


def priority(body: Json) -> int | None:
    if (given := body.get("priority")) is None:
        return None
    return checks.priority(int(given) if isinstance(given, float) and given.is_integer() else given)


def end_user(body: Json) -> str:
    """Who the client says that it asks for. Only a digest is kept, since the field may be long."""
    user = body.get("safety_identifier") or body.get("user")
    return sha256(user.encode()).hexdigest()[:16] if user and isinstance(user, str) else ""


def required(body: Json, name: str) -> Any:
    if name not in body:
        raise InvalidRequestError(f"The request has no {name}.", name)
    return body[name]


def flag(body: Json, name: str, default: bool = False) -> bool:
    return checks.boolean(name, body.get(name, default))


def _tidy(body: Json) -> Json:
    for name in _UNSUPPORTED.keys() & body.keys():
        if body[name] not in _UNSUPPORTED[name]:
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
    # JSON has one kind of number, and data frames write 16 as 16.0.
    whole = {name: body[name] for name in _WHOLE_NUMBERS if isinstance(body.get(name), float)}
    return body | {name: int(value) for name, value in whole.items() if value.is_integer()}


def _given_sampling(body: Json) -> Json:
    given = {name: body[name] for name in _SAMPLING_FIELDS & body.keys()}
    if shape := read_response_format(body):
        if "structured_outputs" in given:
            raise InvalidRequestError(
                "Give response_format or structured_outputs.", "response_format"
            )
        given["structured_outputs"] = shape
    return given | {"stop": None} if given.get("stop") == "" else given


def _capped(sampling: Json, served: Served) -> SamplingParams:
    params, cap = SamplingParams(**sampling), served.max_tokens_cap
    if cap is not None and (params.max_tokens is None or params.max_tokens > cap):
        return replace(params, max_tokens=cap)
    return params


def _completion_prompts(body: Json) -> list[Prompt]:
    given = required(body, "prompt")
    is_many = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts: list[Prompt] = []
    for each in checks.items("prompt", given, MAX_SEQUENCES) if is_many else [given]:
        if not isinstance(each, str | list):
            checks.refuse("prompt", each, "a string, a list of token ids, or a list of either")
        if not each:
            checks.refuse_empty_prompt()
        prompts.append(TokenPrompt(each) if isinstance(each, list) else text_prompt(body, each))
    return prompts


def _finish(body: Json, prompts: list[Prompt], params: SamplingParams) -> ApiRequest:
    if len(prompts) * params.n > MAX_SEQUENCES:
        problem = f"{len(prompts)} prompts times n={params.n} is over the limit of {MAX_SEQUENCES}."
        raise InvalidRequestError(problem, "n")
    options = body.get("stream_options", {})
    if not isinstance(options, dict):
        checks.refuse("stream_options", options, "an object")
    options = without_nulls(options)
    return ApiRequest(
        prompts=prompts,
        params=params,
        queue_timeout=checks.queue_timeout(body.get("queue_timeout")),
        echo=flag(body, "echo"),
        return_token_ids=flag(body, "return_token_ids"),
        return_prompt_logprobs="prompt_logprobs" in body,
        stream=flag(body, "stream"),
        final_usage=flag(options, "include_usage"),
        continuous_usage=flag(options, "continuous_usage_stats"),
    )
