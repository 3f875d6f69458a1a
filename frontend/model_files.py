"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub, in that order."""

import json
from pathlib import Path
from typing import Any

from camshaft.errors import ModelError

_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]


class ModelFiles:
    """Fetches the small files at once, and the weights only when asked: a refusal is quick."""

    def __init__(self, name: str, revision: str | None = None, needs: str = "config.json") -> None:
        self.name = name
        self.folder = Path(name).expanduser()
        self._commit: str | None = None
        if not name or not self.folder.is_dir():
            self.folder = _fetch(name, revision, _SETTINGS_FILES, required=[needs])
            self._commit = self.folder.name
        if not (self.folder / needs).is_file():
            raise ModelError(f"{name} has no {needs}. Use a model saved in Hugging Face's format.")

    def read_text(self, file_name: str) -> str | None:
        try:
            return (self.folder / file_name).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"Can't read {file_name} of {self.name}: {error}") from None

    def read_json(self, file_name: str) -> dict[str, Any]:
        """A missing file reads as empty."""
        try:
            content = json.loads(self.read_text(file_name) or "{}")
        except json.JSONDecodeError as error:
            raise ModelError(f"{file_name} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{file_name} of {self.name} must hold a JSON object.")
        return content

    def fetch_weights(self) -> list[str]:
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {})
        names = sorted(set(shards.values())) or ["model.safetensors"]
        if self._commit:
            _fetch(self.name, self._commit, names, required=names)
        for name in names:
            if not (self.folder / name).is_file():
                raise ModelError(
                    f"{self.name} has no {name}. Camshaft reads only safetensors: fetch the file, "
                    "or save the model again with transformers."
                )
        return [str((self.folder / name).absolute()) for name in names]


def _fetch(name: str, revision: str | None, files: list[str], required: list[str]) -> Path:
    """The network is used only if the cache lacks something, so a cached model works offline."""
    from huggingface_hub import errors, snapshot_download

    try:
        try:
            cached = snapshot_download(
                name, revision=revision, allow_patterns=files, local_files_only=True
            )
            if all((Path(cached) / file).is_file() for file in required):
                return Path(cached)
        except errors.EntryNotFoundError:
            pass
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.HFValidationError:
        problem = "is neither a folder nor a name of the form owner/model. Check the path."
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}."
    except errors.RepositoryNotFoundError:
        problem = (
            "is neither a folder nor a model on huggingface.co. Check the spelling; for a private "
            "model, run `hf auth login`."
        )
    except Exception as error:  # the HTTP library's own errors come through too
        problem = (
            "is not a folder, is not in the cache, and could not be downloaded. Check the name, "
            f"the connection and HF_HUB_OFFLINE. ({str(error).strip().splitlines()[0]})"
        )
    raise ModelError(f"{name!r} {problem}")
