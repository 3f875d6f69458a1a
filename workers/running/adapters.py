"""Loads LoRA adapters beside the steps, and says which one each request of a batch has."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.errors import ModelError
from camshaft.protocol.messages import Adapter
from camshaft.protocol.steps import AdapterLoaded, DropAdapter, LoadAdapter, Step
from camshaft.protocol.tensor_names import plain_name
from camshaft.workers.backends.interface import Adaptable, Backend
from camshaft.workers.backends.low_rank import Factors
from camshaft.workers.weights.matrices import stack
from camshaft.workers.weights.safetensors_files import SafetensorsCheckpoint

logger = logging.getLogger(__name__)


class Adapters:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread = ThreadPoolExecutor(1)
        self._loaded: dict[bytes, Future[Any]] = {}  # by digest
        self._by_slot: dict[int, bytes] = {}

    def obey(
        self, order: LoadAdapter | DropAdapter, answer: Callable[[AdapterLoaded], None]
    ) -> None:
        if isinstance(order, DropAdapter):
            self._loaded.pop(order.digest).cancel()
            return
        adapter = order.adapter

        def report(loading: Future[Any]) -> None:
            if loading.cancelled():
                return
            if error := loading.exception():
                logger.error("The adapter %s can't be loaded: %r", adapter.source, error)
            answer(AdapterLoaded(adapter.digest, has_failed=bool(error)))

        self._loaded[adapter.digest] = self._thread.submit(self._load, adapter)
        self._loaded[adapter.digest].add_done_callback(report)

    def for_step(self, step: Step) -> list[Any] | None:
        """Return `Batch.adapters`. The core has waited only for rank 0, so others may wait here."""
        self._by_slot |= {each.slot: each.adapter for each in step.admissions}
        if not self._loaded or not any(digests := [self._by_slot[slot] for slot in step.slots]):
            return None
        return [self._loaded[digest].result() if digest else None for digest in digests]

    def _load(self, adapter: Adapter) -> Any:
        file = SafetensorsCheckpoint([_find_file(adapter)])
        factors = (_read_factors(file, adapter, each) for each in self._backend.adaptables)
        return self._backend.load_adapter(factors)


def _find_file(adapter: Adapter) -> str:
    for path in map(Path, adapter.paths):
        try:
            if path.is_file() and path.stat().st_size == adapter.file_bytes:
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").digest() == adapter.file_digest:
                        return str(path)
        except OSError:
            continue
    raise ModelError(f"{adapter.paths[-1]} is missing on this machine, or has changed.")


def _read_factors(
    file: SafetensorsCheckpoint, adapter: Adapter, target: Adaptable
) -> list[Factors]:
    """Read this rank's slices, in the order of the matrix's own rows and columns."""
    parts = []
    for name, outputs, rows in target.parts:
        rank, *_ = file.shape_of(f"{name}.lora_A.weight") or (0,)
        a = np.empty((0, target.all_inputs), np.float32)
        b = np.empty((outputs, 0), np.float32)
        if rank:
            a = stack([file.read(f"{name}.lora_A.weight", rank, target.all_inputs)])
            b = stack([file.read(f"{name}.lora_B.weight", outputs, rank)])
        scale = adapter.other_scales.get(plain_name(name), adapter.scale)
        own = a[:, _as_index(target.inputs)], b[_as_index(rows)]
        parts.append(
            Factors(own[0].astype(np.float32), own[1].astype(np.float32) * np.float32(scale))
        )
    return parts if any(len(part.a) for part in parts) else []


def _as_index(indexes: Any) -> Any:
    return slice(indexes.start, indexes.stop) if isinstance(indexes, range) else indexes
