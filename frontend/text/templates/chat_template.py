"""Renders messages with a model's Jinja template, as transformers does."""

import re
import reprlib
from collections.abc import Callable, Container, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from camshaft.errors import ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Markup
from camshaft.frontend.text.answers.syntaxes import THOUGHT_SYNTAXES, markers_of
from camshaft.frontend.text.control_tokens import MARK, ControlTokens
from camshaft.frontend.text.templates.fitting import fit_to_template, move_system_to_last_user
from camshaft.frontend.text.templates.jinja import compile_template, render_template
from camshaft.frontend.text.templates.messages import Message, read_messages
from camshaft.frontend.text.templates.traits import Traits, find_thought_syntax, find_traits

_SPECIAL_TOKENS = [f"{kind}_token" for kind in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")]
_RESERVED_VARIABLES = ("chat_template", "messages", "add_generation_prompt")
_CUT_HERE = f"continue{MARK} "  # its space shows whether the template trims a message


class ChatTemplate:
    def __init__(
        self,
        files: ModelFiles,
        override: str | None,
        variables: dict[str, Any] | None = None,
        added_tokens: Mapping[str, bool] | None = None,
        chosen: Markup | None = None,
    ) -> None:
        """`added_tokens` says of each whether it is a control token. `chosen` has the syntaxes that
        the settings name. The others are found from the template.
        """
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
                compile_template(self._source or "")
            except ModelError as error:
                raise ConfigError(str(error)) from None
        added_tokens = added_tokens or {}
        self._control_tokens = ControlTokens(filter(added_tokens.get, added_tokens))
        self._find_syntaxes(added_tokens, chosen or Markup())

    @property
    def exists(self) -> bool:
        return self._source is not None

    def render(self, chat: ChatPrompt) -> str:
        """Control tokens that the chat itself spells have `MARK` in them."""
        messages, variables = read_messages(chat.messages), _check_variables(chat)
        if not (source := (self._tool_source if chat.tools else None) or self._source):
            raise InvalidRequestError(
                "This model has no chat template. Use a plain prompt or an instruction-tuned "
                "model, or start the engine with chat_template.",
                "messages",
            )
        compile_template(source)  # an error here is the model's, not the request's
        try:
            messages = list(map(self._escape, fit_to_template(messages, self._traits[source])))
            render = partial(self._render, source, self._control_tokens.escape(variables))
            if chat.continue_final_message:
                messages[-1]["content"] += _CUT_HERE
            text = render(_with_none_dropped(messages, render))
        except InvalidRequestError:
            raise
        except Exception as error:  # a template is a program, and odd messages can break it anyhow
            problem = f"The model's chat template refused these messages: {error}"
            raise InvalidRequestError(problem.replace(MARK, ""), "messages") from None
        return _cut_at_final_message(text) if chat.continue_final_message else text

    def render_verbatim(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Renders messages with no fitting, escaping or checks. Models that pool do their own."""
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        return self._render(self._source or "", unset | variables, messages)

    def _render(self, source: str, variables: dict[str, Any], messages: list[Message]) -> str:
        defaults = self.special_tokens | self._default_variables
        return render_template(source, defaults | variables | {"messages": messages})

    def _escape(self, message: Message) -> Message:
        """The model's own markers stay, since its earlier answers may come back unparsed."""
        keep = self._markers if message["role"] == "assistant" else ()
        escape = self._control_tokens.escape
        return {
            escape(name): escape(value, keep if name == "content" else ())
            for name, value in message.items()
        }

    def _find_syntaxes(self, added_tokens: Container[str], chosen: Markup) -> None:
        def traits_of(source: str) -> Traits:
            def render(messages: list[Message], tools: list[Any] | None) -> str:
                variables = {"tools": tools, "documents": None, "add_generation_prompt": True}
                return self._render(source, variables, messages)

            found = find_traits(source, render, added_tokens)
            return found._replace(call_syntax=chosen.calls or found.call_syntax)

        self._traits = {each: traits_of(each) for each in (self._source, self._tool_source) if each}
        traits = self._traits.get(self._tool_source or self._source or "", Traits())
        self.shows_tools = traits.shows_tools
        thoughts = chosen.thoughts or find_thought_syntax(self._source or "", added_tokens)
        calls = chosen.calls or (traits.call_syntax if traits.shows_tools else None)
        self.markup, self.thought_syntax = Markup(thoughts, calls), THOUGHT_SYNTAXES[thoughts]
        self._markers = markers_of(self.markup)


def _with_none_dropped(
    messages: list[Message], render: Callable[[list[Message]], str]
) -> list[Message]:
    """Returns the messages in a form of which the template shows all, or else refuses them.

    Many templates skip, without a word, a role that they don't know or a result with no call.
    Mistral-Nemo's shows the system prompt only while the last message is the user's.
    """
    dropped = _first_dropped(messages, render)
    if dropped == 0 and (moved := move_system_to_last_user(messages)):
        messages, dropped = moved, _first_dropped(moved, render)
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
    """Renders the chat with a label for each message's text, and sees which labels come out.

    A message with calls is shown by those: many models were trained with no text beside them.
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
    return {"tools": tools, "documents": None, **variables, "add_generation_prompt": add_prompt}
