"""Adds models to the catalog, and removes them with no more than was downloaded for them."""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import ConfigError, ModelError
from camshaft.frontend.model.adapter_files import read_adapter
from camshaft.frontend.model.catalog import (
    Entry,
    canonical_name,
    entry_path,
    find_entry,
    list_pulled,
)
from camshaft.frontend.model.hub import HubRepository
from camshaft.frontend.model.loading import describe_model, find_model
from camshaft.system.machine import models_folder

MAX_NAME_LENGTH = 256


def pull(config: EngineConfig, name: str | None = None, shared: Collection[str] = ()) -> Entry:
    """Check `config.model`, download what the cache lacks, and record it under `name`."""
    local = Path(config.model).expanduser()
    source = config.model if local.exists() else canonical_name(config.model)
    name = name or (local.resolve().name.removesuffix(".gguf") if local.exists() else source)
    if not (name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
        raise ConfigError(f"A model's name must have 1 to {MAX_NAME_LENGTH} printable characters.")
    if (known := find_entry(source)) and known.source == "ollama":
        raise ModelError(f"{known.name} is in Ollama's store, and is served from there as it is.")
    is_on_hub = not Path(source.partition(":")[0]).expanduser().exists() and not local.exists()
    repository = source.partition(":")[0], config.revision, config.download_dir, config.hf_token
    before = _files_under(HubRepository(*repository).folder) if is_on_hub else set()

    config = msgspec.structs.replace(config, model=source)
    found = find_model(config, checks_memory=False, uses_catalog=False, shared=shared)
    card = describe_model(found)
    weights = found.start.model.weight_files
    tower = found.start.tower
    mmproj = tower.weight_files if tower and card.format == "gguf" else []
    path = Path(weights[0]) if card.format == "gguf" else found.model_files.folder
    if found.adapter:  # its base stays in the hub's cache, and isn't the entry's to remove
        read_adapter(found.adapter, found.settings.shape, config)
        path = found.adapter.folder
    present = _files_under(HubRepository(*repository).folder) if is_on_hub else set()
    others = {file for file in present if file.lower().endswith(".gguf")} - {*weights}
    files = {*weights, *mmproj} if card.format == "gguf" else present - others
    with _changing_catalog():
        entries = {canonical_name(each.name): each for each in list_pulled()}
        if (old := entries.get(canonical_name(name))) and old.path != str(path.absolute()):
            raise ModelError(f"Another model has the name {name}. Remove it, or use --as.")
        pulled = {file for each in entries.values() for file in each.fetched}
        entry = Entry(
            name=name,
            source="hub" if is_on_hub else "path",
            path=str(path.absolute()),
            card=card,
            pulled_at=old.pulled_at if old else time.time(),
            settings={"mmproj": mmproj[0]} if mmproj else {},
            files=sorted(files & present),
            fetched=sorted(files & (present - before | pulled)),
        )
        _save(entry)
    return entry


def remove(name: str) -> tuple[Entry, int]:
    """Returns the entry that was removed, and the bytes that were freed."""
    with _changing_catalog():
        if not (entry := find_entry(name)):
            raise ModelError(f"No model named {name!r} has been pulled. See `camshaft list`.")
        if entry.source == "ollama":
            raise ModelError(f"{entry.name} belongs to Ollama. Remove it with `ollama rm`.")
        in_use = {file for each in list_pulled() if each.name != entry.name for file in each.files}
        freed = sum(_delete(Path(file)) for file in entry.fetched if file not in in_use)
        entry_path(entry.name).unlink()
    return entry, freed


def _files_under(folder: Path | None) -> set[str]:
    return (
        {str(each.absolute()) for each in folder.rglob("*") if each.is_file()} if folder else set()
    )


def _delete(file: Path) -> int:
    """Delete a file of the hub's cache. It links to a blob, which other revisions may share."""
    blob = file.resolve()
    size = blob.stat().st_size if blob.exists() else 0
    file.unlink(missing_ok=True)
    snapshots = next((each for each in file.parents if each.name == "snapshots"), file.parent)
    if any(each.resolve() == blob for each in snapshots.rglob("*")):
        return 0
    blob.unlink(missing_ok=True)
    return size


def _save(entry: Entry) -> None:
    unfinished = entry_path(entry.name).with_suffix(".partial")
    with unfinished.open("wb") as file:
        file.write(msgspec.json.encode(entry))
        file.flush()
        os.fsync(file.fileno())
    unfinished.rename(entry_path(entry.name))


@contextlib.contextmanager
def _changing_catalog() -> Iterator[None]:
    try:
        models_folder().mkdir(parents=True, exist_ok=True)
        with (models_folder() / "lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except (OSError, RuntimeError) as error:
        problem = f"The list of models can't be changed: {error}"
        raise ConfigError(f"{problem}. CAMSHAFT_MODELS_DIR can name another folder.") from None
