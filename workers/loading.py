"""Loads a model onto its back end."""

from camshaft.config import EngineConfig
from camshaft.protocol.messages import ModelSource, Start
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
    config = start.config
    shapes = [each.shape for each in (start.model, start.draft_model) if each]
    groups = choose_groups(shapes, config.block_size)
    backend = _import_backend(config.backend)(config, source.shape, communicator, groups)
    backend.model = build_model(Loader(_open_checkpoint(config, source), backend))
    return backend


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
