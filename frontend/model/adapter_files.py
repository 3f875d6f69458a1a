"""Reads a LoRA adapter as peft saves it, and checks it against a model."""

import contextlib
import hashlib
import math
import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from typing import IO, Any

import msgspec

from camshaft.config import EngineConfig
from camshaft.errors import ModelError
from camshaft.frontend.model.families.options import Fields, Unsupported
from camshaft.frontend.model.files import TOWER_TENSOR, ModelFiles, read_safetensors_header
from camshaft.protocol.messages import MAX_LORA_RANK, Adapter
from camshaft.protocol.model_config import ModelConfig
from camshaft.protocol.tensor_names import plain_name
from camshaft.system.machine import cache_folder

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# Options that change what an adapter computes, and aren't implemented. Each must be unset.
_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config"),
)
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"  # others change the base
_MERGE = "Merge it into the model with peft's merge_and_unload."
_PADDING = 1.1


def open_adapter(source: str, config: EngineConfig, revision: str | None = None) -> ModelFiles:
    try:
        files = ModelFiles(
            source, revision, None, config.download_dir, config.hf_token, [ADAPTER_CONFIG]
        )
    except OSError as error:
        raise ModelError(f"The adapter {source[:200]} can't be read: {error.strerror}.") from None
    if not files.has(ADAPTER_CONFIG):
        raise ModelError(f"{source} has no {ADAPTER_CONFIG}. Give a folder that peft has saved.")
    return files


def read_adapter(files: ModelFiles, shape: ModelConfig, config: EngineConfig) -> Adapter:
    """The file is copied, so requests keep what they began with even if it is overwritten."""
    options = Fields(files.read_json(ADAPTER_CONFIG))
    with contextlib.ExitStack() as until_it_is_read:
        try:
            _check_options(options)
            if not files.has(_WEIGHTS):
                raise Unsupported(f"it has no {_WEIGHTS}. Save it with safe_serialization=True.")
            original = files.folder.absolute() / _WEIGHTS
            copy = until_it_is_read.enter_context(_unnamed_file())
            with original.open("rb") as file:
                shutil.copyfileobj(file, copy, 1 << 20)
            size = copy.tell()
            copy.seek(0)
            file_digest = hashlib.file_digest(copy, "sha256").digest()  # type: ignore[call-overload]
            copy.seek(0)
            header = read_safetensors_header(copy)
            if (
                copy.tell() + max((t["data_offsets"][1] for t in header.values()), default=0)
                != size
            ):
                raise ValueError(f"{_WEIGHTS} is incomplete")
            scales, weights = _match_matrices(header, options, shape)
        except Unsupported as error:
            raise ModelError(f"The adapter {files.name} can't be used: {error}") from None
        except (OSError, ValueError, TypeError, LookupError, AttributeError, re.error) as error:
            raise ModelError(f"The adapter {files.name} can't be read: {error}.") from None
        [(usual, _)] = Counter(scales.values()).most_common(1)
        is_exact = config.dtype in ("float32", "float") or config.backend == "reference"
        adapter = Adapter(
            digest=hashlib.sha256(
                file_digest + msgspec.json.encode(scales, order="sorted")
            ).digest(),
            file_digest=file_digest,
            file_bytes=size,
            paths=(f"/proc/{os.getpid()}/fd/{copy.fileno()}", str(original)),
            scale=usual,
            other_scales={name: scale for name, scale in scales.items() if scale != usual},
            size=int(
                _PADDING * weights * (4 if is_exact else 2) * (1 + config.tensor_parallel_size) / 2
            ),
            source=files.name,
            changes_tower=any(TOWER_TENSOR.search(name) and "audio" not in name for name in header),
        )
        weakref.finalize(adapter, until_it_is_read.pop_all().close)
    return adapter


def _unnamed_file() -> IO[bytes]:
    """It goes with this process, however that ends. The cache is on a disk, as /tmp may not be."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except (OSError, RuntimeError):
        return tempfile.TemporaryFile()


def _check_options(options: Fields) -> None:
    if (kind := options.get("peft_type", "LORA")) != "LORA":
        raise Unsupported(f"its peft_type is {kind!r}, and not 'LORA'. {_MERGE}")
    unsupported = [name for name in _UNSUPPORTED if options.get(name)]
    if options.get("bias", "none") != "none":
        unsupported.append("bias")
    if options.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    for name in unsupported:
        raise Unsupported(f"its {name} is {options[name]!r}, which isn't supported. {_MERGE}")


def _match_matrices(
    header: dict[str, Any], options: Fields, shape: ModelConfig
) -> tuple[dict[str, float], int]:
    """Returns the scale for each adapted matrix, and the number of all their factors' weights."""
    targets = shape.adaptable_matrices()
    found: dict[str, dict[str, list[int]]] = {}
    for name, tensor in header.items():
        if TOWER_TENSOR.search(name):
            continue
        if not (match := _FACTOR.fullmatch(name)) or plain_name(match[1]) not in targets:
            raise Unsupported(_explain_stray(name, shape))
        if tensor["dtype"] not in ("F32", "F16", "BF16"):
            raise Unsupported(f"{name} is stored as {tensor['dtype']}.")
        found.setdefault(match[1], {})[match[2]] = tensor["shape"]
    if not found:
        raise Unsupported("it changes no matrix of the language model.")
    scales = {}
    weights = 0
    for module, sizes in found.items():
        outputs, inputs = targets[plain_name(module)]
        in_model = module.removeprefix("base_model.model.")
        rank = _by_pattern(options, "rank_pattern", in_model, options.get("r", 8))
        if sizes != (expected := {"A": [rank, inputs], "B": [outputs, rank]}):
            raise Unsupported(
                f"its factors for {in_model} have the shapes {sizes}, but this model and its own "
                f"rank imply {expected}. Its base is {options.get('base_model_name_or_path')}."
            )
        if not 0 < rank <= MAX_LORA_RANK:
            raise Unsupported(f"its rank is {rank}, and the limit is {MAX_LORA_RANK}. {_MERGE}")
        alpha = _by_pattern(options, "alpha_pattern", in_model, options.get("lora_alpha", 8))
        scales[plain_name(module)] = alpha / (
            math.sqrt(rank) if options.get("use_rslora") else rank
        )
        weights += rank * (inputs + outputs)
    return scales, weights


def _by_pattern(options: Fields, option: str, module: str, default: Any) -> Any:
    """As in peft, the first pattern that matches the end of the name, from a dot on."""
    patterns = options.get(option, {})
    return next(
        (patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", module)), default
    )


def _explain_stray(name: str, shape: ModelConfig) -> str:
    if re.search(r"embed|lm_head|\.wte\.", name):
        return f"it changes the embeddings or the head ({name}), which isn't supported. {_MERGE}"
    if shape.expert_share and re.search(r"expert|router|\.gate\.", name):
        return f"it changes experts or their router ({name}), which isn't supported. {_MERGE}"
    return f"its tensor {name} matches no matrix of this {shape.model_type} model."
