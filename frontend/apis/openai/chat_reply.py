"""The reply to a chat, with its reasoning and tool calls set apart."""

import uuid

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.openai.logprobs import chat_logprobs
from camshaft.frontend.apis.openai.replies import Reply
from camshaft.frontend.apis.openai.requests import ApiRequest
from camshaft.frontend.outputs import CompletionOutput, RequestOutput
from camshaft.frontend.requests.prompts import ChatPrompt
from camshaft.frontend.text.chat_template import flatten_message
from camshaft.frontend.text.parsers import Parser, ThinkingParser, ToolCall
from camshaft.frontend.text.tokenizer import Tokenizer


class ChatReply(Reply):
    id_prefix, body_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ApiRequest, id: str, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(request, id, model, tokenizer)
        self._parsers: dict[int, Parser] = {}
        self._calls_made = [0] * request.params.n

    def _opening(self, first: RequestOutput) -> Json:
        return self._prompt_fields(first)

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        request = self._request
        if first:
            self._parsers[index] = self._make_parser(first)
        parsed = self._parsers[index].feed(choice.text, is_last=choice.finished())
        message: Json = {"content": parsed.content}
        if first:  # the role goes with the first token: clients take any earlier chunk for it
            message = {"role": "assistant", "content": self._echoed_text() + parsed.content}
        if parsed.reasoning:  # older clients read the second name
            message["reasoning"] = message["reasoning_content"] = parsed.reasoning
        room = None if request.tool_use.allows_several else 1 - self._calls_made[index]
        if calls := [self._describe(call, index) for call in parsed.calls[:room]]:
            message |= {"content": message["content"] or None, "tool_calls": calls}

        fields: Json = {"delta" if request.stream else "message": message, "logprobs": None}
        if choice.logprobs is not None:
            scored = choice.token_ids, choice.logprobs, request.params.logprobs or 0
            fields["logprobs"] = chat_logprobs(*scored, self._tokenizer)
        if choice.finish_reason == "stop" and self._calls_made[index]:
            fields["finish_reason"] = request.tool_use.finish_reason
        return fields

    def _make_parser(self, first: RequestOutput) -> Parser:
        parser = self._request.tool_use.parser()
        if not self._request.has_reasoning:
            return parser
        return ThinkingParser(parser, self._tokenizer.ends_in_thought(first.prompt_token_ids))

    def _describe(self, call: ToolCall, index: int) -> Json:
        fields = {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": call._asdict(),
        }
        self._calls_made[index] += 1
        return {"index": self._calls_made[index] - 1, **fields} if self._request.stream else fields

    def _echoed_text(self) -> str:
        """In a chat, `echo` repeats the last message if that is the assistant's."""
        [chat] = self._request.prompts
        assert isinstance(chat, ChatPrompt)
        last = chat.messages[-1]
        is_echoed = self._request.echo and last["role"] == "assistant"
        return str(flatten_message(last)["content"]) if is_echoed else ""
