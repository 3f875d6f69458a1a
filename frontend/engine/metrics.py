"""Prometheus series: vLLM's for the whole engine, and our own by priority and by tenant."""

import time
from collections import Counter as Tally
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from camshaft.frontend.engine.live_requests import Observer, name_in_log, request_logger
from camshaft.frontend.service.interface import Job
from camshaft.frontend.service.status import (
    BatchStatus,
    Latency,
    PriorityStatus,
    ReplicaStatus,
    Status,
    TenantStatus,
)
from camshaft.protocol.messages import Load, RequestStats

MAX_PRIORITY_LABELS = 16
MAX_TENANT_LABELS = 64
_FINISH_REASONS = "stop", "length", "abort"
_RECENT_SECONDS = 60
_RECENT_SAMPLES = 1024
_BUCKETS = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2, 3, 5, 7.5)]

# Each is exported as vllm:NAME, and as camshaft:NAME with a priority label.
_BY_PRIORITY: dict[str, tuple[type[Counter | Gauge | Histogram], str]] = {
    "num_requests_running": (Gauge, "Sequences that hold a slot."),
    "num_requests_waiting": (Gauge, "Sequences in the queue."),
    "prompt_tokens": (Counter, "Prompt tokens of admitted requests."),
    "generation_tokens": (Counter, "Tokens generated."),
    "num_preemptions": (Counter, "Times that a sequence lost its place."),
    "request_queue_time_seconds": (Histogram, "From arrival to the first admission."),
    "time_to_first_token_seconds": (Histogram, "From arrival to the first token."),
    "inter_token_latency_seconds": (Histogram, "Between one output of a sequence and the next."),
    "e2e_request_latency_seconds": (Histogram, "From arrival to the finish."),
}
_TOTALS: dict[str, tuple[type[Counter | Gauge | Histogram], str]] = {
    "kv_cache_usage_perc": (Gauge, "The share of KV blocks in use, from 0 to 1."),
    "prefix_cache_queries": (Counter, "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": (Counter, "Prompt tokens found in the prefix cache."),
    "spec_decode_num_draft_tokens": (Counter, "Draft tokens verified."),
    "spec_decode_num_accepted_tokens": (Counter, "Draft tokens accepted."),
}

# Each is exported as camshaft:replica_NAME, from the field of `ReplicaStatus` with that name.
_BY_REPLICA: dict[str, tuple[type[CounterMetricFamily | GaugeMetricFamily], str]] = {
    "up": (GaugeMetricFamily, "1 while the replica takes requests."),
    "running": (GaugeMetricFamily, "Sequences that hold a slot."),
    "waiting": (GaugeMetricFamily, "Sequences in the replica's own queue."),
    "kv_cache_usage": (GaugeMetricFamily, "The share of KV blocks in use, from 0 to 1."),
    "requests": (CounterMetricFamily, "Requests sent to it, including those moved from another."),
    "computed_prompt_tokens": (CounterMetricFamily, "Prompt tokens that it didn't have cached."),
    "restarts": (CounterMetricFamily, "Times that it was restarted after a fault."),
}


class Metrics(Observer):
    def __init__(self, model_name: str, bulk_priority: int) -> None:
        self._bulk_priority = bulk_priority
        self._labels_used = Tally[bool]()  # by whether the priority is bulk
        self.model_name = model_name
        self.registry = CollectorRegistry()
        self._series = {
            name: self._family(f"vllm:{name}", *how).labels(model_name)
            for name, how in (_BY_PRIORITY | _TOTALS).items()
        }
        self._families = {
            name: self._family(f"camshaft:{name}", *how, "priority")
            for name, how in _BY_PRIORITY.items()
        }
        self._successes = self._family(
            "vllm:request_success", Counter, "Sequences finished.", "finished_reason"
        )
        self._outcomes = self._family(
            "camshaft:request_outcomes", Counter, "Sequences ended.", "priority", "outcome"
        )
        up = self._family("camshaft:engine_up", Gauge, "1 while /health is 200.")
        restarts = self._family(
            "camshaft:engine_restarts", Counter, "Times that the engine was replaced."
        )
        loaded = self._family("camshaft:model_loaded", Gauge, "1 while the model is loaded.")
        loads = self._family("camshaft:model_loads", Counter, "Times that it has been loaded.")
        self._loaded = loaded.labels(model_name)
        self._loads = loads.labels(model_name)
        self._up = up.labels(model_name)
        self._restarts = restarts.labels(model_name)
        for reason in _FINISH_REASONS:
            self._successes.labels(model_name, reason)
        self.tenants = _TenantCollector(model_name)
        self.registry.register(self.tenants)
        self.replicas = _ReplicaCollector(model_name)
        self.registry.register(self.replicas)
        self._levels: dict[str, _Level] = {}
        self.totals = Tally[str]()
        self._level(0)

    def on_admitted(self, job: Job, prompt_tokens: int, stats: RequestStats) -> None:
        level = self._level(job.priority)
        self._count("prompt_tokens", prompt_tokens, level)
        self._count("prefix_cache_queries", prompt_tokens)
        self._count("prefix_cache_hits", stats.cached_tokens)
        self._time("request_queue_time_seconds", stats.queue_seconds, level)
        self.tenants.find(job.tenant.name).prompt_tokens += prompt_tokens

    def on_preempted(self, job: Job, times: int) -> None:
        self._count("num_preemptions", times, self._level(job.priority))

    def on_tokens(self, job: Job, count: int, seconds: float, are_first: bool) -> None:
        level = self._level(job.priority)
        latency = "time_to_first_token_seconds" if are_first else "inter_token_latency_seconds"
        self._count("generation_tokens", count, level)
        self._time(latency, seconds, level)
        self.tenants.find(job.tenant.name).generated_tokens += count

    def on_drafts(self, verified: int, accepted: int) -> None:
        self._count("spec_decode_num_draft_tokens", verified)
        self._count("spec_decode_num_accepted_tokens", accepted)

    def on_ended(self, job: Job, outcome: str, seconds: float) -> None:
        level = self._level(job.priority)
        self._outcomes.labels(self.model_name, level.label, outcome).inc()
        if outcome in _FINISH_REASONS:
            self._successes.labels(self.model_name, outcome).inc()
            self._time("e2e_request_latency_seconds", seconds, level)

    def update(self, load: Load, is_up: bool, is_loaded: bool, restarts: int, loads: int) -> None:
        """Set the series that no event changes. Call it before `export_all`."""
        self._up.set(is_up)
        self._loaded.set(is_loaded)
        self._restarts.inc(restarts - self.totals["restarts"])
        self._loads.inc(loads - self.totals["loads"])
        self.totals["restarts"] = restarts
        self.totals["loads"] = loads
        self._series["kv_cache_usage_perc"].set(load.kv_cache_usage)
        for state, by_priority in (("running", load.running), ("waiting", load.waiting)):
            name = f"num_requests_{state}"
            counts = self._by_label(by_priority)
            self._series[name].set(counts.total())
            for label, level in self._levels.items():
                level.series[name].set(counts[label])

    def describe_priorities(self, load: Load) -> list[PriorityStatus]:
        running = self._by_label(load.running)
        waiting = self._by_label(load.waiting)
        return [
            PriorityStatus(
                priority=level.label,
                running=running[level.label],
                waiting=waiting[level.label],
                prompt_tokens=level.totals["prompt_tokens"],
                generated_tokens=level.totals["generation_tokens"],
                preemptions=level.totals["num_preemptions"],
                first_token=level.recent_latency("time_to_first_token_seconds"),
                inter_token=level.recent_latency("inter_token_latency_seconds"),
                model=self.model_name,
            )
            for level in sorted(self._levels.values(), key=_Level.order)
        ]

    def _family(self, name: str, kind: Any, text: str, *labels: str) -> Any:
        options = {"buckets": _BUCKETS} if kind is Histogram else {}
        return kind(name, text, ["model_name", *labels], registry=self.registry, **options)

    def _level(self, priority: int) -> "_Level":
        """Find a priority's series. The first few seen get a label each, and the rest share one.

        Bulk priorities are counted apart, so that bulk work can't take the labels of urgent work.
        """
        label = str(priority)
        is_bulk = priority >= self._bulk_priority
        if label not in self._levels:
            if self._labels_used[is_bulk] < MAX_PRIORITY_LABELS:
                self._labels_used[is_bulk] += 1
            else:
                label = "other"
        if label not in self._levels:
            series = {
                n: family.labels(self.model_name, label) for n, family in self._families.items()
            }
            self._levels[label] = _Level(label, series)
        return self._levels[label]

    def _by_label(self, by_priority: dict[int, int]) -> Tally[str]:
        counts = Tally[str]()
        for priority, count in by_priority.items():
            counts[self._level(priority).label] += count
        return counts

    def _count(self, name: str, amount: int, level: "_Level | None" = None) -> None:
        self._series[name].inc(amount)
        self.totals[name] += amount
        if level:
            level.series[name].inc(amount)
            level.totals[name] += amount

    def _time(self, name: str, seconds: float, level: "_Level") -> None:
        self._series[name].observe(seconds)
        level.series[name].observe(seconds)
        level.recent[name].append((time.monotonic(), seconds))


class Refusals:
    """Logs and counts the requests that never reached a model, or that it turned away."""

    def __init__(self) -> None:
        self._counts = Tally[tuple[str, int]]()

    def note(self, status: int, error: BaseException, model: str, **names: str | None) -> None:
        """The error's message may quote a prompt, so the log gets only the field that it blames."""
        self._counts[model, status] += 1
        named = name_in_log(param=getattr(error, "param", None), model=model, **names)
        request_logger.info("refused status=%d %s", status, named)

    def collect(self) -> Iterator[Metric]:
        text = "Requests answered with an error, by HTTP status."
        labels = ["model_name", "status"]
        family = CounterMetricFamily("camshaft:requests_refused", text, labels=labels)
        for (model, status), count in self._counts.items():
            family.add_metric([model, str(status)], count)
        yield family


def _collect_batches(batches: Sequence[BatchStatus]) -> Iterator[Metric]:
    text = "Lines of each unfinished batch."
    lines = GaugeMetricFamily("camshaft:batch_lines", text, labels=["batch", "kind"])
    text = "The time that a running batch is expected to need."
    left = GaugeMetricFamily("camshaft:batch_seconds_left", text, labels=["batch"])
    for batch in batches:
        for kind in ("total", "completed", "failed", "cut_short"):
            lines.add_metric([batch.id, kind], getattr(batch, kind))
        if batch.seconds_left is not None:
            left.add_metric([batch.id], batch.seconds_left)
    yield from (lines, left)


def export_all(models: list[Metrics], refusals: Refusals, batches: Sequence[BatchStatus]) -> bytes:
    """Write each family of series once, with the samples of all models."""
    families: dict[str, Metric] = {}
    for family in (family for model in models for family in model.registry.collect()):
        if (first := families.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    shared = *refusals.collect(), *_collect_batches(batches)
    return generate_latest(_Collected([*families.values(), *shared]))


def fill_in_totals(status: Status, models: list[Metrics]) -> None:
    totals = sum((each.totals for each in models), Tally[str]())
    if queries := totals["prefix_cache_queries"]:
        status.prefix_cache_hit_rate = totals["prefix_cache_hits"] / queries
    if drafts := totals["spec_decode_num_draft_tokens"]:
        status.draft_acceptance_rate = totals["spec_decode_num_accepted_tokens"] / drafts
    tenants: dict[str, TenantStatus] = {}
    for row in (row for each in models for row in each.tenants.by_label.values()):
        total = tenants.setdefault(row.tenant, TenantStatus(row.tenant))
        total.prompt_tokens += row.prompt_tokens
        total.generated_tokens += row.generated_tokens
    status.tenants = list(tenants.values())


class _Collected(CollectorRegistry):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class _Level:
    """One priority label's series, and the exact figures that `status` and `top` show."""

    def __init__(self, label: str, series: dict[str, Any]) -> None:
        self.label = label
        self.series = series
        self.totals = Tally[str]()
        self.recent = {name: deque[tuple[float, float]](maxlen=_RECENT_SAMPLES) for name in series}

    def order(self) -> float:
        return float("inf" if self.label == "other" else self.label)

    def recent_latency(self, name: str) -> Latency | None:
        since = time.monotonic() - _RECENT_SECONDS
        values = sorted(seconds for when, seconds in self.recent[name] if when >= since)
        if not values:
            return None
        return Latency(values[len(values) // 2], values[len(values) * 99 // 100])


class _TenantCollector:
    """Counts tokens by tenant in plain integers, because it is called for every token."""

    def __init__(self, model_name: str) -> None:
        self._model = model_name
        self.by_label: dict[str, TenantStatus] = {}

    def find(self, tenant: str) -> TenantStatus:
        if tenant not in self.by_label:
            tenant = tenant if len(self.by_label) < MAX_TENANT_LABELS else "other"
            self.by_label.setdefault(tenant, TenantStatus(tenant))
        return self.by_label[tenant]

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, field, text in (
            ("prompt_tokens", "prompt_tokens", "Prompt tokens of admitted requests."),
            ("generation_tokens", "generated_tokens", "Tokens generated."),
        ):
            labels = ["model_name", "tenant"]
            family = CounterMetricFamily(f"camshaft:tenant_{name}", text, labels=labels)
            for label, totals in self.by_label.items():
                family.add_metric([self._model, label], getattr(totals, field))
            yield family


class _ReplicaCollector:
    def __init__(self, model_name: str) -> None:
        self._model = model_name
        self.latest: list[ReplicaStatus] = []

    def collect(self) -> Iterator[Metric]:
        for name, (kind, text) in _BY_REPLICA.items() if self.latest else ():
            family = kind(f"camshaft:replica_{name}", text, labels=["model_name", "replica"])
            for replica in self.latest:
                family.add_metric([self._model, str(replica.number)], getattr(replica, name))
            yield family
