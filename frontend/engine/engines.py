"""The engines that a server runs, by name, and the services that they share."""

from collections.abc import Sequence

from camshaft.config import EngineConfig
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.engine.metrics import Metrics
from camshaft.frontend.service.feeder import Feeder, window_size
from camshaft.frontend.service.slow_work import SlowWork


class Engines:
    """An engine is one model. Whatever is needed before a request's model is known lives here.

    It holds one engine, which may have several names.
    """

    default: LocalEngine  # serves the requests that name no model
    feeder: Feeder  # limits what stored batches and background responses have in the engine

    def __init__(self, config: EngineConfig, served_names: Sequence[str]) -> None:
        self.names = list(served_names) or [config.model]
        self.by_name: dict[str, LocalEngine] = {}  # empty until `load` has finished
        self.slow_work = SlowWork(config)
        self.metrics = Metrics(self.names[0], config.bulk_priority)
        self._config = config

    async def load(self, keeps_metrics: bool = True) -> LocalEngine:
        observer = self.metrics if keeps_metrics else None
        self.default = await LocalEngine.open(self._config, self.slow_work, observer)
        self.by_name = dict.fromkeys(self.names, self.default)
        self.feeder = Feeder(window_size(self.default.info))
        return self.default

    async def export_metrics(self) -> bytes:
        engine = self.default
        load = await engine.measure_load()
        return self.metrics.export(load, not engine.health_problem(), engine.supervisor.restarts)
