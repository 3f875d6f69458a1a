"""Compares the kernels with the reference, and a graph with an eager step, on this very GPU.

It runs the loaded model, so each kernel is compiled just as it will serve: for these sizes, types
and dtype. Every kernel gets random inputs, and the reference runs beside it on caches of its own.
So no error builds up over the layers, and a wrong write to a cache shows in the next step.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from camshaft.errors import ConfigError, KernelFaultError
from camshaft.protocol.messages import Sampling
from camshaft.protocol.self_checks import Findings, load_findings, save_findings
from camshaft.protocol.steps import Admission
from camshaft.workers.backends.batch import Batch
from camshaft.workers.backends.batch_builder import BatchBuilder
from camshaft.workers.backends.cuda.adapters import DeviceAdapter
from camshaft.workers.backends.cuda.ops import KERNELS, Operation
from camshaft.workers.backends.cuda.plain import PlainOps
from camshaft.workers.backends.cuda.rehearsal import conversation
from camshaft.workers.backends.cuda.steps import SAMPLER, CudaSteps
from camshaft.workers.backends.cuda.transfers import record_event
from camshaft.workers.backends.low_rank import Factors

logger = logging.getLogger(__name__)

GRAPHS = "CUDA graphs"
TIMEOUT_SECONDS = 60.0  # for the device, once a kernel has been compiled and launched
# The largest error in a row, as a share of its largest value. Rounding stays ten times lower.
_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 0.002}
_ADAPTED_MATRICES = 4
_SAMPLINGS = [
    Sampling(temperature=0.7, top_k=20, top_p=0.8),
    Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.2),
    Sampling(temperature=1.3, min_p=0.05),
    Sampling(),
]


def check_or_recall(backend: CudaSteps, record: Path | None) -> None:
    """Fill `backend.failures`, from the record of an earlier check or else by checking."""
    ranks = backend.communicator
    findings = load_findings(record)
    backend.failures = findings.failures
    if ranks.maximum(not findings.is_complete):  # ranks must run the model together
        logger.warning("Checking the kernels on this GPU. The next start will skip this.")
        _Check(backend, findings, record).run()
    for name, reason in findings.failures.items():
        remedy = "Eager steps" if name == GRAPHS else "Plain torch, which is much slower,"
        logger.error("The GPU's self-check failed for %s: %s. %s will do.", name, reason, remedy)
    _agree_on_failures(backend)
    if backend.config.batch_invariant and (failed := backend.failures.keys() & set(KERNELS)):
        raise ConfigError(
            f"batch_invariant needs the kernels for {', '.join(sorted(failed))}, which failed on "
            'this GPU. Leave it out, or use device="cpu". `camshaft check` writes a bug report.'
        )


def can_use_graphs(backend: CudaSteps) -> bool:
    """Plain torch reads the step on the host, which a graph can't do."""
    return not backend.config.enforce_eager and backend.failures.keys() <= {SAMPLER}


def describe_error(error: BaseException) -> str:
    """Triton wraps a compiler's error in one that begins with the kernel's source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')[:300]}"


def _agree_on_failures(backend: CudaSteps) -> None:
    """Ranks must take the same path through a step, so one's failure counts for all."""
    for name in (*KERNELS, SAMPLER, GRAPHS):
        if backend.communicator.maximum(name in backend.failures):
            backend.failures.setdefault(name, "it failed on another rank")


class _Mismatch(Exception):
    pass


class _Check:
    def __init__(self, backend: CudaSteps, findings: Findings, record: Path | None) -> None:
        self._backend = backend
        self._findings = findings
        self._record = record
        self._random = np.random.default_rng(0)

    def run(self) -> None:
        backend = self._backend
        steps = conversation(backend)
        self._check_kernels(steps)
        _agree_on_failures(backend)
        if can_use_graphs(backend):
            with self._trying(GRAPHS):
                self._check_graphs(steps[1:])
        if not backend.shape.pooler and SAMPLER not in backend.failures:
            with self._trying(SAMPLER):
                for seed, sampling in enumerate(_SAMPLINGS * 8):
                    self._check_sampler(replace(sampling, seed=seed << 29))
        self._findings.is_complete = True
        save_findings(self._record, self._findings)

    def _check_kernels(self, steps: list[Batch]) -> None:
        backend = self._backend
        backend.plain.cache = backend.cache.clone()
        backend.plain.states = backend.states.clone()
        backend.compare = self._compare
        with_adapter = dataclasses.replace(steps[-1], adapters=[None, self._make_adapter()])
        for batch in [*steps, with_adapter]:
            hidden = backend.run_model(batch)
            if hidden is not None and not backend.shape.pooler:
                backend.logits(hidden)
        backend.compare = None

    def _make_adapter(self) -> DeviceAdapter:
        """A random one for the first layer, which is enough to launch its kernels."""

        def random(*size: int) -> NDArray[np.float32]:
            return self._random.normal(0, size[1] ** -0.5, size).astype(np.float32)

        return self._backend.load_adapter(
            [Factors(random(5, len(each.inputs)), random(len(rows), 5)) for *_, rows in each.parts]
            if index < _ADAPTED_MATRICES
            else []
            for index, each in enumerate(self._backend.adaptables)
        )

    def _compare(self, kernel: Operation, plain: Operation, arguments: tuple[Any, ...]) -> Tensor:
        reference = self._backend.plain
        first, *others = arguments
        if plain is PlainOps.add_experts:  # a large residual would hide the experts' errors
            others[0] = torch.randn_like(others[0])
            first = reference.run(PlainOps.mix_experts, *others[:3]).roll(1, 1)
        elif first.is_floating_point():
            first = torch.randn_like(first)
        expected = reference.run(plain, first, *others)
        with self._trying(plain.__name__):
            self._require_close(kernel(first, *others), expected)
        return expected

    def _check_graphs(self, steps: list[Batch]) -> None:
        backend = self._backend
        backend.capture({len(batch.slots) + 1 for batch in steps})  # with a row of padding
        for batch in steps:
            replayed = backend.run_model(batch)
            assert replayed is not None
            eager = backend.forward(backend.upload_inputs(batch, len(batch.slots) + 1))
            self._require_close(replayed, eager[: len(replayed)])

    def _check_sampler(self, sampling: Sampling) -> None:
        backend = self._backend
        vocabulary = backend.shape.vocab_size
        logits = torch.from_numpy(self._random.normal(0, 2, (1, vocabulary))).float()
        history = logits[0].argsort(descending=True)[:4].tolist()  # so that penalties matter
        logits = logits.to(backend.device)
        backend.tables.host.admit(Admission(0, history, 1, 0, 1, sampling))
        backend.tables.update()
        builder = BatchBuilder()
        builder.add(0, len(history) - 1, len(history), [len(history)])
        batch = builder.build()
        expected = backend.plain.sample(batch, lambda _: logits).result
        launched = backend.sample(batch, lambda _: logits.clone())
        self._wait()
        ours = launched.wait()
        if not ours or not expected or ours.tokens[0] != expected.tokens[0]:
            raise _Mismatch("it chose another token than the reference")

    def _require_close(self, ours: Tensor, expected: Tensor) -> None:
        errors = (ours.float() - expected).abs().amax(1) / expected.float().abs().amax(1).add(1e-20)
        worst = errors.max()
        self._wait()
        if not (error := float(worst)) <= _TOLERANCES[self._backend.dtype]:
            raise _Mismatch(f"its result is off by {error:.1%}")

    def _wait(self) -> None:
        """Wait for the device. Synchronizing could hang for ever."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        event = record_event(self._backend.device)
        while not event.query():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it didn't finish in {TIMEOUT_SECONDS:g} s")
            time.sleep(0)

    @contextlib.contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        findings = self._findings
        try:
            yield
        except torch.OutOfMemoryError:
            raise  # it may pass another time
        except Exception as error:
            reason = str(error) if isinstance(error, _Mismatch) else describe_error(error)
            findings.failures[name] = reason
            findings.passed.discard(name)
            if isinstance(error, TimeoutError) or not self._is_device_usable():
                # Only a new process gets the device back, and it must know what to avoid.
                fault = f"The GPU's self-check failed for {name}, and lost the GPU: {reason}."
                is_saved = save_findings(self._record, findings)
                raise (KernelFaultError if is_saved else ConfigError)(fault) from None
        else:
            findings.passed.add(name)

    def _is_device_usable(self) -> bool:
        """After an illegal access, every call fails."""
        try:
            self._wait()
        except (RuntimeError, TimeoutError):
            return False
        return True
