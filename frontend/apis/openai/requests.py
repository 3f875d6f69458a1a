"""Reads the body of a completion or a chat completion. Unknown fields are ignored."""

from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.apis.bodies import Json, encode
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import (
    MAX_SEQUENCES,
    Context,
    Conversation,
    make_jobs,
    refuse_repetition,
)
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, ToolChoice, check_tool
from camshaft.frontend.apis.openai.reply import ChatReply, CompletionReply
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import Prompt, TextPrompt, TokenPrompt

_UNSUPPORTED: fields.Unsupported = {
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "web_search_options": (),
}


def read_completion(body: Json, context: Context) -> CompletionReply:
    body = fields.normalize(body, _UNSUPPORTED)
    if body.get("tools"):
        raise InvalidRequestError("tools are for /v1/chat/completions.", "tools")
    # OpenAI's field is a count here. Some clients send `false` for none.
    logprobs = None if body.get("logprobs") is False else body.get("logprobs")
    # OpenAI's default length for completions wins over the model's, as it does in vLLM.
    sampling = {"max_tokens": 16, **fields.sampling(body), "logprobs": logprobs}
    if fields.flag(body, "echo") and logprobs is not None:
        sampling.setdefault("prompt_logprobs", logprobs)
    jobs = make_jobs(body, _completion_prompts(body), sampling, context)
    if fields.flag(body, "echo") or fields.flag(body, "return_token_ids"):
        refuse_repetition("the prompt", len(encode(body["prompt"])), jobs[0].params.n)
    return CompletionReply(jobs, body, context)


def read_chat(body: Json, context: Context) -> ChatReply:
    body = fields.normalize(body, _UNSUPPORTED | {"suffix": ("",)})
    chat = read_conversation(body)
    chat.sampling = fields.sampling(body)
    if "max_completion_tokens" in body:
        chat.sampling["max_tokens"] = fields.count(body, "max_completion_tokens")
    top_k = fields.count(body, "top_logprobs")
    if fields.flag(body, "logprobs"):
        chat.sampling["logprobs"] = top_k
    elif top_k:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    chat.tool_choice = _tool_choice(body)
    shows_thoughts = fields.flag(body, "include_reasoning", default=True)
    has_parser = context.engine.config.reasoning_parser is not None
    chat.separates_thoughts = has_parser or not shows_thoughts
    reply = ChatReply(chat, context, shows_thoughts)
    if fields.flag(body, "echo"):  # a template may leave most of this message out of the prompt
        refuse_repetition("the last message", len(encode(chat.messages[-1:])), reply.params.n)
    return reply


def read_conversation(body: Json) -> Conversation:
    """Read only the fields that decide the prompt, which is all that /tokenize needs."""
    if fields.flag(body, "add_special_tokens"):
        checks.refuse("add_special_tokens", True, "false, because the chat template adds them")
    return Conversation(
        body=body,
        messages=checks.items("messages", fields.required(body, "messages")),
        tools=list(map(check_tool, checks.items("tools", body.get("tools", []), MAX_TOOLS))),
        continue_final_message=fields.flag(body, "continue_final_message"),
        reasoning_effort=body.get("reasoning_effort"),
    )


def text_prompt(body: Json, text: Any) -> TextPrompt:
    adds_special_tokens = fields.flag(body, "add_special_tokens", default=True)
    return TextPrompt(
        checks.text("prompt", text), adds_special_tokens, fields.text(body, "suffix", "")
    )


def _tool_choice(body: Json) -> ToolChoice:
    several = fields.flag(body, "parallel_tool_calls", default=True)
    match body.get("tool_choice", "auto"):
        case "auto" | "none" | "required" as mode:
            return ToolChoice(mode, None, several)
        case {"function": {"name": str(name)}}:
            return ToolChoice("required", (name,), allows_several=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": allowed}}:
            tools = fields.objects("tool_choice", allowed)
            names = tuple(fields.text(fields.section(tool, "function"), "name") for tool in tools)
            return ToolChoice(mode, names, several)
        case other:
            wanted = "none, auto, required, one of the request's tools, or allowed_tools"
            return checks.refuse("tool_choice", other, wanted)


def _completion_prompts(body: Json) -> list[Prompt]:
    given = fields.required(body, "prompt")
    is_many = isinstance(given, list) and bool(given) and isinstance(given[0], str | list)
    prompts: list[Prompt] = []
    if (suffix := fields.text(body, "suffix", "")) and fields.flag(body, "echo"):
        checks.refuse("echo", True, "false with a suffix")
    refuse_repetition("the suffix", len(suffix), len(given) if is_many else 1)
    for each in checks.items("prompt", given, MAX_SEQUENCES) if is_many else [given]:
        if not isinstance(each, str | list):
            checks.refuse("prompt", each, "a string, a list of token ids, or a list of either")
        if isinstance(each, list) and suffix:
            checks.refuse("suffix", suffix, "left out when the prompt is token ids")
        if not each and not suffix:
            checks.refuse_empty_prompt()
        prompts.append(TokenPrompt(each) if isinstance(each, list) else text_prompt(body, each))
    return prompts
