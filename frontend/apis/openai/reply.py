"""Writes completions and chat completions, whole or streamed, with their logprobs and errors."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from itertools import starmap

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.errors import status_and_message
from camshaft.frontend.apis.neutral import fields
from camshaft.frontend.apis.neutral.generation import Context, Conversation, Reply
from camshaft.frontend.outputs import CompletionOutput, Logprob, RequestOutput, TokenLogprobs
from camshaft.frontend.service.interface import Job
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, new_call_id
from camshaft.frontend.text.offsets import TextOffsets, offsets_in_prompt
from camshaft.frontend.text.templates.messages import read_message

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    503: "service_unavailable_error",
    507: "insufficient_storage_error",
}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return an error's HTTP status, and the body that OpenAI's clients expect."""
    status, message = status_and_message(error)
    cause = {
        "message": message,
        "type": _ERROR_TYPES.get(status, "invalid_request_error"),
        "param": getattr(error, "param", None),
        "code": status,
    }
    return status, {"error": cause}


class ChoicesReply(Reply):
    """A reply that holds a list of `choices`, numbered across all of the request's prompts.

    `_choice` writes both a whole body's choices and a chunk's, so the two can't differ.
    """

    id_prefix: str
    body_object: str  # the `object` field of a whole body
    chunk_object: str  # the `object` field of a chunk
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, jobs: list[Job], body: Json, context: Context) -> None:
        super().__init__(jobs, body, context)
        self.id = f"{self.id_prefix}-{context.request_id}"
        self._tokenizer = context.engine.tokenizer
        self._echoes_prompt = fields.flag(body, "echo")
        self._returns_token_ids = fields.flag(body, "return_token_ids")
        self._returns_prompt_logprobs = "prompt_logprobs" in body
        options = fields.section(body, "stream_options")
        self._has_final_usage = fields.flag(options, "include_usage")
        self._has_continuous_usage = fields.flag(options, "continuous_usage_stats")
        self._head = {
            "id": self.id,
            "object": self.chunk_object if self.is_streamed else self.body_object,
            "created": int(time.time()),
            "model": context.model,
        }
        self._first_deltas: dict[int, RequestOutput] = {}  # by prompt index
        self._latest_deltas: dict[int, RequestOutput] = {}
        self._started_choices: set[int] = set()
        self._prompt_logprobs: dict[str, object] = {}  # built once for all choices of a prompt
        self._unfinished_choices = len(jobs) * self.params.n
        self._completion_tokens = 0

    def whole(self, results: list[RequestOutput]) -> Json:
        choices = [
            self._choice(prompt_index, result, choice)
            for prompt_index, result in enumerate(results)
            for choice in result.outputs
        ]
        totals = self._totals(results)
        return self._head | self._opening_fields(results[0]) | {"choices": choices} | totals

    def frames(self, prompt_index: int, delta: RequestOutput) -> list[Json]:
        chunks = []
        for choice in delta.outputs:
            chunk = self._head | ({} if self._started_choices else self._opening_fields(delta))
            chunk["choices"] = [self._choice(prompt_index, delta, choice)]
            if self._has_continuous_usage:
                chunk["usage"] = self._usage()
            chunks.append(chunk)
        if not self._unfinished_choices:
            if self._has_final_usage:
                chunks.append(self._head | {"choices": [], "usage": self._usage()})
            chunks[-1]["metrics"] = self._metrics(self._latest_deltas.values())
        return chunks

    def failure(self, error: Exception) -> list[Json]:
        return [describe_error(error)[1]]

    def will_repeat_prompt(self, prompt_index: int, choice: CompletionOutput) -> bool:
        if not (self._echoes_prompt or self._returns_token_ids or self._returns_prompt_logprobs):
            return False
        return prompt_index * self.params.n + choice.index not in self._started_choices

    def _opening_fields(self, first: RequestOutput) -> Json:
        """Return the top-level fields that a stream sends only in its first chunk."""
        return {} if self.has_prompt_in_each_choice else self._prompt_fields(first)

    @abstractmethod
    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        """Return the fields of a choice that differ between chats and completions.

        `first` is the prompt's first delta if the choice has sent nothing yet, and otherwise None.
        """

    def _choice(self, prompt_index: int, delta: RequestOutput, choice: CompletionOutput) -> Json:
        index = prompt_index * self.params.n + choice.index
        first = self._first_deltas.setdefault(prompt_index, delta)
        self._latest_deltas[prompt_index] = delta
        written = {
            "index": index,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            **self._content(index, choice, None if index in self._started_choices else first),
        }
        if self._returns_token_ids:
            written["token_ids"] = choice.token_ids
        self._started_choices.add(index)
        self._completion_tokens += len(choice.token_ids)
        if choice.finished():
            self._unfinished_choices -= 1
        return written

    def _prompt_fields(self, first: RequestOutput) -> Json:
        """Return vLLM's `prompt_token_ids` and `prompt_logprobs`, if the request wants them."""
        wanted: Json = {}
        if self._returns_token_ids:
            wanted["prompt_token_ids"] = first.prompt_token_ids
        if self._returns_prompt_logprobs:
            if first.request_id not in self._prompt_logprobs:
                self._prompt_logprobs[first.request_id] = _logprobs_by_id(first.prompt_logprobs)
            wanted["prompt_logprobs"] = self._prompt_logprobs[first.request_id]
        return wanted

    def _usage(self) -> Json:
        deltas = self._latest_deltas.values()
        prompt_tokens = sum(len(delta.prompt_token_ids) for delta in deltas)
        cached_tokens = sum(delta.num_cached_tokens for delta in deltas)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, chat: Conversation, context: Context, shows_thoughts: bool) -> None:
        super().__init__([chat.to_job(context)], chat.body, context)
        self._chat = chat
        self._shows_thoughts = shows_thoughts
        self._readers: dict[int, AnswerReader] = {}
        self._call_counts = [0] * self.params.n

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        message: Json = {"content": ""}
        # The role is sent with the first token, because clients time that by the first chunk.
        if first:
            self._readers[index] = self._chat.new_reader(self.jobs[0])
            message = {"role": "assistant", "content": self._echoed_text()}
        reader = self._readers[index]
        self._add_events(message, reader.read(choice), index)
        written: Json = {"delta" if self.is_streamed else "message": message, "logprobs": None}
        if choice.logprobs is not None:
            positions = zip(choice.token_ids, choice.logprobs, strict=True)
            written["logprobs"] = {"content": list(starmap(self._describe_position, positions))}
        # As in OpenAI's API, a call to the function that the request named finishes with "stop".
        if choice.finish_reason == "stop" and reader.has_called and not self._has_named_function():
            written["finish_reason"] = "tool_calls"
        return written

    def _add_events(self, message: Json, events: list[Event], index: int) -> None:
        calls: list[Json] = []
        for event in events:
            match event:
                case Text(text):
                    message["content"] += text
                case Thought(text) if self._shows_thoughts:  # older clients read the second name
                    message["reasoning"] = message["reasoning_content"] = text
                case Call(name, arguments):
                    function = {"name": name, "arguments": arguments}
                    call = {"id": new_call_id(), "type": "function", "function": function}
                    position = {"index": self._call_counts[index]} if self.is_streamed else {}
                    calls.append(position | call)
                    self._call_counts[index] += 1
        if calls:
            message.update(content=message["content"] or None, tool_calls=calls)

    def _describe_position(self, token: int, scores: TokenLogprobs) -> Json:
        def describe(id: int) -> Json:
            raw = list(self._tokenizer.token_bytes(id))
            return {"token": scores[id].decoded_token, "logprob": _finite(scores[id]), "bytes": raw}

        likeliest = sorted(scores, key=lambda id: scores[id].rank)[: self.params.logprobs or 0]
        return describe(token) | {"top_logprobs": list(map(describe, likeliest))}

    def _has_named_function(self) -> bool:
        tool_choice = self._chat.body.get("tool_choice")
        return isinstance(tool_choice, dict) and "function" in tool_choice

    def _echoed_text(self) -> str:
        """Return what `echo` repeats in a chat: the last message, if it is the assistant's."""
        last = self._chat.messages[-1]
        is_echoed = self._echoes_prompt and last["role"] == "assistant"
        return str(read_message(last)["content"]) if is_echoed else ""


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"
    has_prompt_in_each_choice = True

    def __init__(self, jobs: list[Job], body: Json, context: Context) -> None:
        super().__init__(jobs, body, context)
        self._offsets: dict[int, TextOffsets] = {}
        self._echoes: dict[str, tuple[str, Json]] = {}  # built once for all choices of a prompt

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        echo, echo_logprobs = self._echo(first) if first and self._echoes_prompt else ("", {})
        written: Json = {"text": echo + choice.text, "logprobs": None}
        if choice.logprobs is not None:
            if first:
                skips_special = self.params.skip_special_tokens
                self._offsets[index] = TextOffsets(self._tokenizer, len(echo), skips_special)
            offsets = list(map(self._offsets[index].add, choice.token_ids))
            own = self._logprobs(choice.token_ids, choice.logprobs, offsets)
            written["logprobs"] = {name: echo_logprobs.get(name, []) + own[name] for name in own}
        if first:
            written |= self._prompt_fields(first)
        return written

    def _echo(self, first: RequestOutput) -> tuple[str, Json]:
        """Return the prompt's text, and its logprobs if the request wants them."""
        if first.request_id not in self._echoes:
            tokens = first.prompt_token_ids
            text = first.prompt or self._tokenizer.decode(tokens)
            logprobs = {}
            if first.prompt_logprobs and self.params.logprobs is not None:
                offsets = offsets_in_prompt(tokens, text, self._tokenizer)
                logprobs = self._logprobs(tokens, first.prompt_logprobs, offsets)
            self._echoes[first.request_id] = text, logprobs
        return self._echoes[first.request_id]

    def _logprobs(
        self, token_ids: list[int], logprobs: Sequence[TokenLogprobs | None], offsets: list[int]
    ) -> Json:
        pairs = list(zip(token_ids, logprobs, strict=True))
        text_of = self._tokenizer.token_text
        return {
            "tokens": [scores[id].decoded_token if scores else text_of(id) for id, scores in pairs],
            "token_logprobs": [_finite(scores[id]) if scores else None for id, scores in pairs],
            "top_logprobs": [_logprobs_by_text(scores) if scores else None for scores in logprobs],
            "text_offset": offsets,
        }


def _logprobs_by_text(scores: TokenLogprobs) -> dict[str, float]:
    """Key one position's logprobs by text. Where tokens have the same text, the likeliest wins."""
    by_text: dict[str, float] = {}
    for score in sorted(scores.values(), key=lambda score: score.rank):
        by_text.setdefault(score.decoded_token, _finite(score))
    return by_text


def _logprobs_by_id(logprobs: list[TokenLogprobs | None] | None) -> list[TokenLogprobs | None]:
    """Return logprobs in the shape of vLLM's `prompt_logprobs`."""
    return [
        scores and {id: Logprob(_finite(s), s.rank, s.decoded_token) for id, s in scores.items()}
        for scores in logprobs or ()
    ]


def _finite(score: Logprob) -> float:
    return max(score.logprob, _LOWEST_LOGPROB)
