"""The settings of a server that has several models, or that loads its models on demand."""

from msgspec import Struct

from camshaft.config import EngineConfig

DEFAULT_KEEP_ALIVE = 300.0  # seconds, for models that are loaded on demand


class NamedModel(Struct):
    config: EngineConfig
    names: list[str]
    shared: list[str] = []  # settings that were given for all models, and apply only where they fit
    keep_alive: float | None = None  # negative: for ever


class Hosting(Struct):
    models: list[NamedModel]  # with none, the server has whatever is in the catalog
    shared: list[str] = []
    max_memory_bytes: int | None = None
    max_loaded_models: int | None = None
    keep_alive: float | None = None
    allow_pull: bool = False
