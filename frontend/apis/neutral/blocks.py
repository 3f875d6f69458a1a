"""A reply that is a list of blocks: thoughts, texts and calls, each opened, filled and closed."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.neutral.generation import Context, Conversation, Reply
from camshaft.frontend.outputs import RequestOutput
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.text.answers.events import Call, Event, Text, Thought
from camshaft.frontend.text.answers.reader import AnswerReader, new_call_id

Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    name: str = ""  # these two are a call's
    call_id: str = ""
    is_whole: bool = True  # a call always is. Prose may be cut short
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A whole reply is written from the same blocks as a stream, whose frames it drops."""

    names_events = True
    call_id_prefix = "call"

    def __init__(self, conversation: Conversation, context: Context) -> None:
        super().__init__(conversation.to_generation(context), context)
        if self.request.params.n != 1:
            checks.refuse("n", self.request.params.n, "1 in this API")
        self._conversation = conversation
        self._reader: AnswerReader | None = None
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._blank: dict[Kind, list[str]] = {}  # white space alone opens no block
        self._tokens: list[int] = []
        self._cached_tokens = 0
        self._has_started = False

    def whole(self, results: list[RequestOutput]) -> Json:
        [result] = results
        self._cached_tokens = result.num_cached_tokens
        self._take(result)
        return self._body(result)

    def frames(self, prompt: int, delta: RequestOutput) -> list[Json]:
        self._cached_tokens = delta.num_cached_tokens
        frames = self._start_once() + self._take(delta)
        return frames + self._end(delta) if delta.finished else frames

    def heartbeat(self) -> list[Json]:
        return self._start_once() or [self._ping()]

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _ping(self) -> Json: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self, last: RequestOutput) -> list[Json]: ...

    @abstractmethod
    def _body(self, result: RequestOutput) -> Json: ...

    def _input_of(self, arguments: str, call: Block) -> str:
        """What the client gets for a call's arguments, which are JSON."""
        return arguments

    def _count_prompt_tokens(self) -> int:
        assert isinstance(self.jobs[0].prompt, TokenPrompt)
        return len(self.jobs[0].prompt.token_ids)

    def _count_thought_tokens(self) -> int:
        """Exact, unless the thought's end is spelt with several tokens."""
        if not self._blocks or self._blocks[0].kind != "thought":
            return 0
        tokenizer = self._context.tokenizer
        if (end := tokenizer.token_id(tokenizer.chat_template.thought_syntax.end)) in self._tokens:
            return self._tokens.index(end or 0) + 1
        lengths = [len(block.text) for block in self._blocks]
        return len(self._tokens) * lengths[0] // sum(lengths)

    def _start_once(self) -> list[Json]:
        has_started, self._has_started = self._has_started, True
        return [] if has_started else self._start()

    def _take(self, delta: RequestOutput) -> list[Json]:
        self._reader = reader = self._reader or self._conversation.new_reader(self.jobs[0])
        frames = []
        for choice in delta.outputs:
            self._tokens += choice.token_ids
            frames += [frame for event in reader.read(choice) for frame in self._write(event)]
            if choice.finished():
                frames += self._close(is_whole=choice.finish_reason == "stop")
        return frames

    def _write(self, event: Event) -> list[Json]:
        match event:
            case Thought(text):
                return self._write_prose("thought", text)
            case Text(text):
                return self._write_prose("text", text)
            case Call(name, arguments):
                frames = self._begin("call", name, new_call_id(self.call_id_prefix))
                assert self._open
                piece = self._input_of(arguments, self._open)
                return frames + self._grow(piece) + self._close(is_whole=True)

    def _write_prose(self, kind: Kind, text: str) -> list[Json]:
        if self._open and self._open.kind == kind:
            return self._grow(text)
        self._blank.setdefault(kind, []).append(text)
        if text.isspace():
            return []
        return self._begin(kind) + self._grow("".join(self._blank.pop(kind)))

    def _begin(self, kind: Kind, name: str = "", call_id: str = "") -> list[Json]:
        frames = self._close(is_whole=True)
        self._open = Block(kind, len(self._blocks), name, call_id)
        self._blocks.append(self._open)
        return frames + self._opened(self._open)

    def _grow(self, piece: str) -> list[Json]:
        assert self._open
        self._open.pieces.append(piece)
        return [self._grown(self._open, piece)] if piece else []

    def _close(self, is_whole: bool) -> list[Json]:
        block, self._open = self._open, None
        if not block:
            return []
        block.is_whole = is_whole
        return self._closed(block)
