"""How tensor parallelism divides a model's dimensions, and the CPU's cores, among ranks."""

from typing import NamedTuple

from camshaft.config import EngineConfig
from camshaft.system.machine import usable_cores


class Shard(NamedTuple):
    rank: int
    ranks: int

    def part(self, total: int) -> range:
        """This rank's slice of a dimension. Slices differ in size by at most one."""
        return range(total * self.rank // self.ranks, total * (self.rank + 1) // self.ranks)


WHOLE_MODEL = Shard(0, 1)


def threads_for(config: EngineConfig, replicas: int = 1) -> int:
    """The number of threads that each CPU rank runs, with so many engines on this machine."""
    return config.num_threads or max(usable_cores() // (config.tensor_parallel_size * replicas), 1)
