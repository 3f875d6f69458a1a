"""The `Service` that runs a model in child processes of this one."""

import asyncio
import logging
from itertools import count
from typing import Self

from camshaft.config import EngineConfig
from camshaft.errors import (
    CamshaftError,
    EngineDeadError,
    GenerationError,
    OverloadedError,
    QueueTimeoutError,
)
from camshaft.frontend.background import in_background
from camshaft.frontend.core_process import CoreProcess
from camshaft.frontend.live_request import Choice, LiveRequest
from camshaft.frontend.model_loading import find_model
from camshaft.frontend.observer import Observer
from camshaft.frontend.prompts import TokenPrompt
from camshaft.frontend.request_rules import RequestRules
from camshaft.frontend.result_stream import ResultStream
from camshaft.frontend.service import EngineInfo, Job, refuse_duplicate_id
from camshaft.frontend.tokenizer import Tokenizer
from camshaft.messages import Abort, AddRequest, Load, Outputs, SetPriority

logger = logging.getLogger(__name__)

_FAILURES: dict[str, CamshaftError] = {
    "not_finite": GenerationError(
        "The model produced NaN or infinite logits for this request. Its weights may be damaged."
    ),
    "queue_full": OverloadedError(
        "The waiting queue is full. Try again later, or raise max_waiting_requests."
    ),
    "shed": OverloadedError(
        "The waiting queue is full, and a more urgent request took this one's place. Try again "
        "later, or raise max_waiting_requests."
    ),
    "queue_timeout": QueueTimeoutError(
        "The request didn't start within its queue_timeout. Try again later, or more urgently."
    ),
}


class LocalEngine:
    info: EngineInfo
    tokenizer: Tokenizer

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.observer = Observer()
        self.failure: EngineDeadError | None = None  # why it takes no more requests
        self.crashed = False
        self.dead, self._idle = asyncio.Event(), asyncio.Event()
        self._requests: dict[str, LiveRequest] = {}
        self._by_core_id: dict[int, LiveRequest] = {}
        self._core_ids = count()  # never reused, so a late output can't reach another request
        self._warned_of_priority = False
        self._core = CoreProcess(config.tensor_parallel_size, self._on_outputs, self._on_crash)

    @classmethod
    async def start(cls, config: EngineConfig) -> Self:
        engine = cls(config)
        try:
            await engine._load()
        except BaseException:
            await engine.close()
            raise
        return engine

    async def _load(self) -> None:
        config = self.config
        start, settings, tokenizer_files = await in_background(find_model, config)
        self.tokenizer, ready = await asyncio.gather(
            in_background(Tokenizer, tokenizer_files, config.chat_template),
            self._core.load_model(start),
        )
        self.info = EngineInfo(
            model=config.model,
            max_model_len=ready.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_waiting_requests=config.max_waiting_requests,
            vocab_size=settings.shape.vocab_size,
            has_chat_template=self.tokenizer.chat_template.exists,
            sampling_defaults=settings.sampling_defaults,
        )
        eos = {*settings.eos_token_ids, self.tokenizer.eos_token_id}
        in_vocabulary = [t for t in eos if t is not None and t < settings.shape.vocab_size]
        self._rules = RequestRules(config, self.info, sorted(in_vocabulary))

    async def check(self, job: Job) -> TokenPrompt:
        prompt = await self.tokenizer.encode(job.prompt)
        self._rules.check(prompt.token_ids, job.params)
        return prompt

    async def submit(self, job: Job, stream: ResultStream) -> None:
        prompt = await self.check(job)
        if self.failure:
            raise EngineDeadError(*self.failure.args)
        refuse_duplicate_id(job, self._requests)
        if (
            job.priority
            and self.config.scheduling_policy == "fcfs"
            and not self._warned_of_priority
        ):
            self._warned_of_priority = True
            logger.warning('Priorities are ignored, because scheduling_policy is "fcfs".')

        request = LiveRequest(job, prompt, stream, self.tokenizer, self.observer)
        self._requests[job.request_id] = request
        self._idle.clear()
        max_tokens = job.params.max_tokens
        if max_tokens is None:
            max_tokens = self.info.max_model_len
        for index, sampling in enumerate(self._rules.resolve(job.params)):
            core_id = next(self._core_ids)
            request.unfinished[core_id] = Choice(request, index)
            self._by_core_id[core_id] = request
            self._core.send(
                AddRequest(
                    core_id, prompt.token_ids, max_tokens, sampling, job.priority, job.queue_timeout
                )
            )

    def abort(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._withdraw(request)
            request.abort()

    def set_priority(self, request_id: str, priority: int) -> None:
        if request := self._requests.get(request_id):
            request.job.priority = priority
            self._core.send(SetPriority(list(request.unfinished), priority))

    async def measure_load(self) -> Load:
        return await self._core.measure_load()

    async def drain(self) -> None:
        """Refuse new requests, and wait for the live ones."""
        self.failure = self.failure or EngineDeadError("The engine is shutting down.")
        if self._requests:
            await self._idle.wait()

    async def close(self) -> None:
        self._core.stop()
        self._fail_all(self.failure or EngineDeadError("The engine is closed. Start a new one."))

    def _on_outputs(self, message: Outputs) -> None:
        for output in message.outputs:
            request = self._by_core_id.get(output.id)
            if request is None:
                continue  # it was on its way when the request was aborted
            if output.ending and output.ending in _FAILURES:
                self._withdraw(request)
                request.fail(_FAILURES[output.ending], output.ending)
                continue
            request.on_output(output)
            if output.id not in request.unfinished:
                del self._by_core_id[output.id]
                if not output.ending:  # a stop string, which the core knows nothing of
                    self._core.send(Abort([output.id]))
                if not request.unfinished:
                    self._forget(request)

    def _forget(self, request: LiveRequest) -> None:
        del self._requests[request.job.request_id]
        if not self._requests:
            self._idle.set()

    def _withdraw(self, request: LiveRequest) -> None:
        self._forget(request)
        for core_id in request.unfinished:
            del self._by_core_id[core_id]
        self._core.send(Abort(list(request.unfinished)))

    def _on_crash(self, cause: CamshaftError) -> None:
        self.crashed = True
        self._fail_all(EngineDeadError(str(cause)))

    def _fail_all(self, failure: EngineDeadError) -> None:
        self.failure = failure
        for request in self._requests.values():
            request.fail(self.failure, "engine_dead")
        self._requests.clear()
        self._by_core_id.clear()
        self.dead.set()
        self._idle.set()
