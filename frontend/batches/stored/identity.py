"""Tells whether a restarted daemon still has the model and settings that some work began with."""

import asyncio
import contextlib
import hashlib
import zlib
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from camshaft.config import EngineConfig, effect_of
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.batches.stored.batch import ModelIdentity
from camshaft.frontend.engine.engines import Engines, ServedModel
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.model.gguf.files import GgufFiles
from camshaft.frontend.service.interface import ModelTask

_SAMPLES = 64  # hashed from each weight file, since reading all of it would take minutes
_SAMPLE_BYTES = 4096
_GGUF_HEADER_BYTES = 32 << 20  # enough for the settings, the template and the largest vocabulary
_PIECE_BYTES = 256 << 10  # one buffer for all of it would take three times as long to fill
_REMEDY = "It goes on when the daemon is started as it was. Or cancel it."


class Identities:
    """The identities of a daemon's models. Each is worked out once, when it is first needed."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._known = WeakKeyDictionary[ServedModel, ModelIdentity]()

    async def of(self, model: ServedModel) -> ModelIdentity:
        if model not in self._known:
            engine = await self._engines.open(model)
            try:
                found = await asyncio.to_thread(identify, engine, model.named.names)
            except OSError as error:
                raise ModelError(f"The files of {model.name} can't be read: {error}") from None
            self._known.setdefault(model, found)
        return self._known[model]

    async def find_again(
        self, then: ModelIdentity, name: str, task: ModelTask | None
    ) -> LocalEngine | str:
        """Return the engine that work which began with a model goes on with, or why it must wait.

        An empty `name` stands for the first model for `task`.
        """
        engines = self._engines
        await engines.refresh()
        model = engines.find(name) if name and engines.hosting else engines.find_default(task)
        if not model:
            return _describe_lost_name(then.names[0])
        try:
            engine = await engines.open(model)
            return find_difference(then, await self.of(model), engine.config) or engine
        except (ModelError, ConfigError) as error:
            return f"{error} {_REMEDY}"


def identify(engine: LocalEngine, names: list[str]) -> ModelIdentity:
    settings = {
        field.name: _as_stored(getattr(engine.config, field.name))
        for field in msgspec.structs.fields(engine.config)
        if effect_of(field) == "answers"
    }
    files = _checksum_files(engine)
    return ModelIdentity(
        names, _sample(engine.weight_files), settings, files, engine.info.max_model_len
    )


def _sample(weight_files: list[str]) -> str:
    digest = hashlib.sha256()
    for path in map(Path, weight_files):
        digest.update((size := path.stat().st_size).to_bytes(8))
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def find_difference(then: ModelIdentity, now: ModelIdentity, config: EngineConfig) -> str | None:
    """Say why a batch or a response must wait, if it must. What wasn't recorded is ignored."""
    if then.weights != now.weights:
        return f"It began with other weights, served as {then.names[0]!r}. {_REMEDY}"
    for name in then.names:
        if name not in now.names:
            return _describe_lost_name(name)
    for name, checksum in then.files.items():
        if now.files.get(name, checksum) != checksum:
            return f"It began with another {name}. {_REMEDY}"
    changed = _changed_settings(then, config)
    # The limit in force counts, since the default depends on the free memory. If that default has
    # grown, every line that fitted still does.
    if then.max_model_len and now.max_model_len:
        is_smaller = now.max_model_len < then.max_model_len
        if is_smaller or (now.max_model_len > then.max_model_len and "max_model_len" in changed):
            lengths = f"{then.max_model_len}, which is now {now.max_model_len}"
            return f"It began with a max_model_len of {lengths}. {_REMEDY}"
        changed = [name for name in changed if name != "max_model_len"]
    return f"It began with another {changed[0]}. {_REMEDY}" if changed else None


def _describe_lost_name(name: str) -> str:
    return f"It may name the model {name!r}, which is no longer served. {_REMEDY}"


def _changed_settings(then: ModelIdentity, config: EngineConfig) -> list[str]:
    is_format_1 = then.max_model_len is None
    changed = []
    for field in msgspec.structs.fields(config):
        if field.name in then.settings:
            value = then.settings[field.name]
            with contextlib.suppress(msgspec.ValidationError):
                value = msgspec.convert(value, field.type)  # fills in a nested setting's new fields
        elif effect_of(field) == "answers" and not is_format_1:
            value = field.default  # the setting is newer than the batch
        else:
            continue
        if _as_stored(value) != _as_stored(getattr(config, field.name)):
            changed.append(field.name)
    return changed


def _as_stored(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _checksum_files(engine: LocalEngine) -> dict[str, int | None]:
    """Return the checksums of the files that the frontend read, by names that a user would know."""
    model = engine.model_files.checksums
    tokenizer = engine.tokenizer_files.checksums
    if isinstance(engine.model_files, GgufFiles):
        # What was read is a translation of the header, which may change with a release.
        model = {"GGUF header": _checksum_header(Path(engine.weight_files[0]))}
        model["mmproj"] = zlib.crc32(_sample(engine.tower_files).encode())
        if engine.tokenizer_files is engine.model_files:
            tokenizer = {"tokenizer.json": model["GGUF header"]}
    template = engine.config.chat_template or ""
    source = engine.config.generation_config
    return {
        **model,
        **{f"{name} for its tokenizer": checksum for name, checksum in tokenizer.items()},
        "adapter": zlib.crc32(own.digest) if (own := engine.adapters.default) else None,
        "chat_template": _checksum_setting(template, Path(template)),
        "generation_config": _checksum_setting(source, Path(source, "generation_config.json")),
    }


def _checksum_header(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for _ in range(_GGUF_HEADER_BYTES // _PIECE_BYTES):
            checksum = zlib.crc32(file.read(_PIECE_BYTES), checksum)
    return checksum


def _checksum_setting(value: str, path: Path) -> int:
    """Return the checksum of the file that a setting names, or else of the setting's value."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        value = path.expanduser().read_text(encoding="utf-8-sig")
    return zlib.crc32(value.encode())
