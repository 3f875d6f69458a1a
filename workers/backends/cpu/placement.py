"""Places a worker's threads and memory on a machine with several NUMA nodes.

Linux would put each page on the node that first writes it. So the weights would all be on the node
that loaded them, and every core would read through that one's memory channels.
"""

import logging
import os

from camshaft.protocol.sharding import Shard
from camshaft.system.machine import numa_nodes
from camshaft.system.syscalls import interleave_memory

logger = logging.getLogger(__name__)


def place_worker(shard: Shard) -> None:
    """Call this before the weights are loaded, and before any thread that computes is started.

    If the ranks can share the nodes out evenly, each keeps to its own. A rank that spans several
    nodes spreads its pages over them.
    """
    nodes = numa_nodes()
    if len(nodes) < 2:
        return
    own = sorted(nodes)
    if shard.ranks % len(own) == 0:
        own = [own[shard.rank * len(own) // shard.ranks]]
    elif len(own) % shard.ranks == 0:
        own = [own[index] for index in shard.part(len(own))]
    os.sched_setaffinity(0, {cpu for node in own for cpu in nodes[node]})
    if len(own) > 1:
        try:
            interleave_memory(own)
        except OSError as error:  # a container may forbid it
            logger.warning("The weights can't be spread over the NUMA nodes: %s.", error.strerror)
