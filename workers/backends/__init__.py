"""Back ends: implementations of `interface.Backend`, each imported only when chosen."""

from camshaft.config import EngineConfig
from camshaft.model_config import ModelConfig
from camshaft.workers.backends.interface import Backend


def create_backend(config: EngineConfig, model: ModelConfig) -> Backend:
    if config.backend == "reference":
        from camshaft.workers.backends.reference import ReferenceBackend

        return ReferenceBackend(config, model)
    from camshaft.workers.backends.cpu.backend import CpuBackend

    return CpuBackend(config, model)
