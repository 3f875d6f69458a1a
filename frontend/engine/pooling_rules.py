"""Turns a pooling job into checked tokens for the engine, and their vectors into its results."""

import math
import struct
from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from operator import mul

from msgspec.structs import replace

from camshaft.errors import InvalidRequestError, PromptTooLongError
from camshaft.frontend.engine.pooling_feed import Input
from camshaft.frontend.model.tasks import PoolingSettings
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import EngineInfo, Pooled, PoolingJob
from camshaft.frontend.text.frames import Frame
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import Pooling

_NO_FRAME = Frame([], [])
_ALWAYS_PROMPTS = {"query": "", "document": ""}  # sentence-transformers gives every model these


class PoolingRules:
    def __init__(
        self, settings: PoolingSettings, info: EngineInfo, tokenizer: Tokenizer, segments: int
    ) -> None:
        self._settings, self._info, self._tokenizer = settings, info, tokenizer
        self._prompts = _ALWAYS_PROMPTS | settings.prompts
        self.frame, self._pair_frame = tokenizer.find_frames()
        self._has_segments = self._pair_frame.has_segments and segments > 1

    def read(self, job: PoolingJob) -> list[Input]:
        """An embedding model scores by cosine, so its queries are inputs too. They come last."""
        if job.queries is None:
            return self._read_each(job, job.inputs, self._text_reader(job, job.params.prompt_name))
        if self._settings.task == "score":
            return self._read_each(job, job.inputs, self._pair_reader(job, job.queries))
        documents = self._read_each(job, job.inputs, self._text_reader(job, "document"))
        return documents + self._read_each(job, job.queries, self._text_reader(job, "query"))

    def finish(self, job: PoolingJob, results: list[Pooled]) -> list[Pooled]:
        if job.queries is None:
            return results
        if self._settings.task == "score":
            return [self._score_logit(each, self._uses_activation(job)) for each in results]
        documents, queries = results[: len(job.inputs)], results[len(job.inputs) :]
        return [_score_cosine(queries[n % len(queries)], each) for n, each in enumerate(documents)]

    def _read_each(
        self,
        job: PoolingJob,
        given: list[str | list[int]] | list[str],
        read: Callable[[int, str | list[int]], Input],
    ) -> list[Input]:
        inputs, total, limit = [], 0, self._info.max_model_len
        for index, each in enumerate(given):
            try:
                inputs.append(read(index, each))
                if len(tokens := inputs[-1].token_ids) > limit:
                    raise self._too_long(str(len(tokens)))
                if not tokens:
                    raise InvalidRequestError(
                        "The input is empty. Give at least one token.", "input"
                    )
                checks.token_ids("input", tokens, self._info.vocab_size)
            except InvalidRequestError as error:
                if len(given) == 1 and not job.first_index:
                    raise
                raise type(error)(
                    f"At index {job.first_index + index}: {error}", error.param
                ) from None
            if job.most_tokens and (total := total + len(tokens)) > job.most_tokens:
                problem = f"The inputs have more than {job.most_tokens} tokens in all. Split them."
                raise InvalidRequestError(problem, "input")
        return inputs

    def _text_reader(
        self, job: PoolingJob, prompt_name: str | None
    ) -> Callable[[int, str | list[int]], Input]:
        frame, prompt = (
            self.frame if job.add_special_tokens else _NO_FRAME,
            self._prompt(prompt_name),
        )
        most, pooling = self._find_cut(job, frame.size), self._choose_pooling(job)

        def read(index: int, given: str | list[int]) -> Input:
            if isinstance(given, str):
                return Input(frame.around(self._encode(prompt + given, most), most), pooling)
            closing = self.frame.closing if self.frame.is_around(given) else []
            return Input(
                Frame([], closing).around(given[: len(given) - len(closing)], most), pooling
            )

        return read

    def _pair_reader(
        self, job: PoolingJob, queries: list[str]
    ) -> Callable[[int, str | list[int]], Input]:
        most, prompt = (
            self._find_cut(job, self._pair_frame.size),
            self._prompt(job.params.prompt_name),
        )
        encode_query = lru_cache(1)(partial(self._encode, most=most))

        def read(index: int, given: str | list[int]) -> Input:
            query = encode_query(prompt + queries[index % len(queries)])
            document = self._encode(checks.text("documents", given), most)
            tokens, document_start = self._pair_frame.around(query, document, most)
            return Input(
                tokens, Pooling(second_segment=document_start if self._has_segments else None)
            )

        return read

    def _encode(self, text: str, most: int | None) -> list[int]:
        text = text.lower() if self._settings.lowercases else text
        try:
            return self._tokenizer.encode_bare(text, None if most else self._info.max_model_len + 1)
        except PromptTooLongError as error:
            raise self._too_long(f"at least {error.tokens}") from None

    def _too_long(self, tokens: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"The input has {tokens} tokens, but this model's maximum context length is "
            f"{self._info.max_model_len} tokens. Split it, or have it cut with "
            "truncate_prompt_tokens=-1.",
            "input",
        )

    def _find_cut(self, job: PoolingJob, special_tokens: int) -> int | None:
        most, limit = job.params.truncate_prompt_tokens, self._info.max_model_len
        if most is not None and most != -1 and not special_tokens < most <= limit:
            checks.refuse(
                "truncate_prompt_tokens", most, f"-1, or from {special_tokens + 1} to {limit}"
            )
        return limit if most == -1 else most

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._prompts.get(self._settings.default_prompt_name or "", "")
        if name not in self._prompts:
            checks.refuse("prompt_name", name, f"one of {', '.join(self._prompts)}")
        return self._prompts[name]

    def _choose_pooling(self, job: PoolingJob) -> Pooling:
        dimensions, size = job.params.dimensions, self._info.vector_size
        if dimensions and dimensions > size:
            checks.refuse("dimensions", dimensions, f"at most the model's {size}")
        normalizes = job.queries is not None or self._uses_activation(
            job, if_unset=bool(dimensions)
        )
        return Pooling(dimensions or self._settings.dimensions, normalizes)

    def _uses_activation(self, job: PoolingJob, if_unset: bool = False) -> bool:
        chosen = [
            each for each in (job.params.use_activation, job.params.normalize) if each is not None
        ]
        return chosen[0] if chosen else if_unset or self._settings.uses_activation

    @staticmethod
    def _score_logit(result: Pooled, has_sigmoid: bool) -> Pooled:
        [logit] = struct.unpack("f", result.vector)
        score = 1 / (1 + math.exp(min(-logit, 700))) if has_sigmoid else logit
        return replace(result, vector=b"", score=score, logit=logit)


def _score_cosine(query: Pooled, document: Pooled) -> Pooled:
    """Both have a length of 1."""
    cosine = math.fsum(map(mul, array("f", query.vector), array("f", document.vector)))
    tokens, cached = (
        query.token_ids + document.token_ids,
        query.cached_tokens + document.cached_tokens,
    )
    return Pooled(tokens, cached, score=cosine, logit=cosine)
