"""Runs a response that belongs to no connection, and that can go on in another process.

Its events are a function of a `SavedRequest` and of the tokens so far. The reply is given one token
at a time, so how they were grouped into steps changes nothing. Whoever keeps those two can stop a
`ResumableResponse` at any point, and make another that goes on from there.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import msgspec

from camshaft.errors import GenerationError
from camshaft.frontend.apis.bodies import Json, encode, encode_event, encode_in_slices
from camshaft.frontend.apis.neutral.generation import Context
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.reply import ResponseReply, failure_frames
from camshaft.frontend.apis.responses.requests import make_reply
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.outputs import CompletionOutput, RequestOutput
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.slow_work import SlowWork, estimate_cost


class Progress(msgspec.Struct):
    """Further tokens, and the server-sent events that they make. It is saved by its field names."""

    tokens: list[int] = []
    events: list[bytes] = []


class SavedRequest(msgspec.Struct):
    """All that decides a response's events, besides the model. It is saved by its field names."""

    response: bytes  # the JSON of the first reply, which has the id and the time
    body: bytes  # JSON, with a seed and without the input
    items: bytes  # the JSON of the whole conversation, since earlier responses may be deleted
    prompt: TokenPrompt  # a chat template may write the date
    urgency: Urgency
    adapter: bytes = b""  # its digest

    @property
    def size(self) -> int:
        """Estimate the memory that it takes, with the events that repeat the response."""
        prompt = 40 * len(self.prompt.token_ids) + self.prompt.pixel_bytes
        return 4 * len(self.response) + len(self.body) + len(self.items) + prompt

    def describe(self, **changes: object) -> Json:
        return msgspec.json.decode(self.response, type=Json) | changes

    def end_early(self, events: Sequence[bytes], error: Exception | None) -> StoredResponse:
        """Make the response that fails after `events`, or with no error is cancelled there."""
        if error:
            frames = failure_frames(self.describe(), error, count(len(events)))
        else:  # the API has no event for it, but a client needs one to know that this is the end
            frame = {"type": "response.incomplete", "sequence_number": len(events)}
            frames = [frame | {"response": self.describe(status="cancelled")}]
        response = frames[0]["response"]
        all_events = [*events, *map(encode_event, frames)]
        previous = response["previous_response_id"] or ""
        return StoredResponse(response["id"], encode(response), self.items, previous, all_events)


def save_request(reply: ResponseReply, new_seed: int) -> tuple[SavedRequest, Progress]:
    """Turn a prepared reply into what must be kept of it, and its opening events."""
    [job] = reply.jobs
    assert isinstance(job.prompt, TokenPrompt)
    body = {"seed": new_seed} | reply.conversation.body | {"input": None}
    frames = reply.queued_frames()
    saved = SavedRequest(
        response=encode_in_slices(frames[0]["response"]),
        body=encode_in_slices(body),
        items=encode_in_slices(reply.history),
        prompt=msgspec.structs.replace(job.prompt, text=None),
        urgency=job.urgency,
        adapter=job.adapter.digest if job.adapter else b"",
    )
    return saved, Progress([], list(map(encode_event, frames)))


class ResumableResponse:
    """Whoever starts one must call `abort` when done with it, however it ended."""

    def __init__(self, saved: SavedRequest, engine: LocalEngine, slow_work: SlowWork) -> None:
        self._saved = saved
        self._engine = engine
        self._slow_work = slow_work
        self._stream = ResultStream()
        self._reply: ResponseReply
        self._texts: list[str]  # what each token adds to the answer's text
        self._tokens_written = 0

    @property
    def has_all_tokens(self) -> bool:
        return self._stream.ended

    async def start(self, so_far: Progress) -> None:
        """Start the job after the tokens so far. Raise if they no longer give the events so far."""
        saved = self._saved
        cost = estimate_cost(json_bytes=len(saved.body) + len(saved.items))
        self._reply = await self._slow_work.run(saved.urgency, cost, self._restore_reply)
        [job] = self._reply.jobs
        await self._engine.prepare(job)
        self._texts = await self._engine.resume(job, self._stream, so_far.tokens)
        try:
            cost = estimate_cost(events=len(so_far.tokens))
            await self._slow_work.run(saved.urgency, cost, self._replay, so_far, never_shed=True)
        except BaseException:
            self.abort()
            raise

    async def take(self) -> Progress:
        """Wait for new tokens. After the last of them, `take_stored` has the response."""
        delta = await self._stream.get()
        cost = estimate_cost(events=len(delta.outputs[0].token_ids))
        return await self._slow_work.run(
            self._saved.urgency, cost, self._write_delta, delta, never_shed=True
        )

    def take_stored(self) -> StoredResponse | None:
        return self._reply.take_stored()

    def abort(self) -> None:
        self._engine.abort(self._reply.jobs[0].request_id)

    def _restore_reply(self) -> ResponseReply:
        saved = self._saved
        response = saved.describe()
        context = Context(self._engine, response["model"], response["id"], saved.urgency)
        items = msgspec.json.decode(saved.items)
        reply = make_reply(msgspec.json.decode(saved.body), items, context)
        reply.take_over(response)
        reply.jobs[0].prompt = saved.prompt
        if saved.adapter:  # its caller holds it
            reply.jobs[0].adapter = self._engine.adapters.by_digest[saved.adapter]
        reply.jobs[0].log_id = reply.id
        return reply

    def _replay(self, so_far: Progress) -> None:
        opening = self._reply.queued_frames()
        if self._write_tokens(so_far.tokens) != so_far.events[len(opening) :]:
            raise GenerationError(
                "The server was restarted, and would now write this response's events differently. "
                "Send the request again."
            )

    def _write_delta(self, delta: RequestOutput) -> Progress:
        [choice] = delta.outputs
        if not delta.finished:
            return Progress(choice.token_ids, self._write_tokens(choice.token_ids))
        # The last token goes with the ending, and with any text that was held back until then.
        first = self._tokens_written
        events = self._write_tokens(choice.token_ids[:-1])
        written = sum(map(len, self._texts[first : self._tokens_written]))
        last = replace(choice, text=choice.text[written:], token_ids=choice.token_ids[-1:])
        events += map(encode_event, self._reply.frames(0, replace(delta, outputs=[last])))
        return Progress(choice.token_ids, events)

    def _write_tokens(self, tokens: Iterable[int]) -> list[bytes]:
        events: list[bytes] = []
        for token in tokens:
            choice = CompletionOutput(0, self._texts[self._tokens_written], [token])
            self._tokens_written += 1
            frames = self._reply.frames(0, RequestOutput("", None, [], [choice]))
            events += map(encode_event, frames)
        return events
