"""Reads the bodies of Ollama's chat, generate and embed. Unknown fields are ignored."""

import re
import time
from array import array
from collections import deque
from typing import Any

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Conversation
from camshaft.frontend.apis.neutral.tools import MAX_TOOLS, describe_tool
from camshaft.frontend.apis.neutral.transcript import Content, Transcript, join_content
from camshaft.frontend.apis.ollama.reply import ChatReply, GenerateReply, RawPrompt
from camshaft.frontend.apis.pooling import PoolingRequest, read_embeddings
from camshaft.frontend.images.parts import inline_image, source_of
from camshaft.frontend.model.ollama_options import read_options
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TextPrompt
from camshaft.frontend.service.interface import Pooled
from camshaft.frontend.text.templates.messages import MAX_MESSAGES

_UNSUPPORTED: fields.Unsupported = {
    "context": ([],),
    "logprobs": (False,),
    "shift": (False,),
    "template": ("",),
    "top_logprobs": (0,),
}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\xb5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{0,20})?"
_PIECE = rf"({_NUMBER})({'|'.join(_SECONDS)})"


def with_common_names(body: Json, served_names: list[str]) -> Json:
    """Older clients call the model `name`. Replies are streamed unless the body says otherwise."""
    return {"stream": True, **body, "model": body.get("model") or body.get("name", "")}


def read_keep_alive(body: Json) -> float | None:
    """Read seconds, or a duration such as `1h30m`. A negative one is for ever."""
    given = body.get("keep_alive")
    if given is None or (isinstance(given, int | float) and not isinstance(given, bool)):
        return given and max(min(given, 1e9), -1)
    if isinstance(given, str) and re.fullmatch(f"-?{_NUMBER}", given):
        return min(float(given), 1e9)
    if not isinstance(given, str) or not re.fullmatch(f"-?({_PIECE}){{1,7}}", given):
        checks.refuse("keep_alive", given, 'seconds, or a duration such as "5m"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PIECE, given))
    return -seconds if given.startswith("-") else min(seconds, 1e9)


def is_empty(body: Json) -> bool:
    """Whether a request only asks for its model to be loaded or unloaded."""
    return not any(body.get(name) for name in ("messages", "prompt", "suffix", "images", "input"))


def read_chat(body: Json, context: Context) -> ChatReply:
    body = fields.normalize(body, _UNSUPPORTED)
    messages = _read_messages(fields.objects("messages", body.get("messages"), MAX_MESSAGES))
    tools = [
        describe_tool(
            *map(fields.section(tool, "function").get, ("name", "description", "parameters"))
        )
        for tool in fields.objects("tools", body.get("tools", []), MAX_TOOLS)
    ]
    chat = _conversation(body, messages, tools)
    # Ollama goes on with an assistant's last message.
    last = messages[-1] if messages else {}
    chat.continue_final_message = last.get("role") == "assistant" and "tool_calls" not in last
    return ChatReply(chat, context)


def read_generate(body: Json, context: Context) -> GenerateReply:
    body = fields.normalize(body, _UNSUPPORTED)
    prompt, suffix, system = (
        fields.text(body, name, "") for name in ("prompt", "suffix", "system")
    )
    is_raw = fields.flag(body, "raw")
    if suffix or is_raw or not context.engine.info.has_chat_template:
        if system and not suffix:  # Ollama's own templates leave it out of an infill
            checks.refuse("system", system, "left out with raw, or without a chat template")
        raw = RawPrompt(body=body, messages=[], tools=[], sampling=_sampling(body))
        raw.prompt = TextPrompt(prompt, suffix=suffix, images=list(map(source_of, _images(body))))
        return GenerateReply(raw, context)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": _with_images(body, prompt)})
    return GenerateReply(_conversation(body, messages, []), context)


def read_embed(body: Json, context: Context) -> PoolingRequest:
    began = time.monotonic_ns()
    body = {"truncate": True, "normalize": True, **body}
    if body.get("dimensions") == 0:
        del body["dimensions"]
    job, _ = read_embeddings(body, context)

    def write(results: list[Pooled]) -> Json:
        return {
            "model": context.model,
            "embeddings": [array("f", each.vector).tolist() for each in results],
            "total_duration": time.monotonic_ns() - began,
            "load_duration": 0,
            "prompt_eval_count": sum(len(each.token_ids) for each in results),
        }

    return job, write


def read_one_embedding(body: Json, context: Context) -> PoolingRequest:
    """Read the older `/api/embeddings`, which takes one text."""
    job, _ = read_embeddings(
        {"truncate": True, **body, "input": fields.text(body, "prompt")}, context
    )
    return job, lambda results: {"embedding": array("f", results[0].vector).tolist()}


def _conversation(body: Json, messages: list[Json], tools: list[Json]) -> Conversation:
    think = body.get("think")
    if not isinstance(think, bool | str | None):
        checks.refuse("think", think, 'true, false or a level such as "low"')
    return Conversation(
        body=body,
        messages=messages,
        tools=tools,
        sampling=_sampling(body),
        enable_thinking=None if think is None else bool(think),
        reasoning_effort=think if isinstance(think, str) and think else None,
    )


def _sampling(body: Json) -> Json:
    if not isinstance(given := body.get("format", ""), dict) and given not in ("", "json"):
        checks.refuse("format", given, '"json" or a JSON schema')
    return fields.sampling(body) | read_options(fields.section(body, "options"))


def _read_messages(given: list[Json]) -> list[Json]:
    """Give each tool call an id, and find the call that each result answers."""
    transcript = Transcript()
    unanswered = deque[tuple[str, Any]]()  # ids and names
    for number, message in enumerate(given):
        role = fields.text(message, "role").lower()
        text = _with_images(message, fields.text(message, "content", ""))
        if role == "tool":
            transcript.add_result(_take_call(unanswered, message), text)
            continue
        transcript.add_text(role, text)
        if role == "assistant":
            transcript.add_thought(fields.text(message, "thinking", ""))
            unanswered.clear()
            calls = fields.objects("tool_calls", message.get("tool_calls", []), MAX_TOOLS)
            for index, call in enumerate(calls):
                function = fields.section(call, "function")
                id = fields.text(call, "id", "") or f"call_{number}_{index}"
                unanswered.append((id, name := fields.text(function, "name")))
                transcript.add_call(id, name, function.get("arguments", {}))
    return transcript.messages()


def _images(holder: Json) -> list[Json]:
    return [inline_image(each) for each in checks.items("images", holder.get("images") or [])]


def _with_images(holder: Json, text: str) -> Content:
    """As in Ollama, the images come before the text."""
    return (
        join_content([images, text] if text else [images]) if (images := _images(holder)) else text
    )


def _take_call(unanswered: deque[tuple[str, Any]], result: Json) -> str:
    """A result names its call by id, by the tool's name, or not at all: then they go in order."""
    id = fields.text(result, "tool_call_id", "")
    name = result.get("tool_name") or result.get("name")
    matches = [each for each in unanswered if each[0] == id]
    matches += [each for each in unanswered if each[1] == name]
    if not (call := next(iter(matches or unanswered), None)):
        return id
    unanswered.remove(call)
    return call[0]
