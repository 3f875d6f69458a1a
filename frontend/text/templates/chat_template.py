"""Renders messages with a model's Jinja template, as transformers does.

A template is a program that comes with the model, so it runs in Jinja's sandbox, with limits on its
work and on the length of its output.
"""

import json
import re
import reprlib
import threading
from collections.abc import Callable, Container, Iterable, Mapping
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from camshaft.errors import ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.images.layouts import TEXT_ONLY, Layout
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Markup
from camshaft.frontend.text.answers.syntaxes import THOUGHT_SYNTAXES, markers_of
from camshaft.frontend.text.templates.messages import (
    IMAGE_MARK,
    MARK,
    ControlTokens,
    Message,
    Traits,
    as_parts,
    fit_to_template,
    move_system_to_last_user,
    read_messages,
)
from camshaft.frontend.text.templates.traits import (
    find_content_form,
    find_thought_syntax,
    find_traits,
)

if TYPE_CHECKING:
    from jinja2 import Template

MAX_PROMPT_CHARACTERS = 8 << 20
# The limit on a template's work, where a step is one look-up of an attribute or item. Gemma 4's
# template takes a step for each pair of messages, which this allows. It also makes two function
# calls for each pair of a tool call and a result, which could take an hour.
MAX_STEPS = 1 << 24
_STEPS_PER_CALL = 8
_rendering = threading.local()  # counts the steps of this thread's rendering
_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")]
_RESERVED_VARIABLES = ("chat_template", "messages", "add_generation_prompt")
_CUT_HERE = f"continue{MARK} "  # the space reveals whether the template trims messages


class ChatTemplate:
    """A model's chat template, and the syntaxes of thoughts and calls that it implies."""

    def __init__(
        self,
        files: ModelFiles,
        override: str | None,
        variables: dict[str, Any] | None = None,
        added_tokens: Mapping[str, bool] | None = None,
        chosen: Markup | None = None,
        system_prompt: str | None = None,
        images: Layout | str = TEXT_ONLY,
    ) -> None:
        """`added_tokens` maps each token's text to whether it is a control token.

        `chosen` has the syntaxes that the settings name. The others are detected from the template.
        `images` is how the model takes them, or else the reason why it doesn't.
        """
        settings = files.read_json("special_tokens_map.json")
        settings |= files.read_json("tokenizer_config.json")
        self.special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in _SPECIAL_TOKENS
            if (token := settings.get(name))
        }
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._defaults = self.special_tokens | (variables or {}) | unset
        source = files.read_text("chat_template.jinja")
        if source is None:
            source = settings.get("chat_template") or None
            source = source or files.read_json("chat_template.json").get("chat_template")
        elif override is None and not source.strip():
            raise ModelError(
                f"chat_template.jinja of {files.name} is empty. Fetch it again or remove it, or "
                "give a chat_template."
            )
        self._tool_source = files.read_text("additional_chat_templates/tool_use.jinja")
        if isinstance(source, list):
            named = {each["name"]: each["template"] for each in source}
            source = named.get("default")
            self._tool_source = named.get("tool_use")
        self._source: str | None = source
        if override is not None:
            self._source = _read_override(override)
            self._tool_source = None
            try:
                _compile(self._source)
            except ModelError as error:
                raise ConfigError(str(error)) from None
        self.exists = self._source is not None
        self.source = self._source or ""
        self._system_prompt = system_prompt
        added_tokens = added_tokens or {}
        self.layout = None if isinstance(images, str) else images
        self.no_images_because = images if isinstance(images, str) else None
        placeholders = [self.layout.placeholder] if self.layout else []
        self.control_tokens = ControlTokens(
            [*filter(added_tokens.get, added_tokens), *placeholders]
        )
        self._forms = {
            each: find_content_form(partial(self._render_as_is, each), "".join(placeholders))
            for each in (self._source, self._tool_source)
            if each
        }
        self._find_syntaxes(added_tokens, chosen or Markup())

    def render(self, chat: ChatPrompt) -> str:
        """Returns the prompt's text. Control tokens that a message spells have `MARK` in them."""
        return self.render_with_images(chat)[0]

    def render_with_images(self, chat: ChatPrompt) -> tuple[str, list[int]]:
        """Also returns the numbers of the images, in the order in which the template got them."""
        messages = read_messages(chat.messages, self.no_images_because)
        if self._system_prompt and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        variables = _check_variables(chat)
        if not (source := (self._tool_source if chat.tools else None) or self._source):
            raise InvalidRequestError(
                "This model has no chat template. Use a plain prompt or an instruction-tuned "
                "model, or start the engine with chat_template.",
                "messages",
            )
        _compile(source)  # an error here is the model's, not the request's
        try:
            messages = list(map(self._escape, fit_to_template(messages, self._traits[source])))
            render = partial(self._render, source, self.control_tokens.escape(variables))
            if chat.continue_final_message:
                messages[-1]["content"] += _CUT_HERE
            messages = _with_none_dropped(messages, render)
            text = render(messages)
        except InvalidRequestError:
            raise
        except Exception as error:  # odd messages can make a template raise anything
            problem = f"The model's chat template refused these messages: {error}"
            raise InvalidRequestError(problem.replace(MARK, ""), "messages") from None
        marks = (IMAGE_MARK.findall(each["content"]) for each in messages if self.layout)
        order = [int(number) for numbers in marks for number in numbers]
        return _cut_at_final_message(text) if chat.continue_final_message else text, order

    def render_verbatim(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Renders messages with no fitting, escaping or checks. Pooling models do their own."""
        return self._render_as_is(self._source or "", variables, messages)

    def _render(self, source: str, variables: dict[str, Any], messages: list[Message]) -> str:
        """Gives each message's content the form that the template takes."""
        form = self._forms[source]

        def fit(message: Message) -> Message:
            content = message["content"]
            if self.layout and IMAGE_MARK.search(content):
                # Most templates write an image's marker only in a user's message.
                if form.shows_images and message["role"] == "user":
                    return as_parts(message)
                message = message | {"content": IMAGE_MARK.sub(self.layout.marker, content)}
            return as_parts(message) if form.needs_parts else message

        return self._render_as_is(source, variables, list(map(fit, messages)))

    def _render_as_is(self, source: str, variables: dict[str, Any], messages: list[Message]) -> str:
        _rendering.steps = 0
        pieces = _compile(source).generate(self._defaults | variables | {"messages": messages})
        return _join_within_limit(pieces)

    def _escape(self, message: Message) -> Message:
        """Escapes control tokens, except markers in an earlier answer that came back unparsed."""
        keep = self._markers if message["role"] == "assistant" else ()
        escape = self.control_tokens.escape
        return {
            escape(name): escape(value, keep if name == "content" else ())
            for name, value in message.items()
        }

    def _find_syntaxes(self, added_tokens: Container[str], chosen: Markup) -> None:
        def traits_of(source: str) -> Traits:
            found = find_traits(source, partial(self._render, source), added_tokens)
            return found._replace(call_syntax=chosen.calls or found.call_syntax)

        self._traits = {each: traits_of(each) for each in (self._source, self._tool_source) if each}
        traits = self._traits.get(self._tool_source or self._source or "", Traits())
        self.shows_tools = traits.shows_tools
        thoughts = chosen.thoughts or find_thought_syntax(self._source or "", added_tokens)
        calls = chosen.calls or (traits.call_syntax if traits.shows_tools else None)
        self.markup = Markup(thoughts, calls)
        self.thought_syntax = THOUGHT_SYNTAXES[thoughts]
        # Harmony's markers also delimit the other speakers' messages, and it is always parsed.
        self._markers = [] if self.thought_syntax.headers else markers_of(self.markup)


def _with_none_dropped(
    messages: list[Message], render: Callable[[list[Message]], str]
) -> list[Message]:
    """Returns the messages in a form that the template shows in full, or else refuses them.

    Many templates silently skip an unknown role, or a tool result with no call. Mistral-Nemo's
    shows the system prompt only while the last message is the user's.
    """
    dropped = _first_dropped(messages, render)
    if dropped == 0 and (moved := move_system_to_last_user(messages)):
        messages = moved
        dropped = _first_dropped(moved, render)
    if dropped is None:
        return messages
    role = reprlib.repr(messages[dropped]["role"].replace(MARK, ""))
    raise InvalidRequestError(
        f"The model's chat template would leave out a message with the role {role}. Use system, "
        "user or assistant, or tool right after the call that it answers, or give a template "
        "that shows every message.",
        "messages",
    )


def _first_dropped(messages: list[Message], render: Callable[[list[Message]], str]) -> int | None:
    """Returns the index of the first message that the template leaves out, if any.

    It renders the chat with a label in place of each text. Messages with calls are exempt, since
    many models were trained with no text beside a call.
    """
    labels = {
        index: f"{MARK}{index:06}"
        for index, message in enumerate(messages)
        if (message["content"].strip() or message["role"] == "tool") and "tool_calls" not in message
    }
    labelled = [
        message | {"content": labels[index]} if index in labels else message
        for index, message in enumerate(messages)
    ]
    shown = set(re.findall(f"{MARK}[0-9]{{6}}", render(labelled)))
    return next((index for index, label in labels.items() if label not in shown), None)


def _cut_at_final_message(text: str) -> str:
    before, found, after = text.rpartition(_CUT_HERE.rstrip())
    if not found:
        problem = "The chat template leaves out the final message, so it can't be continued."
        raise InvalidRequestError(problem, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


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
    return {"tools": tools, **variables, "add_generation_prompt": add_prompt}


@lru_cache(8)
def _compile(source: str) -> "Template":
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class Sandbox(ImmutableSandboxedEnvironment):
        """Jinja's sandbox, which also bounds a template's work."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            _take_steps(1)
            return super().getattr(obj, attribute)

        def getitem(self, obj: Any, argument: Any) -> Any:
            _take_steps(1)
            return super().getitem(obj, argument)

        def call(self, /, *arguments: Any, **keywords: Any) -> Any:
            _take_steps(_STEPS_PER_CALL)
            return super().call(*arguments, **keywords)

        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            if type(obj) is Namespace:  # the same answer, without many slow checks of its type
                return not attr.startswith("_")
            return super().is_safe_attribute(obj, attr, value)

    environment = Sandbox(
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


def _take_steps(count: int) -> None:
    _rendering.steps = steps = vars(_rendering).get("steps", 0) + count
    if steps > MAX_STEPS:
        raise InvalidRequestError(
            f"The chat template takes more than the limit of {MAX_STEPS} steps for this "
            "conversation. Send fewer messages or tool calls.",
            "messages",
        )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, whose escaping of HTML models weren't trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return _join_within_limit(encoder.iterencode(value))


def _join_within_limit(pieces: Iterable[str]) -> str:
    """Joins the pieces, and raises as soon as they exceed `MAX_PROMPT_CHARACTERS`.

    A template can make far more text than it was given. Some repeat the tools for many messages, or
    a call's name for each result, and indenting multiplies a value by its depth.
    """
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequestError(
                "The chat template makes a prompt that is over the limit of "
                f"{MAX_PROMPT_CHARACTERS} characters. Shorten the messages or the tools.",
                "messages",
            )
    return "".join(kept)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
