"""Checks a request against the loaded model's limits, and turns its parameters into `Sampling`."""

import random

from camshaft.config import EngineConfig
from camshaft.errors import InvalidRequestError
from camshaft.frontend.requests import checks
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import EngineInfo
from camshaft.frontend.text.tokenizer import THINK_END, THINK_START, Tokenizer
from camshaft.protocol.messages import MAX_TOKEN_LIST, NO_LOGPROBS, Sampling, Thinking

_GREEDY_BELOW = 1e-5


class RequestRules:
    def __init__(
        self, config: EngineConfig, info: EngineInfo, eos_token_ids: list[int], tokenizer: Tokenizer
    ) -> None:
        self._info, self._tokenizer, self._reasons = info, tokenizer, config.reasoning_parser
        self._max_logprobs = min(config.max_logprobs, info.vocab_size)
        self._eos_token_ids = eos_token_ids[: MAX_TOKEN_LIST // 2]
        self._seeds = random.Random(config.seed)

    def check(self, token_ids: list[int], params: SamplingParams) -> None:
        limit, vocab_size = self._info.max_model_len, self._info.vocab_size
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

    def resolve(self, params: SamplingParams, prompt: list[int]) -> list[Sampling]:
        """One for each choice. The seed is fixed here, so nothing later can change the answer."""
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        eos = [] if params.ignore_eos else self._eos_token_ids
        grammar = params.structured_outputs.to_grammar() if params.structured_outputs else None
        return [
            Sampling(
                seed=(seed + index + 2**63) % 2**64 - 2**63,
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
                thinking=self._thinking(prompt) if grammar and self._reasons else None,
            )
            for index in range(params.n)
        ]

    def _thinking(self, prompt: list[int]) -> Thinking | None:
        start, end = map(self._tokenizer.token_id, (THINK_START, THINK_END))
        if start is None or end is None or end in prompt[-4:]:  # the template has closed it
            return None
        return Thinking(start, end, self._tokenizer.ends_in_thought(prompt))


def refuse_more_than_the_queue(sequences: int, info: EngineInfo) -> None:
    """A request's sequences arrive together. More than the queue holds would be shed every time."""
    if sequences > info.max_waiting_requests:
        raise InvalidRequestError(
            f"The request has {sequences} sequences, but the queue holds "
            f"{info.max_waiting_requests}. Split it, or raise max_waiting_requests.",
            "n",
        )


def _count(alternatives: int | None) -> int:
    return NO_LOGPROBS if alternatives is None else alternatives
