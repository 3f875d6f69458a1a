"""The models that this machine has by name: those that were pulled, and those in Ollama's store.

A pulled model's files are in the Hugging Face cache, and its `Entry` is a JSON file in the models'
folder. Ollama's store is only ever read.
"""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from camshaft.errors import InvalidRequestError, warn_once
from camshaft.frontend.model.generation_config import SAMPLING_DEFAULTS
from camshaft.frontend.model.ollama_options import read_options
from camshaft.frontend.service.interface import ModelTask
from camshaft.system.machine import models_folder

logger = logging.getLogger(__name__)

ENTRY_FORMAT = 1
_SYSTEM_STORE = Path("/usr/share/ollama/.ollama/models")  # where Ollama's own installer puts it
_LAYER = "application/vnd.ollama.image."
_UNSUPPORTED_LAYERS = {"adapter": "a LoRA adapter", "messages": "example messages"}


class Card(msgspec.Struct, frozen=True):
    """What can be said of a model without loading it."""

    task: ModelTask
    family: str
    format: str  # "safetensors" or "gguf"
    parameters: str  # such as "1.7B"
    quantization: str  # such as "Q4_K_M" or "BF16"
    size: int  # of its weight files, in bytes
    digest: str  # changes when they do
    modified_at: float


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    """A model on this machine. It is saved, and printed by `list --json`, under these names."""

    format: int = ENTRY_FORMAT
    name: str
    source: str  # "hub", "path" or "ollama"
    path: str  # its folder or GGUF file
    card: Card
    pulled_at: float
    settings: dict[str, Any] = {}  # engine settings that are part of the model
    problem: str = ""  # why it can't be served
    files: list[str] = []  # all that it uses in the Hugging Face cache
    fetched: list[str] = []  # those of them that `pull` downloaded


def canonical_name(name: str) -> str:
    """Drops what Ollama's spelling adds: `hf.co/owner/repo:latest` is `owner/repo`."""
    return re.sub(r"^(hf|huggingface)\.co/", "", name).removesuffix(":latest")


def list_entries() -> list[Entry]:
    """Lists pulled models, oldest first, and then Ollama's, unless their names are taken."""
    by_name: dict[str, Entry] = {}
    for entries in (list_pulled(), _list_ollama()):
        for entry in sorted(entries, key=lambda entry: entry.pulled_at):
            by_name.setdefault(canonical_name(entry.name), entry)
    return list(by_name.values())


def find_entry(name: str) -> Entry | None:
    wanted = canonical_name(name)
    return next((each for each in list_entries() if canonical_name(each.name) == wanted), None)


def entry_path(name: str) -> Path:
    digest = hashlib.sha256(canonical_name(name).encode(errors="surrogatepass")).hexdigest()
    return models_folder() / f"{digest[:32]}.json"


def list_pulled() -> Iterator[Entry]:
    with contextlib.suppress(RuntimeError):  # there is no home folder
        for path in models_folder().glob("*.json"):
            try:
                entry = msgspec.json.decode(path.read_bytes(), type=Entry)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                warn_once(logger, f"Skipped {path}, which can't be read: {error}")
                continue
            if entry.format > ENTRY_FORMAT:
                warn_once(logger, f"Skipped {entry.name}, which a newer Camshaft has pulled.")
            else:
                yield entry


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str
    size: int = 0


class _Manifest(msgspec.Struct):
    config: _Layer
    layers: list[_Layer]


def _list_ollama() -> Iterator[Entry]:
    chosen = os.environ.get("OLLAMA_MODELS")
    own = Path(os.path.expanduser("~/.ollama/models"))  # noqa: PTH111  (it never raises)
    for store in [Path(chosen)] if chosen else [own, _SYSTEM_STORE]:
        with contextlib.suppress(OSError):
            for path in store.absolute().glob("manifests/*/*/*/*"):  # host, owner, model and tag
                # A manifest may be half written, or describe a model in Ollama's cloud.
                with contextlib.suppress(OSError, ValueError, LookupError, msgspec.DecodeError):
                    yield _read_manifest(path)


def _read_manifest(path: Path) -> Entry:
    def blob(layer: _Layer) -> Path:
        if not re.fullmatch("sha256:[0-9a-f]{64}", layer.digest):
            raise ValueError(layer.digest)
        return path.parents[4] / "blobs" / layer.digest.replace(":", "-")

    def read_object(layer: _Layer) -> dict[str, Any]:
        return msgspec.json.decode(blob(layer).read_bytes(), type=dict[str, Any])

    manifest = msgspec.json.decode(content := path.read_bytes(), type=_Manifest)
    layers = {layer.media_type.removeprefix(_LAYER): layer for layer in manifest.layers}
    config = read_object(manifest.config)
    name = "/".join(path.parts[-4:-1]).removeprefix("registry.ollama.ai/").removeprefix("library/")
    family = str(config.get("model_family", ""))
    card = Card(
        task="embed" if "bert" in family else "generate",
        family=family,
        format="gguf",
        parameters=str(config.get("model_type", "")),
        quantization=str(config.get("file_type", "")),
        size=layers["model"].size,
        digest=hashlib.sha256(content).hexdigest(),
        modified_at=path.stat().st_mtime,
    )
    settings: dict[str, Any] = {}
    problems = [
        f"It has {what}, which Camshaft can't apply."
        for kind, what in _UNSUPPORTED_LAYERS.items()
        if kind in layers
    ]
    if "projector" in layers:
        settings["mmproj"] = str(blob(layers["projector"]))
    if "system" in layers:
        settings["default_system_prompt"] = blob(layers["system"]).read_text()
    try:
        sampling = read_options(read_object(layers["params"])) if "params" in layers else {}
        settings["override_generation_config"] = {
            its: sampling[ours] for its, ours in SAMPLING_DEFAULTS.items() if ours in sampling
        }
        if sampling.get("seed") is not None:
            problems.append("It fixes a seed, which only a request can do here.")
    except InvalidRequestError as error:
        problems.append(str(error))
    return Entry(
        name=f"{name}:{path.name}",
        source="ollama",
        path=str(blob(layers["model"])),
        card=card,
        pulled_at=card.modified_at,
        settings=settings,
        problem=" ".join(problems),
    )
