"""How a daemon serves, as opposed to how its engine runs."""

import hashlib

from msgspec import Struct, json
from msgspec.structs import fields

from camshaft.config import EngineConfig, effect_of
from camshaft.frontend.apis.keys import Allowance
from camshaft.frontend.service.hosting import Hosting

DEFAULT_MAX_FILE_GIB = 1
DEFAULT_MAX_STATE_GIB = 32


class DaemonSettings(Struct, kw_only=True):
    engine: EngineConfig
    hosting: Hosting | None = None  # None for one plain MODEL
    data_parallel_size: int = 1
    name: str
    http: bool
    host: str
    port: int
    served_model_names: list[str]
    api_keys: dict[str, Allowance]  # all of them, from the two sources below
    plain_api_keys: list[str]
    api_key_file: str | None
    allowed_origins: list[str]
    service_tiers: dict[str, int]
    max_body_bytes: int
    state_dir: str | None
    max_file_bytes: int
    max_state_bytes: int
    shutdown_timeout: float
    log_requests: bool
    uvicorn_log_level: str
    allow_runtime_lora_updating: bool = False
    empty_key_variable: str | None = None  # an environment variable that should have held a key
    words: list[str] = []  # what follows `camshaft serve` for these settings
    is_detached: bool = False

    @property
    def address(self) -> tuple[str, int] | None:
        return (self.host, self.port) if self.http else None

    def digest_answers(self) -> str:
        """Digest the models' names, and every setting of theirs that changes more than timing."""
        counted = [each.name for each in fields(EngineConfig) if effect_of(each) != "timing"]
        models = [(self.served_model_names, self.engine)]
        models += (
            [(each.names, each.config) for each in self.hosting.models] if self.hosting else []
        )
        values = [(names, [getattr(config, name) for name in counted]) for names, config in models]
        return hashlib.sha256(json.encode(values)).hexdigest()
