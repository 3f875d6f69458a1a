"""The reply to a chat completion."""

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.conversation import Conversation
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.apis.openai.logprobs import chat_logprobs
from camshaft.frontend.apis.openai.replies import ChoicesReply
from camshaft.frontend.outputs import CompletionOutput, RequestOutput
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, new_call_id
from camshaft.frontend.text.templates.messages import read_message


class ChatReply(ChoicesReply):
    id_prefix, body_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, chat: Conversation, context: Context, shows_thoughts: bool) -> None:
        super().__init__(chat.to_generation(context), chat.body, context)
        self._chat, self._shows_thoughts = chat, shows_thoughts
        self._readers: dict[int, AnswerReader] = {}
        self._calls_made = [0] * self.request.params.n

    def _opening(self, first: RequestOutput) -> Json:
        return self._prompt_fields(first)

    def _content(self, index: int, choice: CompletionOutput, first: RequestOutput | None) -> Json:
        request, message = self.request, {"content": ""}
        if first:  # the role goes with the first token: clients take any earlier chunk for it
            self._readers[index] = self._chat.new_reader(self.jobs[0])
            message = {"role": "assistant", "content": self._echoed_text()}
        reader = self._readers[index]
        events = reader.read(choice)
        written: Json = {
            "delta" if request.stream else "message": self._fill(message, events, index),
            "logprobs": None,
        }
        if choice.logprobs is not None:
            scored = choice.token_ids, choice.logprobs, request.params.logprobs or 0
            written["logprobs"] = chat_logprobs(*scored, self._tokenizer)
        if choice.finish_reason == "stop" and reader.has_called and not self._names_its_tool():
            written["finish_reason"] = "tool_calls"
        return written

    def _fill(self, message: Json, events: list[Event], index: int) -> Json:
        calls: list[Json] = []
        for event in events:
            match event:
                case Text(text):
                    message["content"] += text
                case Thought(text) if self._shows_thoughts:  # older clients read the second name
                    message["reasoning"] = message["reasoning_content"] = text
                case Call(name, arguments):
                    self._calls_made[index] += 1
                    function = {"name": name, "arguments": arguments}
                    call = {"id": new_call_id(), "type": "function", "function": function}
                    calls.append(self._place_of_call(index) | call)
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return message

    def _place_of_call(self, index: int) -> Json:
        return {"index": self._calls_made[index] - 1} if self.request.stream else {}

    def _names_its_tool(self) -> bool:
        """As in OpenAI's API, a call to a function that the request named finishes with "stop"."""
        choice = self._chat.body.get("tool_choice")
        return isinstance(choice, dict) and "function" in choice

    def _echoed_text(self) -> str:
        """In a chat, `echo` repeats the last message if that is the assistant's."""
        last = self._chat.messages[-1]
        is_echoed = self._echoes_prompt and last["role"] == "assistant"
        return str(read_message(last)["content"]) if is_echoed else ""
