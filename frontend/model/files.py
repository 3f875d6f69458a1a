"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub, in that order."""

import json
import logging
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from camshaft.errors import ModelError
from camshaft.frontend.model.hub import HubRepository
from camshaft.protocol.messages import ModelSource
from camshaft.protocol.model_config import ModelConfig

logger = logging.getLogger(__name__)

SENTENCE_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    *SENTENCE_FILES,
]
TOWER_TENSOR = re.compile(
    r"(^|\.)(visual|vision_\w+|embed_vision|connector|multi_modal_projector|\w*audio\w*)\."
)


def read_safetensors_header(file: IO[bytes]) -> dict[str, Any]:
    """The library would import numpy, which the frontend does without."""
    header: dict[str, Any] = json.loads(
        file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27))
    )
    header.pop("__metadata__", None)
    return header


class ModelFiles:
    """A model's folder. Small files are fetched at once and weights last, so a refusal is quick."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        needs: str | None = "config.json",
        cache_dir: str | None = None,
        token: str | bool | None = None,
        small_files: Sequence[str] = _SETTINGS_FILES,
    ) -> None:
        self.name = name
        # A checksum of each file that was read, by which a stored batch notices an edit.
        self.checksums: dict[str, int | None] = {}  # None: the file is missing
        self.folder = Path(name).expanduser()
        self._repository: HubRepository | None = None
        if not name or not self.folder.is_dir():
            self._repository = HubRepository(name, revision, cache_dir, token)
            self._repository.fetch_optional(small_files)
            if not self._repository.folder:  # the repository has none of these files
                raise self._missing_file_error(
                    needs
                    or ("tokenizer.json" if small_files is _SETTINGS_FILES else small_files[0])
                )
            self.folder = self._repository.folder
            if not self._repository.is_reachable:
                self._check_partial_cache(self._repository.unknown_among(small_files))
        if needs:
            self.require(needs)

    def require(self, file_name: str) -> None:
        if (self.folder / file_name).is_file():
            return
        if self._repository and not self._repository.is_reachable:
            raise self._partial_cache_error(file_name)
        raise self._missing_file_error(file_name)

    def has(self, file_name: str) -> bool:
        """Checks whether the model has an optional file, and fetches it if so."""
        if self._repository and self._repository.is_reachable:
            self._repository.fetch_optional([file_name])
        return (self.folder / file_name).is_file()

    def read_text(self, file_name: str) -> str | None:
        try:
            text = (self.folder / file_name).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            text = None
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"Can't read {file_name} of {self.name}: {error}") from None
        self.checksums[file_name] = None if text is None else zlib.crc32(text.encode())
        return text

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Reads a JSON object. A missing file reads as empty."""
        content = self.read_any_json(file_name, "{}")
        if not isinstance(content, dict):
            raise ModelError(f"{file_name} of {self.name} must hold a JSON object.")
        return content

    def read_any_json(self, file_name: str, if_missing: str) -> Any:
        try:
            return json.loads(self.read_text(file_name) or if_missing)
        except json.JSONDecodeError as error:
            raise ModelError(f"{file_name} of {self.name} is not valid JSON: {error}") from None

    def fetch(self, file_names: list[str]) -> list[str]:
        """Fetches files that must exist, and returns their paths."""
        if self._repository:
            self._repository.fetch(file_names)
        for name in file_names:
            if not (self.folder / name).is_file():
                raise ModelError(f"{self.name} has no {name}. {self._advise_on_weights()}")
        return [str((self.folder / name).absolute()) for name in file_names]

    def require_certainty(self, file_names: list[str]) -> None:
        """Refuses a partial cache: each optional file must be there, or known to be absent."""
        for name in self._repository.unknown_among(file_names) if self._repository else ():
            raise self._partial_cache_error(name)

    def adapt_shape(self, shape: ModelConfig) -> ModelConfig:
        """Lets another format adjust the config, if its tensors differ from config.json's."""
        return shape

    def describe_weights(self, shape: ModelConfig) -> ModelSource:
        """Returns what is known of the weights without downloading them."""
        return ModelSource(shape, [])

    def has_tower_tensors(self) -> bool:
        """Some people publish a vision model's text half, with its config.json unchanged."""
        names = self.read_json("model.safetensors.index.json").get("weight_map")
        if not names:
            with (self.folder / "model.safetensors").open("rb") as file:
                names = read_safetensors_header(file)
        return any(TOWER_TENSOR.search(name) and "audio" not in name for name in names)

    def fetch_weights(self, shape: ModelConfig, is_text_only: bool = False) -> ModelSource:
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {})
        if is_text_only:
            shards = {name: its for name, its in shards.items() if not TOWER_TENSOR.search(name)}
        names = sorted(set(shards.values())) or ["model.safetensors"]
        projections = shape.pooler.projections if shape.pooler else ()
        folders = [each.name.rpartition("/")[0] for each in projections if "/" in each.name]
        modules = {f"{each}/": self.fetch([f"{each}/model.safetensors"])[0] for each in folders}
        return ModelSource(shape, self.fetch(names), None, modules)

    def _advise_on_weights(self) -> str:
        listed = self._repository and self._repository.list_files()
        names = listed or [path.name for path in self.folder.iterdir()]
        if not any(name.startswith("pytorch_model") for name in names):
            return (
                "Fetch the file, or save the model again with transformers. For a GGUF file, add "
                "its tag, as in :Q4_K_M."
            )
        loader = "AutoModelForCausalLM.from_pretrained(NAME)"
        if "modules.json" in names:
            loader = "SentenceTransformer(NAME)"
        return (
            "Its weights are a pickle, which can run any code, so Camshaft doesn't read them. If "
            f"you trust them, convert them with {loader}.save_pretrained(FOLDER), and serve that "
            "folder. Or use a GGUF file of the model."
        )

    def _check_partial_cache(self, unknown: list[str]) -> None:
        """Refuses or warns, given the files that aren't cached while the hub can't be reached."""
        if "tokenizer_config.json" in unknown and "tokenizer.json" not in unknown:
            raise self._partial_cache_error("tokenizer_config.json")
        # Many models have neither of these, so a complete copy may look just the same.
        doubtful = ["generation_config.json"]
        if "chat_template" not in self.read_json("tokenizer_config.json"):
            doubtful.append("chat_template.jinja")
        if missing := [file for file in unknown if file in doubtful]:
            logger.warning(
                "The cached copy of %s has no %s, and the hub can't be asked whether it should. "
                "Start once with a connection to settle that.",
                self.name,
                " or ".join(missing),
            )

    def _missing_file_error(self, file_name: str) -> ModelError:
        return ModelError(
            f"{self.name} has no {file_name}. Use a model saved in Hugging Face's format. For a "
            "GGUF file, add its tag, as in :Q4_K_M."
        )

    def _partial_cache_error(self, file_name: str) -> ModelError:
        return ModelError(
            f"The cache holds only part of {self.name}: it lacks {file_name}, and the hub can't be "
            "reached. Start once with a connection, and without HF_HUB_OFFLINE."
        )
