"""Finds the GGUF files that a model's name means: a file, or `owner/repo:TAG`, or `folder:TAG`."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from camshaft.errors import ModelError
from camshaft.frontend.model.hub import HubRepository

DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_ANY_MMPROJ = "mmproj"  # no such file exists. Its recorded absence means that the hub has none
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def names_gguf(name: str) -> bool:
    """Checks whether a name means GGUF. By custom, such a repository is called *-GGUF."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return not any(path.glob("*.safetensors")) and any(path.glob("*.gguf"))
    return path.is_file() or ":" in name or "gguf" in path.name.lower()


def find_parts(
    name: str,
    revision: str | None,
    cache_dir: str | None,
    token: str | bool | None,
    check: Callable[[HubRepository, list[str]], None] = lambda repository, parts: None,
) -> list[Path]:
    """Returns the paths of a model's parts, and downloads any that are missing.

    `check` is called first, and may raise to prevent the download.
    """
    path = Path(name).expanduser()
    if path.is_file():
        return _require([path.with_name(part) for part in _all_parts(path.name)])
    place, _, tag = name.rpartition(":") if ":" in name and not path.is_dir() else (name, "", "")
    tags = (tag,) if tag else DEFAULT_TAGS
    if (folder := Path(place).expanduser()).is_dir():
        return _require([folder / part for part in _choose(place, _list(folder), tags)])
    if place.lower().endswith(".gguf"):
        raise ModelError(f"There is no file {name}. On the hub, a file is owner/repo:Q4_K_M.")

    repository = HubRepository(place, revision, cache_dir, token)
    cached = _list(repository.folder) if repository.folder else []
    # The cache may hold only some files, so the hub is asked unless the first choice is there.
    listed = cached if _matches(cached, tags[0]) else repository.list_files() or cached
    if not repository.is_reachable and not any(_matches(cached, tag) for tag in tags):
        raise ModelError(
            f"The cache has no {' or '.join(tags)} file of {place}, and the hub can't be reached. "
            "Start once with a connection, and without HF_HUB_OFFLINE."
        )
    parts = _choose(place, listed, tags)
    if not set(parts) <= set(cached):
        check(repository, parts)
    repository.fetch(parts)
    if not repository.folder:
        raise ModelError(f"The hub lists {parts[0]} in {place}, but doesn't serve it.")
    return _require([repository.folder / part for part in parts])


def find_mmproj(
    name: str, model: Path, revision: str | None, cache_dir: str | None, token: str | bool | None
) -> Path | None:
    """Finds or downloads the vision tower's file for the model `name`, whose file is `model`."""
    place = name.rpartition(":")[0] or name
    if Path(name).expanduser().exists() or Path(place).expanduser().exists():
        # A folder may hold many models, so the names must agree.
        beside = [file.name for file in model.parent.glob("*.gguf")]
        own = [file for file in beside if _stem(model.name).startswith(_stem(file))]
        chosen = _choose_mmproj(own)
        return model.with_name(chosen) if chosen else None
    repository = HubRepository(place, revision, cache_dir, token)
    assert repository.folder
    chosen = _choose_mmproj(_list(repository.folder))
    if not chosen and repository.unknown_among([_ANY_MMPROJ]):
        if chosen := _choose_mmproj(repository.list_files() or []):
            repository.fetch([chosen])
        elif repository.is_reachable:
            repository.fetch_optional([_ANY_MMPROJ])
    return repository.folder / chosen if chosen else None


def _stem(file: str) -> str:
    """A file's name, without what only says how it is stored."""
    words = r"mmproj|\.gguf$|\bmodel\b|\b(b?f|fp|i?q)[0-9]\w*"
    return re.sub(r"[^a-z0-9]", "", re.sub(words, "", file.lower()))


def _choose_mmproj(files: Iterable[str]) -> str | None:
    """Prefers the most specific name, and then 16 bits."""

    def rank(file: str) -> tuple[int, bool, str]:
        return -len(_stem(file)), "f16" not in file.lower(), file

    found = [file for file in files if "mmproj" in file.lower() and file.lower().endswith(".gguf")]
    return min(found, key=rank, default=None)


def _list(folder: Path) -> list[str]:
    """Lists GGUF files, one level down too: large models often have a subfolder for each type."""
    files = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [str(file.relative_to(folder)) for file in files]


def _models_among(files: Iterable[str]) -> dict[str, str]:
    """Maps each model's name, without part numbers, to one of its files. It skips vision files."""
    return {
        _PART.sub("", file): file
        for file in files
        if file.lower().endswith(".gguf") and "mmproj" not in file.lower()
    }


def _matches(files: Iterable[str], tag: str) -> list[str]:
    """Returns a file of each model with this tag. The whole tag must match: F16 isn't BF16."""
    ending = re.escape(tag.lower().removesuffix(".gguf")) + r"\.gguf$"
    models = _models_among(files)
    found = [name for name in models if re.search(rf"(^|[-._/]){ending}", name.lower())]
    plain = [name for name in found if not re.search(rf"-ud-{ending}", name.lower())]
    return [models[name] for name in plain or found]  # UD-Q4_K_M is a tag of its own


def _choose(place: str, files: list[str], tags: tuple[str, ...]) -> list[str]:
    models = _models_among(files)
    found = next(filter(None, (_matches(files, tag) for tag in tags)), [])
    if not found and tags is DEFAULT_TAGS and len(models) == 1:
        found = list(models.values())
    if len(found) == 1:
        return _all_parts(found[0])
    problem = "several files" if found else "no GGUF file"
    choices = ", ".join(sorted(found or models)) or "none"
    raise ModelError(
        f"{place} has {problem} for {' or '.join(tags)}. Put a tag or a file's name after a colon. "
        f"It has: {choices}."
    )


def _all_parts(file: str) -> list[str]:
    if not (part := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{n:05}-of-{part[2]}", file) for n in range(1, max(int(part[2]), 1) + 1)]


def _require(parts: list[Path]) -> list[Path]:
    for part in parts:
        if not part.is_file():
            raise ModelError(f"The part {part} of this split model is missing. Fetch it too.")
    return [part.absolute() for part in parts]
