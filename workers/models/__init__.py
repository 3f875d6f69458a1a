"""Model families, each written once against `backends.interface.Ops`."""

from camshaft.model_config import ModelConfig
from camshaft.workers.backends.interface import Model, Ops
from camshaft.workers.checkpoint import Checkpoint
from camshaft.workers.models.llama import Llama

_FAMILIES = {"llama": Llama}


def load_model(config: ModelConfig, checkpoint: Checkpoint, ops: Ops) -> Model:
    return _FAMILIES[config.model_type](config, checkpoint, ops)
