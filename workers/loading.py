"""Loads a model onto its back end."""

from camshaft.config import EngineConfig
from camshaft.protocol.messages import ModelSource, Start
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.interface import Backend, Model
from camshaft.workers.cache_layout import choose_groups
from camshaft.workers.models.loader import Loader
from camshaft.workers.models.pooling import PooledModel
from camshaft.workers.models.transformer import Transformer
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.weights.checkpoint import Checkpoint, DummyCheckpoint
from camshaft.workers.weights.gguf_files import GgufCheckpoint
from camshaft.workers.weights.safetensors_files import SafetensorsCheckpoint


def load_backend(start: Start, source: ModelSource, communicator: Communicator) -> Backend:
    """Create a back end and load `source` onto it: `start`'s model, or its draft model."""
    shapes = [each.shape for each in (start.model, start.draft_model) if each]
    backend, load = open_model(start.config, source, shapes, communicator)
    backend.model = build_model(load)
    return backend


def open_model(
    config: EngineConfig,
    source: ModelSource,
    sharing: list[ModelConfig],
    communicator: Communicator,
) -> tuple[Backend, Loader]:
    """Create an empty back end, and a loader for it. The models in `sharing` share block ids."""
    groups = choose_groups(sharing, config.block_size)
    backend = _import_backend(config.backend)(config, source.shape, communicator, groups)
    return backend, Loader(_open_checkpoint(config, source), backend)


def build_model(load: Loader) -> Model:
    body = Transformer(load)
    return PooledModel(body, load.shape.pooler, load) if load.shape.pooler else body


def _import_backend(name: str | None) -> type[Backend]:
    if name == "reference":
        from camshaft.workers.backends.reference import ReferenceBackend

        return ReferenceBackend
    if name == "cuda":
        from camshaft.workers.backends.cuda.backend import CudaBackend

        return CudaBackend
    from camshaft.workers.backends.cpu.backend import CpuBackend

    return CpuBackend


def _open_checkpoint(config: EngineConfig, source: ModelSource) -> Checkpoint:
    if config.load_format == "dummy":
        return DummyCheckpoint(config.dtype)
    if source.gguf_tensors is None:
        return SafetensorsCheckpoint(
            source.weight_files, config.dtype, source.module_files, source.shape.quantized
        )
    return GgufCheckpoint(source.weight_files, source.gguf_tensors, config.dtype)
