"""The LoRA adapters that one engine knows: by name, by path, and for old requests by digest."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError, InvalidRequestError, ModelError
from camshaft.frontend.lora_request import LoRARequest
from camshaft.frontend.model.adapter_files import open_adapter, read_adapter
from camshaft.frontend.service.threads import in_background
from camshaft.protocol.messages import Adapter
from camshaft.protocol.model_config import ModelConfig

MAX_NAMED = 512  # each keeps a file open
MAX_NAME_LENGTH = 256
_PATHS_REMEMBERED = 128


class _Module(msgspec.Struct):
    name: str
    path: str


def parse_module(given: str) -> tuple[str, str]:
    """Read `NAME=PATH`, or vLLM's JSON with a `name` and a `path`."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.structs.astuple(msgspec.json.decode(given, type=_Module))
    name, _, source = given.partition("=")
    if not (name and source):
        raise ConfigError(f"lora_modules can't have {given!r}. Give NAME=PATH.")
    return name, source


class EngineAdapters:
    """`most_bytes` is what the memory budget can spare for adapters, if there is a budget."""

    def __init__(self, config: EngineConfig, shape: ModelConfig, most_bytes: int | None) -> None:
        self._config = config
        self._shape = shape
        self._most_bytes = most_bytes
        self.default: Adapter | None = None  # for every request, if the model is an adapter
        self.named: dict[str, Adapter] = {}
        self.room = 0  # the bytes that workers may fill with adapters
        self.on_resize: Callable[[int], None] = lambda growth: None
        # An adapter that has lost its name lives on for as long as a request or a batch holds it.
        self.by_digest = WeakValueDictionary[bytes, Adapter]()
        self._by_path: dict[object, asyncio.Future[Adapter]] = {}

    async def read(self, source: str) -> Adapter:
        def read() -> Adapter:
            return read_adapter(open_adapter(source, self._config), self._shape, self._config)

        return self.adopt(await in_background(read))

    def adopt(self, adapter: Adapter) -> Adapter:
        if self._most_bytes is not None and adapter.size > self._most_bytes:
            raise ModelError(
                f"The adapter {adapter.source} takes {adapter.size / 1e6:.0f} MB, but the budget "
                f"has {self._most_bytes / 1e6:.0f} MB beside its model. Raise --max-memory-bytes."
            )
        adapter = self.by_digest.setdefault(adapter.digest, adapter)
        self.update_room()
        return adapter

    async def add(self, name: str, source: str) -> None:
        """Serve an adapter under a name, in place of any other that has it."""
        if not (name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise ModelError(
                f"An adapter's name must have 1 to {MAX_NAME_LENGTH} printable characters."
            )
        adapter = await self.read(source)
        if name not in self.named and len(self.named) >= MAX_NAMED:
            raise ModelError(f"The model has {MAX_NAMED} adapters, the limit. Unload one first.")
        self.named[name] = adapter
        self.update_room()

    def remove(self, name: str) -> None:
        del self.named[name]
        self.update_room()

    async def resolve(self, request: LoRARequest | None, given: Adapter | None) -> Adapter | None:
        """Find a job's adapter. `given` is the one that its model's name has chosen."""
        if not request:
            return given or self.default
        if not request.lora_path:
            if request.lora_name not in self.named:
                problem = f"No adapter is named {request.lora_name!r}. Give its lora_path."
                raise InvalidRequestError(problem, "lora_request")
            return self.named[request.lora_name]
        key = _stamp(request.lora_path)
        reading = self._by_path.pop(key, None) or asyncio.ensure_future(
            self.read(request.lora_path)
        )
        self._by_path[key] = reading
        if len(self._by_path) > _PATHS_REMEMBERED:
            del self._by_path[next(iter(self._by_path))]
        try:
            return await asyncio.shield(reading)
        except ModelError as error:
            self._by_path.pop(key, None)
            raise InvalidRequestError(str(error), "lora_request") from None

    def update_room(self) -> None:
        """Allow enough for all adapters that may still be used, or else what the budget spares."""
        wanted = sum(each.size for each in self.by_digest.values())
        room = wanted if self._most_bytes is None else min(wanted, self._most_bytes)
        growth, self.room = room - self.room, room
        self.on_resize(growth)


def _stamp(source: str) -> object:
    """It changes when a folder's files do, so that saving into the same folder again is noticed."""
    with contextlib.suppress(OSError, ValueError):
        files = sorted(Path(source).glob("adapter_*"))
        return source, *((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
    return source
