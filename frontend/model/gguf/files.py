"""Presents a GGUF model as a folder of Hugging Face's settings files, which is kept in the cache.

Rebuilding a large vocabulary takes seconds, so that is done only once for each file.
"""

import atexit
import contextlib
import hashlib
import inspect
import logging
import shutil
import tempfile
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from camshaft.errors import ModelError
from camshaft.frontend.model.families.options import Unsupported, check_value
from camshaft.frontend.model.files import ModelFiles
from camshaft.frontend.model.gguf import architectures
from camshaft.frontend.model.gguf.container import Container, read_container
from camshaft.frontend.model.gguf.pooling import write_pooling_files
from camshaft.frontend.model.gguf.tensors import adapt_shape
from camshaft.frontend.model.gguf.vocabulary import Vocabulary
from camshaft.protocol.gguf_tensors import GgufTensor
from camshaft.protocol.messages import ModelSource
from camshaft.protocol.model_config import ModelConfig
from camshaft.system.machine import cache_folder

logger = logging.getLogger(__name__)

_DETAILS_FILE = "gguf.json"
# Fields of generation_config.json, and their names under GGUF's `general.sampling`
_SAMPLING = {
    **{"temperature": "temp", "repetition_penalty": "penalty_repeat"},
    **{"top_k": "top_k", "top_p": "top_p", "min_p": "min_p"},
    **{name: name for name in ("mirostat", "xtc_probability", "penalty_last_n", "sequence")},
}


class _Details(msgspec.Struct):
    """The information that a Hugging Face folder has no file for."""

    tensors: dict[str, GgufTensor]
    frequency_divisors: list[float]
    tokenizer_problem: str = ""  # it matters only if no other tokenizer is given


class GgufFiles(ModelFiles):
    def __init__(self, name: str, parts: list[Path], translated: Path | None = None) -> None:
        super().__init__(str(translated or _translated_folder(name, parts)), needs=None)
        self.name = name
        self.parts = parts
        self._details = msgspec.convert(self.read_json(_DETAILS_FILE), _Details)

    def require(self, file_name: str) -> None:
        if file_name == "tokenizer.json" and (problem := self._details.tokenizer_problem):
            raise ModelError(
                f"The tokenizer of {self.name} can't be rebuilt: {problem} Or name the original "
                "model's with --tokenizer."
            )
        super().require(file_name)

    def adapt_shape(self, shape: ModelConfig) -> ModelConfig:
        details = self._details
        return adapt_shape(shape, details.tensors, details.frequency_divisors)

    def describe_weights(self, shape: ModelConfig) -> ModelSource:
        return ModelSource(shape, list(map(str, self.parts)), self._details.tensors)

    def fetch_weights(self, shape: ModelConfig, is_text_only: bool = False) -> ModelSource:
        return self.describe_weights(shape)


@contextlib.contextmanager
def preview(name: str, header: Container) -> Iterator[GgufFiles]:
    """Presents a model that isn't downloaded yet, so that it can be checked."""
    with tempfile.TemporaryDirectory(prefix="camshaft-") as folder:
        _write_files(Path(folder), _translate(name, header, lambda tensor: [1.0]))
        yield GgufFiles(name, [], Path(folder))


def _translated_folder(name: str, parts: list[Path]) -> Path:
    """Returns the folder of settings files, and writes it if the cache lacks it.

    Its name changes with the model's files, and with the code that translates them.
    """
    digest = hashlib.sha256()
    code = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(GgufTensor))]
    for path in [*parts, *code]:
        found = path.stat()
        digest.update(ascii((path, found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode())
    try:
        folder = cache_folder() / "gguf" / digest.hexdigest()[:16]
        if (folder / _DETAILS_FILE).is_file():
            return folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
    except (OSError, RuntimeError) as error:
        logger.warning("%s is parsed at every start (%s). Set XDG_CACHE_HOME.", name, error)
        folder = unfinished = Path(tempfile.mkdtemp(prefix="camshaft-"))
    atexit.register(shutil.rmtree, unfinished, ignore_errors=True)  # unless it has been renamed
    _write_files(unfinished, _translate(name, read_container(parts), partial(_read_floats, parts)))
    try:
        return unfinished.rename(folder)
    except OSError:  # another process was quicker
        return unfinished


def _write_files(folder: Path, files: dict[str, Any]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(
            content.encode() if isinstance(content, str) else msgspec.json.encode(content)
        )


def _translate(
    name: str, header: Container, read_floats: Callable[[GgufTensor], list[float]]
) -> dict[str, Any]:
    metadata, tensors = header
    try:
        if metadata.get("general.architecture") == "phi3":
            for kind in ("long", "short"):
                if factors := tensors.pop(f"rope_factors_{kind}.weight", None):
                    metadata[f"{kind}_factor"] = read_floats(factors)
        config = architectures.write_config(metadata, tensors)
        vocabulary = Vocabulary(metadata)
        sampling = {
            ours: metadata.get(f"general.sampling.{its}") for ours, its in _SAMPLING.items()
        }
        sampling["eos_token_id"] = vocabulary.eos_token_ids()
        sampling["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
        divisors = tensors.get("rope_freqs.weight")
        details = _Details(tensors, read_floats(divisors) if divisors else [])
        files = write_pooling_files(metadata, tensors, config) | {
            "config.json": config,
            "generation_config.json": sampling,
            "tokenizer_config.json": vocabulary.tokenizer_config(),
            _DETAILS_FILE: details,
        }
        try:
            files["tokenizer.json"] = vocabulary.tokenizer()
        except Unsupported as error:
            details.tokenizer_problem = str(error)
    except Unsupported as error:
        raise ModelError(f"{name} is not supported: {error}") from None
    except (TypeError, ValueError, AttributeError, LookupError, ZeroDivisionError) as error:
        raise ModelError(f"The metadata of {name} is not valid: {error}") from None
    return files


def _read_floats(parts: list[Path], tensor: GgufTensor) -> list[float]:
    check_value("type of the rotary factors", tensor.type_name, ("F32",))
    with parts[tensor.file].open("rb") as file:
        file.seek(tensor.offset)
        return array("f", file.read(tensor.size)).tolist()
