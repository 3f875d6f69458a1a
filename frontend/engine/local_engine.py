"""The `Service` that runs one model in child processes of this one, or on replicas."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, Self

from camshaft.config import EngineConfig
from camshaft.errors import (
    CamshaftError,
    ConfigError,
    EngineDeadError,
    InvalidRequestError,
    ModelError,
)
from camshaft.frontend.engine.adapters import EngineAdapters, parse_module
from camshaft.frontend.engine.grammar_checks import GrammarChecks
from camshaft.frontend.engine.live_requests import LiveGeneration, Observer, ResumedGeneration
from camshaft.frontend.engine.pooling_rules import PoolingRules
from camshaft.frontend.engine.pooling_run import PoolingJobRunner
from camshaft.frontend.engine.recovery.supervisor import Supervisor
from camshaft.frontend.engine.replicas.cluster import Cluster, Replicas
from camshaft.frontend.engine.request_rules import RequestRules
from camshaft.frontend.engine.sharing.footprint import Footprint, fit_into_budget
from camshaft.frontend.engine.sharing.turns import TurnTaker
from camshaft.frontend.images.reader import Expansion, ImageReader
from camshaft.frontend.model.adapter_files import read_adapter
from camshaft.frontend.model.catalog import Card, Entry
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.loading import describe_model, find_model
from camshaft.frontend.requests.prompts import Markup, Prompt
from camshaft.frontend.service.feeder import window_size
from camshaft.frontend.service.interface import (
    EngineInfo,
    Job,
    Pooled,
    PoolingJob,
    Urgency,
    refuse_duplicate_id,
    require_task,
)
from camshaft.frontend.service.result_stream import ResultStream
from camshaft.frontend.service.slow_work import (
    UNKNOWN_PROMPT_COST,
    SlowWork,
    estimate_cost,
    estimate_prompt_cost,
)
from camshaft.frontend.service.threads import in_background
from camshaft.frontend.text.tokenizer import Tokenizer
from camshaft.protocol.messages import Load, Start

logger = logging.getLogger(__name__)


RETRY_SECONDS = 10.0  # one of several models that has failed refuses requests for this long


class Sharing(NamedTuple):
    """What an engine needs to know if it is one of several, which a `Loader` loads and unloads."""

    name: str
    budget: int  # bytes, for all models on its device
    shared_settings: Collection[str] = ()
    entry: Entry | None = None  # with one, only its files are read, and nothing is downloaded


class LocalEngine:
    """Make one with `open`, which sets the attributes below."""

    info: EngineInfo
    card: Card
    tokenizer: Tokenizer
    model_files: ModelFiles
    tokenizer_files: ModelFiles
    weight_files: list[str]
    tower_files: list[str]
    adapters: EngineAdapters
    pooling_rules: PoolingRules  # set only if the model pools

    def __init__(
        self,
        config: EngineConfig,
        slow_work: SlowWork,
        observer: Observer,
        sharing: Sharing | None,
        replicas: Replicas | None,
    ) -> None:
        self.config = config
        self.name = sharing.name if sharing else config.model
        self.observer = observer
        observer.model_name = observer.model_name or self.name
        self.footprint = Footprint()
        self.failure: CamshaftError | None = None  # why it takes no more requests
        self.gave_up = asyncio.Event()  # set when a lone engine's supervisor stops restarting it
        self.replicas = replicas.size if replicas else 1
        self.supervisor: Supervisor | Cluster
        self.turns: TurnTaker | None = None  # replicas share no device
        if replicas:
            self.supervisor = Cluster(config, self._on_give_up, replicas)
        else:
            self.supervisor = Supervisor(config, self._on_give_up, sharing.name if sharing else "")
            self.turns = TurnTaker(config, self.supervisor)
        self._sharing = sharing
        self._failed_at = 0.0
        self._journal = self.supervisor.journal
        self._slow_work = slow_work
        slow_work.rivals.append(self._has_urgent_work_on_the_cpu)
        self._grammars = GrammarChecks(config, self.supervisor, self._explain_stop)
        self._warned_of_priority = False
        self._images: ImageReader | None = None

    @classmethod
    async def open(
        cls,
        config: EngineConfig,
        slow_work: SlowWork | None = None,
        observer: Observer | None = None,
        sharing: Sharing | None = None,
        replicas: Replicas | None = None,
    ) -> Self:
        """Read the model's files, and unless it is one of several, load it.

        A server passes the queue that its engines share, and this one's metrics.
        """
        slow_work = slow_work or SlowWork(config)
        engine = cls(config, slow_work, observer or Observer(), sharing, replicas)
        try:
            await engine._open()
        except BaseException as error:
            await engine.close()
            if isinstance(error, MemoryError):
                problem = f"Memory ran out while the files of {config.model} were read."
                raise ConfigError(f"{problem} Free some, or raise the process's limit.") from None
            raise
        return engine

    async def _open(self) -> None:
        find = partial(find_model, self.config)
        if sharing := self._sharing:
            shared = sharing.shared_settings
            find = partial(find, checks_memory=False, shared=shared, entry=sharing.entry)
        else:
            find = partial(find, checks_memory=isinstance(self.supervisor, Supervisor))
            self.supervisor.spawn()
        found = await in_background(find)
        start, settings, tokenizer_files, self.model_files, config, layout, adapter = found
        given_name = self.config.model
        self.config = config
        self.card = describe_model(found)
        self.tokenizer_files = tokenizer_files
        start.tokenizer_file = str(tokenizer_files.folder.absolute() / "tokenizer.json")
        if not sharing and isinstance(self.supervisor, Supervisor):
            await self.supervisor.begin_loading(start)
        self.tokenizer = await in_background(
            Tokenizer,
            tokenizer_files,
            config.chat_template,
            config.default_chat_template_kwargs,
            Markup(config.reasoning_parser, config.tool_call_parser),
            config.default_system_prompt,
            layout,
        )
        eos = {*settings.eos_token_ids, self.tokenizer.eos_token_id}
        start.eos_token_ids = sorted(
            token for token in eos if token is not None and token < settings.shape.vocab_size
        )
        self.weight_files = [*start.model.weight_files, *start.model.module_files.values()]
        self.tower_files = start.tower.weight_files if start.tower else []
        if sharing:
            assert isinstance(self.supervisor, Supervisor)
            self.footprint = fit_into_budget(start, sharing.budget, sharing.name)
            spare = sharing.budget - self.footprint.fixed - self.footprint.least_cache
            await self._read_adapters(start, adapter, spare)
            self.supervisor.start_unloaded(start)
        else:
            await self._read_adapters(start, adapter, None)
            await self.supervisor.start(start)
        assert start.config.max_model_len
        self.info = EngineInfo(
            model=given_name,
            max_model_len=start.config.max_model_len,
            max_num_seqs=config.max_num_seqs * self.replicas,
            max_waiting_requests=config.max_waiting_requests,
            vocab_size=settings.shape.vocab_size,
            has_chat_template=self.tokenizer.chat_template.exists,
            sampling_defaults=settings.sampling_defaults,
            max_tokens_cap=settings.max_tokens_cap,
            markup=self.tokenizer.chat_template.markup,
            shows_tools=self.tokenizer.chat_template.shows_tools,
            task=settings.pooling.task if settings.pooling else "generate",
            vector_size=settings.shape.vector_size,
            takes_images=not isinstance(layout, str),
        )
        if not isinstance(layout, str):
            length = self.info.max_model_len
            self._images = ImageReader(config, layout, length, self._slow_work, self._count_pixels)
        self._rules = RequestRules(config, self.info, start.eos_token_ids, self.tokenizer)
        self._pooling = PoolingJobRunner(
            self._journal, start.config.token_budget * self.replicas, window_size(self.info)
        )
        if settings.pooling:
            self.pooling_rules = PoolingRules(
                settings.pooling, self.info, self.tokenizer, settings.shape.type_vocab_size
            )

    async def _read_adapters(self, start: Start, own: ModelFiles | None, spare: int | None) -> None:
        self.adapters = adapters = EngineAdapters(self.config, start.model.shape, spare)
        if own:
            found = await in_background(read_adapter, own, start.model.shape, self.config)
            adapters.default = adapters.adopt(found)
        for name, source in map(parse_module, self.config.lora_modules or ()):
            if name in adapters.named:
                raise ConfigError(f"lora_modules has the name {name} twice.")
            await adapters.add(name, source)

    async def _resolve_adapter(self, job: Job | PoolingJob) -> None:
        job.adapter = await self.adapters.resolve(job.lora_request, job.adapter)
        job.adapter_room = self.adapters.room

    async def prepare(self, job: Job) -> None:
        require_task(self.info, "generate")
        await self._resolve_adapter(job)
        if not self._images:
            await self._prepare(job, [])
            return
        async with self._images.reading(job.prompt, job.cache_salt, job.urgency) as images:
            await self._prepare(job, images)

    async def _prepare(self, job: Job, images: list[Expansion]) -> None:
        if images and job.adapter and job.adapter.changes_tower:
            problem = "The adapter changes the vision tower too, which isn't supported for images."
            raise InvalidRequestError(f"{problem} Merge it into the model.", "messages")
        words = *(job.params.bad_words or ()), *job.call_openings
        cost = UNKNOWN_PROMPT_COST if images else estimate_prompt_cost(job.prompt)
        cost += estimate_cost(texts=len(words), text_bytes=sum(map(len, words)))
        await self._slow_work.run(job.urgency, cost, self._rules.tokenize_and_check, job, images)
        if job.params.structured_outputs or job.call_grammar:
            self._refuse_after_load_failure()
            job.grammar_cost = await self._grammars.check_job(job)

    def tokenize(self, prompt: Prompt, limit: int | None = None, salt: bytes = b"") -> list[int]:
        """Find a prompt's tokens, with those of its images, without preparing it to run."""
        images = self._images.read_for_counting(prompt, salt) if self._images else []
        return self.tokenizer.encode(prompt, limit, images).token_ids

    async def submit(self, job: Job, stream: ResultStream) -> None:
        await self.prepare(job)
        self.start(job, stream)

    def start(self, job: Job, stream: ResultStream) -> None:
        self._check_open(job.priority)
        refuse_duplicate_id(job, self._journal.requests)
        request = LiveGeneration(job, stream, self.tokenizer, self.observer)
        self._journal.add(request, self._rules.make_tasks(job, request.prompt))

    async def resume(self, job: Job, stream: ResultStream, tokens: list[int]) -> list[str]:
        """Start a prepared job of one choice, after `tokens` that an earlier run of it generated.

        The stream gets only what is new. The returned list has the text that each token adds, old
        ones included, and it grows with the answer.
        """
        request = ResumedGeneration(job, stream, self.tokenizer, self.observer)
        [task] = self._rules.make_tasks(job, request.prompt)
        cost = estimate_cost(events=len(tokens))
        texts = await self._slow_work.run(job.urgency, cost, request.catch_up, task, tokens)
        self._check_open(job.priority)
        self._journal.add(request, [task])
        return texts

    def new_seed(self) -> int:
        """Draw the seed that a job without one would get."""
        return self._rules.new_seed()

    async def pool(
        self, job: PoolingJob, on_progress: Callable[[int], None] | None = None
    ) -> list[Pooled]:
        require_task(self.info, "embed" if job.queries is None else "score")
        await self._resolve_adapter(job)
        rules = self.pooling_rules
        texts = [*job.inputs, *(job.queries or ())]
        cost = estimate_cost(texts=len(texts), text_bytes=sum(map(len, texts)))
        inputs = await self._slow_work.run(job.urgency, cost, rules.tokenize_and_check, job)
        self._check_open(job.priority)
        results = await self._pooling.run(job, inputs, self.observer, on_progress)
        compared = 0 if job.queries is None else len(results)
        cost = estimate_cost(floats=compared * self.info.vector_size)
        return await self._slow_work.run(
            job.urgency, cost, rules.finish, job, results, never_shed=True
        )

    def abort(self, request_id: str) -> None:
        self._journal.abort(request_id)

    def set_priority(self, request_id: str, priority: int) -> None:
        self._journal.set_priority(request_id, priority)

    async def load(self, urgency: Urgency) -> None:
        """Have the model loaded, as a request of this urgency would, and wait until it is."""
        self._check_open(0)
        supervisor = self.supervisor
        with supervisor.demand.claim(urgency):
            await supervisor.wait_until(lambda: supervisor.is_up or self._stop_cause())
        if cause := self._stop_cause():
            raise cause

    async def measure_load(self) -> Load:
        """Ask the engine core for its load. While it is down, all requests count as waiting."""
        if load := await self.supervisor.measure_load():
            load.waiting = Counter(load.waiting) + self._journal.count_held()
        return load or Load(waiting=self._journal.count_by_priority())

    def health_problem(self) -> CamshaftError | None:
        """Say why the engine can't generate now. During a restart, requests wait all the same."""
        state = self.supervisor.state
        if self.failure or state not in ("stalled", "restarting"):
            return self._stop_cause()
        return EngineDeadError(f"The engine is {state}. Requests wait for it.")

    def load_failure(self) -> ModelError | None:
        """Say why one of several models has just failed. After a while, a request tries again."""
        cause = self.supervisor.failure
        if self._sharing and cause and time.monotonic() - self._failed_at < RETRY_SECONDS:
            return ModelError(f"{self.name} has failed. {cause}")
        return None

    async def drain(self) -> None:
        """Refuse new requests, and wait for the live ones."""
        self.failure = self.failure or EngineDeadError("The engine is shutting down.")
        await self._pooling.feeder.is_idle.wait()
        await self._journal.is_empty.wait()

    async def close(self, cause: CamshaftError | None = None) -> None:
        closed = EngineDeadError("The engine is closed. Start a new one.")
        self.failure = self.failure or cause or closed
        self.supervisor.stop()
        self._journal.close(self.failure)
        with contextlib.suppress(ValueError):  # it may be closed twice
            self._slow_work.rivals.remove(self._has_urgent_work_on_the_cpu)

    def _has_urgent_work_on_the_cpu(self) -> bool:
        return self.config.device == "cpu" and bool(self.turns and self.turns.has_urgent_work())

    def _count_pixels(self, priority: int) -> int:
        live = (each for each in self._journal.live_requests() if each.job.priority <= priority)
        return sum(each.prompt.pixel_bytes for each in live)

    def _stop_cause(self) -> CamshaftError | None:
        return copy.copy(self.failure) or self.load_failure()

    def _explain_stop(self) -> CamshaftError:
        return self._stop_cause() or EngineDeadError("The engine has stopped.")

    def _refuse_after_load_failure(self) -> None:
        if failure := self.load_failure():
            raise failure

    def _check_open(self, priority: int) -> None:
        if cause := self._stop_cause():
            raise cause
        if priority and self.config.scheduling_policy == "fcfs" and not self._warned_of_priority:
            self._warned_of_priority = True
            logger.warning('Priorities are ignored, because scheduling_policy is "fcfs".')

    def _on_give_up(self, failure: CamshaftError) -> None:
        self._failed_at = time.monotonic()
        if load_failure := self.load_failure():
            logger.error("%s", load_failure)
            self._journal.fail_all(load_failure)
            return
        self.failure = failure
        self.supervisor.stop()
        self._journal.close(failure)
        self.gave_up.set()
