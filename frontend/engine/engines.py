"""The models that a server has, by name, and the services that their engines share."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.errors import CamshaftError, ConfigError, EngineDeadError, ModelError
from camshaft.frontend.engine.loader import Loader
from camshaft.frontend.engine.local_engine import RETRY_SECONDS, LocalEngine, Sharing
from camshaft.frontend.engine.metrics import Metrics, Refusals, export_all, fill_in_totals
from camshaft.frontend.engine.replicas.cluster import Cluster, Replicas
from camshaft.frontend.engine.sharing.footprint import default_budget
from camshaft.frontend.model.catalog import Card, Entry, canonical_name, list_entries
from camshaft.frontend.service.feeder import Feeder, window_size
from camshaft.frontend.service.hosting import DEFAULT_KEEP_ALIVE, Hosting, NamedModel
from camshaft.frontend.service.interface import ModelTask, Urgency
from camshaft.frontend.service.slow_work import SlowWork
from camshaft.frontend.service.status import BatchStatus, ModelStatus, Status
from camshaft.frontend.service.threads import in_background
from camshaft.protocol.messages import Adapter

logger = logging.getLogger(__name__)

_CATALOG_SECONDS = 5.0  # how long a listing of the catalog is trusted for names that it has


@dataclass(eq=False)
class ServedModel:
    """A model is *opened* when its files have been read, and *loaded* while it has processes."""

    named: NamedModel
    metrics: Metrics
    entry: Entry | None = None  # if it comes from the catalog
    engine: LocalEngine | None = None  # once it has been opened
    opening: asyncio.Task[LocalEngine] | None = None  # the latest attempt
    may_retry_at: float = math.inf

    @property
    def name(self) -> str:
        return self.named.names[0]

    @property
    def card(self) -> Card | None:
        described = self.entry or self.engine
        return described.card if described else None

    def problem(self) -> BaseException | None:
        if self.engine:
            return self.engine.health_problem()
        has_ended = self.opening and self.opening.done() and not self.opening.cancelled()
        return self.opening.exception() if self.opening and has_ended else None


class Choice(NamedTuple):
    """What a model's name in a request stands for."""

    model: ServedModel
    adapter: Adapter | None = None


class Engines:
    """An engine is one model. Whatever is needed before a request's model is known lives here.

    Without `hosting`, there is one model, which sizes its cache alone and whose failure is the
    server's. It may have `replicas`. With `hosting`, models share a memory budget, and each fails
    alone.
    """

    def __init__(
        self,
        config: EngineConfig,
        served_names: Sequence[str],
        hosting: Hosting | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        self.hosting = hosting
        self.config = config  # with `hosting`, the settings that all models begin from
        self.slow_work = SlowWork(config)
        self.refusals = Refusals()
        self.added_adapters: dict[str, tuple[str, str]] = {}  # the source and base, by name
        lone = [NamedModel(config, list(served_names) or [config.model])]
        self.models = [self._serve(each) for each in (hosting.models if hosting else lone)]
        configs = [each.named.config for each in self.models] or [config]
        # It limits what stored batches and background responses have in the engines.
        self.feeder = Feeder(min(map(window_size, configs)) * (replicas.size if replicas else 1))
        self._replicas = replicas
        self.uses_catalog = not self.models
        self._keeps_metrics = True
        self._loaders: dict[str, Loader] = {}  # by device
        self._by_name: dict[str, ServedModel] = {}
        self._index_names()
        self._listed_at = 0.0
        self._listing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopped_by: EngineDeadError | None = None
        self._adapter_added = asyncio.Event()

    @property
    def lone_engine(self) -> LocalEngine | None:
        """The engine of a server without `hosting`, once it has loaded."""
        return None if self.hosting else self.models[0].engine

    @property
    def cluster(self) -> Cluster | None:
        supervisor = self.lone_engine.supervisor if self.lone_engine else None
        return supervisor if isinstance(supervisor, Cluster) else None

    async def load(self, keeps_metrics: bool = True) -> LocalEngine:
        """Start a server without `hosting`."""
        self._keeps_metrics = keeps_metrics
        [model] = self.models
        return await self._open(model)

    async def start(self) -> None:
        """Open the named models, and load as many as fit. Raise only if all of them fail."""
        if not self.hosting:
            await self.load()
            return
        if self.uses_catalog:
            self._loader(self.config.device)  # the budget is measured before anything is loaded
            await self.refresh()
            return
        await asyncio.gather(*map(self.open, self.models), return_exceptions=True)
        fitting: dict[Loader, list[LocalEngine]] = {each: [] for each in self._loaders.values()}
        for engine in filter(None, (model.engine for model in self.models)):
            loader = self._loader(engine.config.device)
            if loader.has_room_for([*fitting[loader], engine]):
                fitting[loader].append(engine)
        loads = [engine.load(Urgency()) for engines in fitting.values() for engine in engines]
        await asyncio.gather(*loads, return_exceptions=True)
        problems = [model.problem() for model in self.models]
        if all(problems):
            raise problems[0] or AssertionError

    def find(self, name: str) -> ServedModel | None:
        if self.uses_catalog and time.monotonic() - self._listed_at > _CATALOG_SECONDS:
            self._list_catalog_soon()
        return self._by_name.get(name) or self._by_name.get(canonical_name(name))

    def choose(self, name: str) -> Choice | None:
        """Find a model or an adapter by its name."""
        if model := self.find(name):
            return Choice(model)
        for model in self.models:
            if model.engine and name in model.engine.adapters.named:
                return Choice(model, model.engine.adapters.named[name])
        return None

    def list_adapters(self) -> dict[str, Choice]:
        return {
            name: Choice(model, adapter)
            for model in self.models
            if model.engine
            for name, adapter in model.engine.adapters.named.items()
        }

    async def add_adapter(self, name: str, source: str, base: str = "") -> None:
        """Without a `base`, it is for the only model, or for that of the adapter it replaces."""
        await self.refresh()
        if self.find(name):
            raise ModelError(f"{name} is the name of a model. Give the adapter another.")
        old = self.choose(name)
        model = self.find(base) if base else old.model if old else None
        if not base and len(self.models) == 1:
            [model] = self.models
        if not model:
            problem = f"{base} is not served here." if base else "There isn't just one model."
            raise ModelError(f"{problem} Name the adapter's with --base, or base_model_name.")
        await (await self.open(model)).adapters.add(name, source)
        for other in self.models:
            if other is not model and other.engine and name in other.engine.adapters.named:
                other.engine.adapters.remove(name)
        self.added_adapters[name] = source, model.name
        self._adapter_added.set()
        self._adapter_added.clear()

    def remove_adapter(self, name: str) -> bool:
        """Returns whether there was one. Live requests and batches keep it."""
        if engine := (found := self.choose(name)) and found.adapter and found.model.engine:
            engine.adapters.remove(name)
            self.added_adapters.pop(name, None)
        return bool(engine)

    def choose_again(self, name: str, digest: bytes) -> Choice | None:
        """Find the adapter that some work began with, whatever its name stands for now."""
        named = self.choose(name)
        for model in [named.model, *self.models] if named else self.models:
            if model.engine and (adapter := model.engine.adapters.by_digest.get(digest)):
                return Choice(model, adapter)
        return None

    async def wait_for_adapter(
        self, name: str, digest: bytes, on_wait: Callable[[str], None]
    ) -> Adapter:
        """After a restart, wait until the adapter that some work began with is loaded again."""
        while not (found := self.choose_again(name, digest)) or not found.adapter:
            on_wait(
                f"It began with an adapter named {name!r} that isn't loaded now. It goes on when "
                "that is loaded again. Or cancel it."
            )
            await self._adapter_added.wait()
        return found.adapter

    def find_default(self, task: ModelTask | None) -> ServedModel | None:
        """The first model for a task. An embedder scores only if there is no reranker."""
        for wanted in [task, "embed"] if task == "score" else [task or "generate"]:
            for model in self.models:
                if model.card and model.card.task == wanted:
                    return model
        return next(iter(self.models), None)

    def list_names(self, task: ModelTask | None) -> list[str]:
        """All names, beginning with those of the first model for a task."""
        first = self.find_default(task)
        models = sorted(self.models, key=lambda model: model is not first)
        return [name for model in models for name in model.named.names]

    async def refresh(self) -> None:
        """Read the catalog again, if the server has its models from there."""
        if self.uses_catalog:
            await asyncio.shield(self._list_catalog_soon())

    async def open(self, model: ServedModel, retries: bool = False) -> LocalEngine:
        """Return a model's engine, which takes requests whether or not it is loaded."""
        if model.engine:
            return model.engine
        if self._stopped_by:
            raise EngineDeadError(*self._stopped_by.args)
        may_retry = retries or time.monotonic() >= model.may_retry_at
        if not model.opening or (model.opening.done() and may_retry):
            model.opening = self._run(self._open_or_explain(model))
        return await asyncio.shield(model.opening)

    async def unload(self, model: ServedModel) -> None:
        """Unload a model once its live requests have finished."""
        if model.engine:
            await self._loader_of(model.engine).unload(model.engine)

    def set_keep_alive(self, model: ServedModel, seconds: float | None) -> None:
        """Say how long a model stays loaded while idle. Negative: for ever. None: no change."""
        if model.engine and seconds is not None:
            self._loader_of(model.engine).set_keep_alive(model.engine, _or_for_ever(seconds))

    def health_problem(self) -> BaseException | None:
        """Say why no model can answer now. One that is unloaded can."""
        problems = [model.problem() for model in self.models]
        has_none = problems and all(problems) and not self.uses_catalog
        return problems[0] if has_none else self._stopped_by

    async def export_metrics(self, batches: Sequence[BatchStatus] = ()) -> bytes:
        opened = [(each.metrics, each.engine) for each in self.models if each.engine]
        loads = await asyncio.gather(*(engine.measure_load() for _, engine in opened))
        for (metrics, engine), load in zip(opened, loads, strict=True):
            supervisor = engine.supervisor
            is_up = not engine.health_problem()
            metrics.update(load, is_up, supervisor.is_up, supervisor.restarts, supervisor.loads)
            metrics.replicas.latest = self.cluster.describe_replicas() if self.cluster else []
        return export_all([metrics for metrics, _ in opened], self.refusals, batches)

    async def fill_in(self, status: Status) -> None:
        """Add the figures that `camshaft status`, `ps` and `top` show."""
        await self.refresh()
        shown = [each for each in self.models if each.opening or not self.uses_catalog]
        status.models = await asyncio.gather(*(self._describe(each, status) for each in shown))
        if self.hosting and (loader := self._loaders.get(self.config.device)):
            status.memory_budget_bytes = loader.residency.budget
        status.replicas = self.cluster.describe_replicas() if self.cluster else []
        status.priorities.sort(key=lambda row: row.model)
        status.running = sum(each.running for each in status.models)
        status.waiting = sum(each.waiting for each in status.models)
        status.restarts = sum(each.restarts for each in status.models)
        status.kv_cache_usage = max((each.kv_cache_usage for each in status.models), default=0.0)
        status.max_model_len = status.models[0].max_model_len if status.models else None
        fill_in_totals(status, [each.metrics for each in shown])

    async def drain(self) -> None:
        """Refuse new requests, and wait for the live ones."""
        self._stopped_by = EngineDeadError("The engine is shutting down.")
        await asyncio.gather(*(engine.drain() for engine in self._all_engines()))

    async def close(self) -> None:
        self._stopped_by = self._stopped_by or EngineDeadError("The engine is closed.")
        for task in self._tasks:
            task.cancel()
        engines = self._all_engines()
        for loader in self._loaders.values():
            loader.close()
        for engine in engines:
            await engine.close()

    def _all_engines(self) -> list[LocalEngine]:
        if lone := self.lone_engine:
            return [lone]
        return [engine for loader in self._loaders.values() for engine in loader.residents]

    def _serve(self, named: NamedModel, entry: Entry | None = None) -> ServedModel:
        return ServedModel(named, Metrics(named.names[0], named.config.bulk_priority), entry)

    def _index_names(self) -> None:
        pairs = [(name, model) for model in self.models for name in model.named.names]
        self._by_name = {canonical_name(name): model for name, model in pairs} | dict(pairs)

    def _loader(self, device: str) -> Loader:
        if device not in self._loaders:
            budget, most = 0, None  # a lone model's footprint counts as nothing
            if self.hosting:
                given = self.hosting.max_memory_bytes if device == self.config.device else None
                budget, most = given or default_budget(device), self.hosting.max_loaded_models
            self._loaders[device] = Loader(budget, most)
        return self._loaders[device]

    def _loader_of(self, engine: LocalEngine) -> Loader:
        """A lone engine has no use for a loader until somebody wants it unloaded."""
        loader = self._loader(engine.config.device)
        if engine is self.lone_engine and engine not in loader.residents:
            loader.add(engine, math.inf)
        return loader

    def _run(self, work: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _open(self, model: ServedModel) -> LocalEngine:
        named = model.named
        loader = self._loader(named.config.device)
        sharing = None
        if self.hosting:
            sharing = Sharing(model.name, loader.residency.budget, named.shared, model.entry)
        observer = model.metrics if self._keeps_metrics else None
        model.engine = await LocalEngine.open(
            named.config, self.slow_work, observer, sharing, self._replicas
        )
        for name in model.engine.adapters.named:
            if (found := self.choose(name)) and (found.model is not model or not found.adapter):
                await model.engine.close()
                model.engine = None
                raise ConfigError(f"The adapter's name {name} is taken. Give it another.")
        if self.hosting:
            loader.add(model.engine, _or_for_ever(named.keep_alive))
        return model.engine

    async def _open_or_explain(self, model: ServedModel) -> LocalEngine:
        try:
            return await self._open(model)
        except CamshaftError as error:
            # A request must not make a named model's download begin again.
            model.may_retry_at = time.monotonic() + RETRY_SECONDS if model.entry else math.inf
            logger.error("%s can't be served. %s", model.name, error)
            kind = ConfigError if isinstance(error, ConfigError) else ModelError
            raise kind(f"{model.name} can't be served. {error}") from None

    def _list_catalog_soon(self) -> asyncio.Task[None]:
        if not self._listing or self._listing.done():
            self._listing = self._run(self._list_catalog())
        return self._listing

    async def _list_catalog(self) -> None:
        assert self.hosting
        entries = await in_background(list_entries)
        self._listed_at = time.monotonic()
        keep_alive = self.hosting.keep_alive
        keep_alive = DEFAULT_KEEP_ALIVE if keep_alive is None else keep_alive
        gone = {each.name: each for each in self.models}
        self.models = []
        for entry in entries:
            if entry.name in gone and gone[entry.name].entry == entry:
                self.models.append(gone.pop(entry.name))
            else:
                config = replace(self.config, model=entry.name)
                named = NamedModel(config, [entry.name], self.hosting.shared, keep_alive)
                self.models.append(self._serve(named, entry))
        self._index_names()
        for model in gone.values():
            self._run(self._retire(model))

    async def _retire(self, model: ServedModel) -> None:
        """Close the engine of a model that has left the catalog, once its requests are done."""
        with contextlib.suppress(CamshaftError):
            if model.opening:
                engine = await model.opening
                await self.unload(model)
                self._loader(engine.config.device).remove(engine)
                await engine.close(ModelError(f"{model.name} has been removed."))

    async def _describe(self, model: ServedModel, status: Status) -> ModelStatus:
        problem = model.problem()
        described = ModelStatus(model.name, "failed" if problem else "loading")
        described.task = model.card.task if model.card else None
        described.problem = str(problem) if problem else None
        if engine := model.engine:
            load = await engine.measure_load()
            resident = self._loader(engine.config.device).residents.get(engine)
            described.state = "failed" if engine.load_failure() else engine.supervisor.state
            described.running = sum(load.running.values())
            described.waiting = sum(load.waiting.values())
            described.kv_cache_usage = load.kv_cache_usage
            described.restarts = engine.supervisor.restarts
            described.loads = engine.supervisor.loads
            described.adapters = list(engine.adapters.named)
            described.max_model_len = engine.info.max_model_len
            described.memory_bytes = engine.supervisor.measure_memory()
            if resident and resident.is_loaded:
                described.allowed_bytes = resident.allowed_bytes or None
                if resident.keep_alive < math.inf:
                    left = resident.expires_at - time.monotonic()
                    described.unloads_in_seconds = max(min(left, resident.keep_alive), 0)
            status.priorities += model.metrics.describe_priorities(load)
        return described


def _or_for_ever(seconds: float | None) -> float:
    return math.inf if seconds is None or seconds < 0 else seconds
