"""Renders messages with a model's Jinja template, as transformers does."""

import json
import re
from collections.abc import Mapping, Sized
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from camshaft.errors import ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt

if TYPE_CHECKING:
    from jinja2 import Template

MAX_MESSAGES = 4096
MAX_TOOL_CALLS = 16384  # in a whole conversation
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_RESERVED_VARIABLES = ("chat_template", "messages", "add_generation_prompt")
_CUT_HERE = "\ue000camshaft-continue\ue000"


class ChatTemplate:
    def __init__(
        self, files: ModelFiles, override: str | None, variables: dict[str, Any] | None = None
    ) -> None:
        self._default_variables = variables or {}
        settings = files.read_json("special_tokens_map.json")
        settings |= files.read_json("tokenizer_config.json")
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _SPECIAL_TOKENS
            if (token := settings.get(name))
        }
        source = files.read_text("chat_template.jinja")
        if source is None:
            source = settings.get("chat_template") or None
        elif override is None and not source.strip():
            raise ModelError(
                f"chat_template.jinja of {files.name} is empty. Fetch it again or remove it, or "
                "give a chat_template."
            )
        self._tool_source = files.read_text("additional_chat_templates/tool_use.jinja")
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source, self._tool_source = named.get("default"), named.get("tool_use")
        self._source: str | None = source if override is None else _read_override(override)
        if override is not None:
            self._tool_source = None
            try:
                _compile(self._source)
            except ModelError as error:
                raise ConfigError(str(error)) from None

    @property
    def exists(self) -> bool:
        return self._source is not None

    def render(self, chat: ChatPrompt) -> str:
        given = checks.items("messages", chat.messages, MAX_MESSAGES)
        _refuse_too_many_calls(given)
        messages = list(map(flatten_message, given))
        if not messages:
            raise InvalidRequestError("messages is empty. Give at least one.", "messages")
        defaults, variables = self.special_tokens | self._default_variables, _check_variables(chat)
        if chat.continue_final_message:
            messages[-1]["content"] += _CUT_HERE
        template = _compile((self._tool_source if chat.tools else None) or self._source)
        try:
            text = template.render(defaults | variables, messages=messages)
        except Exception as error:  # a template is a program, and odd messages can break it anyhow
            problem = f"The model's chat template refused these messages: {error}"
            raise InvalidRequestError(problem, "messages") from None
        if chat.continue_final_message:
            text, found, _ = text.rpartition(_CUT_HERE)
            if not found:
                problem = (
                    "The chat template leaves out the final message, so it can't be continued."
                )
                raise InvalidRequestError(problem, "continue_final_message")
        return text


@lru_cache(8)
def _compile(source: str | None) -> "Template":
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if source is None:
        raise InvalidRequestError(
            "This model has no chat template. Use a plain prompt or an instruction-tuned "
            "model, or start the engine with chat_template.",
            "messages",
        )
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    # {% generation %} only marks text for training. `if true` treats white space alike.
    source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        problem = f"The chat template has an error on line {error.lineno}: {error.message}"
        raise ModelError(problem) from None


def _read_override(override: str) -> str:
    if "{{" in override or "{%" in override:
        return override
    try:
        source = Path(override).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"chat_template is neither Jinja nor a readable file: {error}") from None
    if not source.strip():
        raise ConfigError(f"The chat template in {override} is empty.")
    return source


def _refuse_too_many_calls(messages: list[Any]) -> None:
    lists = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (total := sum(len(calls) for calls in lists if isinstance(calls, Sized))) > MAX_TOOL_CALLS:
        problem = f"The messages hold {total} tool calls; the limit is {MAX_TOOL_CALLS}."
        raise InvalidRequestError(problem, "messages")


def _check_variables(chat: ChatPrompt) -> dict[str, Any]:
    add_prompt = checks.boolean("add_generation_prompt", chat.add_generation_prompt)
    if checks.boolean("continue_final_message", chat.continue_final_message) and add_prompt:
        problem = "continue_final_message needs add_generation_prompt to be false."
        raise InvalidRequestError(problem, "continue_final_message")
    variables = chat.chat_template_kwargs or {}
    if not isinstance(variables, Mapping):
        checks.refuse("chat_template_kwargs", variables, "a mapping")
    for name in _RESERVED_VARIABLES:
        if name in variables:
            problem = f"chat_template_kwargs may not set {name}."
            raise InvalidRequestError(problem, "chat_template_kwargs")
    tools = None if chat.tools is None else checks.items("tools", chat.tools)
    return {"tools": tools, "documents": None, **variables, "add_generation_prompt": add_prompt}


def flatten_message(message: Any) -> dict[str, Any]:
    """Templates expect content to be one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", message, 'a list of {"role": ..., "content": ...}')
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    elif isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text":
                checks.refuse("messages", part, 'made of parts of type "text"')
        content = "\n".join(checks.text("content", part.get("text")) for part in content)
    # SDKs send back a message with its unused fields as nulls, and templates ask `in message`.
    flat = {name: value for name, value in message.items() if value is not None}
    if calls := checks.items("tool_calls", flat.pop("tool_calls", [])):
        flat["tool_calls"] = list(map(_parse_arguments, calls))
    return flat | {"content": checks.text("content", content)}


def _parse_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and templates want an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):
        checks.refuse("tool_calls", function["arguments"], "calls whose arguments are JSON")
    return {**call, "function": {**function, "arguments": arguments}}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models weren't trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
