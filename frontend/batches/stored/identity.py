"""Tells whether the daemon still has the model with which a batch began."""

import hashlib
from pathlib import Path

import msgspec

from camshaft.frontend.apis.api import Api
from camshaft.frontend.batches.stored.batch import ModelIdentity

# The settings that change an answer. The rest change only when it comes.
_SETTINGS = (
    *("dtype", "quantization", "kv_cache_dtype", "hf_overrides", "seed"),
    *("tokenizer", "tokenizer_revision", "chat_template", "default_chat_template_kwargs"),
    *("generation_config", "override_generation_config", "reasoning_parser", "tool_call_parser"),
    *("runner", "convert", "pooler_config", "batch_invariant"),
)
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of each file of weights. Reading it all would take minutes


def identify(api: Api) -> ModelIdentity:
    digest = hashlib.sha256()
    for path in map(Path, api.engine.weight_files):
        digest.update((size := path.stat().st_size).to_bytes(8))
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    settings = {name: msgspec.to_builtins(getattr(api.engine.config, name)) for name in _SETTINGS}
    return ModelIdentity(api.model_names, digest.hexdigest(), settings)


def find_difference(then: ModelIdentity, now: ModelIdentity) -> str | None:
    remedy = "It goes on when the daemon is started as it was. Or cancel it."
    if then.weights != now.weights:
        return f"It began with other weights, served as {then.names[0]!r}. {remedy}"
    for name in then.names:
        if name not in now.names:
            return f"Its lines may name the model {name!r}, which is no longer served. {remedy}"
    for name, value in then.settings.items():
        if now.settings.get(name, value) != value:
            return f"It began with another {name}. {remedy}"
    return None
