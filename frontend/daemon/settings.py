"""How a daemon serves, as opposed to how its engine runs."""

from msgspec import Struct

from camshaft.config import EngineConfig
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
