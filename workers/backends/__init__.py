"""Back ends: implementations of `interface.Backend`, each imported only when chosen."""

from camshaft.config import EngineConfig
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.model_config import ModelConfig
from camshaft.workers.backends.interface import Backend
from camshaft.workers.ranks.communicator import Communicator


def create_backend(
    config: EngineConfig, shape: ModelConfig, communicator: Communicator, cache_groups: CacheGroups
) -> Backend:
    if config.backend == "reference":
        from camshaft.workers.backends.reference import ReferenceBackend

        return ReferenceBackend(config, shape, communicator, cache_groups)
    if config.backend == "cuda":
        from camshaft.workers.backends.cuda.backend import CudaBackend

        return CudaBackend(config, shape, communicator, cache_groups)
    from camshaft.workers.backends.cpu.backend import CpuBackend

    return CpuBackend(config, shape, communicator, cache_groups)
