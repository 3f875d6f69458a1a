"""Tokenizes a job, checks it against the model's limits, and makes its `Sampling` tasks."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.errors import InvalidRequestError
from camshaft.frontend.images.reader import Expansion
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import TokenPrompt
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import EngineInfo, Job
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import (
    MAX_TOKEN_LIST,
    NO_LOGPROBS,
    NO_TOKEN_LIMIT,
    Grammar,
    Sampling,
    Thinking,
)

_GREEDY_BELOW = 1e-5
_MOST_OTHER_ENDS = 16  # tokens that end a turn of calls, or an infill


class RequestRules:
    def __init__(
        self, config: EngineConfig, info: EngineInfo, eos_token_ids: list[int], tokenizer: Tokenizer
    ) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._reasoning_parser = config.reasoning_parser
        self._thought_markers = _find_thought_markers(tokenizer)
        self._max_logprobs = min(config.max_logprobs, info.vocab_size)
        self._eos_token_ids = eos_token_ids[: MAX_TOKEN_LIST // 2 - _MOST_OTHER_ENDS]
        self._seeds = random.Random(config.seed)

    def tokenize_and_check(self, job: Job, images: Sequence[Expansion] = ()) -> None:
        """Fill in the job's tokens. This may run in a thread."""
        prompt = self._tokenizer.encode(job.prompt, self._info.max_model_len, images)
        self._check_limits(prompt.token_ids, job.params)
        # As in vLLM, a bad word is banned with and without a space before it.
        words = {gap + word.lstrip() for word in job.params.bad_words or () for gap in ("", " ")}
        job.banned_sequences = self._encode_each(sorted(words))
        job.call_opening_tokens = self._encode_each(job.call_openings)
        job.prompt = prompt

    def _check_limits(self, token_ids: list[int], params: SamplingParams) -> None:
        limit = self._info.max_model_len
        vocab_size = self._info.vocab_size
        if not token_ids:
            checks.refuse_empty_prompt()
        if len(token_ids) >= limit:
            checks.refuse_long_prompt(len(token_ids), limit)
        refuse_more_than_the_queue(params.n, self._info)
        checks.token_ids("prompt", token_ids, vocab_size)
        checks.token_ids("stop_token_ids", params.stop_token_ids or (), vocab_size)
        checks.token_ids("logit_bias", params.logit_bias or (), vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (wanted := getattr(params, name) or 0) > self._max_logprobs:
                checks.refuse(name, wanted, f"at most {self._max_logprobs} (set by max_logprobs)")

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        return list(filter(None, map(self._tokenizer.encode_piece, texts)))

    def new_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def make_tasks(self, job: Job, prompt: TokenPrompt) -> list[Sampling]:
        """Make each choice's task. Its seed is fixed here, so nothing later changes the answer."""
        params = job.params
        thinking = self._thinking(job, prompt)
        seed = self.new_seed() if params.seed is None else params.seed
        ends = self._eos_token_ids + self._end_of_turn(job) + prompt.end_tokens
        eos = [] if params.ignore_eos else ends
        grammar = params.structured_outputs.to_grammar() if params.structured_outputs else None
        call_grammar = Grammar("calls", job.call_grammar) if job.call_grammar else None
        call_markers = self._call_markers(job) if call_grammar else {}
        return [
            Sampling(
                seed=(seed + index + 2**63) % 2**64 - 2**63,
                max_tokens=NO_TOKEN_LIMIT if params.max_tokens is None else params.max_tokens,
                temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
                top_k=params.top_k if 0 < params.top_k < self._info.vocab_size else 0,
                top_p=params.top_p,
                min_p=params.min_p,
                presence_penalty=params.presence_penalty,
                frequency_penalty=params.frequency_penalty,
                repetition_penalty=params.repetition_penalty,
                logit_bias=params.logit_bias or {},
                stop_token_ids=[*(params.stop_token_ids or ()), *eos],
                min_tokens=params.min_tokens,
                logprobs=_count(params.logprobs),
                prompt_logprobs=_count(params.prompt_logprobs if index == 0 else None),
                grammar=grammar,
                thinking=thinking,
                call_openings=job.call_opening_tokens,
                call_grammar=call_grammar,
                call_markers=call_markers,
                banned_sequences=job.banned_sequences,
            )
            for index in range(params.n)
        ]

    def _thinking(self, job: Job, prompt: TokenPrompt) -> Thinking | None:
        """Describe the thought's markers, if a grammar or a budget depends on where it ends."""
        budget = job.params.thinking_token_budget
        is_parsed_out = self._reasoning_parser or job.markup.thoughts
        # A thought that stays in the text would spoil a format, so there the grammar rules it out.
        is_needed = is_parsed_out if job.params.structured_outputs else budget is not None
        is_needed = is_needed or (job.call_grammar and is_parsed_out)
        if not is_needed or not (markers := self._thought_markers):
            return None
        state = self._tokenizer.thought_state(prompt)
        has_just_ended = markers.end_token in prompt.token_ids[-4:] and not markers.thought_header
        if state == "over" or (state == "may_begin" and has_just_ended):
            return None
        return replace(markers, has_begun=state == "open", budget=budget)

    def _call_markers(self, job: Job) -> dict[int, str]:
        """Find the tool-call markers that are single tokens, by id."""
        markers = CALL_SYNTAXES[job.markup.calls].markers if job.markup.calls else []
        tokens = {self._tokenizer.token_id(marker): marker for marker in markers}
        size = self._info.vocab_size
        return {token: text for token, text in tokens.items() if token is not None and token < size}

    def _end_of_turn(self, job: Job) -> list[int]:
        """Find the token that ends a turn of tool calls. Not every checkpoint lists it as EOS."""
        marker = CALL_SYNTAXES[job.markup.calls].end_of_turn if job.markup.calls else ""
        token = self._tokenizer.token_id(marker) if marker else None
        return [] if token is None else [token]


def _find_thought_markers(tokenizer: Tokenizer) -> Thinking | None:
    syntax = tokenizer.chat_template.thought_syntax
    start, end = map(tokenizer.token_id, syntax[:2])
    if end is not None and syntax.headers:
        first, second = (
            tuple(tokenizer.encode_piece(each)) for each in (syntax.start, "".join(syntax.headers))
        )
        return Thinking(first[0], end, False, thought_header=first, answer_header=second)
    return None if start is None or end is None else Thinking(start, end, False)


def refuse_more_than_the_queue(sequences: int, info: EngineInfo) -> None:
    """Refuse a request that would always be shed, since its sequences arrive together."""
    if sequences > info.max_waiting_requests:
        raise InvalidRequestError(
            f"The request has {sequences} sequences, but the queue holds "
            f"{info.max_waiting_requests}. Split it, or raise max_waiting_requests.",
            "n",
        )


def _count(alternatives: int | None) -> int:
    return NO_LOGPROBS if alternatives is None else alternatives
