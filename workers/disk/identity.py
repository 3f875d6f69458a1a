"""Names all that decides the bits of a rank's KV, besides the tokens and the cache salt."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from camshaft import __version__, protocol, workers
from camshaft.config import effect_of
from camshaft.protocol.messages import Start
from camshaft.workers.backends.interface import Backend

Stamp = tuple[int, int, int, int]


def stamp_weights(start: Start) -> list[Stamp]:
    """Identify the weight files without reading them. Call it before they are loaded.

    No program can set a file's ctime, so an edit in place is noticed even if it keeps the mtime.
    """
    sources = start.sources
    names = [name for each in sources for name in (*each.weight_files, *each.module_files.values())]
    try:
        statuses = [Path(name).stat() for name in names]
    except OSError:  # loading will say what is wrong
        return []
    return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]


def identify(start: Start, weights: list[Stamp], backends: Sequence[Backend]) -> str:
    config = start.config
    settings = {
        field.name: getattr(config, field.name)
        for field in msgspec.structs.fields(config)
        # A restart fills in max_model_len, which only refuses requests.
        if effect_of(field) == "answers" and field.name != "max_model_len"
    }
    models = [
        (each.shape, each.shard, each.cache_groups, each.layout.state_size, each.describe_device())
        for each in backends
    ]
    tensors = [(each.gguf_tensors, each.shape) for each in start.sources]
    facts = __version__, weights, tensors, settings, config.block_size, models
    digest = hashlib.sha256(msgspec.json.encode(facts))
    for package in (protocol, workers):  # a checkout changes without a new version
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
