"""A daemon's state and load, as `camshaft status`, `ps` and `top` show them."""

from msgspec import Struct


class Latency(Struct):
    p50_seconds: float
    p99_seconds: float


class PriorityStatus(Struct):
    priority: str  # a number, or "other"
    running: int
    waiting: int
    prompt_tokens: int
    generated_tokens: int
    preemptions: int
    first_token: Latency | None
    inter_token: Latency | None
    model: str = ""


class ModelStatus(Struct):
    name: str
    state: str  # "unloaded", "loading", "ready", "stalled", "restarting", "dead" or "failed"
    task: str | None = None
    problem: str | None = None
    max_model_len: int | None = None
    memory_bytes: int | None = None  # what its processes have resident on the host
    allowed_bytes: int | None = None  # its part of the budget, which its cache may not have filled
    unloads_in_seconds: float | None = None  # if it gets no more requests
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    restarts: int = 0
    loads: int = 0
    adapters: list[str] = []


class ReplicaStatus(Struct):
    number: int
    state: str  # as a model's, or "unreachable"
    node: str | None  # its machine's address
    pid: int | None  # its engine core's, on that machine
    running: int
    waiting: int
    kv_cache_usage: float
    requests: int
    computed_prompt_tokens: int
    restarts: int

    @property
    def up(self) -> bool:
        return self.state == "ready"


class TenantStatus(Struct):
    tenant: str
    prompt_tokens: int = 0
    generated_tokens: int = 0


class BatchStatus(Struct):
    """The progress of one stored batch."""

    id: str
    status: str
    created_at: int
    total: int
    completed: int
    failed: int
    seconds_left: float | None
    note: str | None  # why it waits, or why it failed
    cut_short: int = 0  # of the completed lines, those whose answer ran into a limit on tokens
    first_error: str | None = None


class Status(Struct):
    """`camshaft status --json` prints this, so its fields are public."""

    name: str
    state: str
    pid: int | None = None
    version: str | None = None
    model: str | None = None
    url: str | None = None
    uptime_seconds: float = 0.0
    restarts: int = 0
    max_model_len: int | None = None
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0
    prefix_cache_hit_rate: float | None = None
    draft_acceptance_rate: float | None = None
    priorities: list[PriorityStatus] = []
    tenants: list[TenantStatus] = []
    batches: list[BatchStatus] = []  # the unfinished ones
    models: list[ModelStatus] = []  # of those loaded on demand, only the ones that have been used
    memory_budget_bytes: int | None = None
    replicas: list[ReplicaStatus] = []
