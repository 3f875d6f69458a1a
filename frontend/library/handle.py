"""What `LLM` and `AsyncLLM` share: starting or joining an engine, and letting go of it."""

import os
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Self

from camshaft.config import build_config
from camshaft.frontend.library.session import Session
from camshaft.frontend.requests import checks
from camshaft.frontend.sampling_params import SamplingParams
from camshaft.frontend.service.interface import CONNECT_SECONDS, Service


class EngineHandle:
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = build_config({"model": model, **settings})

        def start_engine() -> Awaitable[Service]:
            from camshaft.frontend.engine.local_engine import LocalEngine

            return LocalEngine.open(config)

        self._open(start_engine)

    @classmethod
    def connect(
        cls, name: str = "default", *, timeout: float = CONNECT_SECONDS, model: str | None = None
    ) -> Self:
        """Use the running daemon of this name. If it is starting, wait up to `timeout` seconds.

        Without a `model`, each call goes to the daemon's first model that can do its task.
        """
        from camshaft.frontend.remote.remote_engine import RemoteEngine

        model = checks.text("model", "" if model is None else model)
        handle = cls.__new__(cls)
        handle._open(lambda: RemoteEngine.connect(name, timeout, model))
        return handle

    def _open(self, open_service: Callable[[], Awaitable[Service]]) -> None:
        self._session = Session(open_service)
        weakref.finalize(self, self._session.close)  # when collected, or at exit

    @property
    def max_model_len(self) -> int:
        """The limit on a request's prompt plus output."""
        return self._session.service.info.max_model_len

    @property
    def has_chat_template(self) -> bool:
        return self._session.service.info.has_chat_template

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what a request without `SamplingParams` gets, from generation_config.json."""
        return SamplingParams(**self._session.service.info.sampling_defaults)

    def close(self) -> None:
        """Stop the engine, or leave the daemon. Unfinished requests raise `EngineDeadError`."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
