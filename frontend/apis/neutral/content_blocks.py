"""The base of replies that are a list of content blocks: Anthropic's, OpenAI's and Ollama's.

Each thought, run of text and tool call is one content block. A stream opens it, sends its text in
deltas and closes it, and only one is open at a time. A subclass supplies the frames for each stage.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.generation import Context, Conversation, Framing, Reply
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, new_call_id

Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class ContentBlock:
    kind: Kind
    index: int
    name: str = ""  # only a tool call has a name and a call id
    call_id: str = ""
    is_complete: bool = True  # False if a thought or text was cut short. A call never is
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ContentBlockReply(Reply):
    """Builds the content blocks in one way, streamed or not. A whole reply discards the frames."""

    framing: Framing = "named events"
    call_id_prefix = "call"

    def __init__(self, conversation: Conversation, context: Context) -> None:
        super().__init__([conversation.to_job(context)], conversation.body, context)
        if self.params.n != 1:
            checks.refuse("n", self.params.n, "1 in this API")
        self.conversation = conversation
        self._reader: AnswerReader | None = None
        self._blocks: list[ContentBlock] = []
        self._open_block: ContentBlock | None = None
        self._held: dict[Kind, list[str]] = {}  # white space, which alone opens no content block
        self._tokens: list[int] = []
        self._cached_tokens = 0
        self._has_started = False

    def whole(self, results: list[RequestOutput]) -> Json:
        [result] = results
        self._cached_tokens = result.num_cached_tokens
        self._read_delta(result)
        return self._body(result)

    def frames(self, prompt_index: int, delta: RequestOutput) -> list[Json]:
        self._cached_tokens = delta.num_cached_tokens
        frames = self._start_once() + self._read_delta(delta)
        return frames + self._end_frames(delta) if delta.finished else frames

    def heartbeat(self) -> list[Json]:
        return self._start_once() or [self._ping_frame()]

    @abstractmethod
    def _start_frames(self) -> list[Json]:
        """Return the frames that begin the stream."""

    @abstractmethod
    def _ping_frame(self) -> Json:
        """Return a frame that only keeps the stream alive."""

    @abstractmethod
    def _open_frames(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _delta_frames(self, block: ContentBlock, piece: str) -> list[Json]: ...

    @abstractmethod
    def _close_frames(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _end_frames(self, last: RequestOutput) -> list[Json]:
        """Return the frames that end the stream, once its last content block is closed."""

    @abstractmethod
    def _body(self, result: RequestOutput) -> Json:
        """Return the whole reply, once its last content block is closed."""

    def _new_call_id(self) -> str:
        return new_call_id(self.call_id_prefix)

    def _call_input(self, arguments: str, call: ContentBlock) -> str:
        """Convert a tool call's JSON arguments into the text that the client gets."""
        return arguments

    def count_prompt_tokens(self) -> int:
        assert isinstance(self.jobs[0].prompt, TokenPrompt)
        return len(self.jobs[0].prompt.token_ids)

    def _count_thought_tokens(self) -> int:
        """Count the reasoning tokens: exactly if one token ends a thought, else by text length."""
        if not self._blocks or self._blocks[0].kind != "thought":
            return 0
        tokenizer = self.engine.tokenizer
        end = tokenizer.token_id(tokenizer.chat_template.thought_syntax.end)
        if end is not None and end in self._tokens:
            return self._tokens.index(end) + 1
        lengths = [len(block.text) for block in self._blocks]
        return len(self._tokens) * lengths[0] // sum(lengths)

    def _start_once(self) -> list[Json]:
        if self._has_started:
            return []
        self._has_started = True
        return self._start_frames()

    def _read_delta(self, delta: RequestOutput) -> list[Json]:
        self._reader = self._reader or self.conversation.new_reader(self.jobs[0])
        frames = []
        for choice in delta.outputs:
            self._tokens += choice.token_ids
            for event in self._reader.read(choice):
                frames += self._write_event(event)
            if choice.finished():
                frames += self._close(is_complete=choice.finish_reason == "stop")
        return frames

    def _write_event(self, event: Event) -> list[Json]:
        match event:
            case Thought(text):
                return self._write_text("thought", text)
            case Text(text):
                return self._write_text("text", text)
            case Call(name, arguments):
                frames = self._open("call", name, self._new_call_id())
                assert self._open_block
                piece = self._call_input(arguments, self._open_block)
                return frames + self._append(piece) + self._close()

    def _write_text(self, kind: Kind, text: str) -> list[Json]:
        if self._open_block and self._open_block.kind == kind:
            return self._append(text)
        self._held.setdefault(kind, []).append(text)
        if text.isspace():
            return []
        return self._open(kind) + self._append("".join(self._held.pop(kind)))

    def _open(self, kind: Kind, name: str = "", call_id: str = "") -> list[Json]:
        frames = self._close()
        self._open_block = ContentBlock(kind, len(self._blocks), name, call_id)
        self._blocks.append(self._open_block)
        return frames + self._open_frames(self._open_block)

    def _append(self, piece: str) -> list[Json]:
        assert self._open_block
        self._open_block.pieces.append(piece)
        return self._delta_frames(self._open_block, piece) if piece else []

    def _close(self, is_complete: bool = True) -> list[Json]:
        block, self._open_block = self._open_block, None
        if not block:
            return []
        block.is_complete = is_complete
        return self._close_frames(block)
