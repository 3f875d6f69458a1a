"""The blocking interface."""

from collections.abc import Callable, Generator, Mapping, Sequence
from numbers import Integral
from typing import Any

from camshaft.errors import InvalidRequestError
from camshaft.frontend.library.handle import EngineHandle
from camshaft.frontend.library.pooling import as_embeddings, as_scores, make_pooling_job
from camshaft.frontend.library.progress import progress_bar
from camshaft.frontend.lora_request import LoRARequest
from camshaft.frontend.outputs import EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput
from camshaft.frontend.pooling_params import PoolingParams
from camshaft.frontend.requests import checks
from camshaft.frontend.requests.prompts import (
    ChatPrompt,
    Markup,
    Messages,
    Prompt,
    PromptLike,
    parse_inputs,
    parse_prompt,
    parse_texts,
)
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import (
    Job,
    Pooled,
    PoolingJob,
    name_the_prompt,
    require_call_syntax,
)
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.text.answers.reader import (
    AnswerReader,
    parse_output,
    schemas_by_name,
    strict_names,
)
from camshaft.frontend.text.answers.strict import strict_grammar
from camshaft.frontend.text.answers.syntaxes import CALL_SYNTAXES, HARMONY_THOUGHTS


class LLM(EngineHandle):
    """A model loaded in child processes. Any number of threads may share one.

    `settings` are listed in docs/settings.md.
    """

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        queue_timeout: float | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Complete each prompt. Results are in the prompts' order; a lower priority runs sooner."""
        listed = (
            [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
        )
        if listed and isinstance(listed[0], Integral):  # one prompt, as token ids
            listed = [listed]
        jobs = self._make_jobs(
            listed, parse_prompt, sampling_params, priority, queue_timeout, lora_request
        )
        return self._run(jobs, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        queue_timeout: float | None = None,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        parse: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each in a list of them.

        With `parse`, each answer is a `ChatOutput`, with its thought and tool calls set apart.
        gpt-oss's answers are unreadable otherwise, so they are always parsed.
        """
        markup = Markup()
        info = self._session.service.info
        tools = None if tools is None else checks.items("tools", tools)
        parse = checks.boolean("parse", parse) or info.markup.thoughts == HARMONY_THOUGHTS
        if parse:
            markup = Markup(info.markup.thoughts, require_call_syntax(info) if tools else None)

        def to_prompt(conversation: Any) -> Prompt:
            options = add_generation_prompt, continue_final_message, chat_template_kwargs, tools
            return ChatPrompt(checks.items("messages", conversation), *options)

        listed = checks.items("messages", messages)
        conversations = listed if listed and isinstance(listed[0], list | tuple) else [listed]
        jobs = self._make_jobs(
            conversations, to_prompt, sampling_params, priority, queue_timeout, lora_request
        )
        if not parse:
            return self._run(jobs, use_tqdm)
        schemas = schemas_by_name(tools)
        strict = strict_names(tools)
        grammar = (
            strict_grammar(CALL_SYNTAXES[markup.calls], schemas, strict) if markup.calls else ""
        )
        for job in jobs:
            job.markup = markup
            job.call_grammar = grammar
            if job.params.structured_outputs and markup.calls:
                job.call_openings = CALL_SYNTAXES[markup.calls].openings(schemas)
        results = self._run(jobs, use_tqdm)
        for job, result in zip(jobs, results, strict=True):
            result.outputs = [
                parse_output(choice, AnswerReader(job, schemas, strict=strict))
                for choice in result.outputs
            ]
        return results

    def stream(
        self,
        prompt: PromptLike | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        request_id: str | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yield what is new as it comes. Leaving the loop early aborts the request."""
        stream = ResultStream()
        job = self._session.make_job(
            parse_prompt(prompt), sampling_params, priority, queue_timeout, request_id, lora_request
        )
        abandon = self._session.start(job, stream)
        try:
            while not (delta := stream.get_blocking()).finished:
                yield delta
            yield delta
        finally:
            abandon()

    def embed(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        use_tqdm: bool = True,
    ) -> list[EmbeddingRequestOutput]:
        """Return a vector for each text, in the same order. It needs an embedding model."""
        options = pooling_params, truncate_prompt_tokens, priority, queue_timeout, lora_request
        job = make_pooling_job(parse_inputs("prompts", prompts), None, *options)
        return as_embeddings(job, self._pool(job, use_tqdm, "Embedding"))

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        queue_timeout: float | None = None,
        use_tqdm: bool = True,
    ) -> list[ScoringRequestOutput]:
        """Score each document in `data_2` against the query in `data_1`, or its own query there.

        It needs a reranker, or an embedding model, which gives the cosine.
        """
        options = pooling_params, truncate_prompt_tokens, priority, queue_timeout, lora_request
        job = make_pooling_job(
            parse_texts("data_2", data_2), parse_texts("data_1", data_1), *options
        )
        return as_scores(job, self._pool(job, use_tqdm, "Scoring"))

    def set_priority(self, request_id: str, priority: int) -> None:
        """Change a live request's priority. Unknown and finished ids are ignored."""
        self._session.set_priority(request_id, priority).result()

    def _make_jobs(
        self,
        inputs: list[Any],
        parse: Callable[[Any], Prompt],
        params: Any,
        priority: Any,
        queue_timeout: float | None,
        lora_request: Any,
    ) -> list[Job]:
        jobs: list[Job] = []
        all_params = _one_each("sampling_params", params, len(inputs))
        priorities = _one_each("priority", 0 if priority is None else priority, len(inputs))
        loras = _one_each("lora_request", lora_request, len(inputs))
        each = zip(inputs, all_params, priorities, loras, strict=True)
        for given, its_params, its_priority, lora in each:
            try:
                jobs.append(
                    self._session.make_job(
                        parse(given), its_params, its_priority, queue_timeout, None, lora
                    )
                )
            except InvalidRequestError as error:
                raise name_the_prompt(error, len(jobs), len(inputs)) from None
        return jobs

    def _run(self, jobs: list[Job], show_progress: bool) -> list[RequestOutput]:
        with progress_bar(len(jobs), show_progress) as advance:

            def on_result(result: RequestOutput) -> None:
                advance(sum(len(choice.token_ids) for choice in result.outputs))

            return self._session.loop.call(lambda: self._session.run_jobs(jobs, on_result))

    def _pool(self, job: PoolingJob, show_progress: bool, label: str) -> list[Pooled]:
        with progress_bar(len(job.inputs), show_progress, label=label) as advance:
            return self._session.loop.call(lambda: self._session.service.pool(job, advance))


connect = LLM.connect


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        problem = f"There are {count} prompts, but {name} has {len(value)} entries. Give one each."
        raise InvalidRequestError(problem, name)
    return list(value)
