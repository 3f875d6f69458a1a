"""The `Service` that runs a model in child processes of this one."""

import asyncio
import logging
from collections.abc import Callable
from typing import Self

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError, EngineDeadError
from camshaft.frontend.engine.grammar_checks import GrammarChecks
from camshaft.frontend.engine.live_generation import LiveGeneration
from camshaft.frontend.engine.pooling_feed import PoolingFeed
from camshaft.frontend.engine.pooling_rules import PoolingRules
from camshaft.frontend.engine.recovery.supervisor import Supervisor
from camshaft.frontend.engine.reporting.observer import Observer
from camshaft.frontend.engine.request_rules import RequestRules
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.loading import find_model
from camshaft.frontend.requests.prompts import Markup, TokenPrompt, estimate_size
from camshaft.frontend.service.interface import (
    EngineInfo,
    Job,
    Pooled,
    PoolingJob,
    refuse_duplicate_id,
    require_task,
)
from camshaft.frontend.service.job_lists import sequences_to_keep_open
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.slow_work import SlowWork
from camshaft.frontend.service.threads import in_background
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import Load

logger = logging.getLogger(__name__)

_BYTES_PER_PIECE = 128  # tokenizing even one word costs about as much as this much text


class LocalEngine:
    info: EngineInfo
    tokenizer: Tokenizer
    model_files: ModelFiles
    tokenizer_files: ModelFiles
    weight_files: list[str]
    pooling_rules: PoolingRules  # only if the model pools

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.observer = Observer()
        self.failure: EngineDeadError | None = None  # why it takes no more requests
        self.gave_up = asyncio.Event()
        self.supervisor = Supervisor(config, self._on_give_up)
        self._journal = self.supervisor.journal
        self._warned_of_priority = False
        self.slow_work = SlowWork(config)
        self._grammars = GrammarChecks(config, self.supervisor)

    @classmethod
    async def open(cls, config: EngineConfig) -> Self:
        engine = cls(config)
        try:
            await engine._load()
        except BaseException as error:
            await engine.close()
            if isinstance(error, MemoryError):
                problem = f"Memory ran out while the files of {config.model} were read."
                raise ConfigError(f"{problem} Free some, or raise the process's limit.") from None
            raise
        return engine

    async def _load(self) -> None:
        config = self.config
        start, settings, tokenizer_files, self.model_files = await in_background(find_model, config)
        self.tokenizer_files = tokenizer_files
        # This delays nothing: the worker is still importing its libraries.
        self.tokenizer = await in_background(
            Tokenizer,
            tokenizer_files,
            config.chat_template,
            config.default_chat_template_kwargs,
            Markup(config.reasoning_parser, config.tool_call_parser),
        )
        eos = {*settings.eos_token_ids, self.tokenizer.eos_token_id}
        start.eos_token_ids = sorted(
            t for t in eos if t is not None and t < settings.shape.vocab_size
        )
        start.tokenizer_file = str(tokenizer_files.folder.absolute() / "tokenizer.json")
        self.weight_files = [*start.model.weight_files, *start.model.module_files.values()]
        ready = await self.supervisor.start(start)
        logger.info("Computing with %s (dtype=%s).", ready.numbers, config.dtype)
        self.info = EngineInfo(
            model=config.model,
            max_model_len=ready.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_waiting_requests=config.max_waiting_requests,
            vocab_size=settings.shape.vocab_size,
            has_chat_template=self.tokenizer.chat_template.exists,
            sampling_defaults=settings.sampling_defaults,
            max_tokens_cap=settings.max_tokens_cap,
            markup=self.tokenizer.chat_template.markup,
            shows_tools=self.tokenizer.chat_template.shows_tools,
            task=settings.pooling.task if settings.pooling else "generate",
            vector_size=settings.shape.vector_size,
        )
        self._rules = RequestRules(config, self.info, start.eos_token_ids, self.tokenizer)
        window = start.config.token_budget, sequences_to_keep_open(self.info)
        self._feed = PoolingFeed(self._journal, *window)
        if pooling := settings.pooling:
            segments = settings.shape.type_vocab_size
            self.pooling_rules = PoolingRules(pooling, self.info, self.tokenizer, segments)

    async def check(self, job: Job) -> TokenPrompt:
        require_task(self.info, "generate")
        pieces = *(job.params.bad_words or ()), *job.call_openings
        size = estimate_size(job.prompt) + sum(_BYTES_PER_PIECE + len(piece) for piece in pieces)
        prompt = await self.slow_work.run(job.urgency, size, self._read, job)
        job.grammar_cost = await self._grammars.check_job(job)
        return prompt

    def _read(self, job: Job) -> TokenPrompt:
        prompt = self.tokenizer.encode(job.prompt, self.info.max_model_len)
        self._rules.check(prompt.token_ids, job.params)
        self._rules.tokenize_lists(job)
        return prompt

    async def submit(self, job: Job, stream: ResultStream) -> None:
        job.prompt = await self.check(job)
        self.start(job, stream)

    def start(self, job: Job, stream: ResultStream) -> None:
        prompt = job.prompt
        assert isinstance(prompt, TokenPrompt)
        self._admit(job.priority)
        refuse_duplicate_id(job, self._journal.requests)
        request = LiveGeneration(job, prompt, stream, self.tokenizer, self.observer)
        self._journal.add(request, self._rules.resolve(job, prompt))

    async def pool(
        self, job: PoolingJob, on_progress: Callable[[int], None] | None = None
    ) -> list[Pooled]:
        require_task(self.info, "embed" if job.queries is None else "score")
        rules, urgency, texts = self.pooling_rules, job.urgency, [*job.inputs, *(job.queries or ())]
        size = _BYTES_PER_PIECE * len(texts) + sum(map(len, texts))
        inputs = await self.slow_work.run(urgency, size, rules.read, job)
        self._admit(job.priority)
        results = await self._feed.run(job, inputs, self.observer, on_progress)
        size = 0 if job.queries is None else len(results) * self.info.vector_size // 8
        return await self.slow_work.run(urgency, size, rules.finish, job, results, is_owed=True)

    def _admit(self, priority: int) -> None:
        if self.failure:
            raise EngineDeadError(*self.failure.args)
        if priority and self.config.scheduling_policy == "fcfs" and not self._warned_of_priority:
            self._warned_of_priority = True
            logger.warning('Priorities are ignored, because scheduling_policy is "fcfs".')

    def abort(self, request_id: str) -> None:
        self._journal.abort(request_id)

    def set_priority(self, request_id: str, priority: int) -> None:
        self._journal.set_priority(request_id, priority)

    async def measure_load(self) -> Load:
        """While the engine core is down, every live request counts as waiting."""
        return await self.supervisor.measure_load() or Load(
            waiting=self._journal.count_by_priority()
        )

    def health_problem(self) -> EngineDeadError | None:
        """Why the engine can't generate now, if it can't. During a restart, requests just wait."""
        if self.failure or self.supervisor.state == "ready":
            return self.failure
        return EngineDeadError(f"The engine is {self.supervisor.state}. Requests wait for it.")

    async def drain(self) -> None:
        """Refuse new requests, and wait for the live ones."""
        self.failure = self.failure or EngineDeadError("The engine is shutting down.")
        await self._feed.is_idle.wait()
        await self._journal.is_empty.wait()

    async def close(self) -> None:
        self.failure = self.failure or EngineDeadError("The engine is closed. Start a new one.")
        self.supervisor.stop()
        self._journal.fail_all(self.failure)

    def _on_give_up(self, failure: EngineDeadError) -> None:
        self.failure = failure
        self._journal.fail_all(failure)
        self.gave_up.set()
