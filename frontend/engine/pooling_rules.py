"""Turns a pooling job into checked tokens for the engine, and their vectors into its results."""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import cycle
from operator import mul, sub
from typing import NamedTuple

from msgspec.structs import replace

from camshaft.errors import InvalidRequestError, PromptTooLongError
from camshaft.frontend.engine.pooling_template import cut_before_ending, open_template
from camshaft.frontend.model.tasks import PoolingSettings
from camshaft.frontend.requests import checks
from camshaft.frontend.service.interface import EngineInfo, Pooled, PoolingJob
from camshaft.frontend.text.special_tokens import NO_SPECIAL_TOKENS, Truncation, common_prefix
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import Pooling


class Input(NamedTuple):
    token_ids: list[int]
    pooling: Pooling


Reader = Callable[[int, str | list[int]], Input]  # takes an input's index and the input

# Other APIs' words for the two prompts that every model has. A model's own names come first.
_USUAL_NAME = {"passage": "document", "search_document": "document", "search_query": "query"}
_MOST_CHARACTERS_PER_TOKEN = 8  # prose has about 4
_SIMILARITIES: dict[str, Callable[[Sequence[float], Sequence[float]], float]] = {
    "cosine": lambda a, b: math.fsum(map(mul, a, b)),  # the engine has normalized both
    "dot": lambda a, b: math.fsum(map(mul, a, b)),
    "euclidean": lambda a, b: -math.dist(a, b),
    "manhattan": lambda a, b: -math.fsum(map(abs, map(sub, a, b))),
}


class PoolingRules:
    def __init__(
        self, settings: PoolingSettings, info: EngineInfo, tokenizer: Tokenizer, segments: int
    ) -> None:
        self._settings = settings
        self._info = info
        self._tokenizer = tokenizer
        self.special_tokens, self._pair_special_tokens = tokenizer.find_special_tokens()
        self._has_segments = tokenizer.uses_token_type_ids and segments > 1
        roles = ("query", "document") if settings.task == "score" else ("user",)
        self._template = settings.template and open_template(
            tokenizer, settings.template, roles, self._prompt(None)
        )

    def tokenize_and_check(self, job: PoolingJob) -> list[Input]:
        """Make the engine's inputs. This may run in a thread.

        An embedding model scores by similarity, so its queries are inputs too, and come last.
        """
        params = job.params
        if job.queries is None:
            _refuse_fields(job, "scores", "max_tokens_per_query", "max_tokens_per_doc")
            return self._read_each(job, job.inputs, self._text_reader(job, params.prompt_name))
        if self._settings.task == "score":
            _refuse_fields(job, "embeddings", "dimensions")
            make_reader = self._templated_pair_reader if self._template else self._pair_reader
            return self._read_each(job, job.inputs, make_reader(job, job.queries))
        read_document = self._text_reader(job, "document", params.max_tokens_per_doc)
        read_query = self._text_reader(
            job, params.prompt_name or "query", params.max_tokens_per_query
        )
        documents = self._read_each(job, job.inputs, read_document)
        queries = self._read_each(job, job.queries, read_query)
        # Each result holds its query's tokens too.
        pairs = zip(documents, cycle(queries))
        _check_total(job, sum(len(each.token_ids) for pair in pairs for each in pair))
        return documents + queries

    def finish(self, job: PoolingJob, results: list[Pooled]) -> list[Pooled]:
        """Turn the engine's vectors into the embeddings or scores that the job asks for."""
        if self._settings.task == "score":
            has_sigmoid = self._chosen_activation(job)
            has_sigmoid = self._settings.has_activation if has_sigmoid is None else has_sigmoid
            return [_score_logit(each, has_sigmoid) for each in results]
        if size := job.params.dimensions or self._settings.dimensions:
            results = [replace(each, vector=each.vector[: 4 * size]) for each in results]
        if job.queries is None:
            return results
        documents = results[: len(job.inputs)]
        queries = results[len(job.inputs) :]
        return [self._compare(queries[n % len(queries)], each) for n, each in enumerate(documents)]

    def _read_each(
        self,
        job: PoolingJob,
        given: list[str | list[int]] | list[str],
        read: Reader,
    ) -> list[Input]:
        inputs = []
        total = 0
        for index, each in enumerate(given):
            try:
                inputs.append(read(index, each))
                if len(tokens := inputs[-1].token_ids) > self._info.max_model_len:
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
            total += len(tokens)
            _check_total(job, total)
        return inputs

    def _text_reader(
        self, job: PoolingJob, prompt_name: str | None, max_text: int | None = 0
    ) -> Reader:
        """Make the reader of single texts. `max_text` limits their tokens, prompt apart."""
        special = self.special_tokens if job.add_special_tokens else NO_SPECIAL_TOKENS
        template = self._template if job.add_special_tokens else None
        prompt = self._prompt(prompt_name)
        task = _task_of(prompt_name)
        ending = template.find_ending(prompt, task) if template else []
        cut = self._find_cut(job, len(ending) if template else special.size)
        pooling = self._choose_pooling(job)

        def read(index: int, given: str | list[int]) -> Input:
            if not isinstance(given, str):
                return Input(self.special_tokens.truncate(given, cut), pooling)
            if not template:
                return Input(
                    special.around(self._encode_start(prompt, given, max_text, cut), cut), pooling
                )
            text = template.render([self._shorten(given, max_text)], prompt, task)
            return Input(cut_before_ending(self._encode(text, cut), ending, cut), pooling)

        return read

    def _pair_reader(self, job: PoolingJob, queries: list[str]) -> Reader:
        params = job.params
        cut = self._find_cut(job, self._pair_special_tokens.size)
        prompt = self._prompt(params.prompt_name)
        encode_query = lru_cache(1)(self._encode_start)

        def read(index: int, given: str | list[int]) -> Input:
            query = queries[index % len(queries)]
            document = checks.text("documents", given)
            tokens, second_segment = self._pair_special_tokens.around(
                encode_query(prompt, query, params.max_tokens_per_query, cut),
                self._encode_start("", document, params.max_tokens_per_doc, cut),
                cut,
            )
            return self._pair_input(tokens, second_segment if self._has_segments else None)

        return read

    def _templated_pair_reader(self, job: PoolingJob, queries: list[str]) -> Reader:
        assert self._template
        template = self._template
        params = job.params
        prompt = self._prompt(params.prompt_name)
        ending = template.find_ending(prompt, None)
        shorten_query = lru_cache(1)(self._shorten)
        cut = self._find_cut(job, len(ending))

        def read(index: int, given: str | list[int]) -> Input:
            query = shorten_query(queries[index % len(queries)], params.max_tokens_per_query)
            # One query is tokenized anew for each document, before any cut.
            copies = len(job.inputs) // len(queries)
            if (
                job.max_total_tokens
                and copies * len(query) > job.max_total_tokens * _MOST_CHARACTERS_PER_TOKEN
            ):
                problem = "The query is too long for so many documents. Give max_tokens_per_query."
                raise InvalidRequestError(problem, "query")
            document = self._shorten(checks.text("documents", given), params.max_tokens_per_doc)
            tokens = self._encode(template.render([query, document], prompt), cut)
            return self._pair_input(cut_before_ending(tokens, ending, cut), None)

        return read

    def _pair_input(self, tokens: list[int], second_segment: int | None) -> Input:
        while len(tokens) > 1 and tokens[-1] == self._settings.padding_token:
            tokens.pop()
        return Input(tokens, Pooling(second_segment=second_segment))

    def _encode_start(
        self, prompt: str, text: str, max_text: int | None, cut: Truncation
    ) -> list[int]:
        """Tokenize the prompt and the text, keeping at most `max_text` tokens of the text."""
        if not max_text:
            return self._encode(prompt + text, cut)
        # A prompt's last space is usually part of the text's first token.
        whole, start = (self._tokenizer.encode_bare(each, None) for each in (prompt + text, prompt))
        return whole[: len(common_prefix(whole, start)) + max_text]

    def _shorten(self, text: str, max_text: int | None) -> str:
        """Cut a text to `max_text` tokens, leaving no half of a character at its end."""
        if not max_text or len(tokens := self._tokenizer.encode_bare(text, None)) <= max_text:
            return text
        return self._tokenizer.decode(tokens[:max_text]).rstrip("\ufffd")

    def _encode(self, text: str, cut: Truncation) -> list[int]:
        limit = None if cut.max_tokens else self._info.max_model_len + 1
        try:
            return self._tokenizer.encode_bare(text, limit)
        except PromptTooLongError as error:
            raise self._too_long(f"at least {error.tokens}") from None

    def _too_long(self, tokens: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"The input has {tokens} tokens, but this model's maximum context length is "
            f"{self._info.max_model_len} tokens. Split it, or have it cut: send "
            "truncate_prompt_tokens=-1, or start the server with --auto-truncate (in Python, "
            "auto_truncate=True).",
            "input",
        )

    def _find_cut(self, job: PoolingJob, special_tokens: int) -> Truncation:
        params = job.params
        limit = self._info.max_model_len
        most = params.truncate_prompt_tokens
        side = params.truncation_side
        truncates = self._settings.truncates if params.truncate is None else params.truncate
        if most == -1 or (most is None and truncates):
            most = limit
        if most is not None and not special_tokens < most <= limit:
            checks.refuse(
                "truncate_prompt_tokens", most, f"-1, or from {special_tokens + 1} to {limit}"
            )
        return Truncation(most, side == "left" if side else self._tokenizer.truncates_left)

    def _prompt(self, name: str | None) -> str:
        prompts = self._settings.prompts
        if name is None:
            return prompts.get(self._settings.default_prompt_name or "", "")
        if name not in prompts and name not in _USUAL_NAME:
            checks.refuse("prompt_name", name, f"one of {', '.join(prompts)}")
        return prompts[name if name in prompts else _USUAL_NAME[name]]

    def _choose_pooling(self, job: PoolingJob) -> Pooling:
        settings = self._settings
        dimensions = job.params.dimensions
        size = self._info.vector_size
        if dimensions and dimensions > size:
            checks.refuse("dimensions", dimensions, f"at most the model's {size}")
        is_for_cosine = job.queries is not None and settings.similarity == "cosine"
        normalizes = is_for_cosine or self._chosen_activation(job)
        if normalizes is None and not dimensions:
            # sentence-transformers applies `truncate_dim` after its Normalize, so `finish` cuts.
            return Pooling(None, settings.has_activation)
        return Pooling(dimensions or settings.dimensions, normalizes is not False)

    def _chosen_activation(self, job: PoolingJob) -> bool | None:
        choices = job.params.use_activation, job.params.normalize, self._settings.chosen_activation
        return next((choice for choice in choices if choice is not None), None)

    def _compare(self, query: Pooled, document: Pooled) -> Pooled:
        vectors = array("f", query.vector), array("f", document.vector)
        score = _SIMILARITIES[self._settings.similarity](*vectors)
        cached = query.cached_tokens + document.cached_tokens
        return Pooled(query.token_ids + document.token_ids, cached, score=score, logit=score)


def _task_of(prompt_name: str | None) -> str | None:
    """Name the task that sentence-transformers' `encode_query` or `encode_document` would pass."""
    name = _USUAL_NAME.get(prompt_name or "", prompt_name)
    return name if name in ("query", "document") else None


def _check_total(job: PoolingJob, tokens: int) -> None:
    if job.max_total_tokens and tokens > job.max_total_tokens:
        problem = f"The inputs have more than {job.max_total_tokens} tokens in all. Split them."
        raise InvalidRequestError(problem, "input")


def _refuse_fields(job: PoolingJob, purpose: str, *names: str) -> None:
    for name in names:
        if getattr(job.params, name):
            raise InvalidRequestError(f"{name} is only for {purpose}. Leave it out.", name)


def _score_logit(result: Pooled, has_sigmoid: bool) -> Pooled:
    [logit] = struct.unpack("f", result.vector)
    score = 1 / (1 + math.exp(min(-logit, 700))) if has_sigmoid else logit
    return replace(result, vector=b"", score=score, logit=logit)
