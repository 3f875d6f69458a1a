"""A chat request in no API's terms, and how it becomes a generation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Generation, read_generation
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, call_grammar
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import ChatPrompt, Markup
from camshaft.frontend.service.interface import Job, require_call_syntax
from camshaft.frontend.text.answers.reader import AnswerReader, schemas_by_name, strict_names
from camshaft.frontend.text.answers.strict import strict_grammar
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, PLAIN_JSON


@dataclass(kw_only=True)
class Conversation:
    body: Json  # for the extensions that every dialect takes, such as `chat_template_kwargs`
    messages: list[Any]
    tools: list[Json]
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    sampling: Json = field(default_factory=dict)
    continues: bool = False  # the answer goes on from the last message
    sets_thoughts_apart: bool = True
    thinks: bool | None = None  # None leaves it to the template
    effort: Any = None

    def to_prompt(self) -> ChatPrompt:
        variables: Json = {} if self.effort is None else {"reasoning_effort": self.effort}
        if (thinks := self._thinks) is not None:
            variables["enable_thinking"] = thinks
        if not isinstance(given := self.body.get("chat_template_kwargs", {}), dict):
            checks.refuse("chat_template_kwargs", given, "an object")
        return ChatPrompt(
            self.messages,
            fields.flag(self.body, "add_generation_prompt", default=not self.continues),
            self.continues,
            variables | given,
            checks.items("tools", self.tools, MAX_TOOLS) or None,
        )

    def to_generation(self, context: Context) -> Generation:
        prompt, info, choice, calls = self.to_prompt(), context.info, self.tool_choice, None
        sampling = {"max_tokens": info.sampling_defaults.get("max_tokens"), **self.sampling}
        if prompt.chat_template_kwargs.get("enable_thinking") is False and self._thinks is False:
            sampling.setdefault("thinking_token_budget", 0)  # some templates have no such switch
        callable_tools = self._callable_tools
        if choice.mode == "required":  # the answer will be a call, so no other format applies
            grammar = call_grammar(callable_tools, choice.allows_several)
            sampling["structured_outputs"], calls = {"grammar": grammar}, PLAIN_JSON
        elif choice.mode == "auto" and callable_tools:
            calls = require_call_syntax(info)
        request = read_generation(self.body, [prompt], sampling, info)
        request.markup = Markup(info.markup.thoughts if self.sets_thoughts_apart else None, calls)
        if calls and choice.mode == "auto":
            syntax = CALL_SYNTAXES[calls]
            request.call_grammar = strict_grammar(syntax, callable_tools, strict_names(self.tools))
            if request.params.structured_outputs:
                request.call_openings = syntax.openings(callable_tools)
        return request

    def new_reader(self, job: Job) -> AnswerReader:
        """For one choice."""
        several, strict = self.tool_choice.allows_several, strict_names(self.tools)
        return AnswerReader(job, self._schemas, self._forbidden_tools, several, strict)

    @property
    def _thinks(self) -> bool | None:
        return False if self.effort == "none" else self.thinks

    @cached_property
    def _schemas(self) -> dict[str, Any]:
        return schemas_by_name(self.tools)

    @cached_property
    def _forbidden_tools(self) -> set[str]:
        return self._schemas.keys() - self._callable_tools

    @cached_property
    def _callable_tools(self) -> dict[str, Any]:
        mode, names, _ = self.tool_choice
        for name in names or ():
            if name not in self._schemas:
                checks.refuse("tool_choice", name, "one of the request's tools")
        chosen = self._schemas if names is None else {name: self._schemas[name] for name in names}
        if mode == "required" and not chosen:
            checks.refuse("tool_choice", mode, "none or auto, when there is no tool to call")
        return chosen
