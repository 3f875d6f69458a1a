"""Loads a model onto its back end."""

from camshaft.config import EngineConfig
from camshaft.protocol.messages import ModelSource
from camshaft.workers.backends import create_backend
from camshaft.workers.backends.interface import Backend
from camshaft.workers.models.decoder import Decoder
from camshaft.workers.ranks.group import Group
from camshaft.workers.weights.checkpoint import Checkpoint, DummyCheckpoint


def load_backend(config: EngineConfig, source: ModelSource, group: Group) -> Backend:
    backend = create_backend(config, source.shape, group)
    kind = DummyCheckpoint if config.load_format == "dummy" else Checkpoint
    backend.model = Decoder(source.shape, kind(source.weight_files, config.dtype), backend)
    return backend
