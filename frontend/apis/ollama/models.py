"""Describes models as Ollama's `tags`, `ps` and `show` do."""

import time

from camshaft.frontend.apis.bodies import Json
from camshaft.frontend.apis.ollama.reply import write_time
from camshaft.frontend.engine.local_engine import LocalEngine
from camshaft.frontend.model.catalog import Card
from camshaft.frontend.service.status import ModelStatus

VERSION = "0.12.0"  # the version whose fields are spoken. Clients refuse one that is too old
_FOR_EVER_SECONDS = 100 * 365 * 86400


def describe_listed(name: str, card: Card) -> Json:
    name = name if ":" in name else f"{name}:latest"  # clients look a model up by its full name
    return {
        "name": name,
        "model": name,
        "modified_at": write_time(card.modified_at),
        "size": card.size,
        "digest": card.digest,
        "details": _details(card),
    }


def describe_loaded(status: ModelStatus, card: Card, is_on_gpu: bool) -> Json:
    size = (status.allowed_bytes if is_on_gpu else status.memory_bytes) or card.size
    left = _FOR_EVER_SECONDS if status.unloads_in_seconds is None else status.unloads_in_seconds
    return describe_listed(status.name, card) | {
        "size": size,
        "size_vram": size if is_on_gpu else 0,
        "expires_at": write_time(time.time() + left),
        "context_length": status.max_model_len,
    }


def describe_in_full(engine: LocalEngine, card: Card) -> Json:
    info = engine.info
    generates = info.task == "generate"
    tokenizer = engine.tokenizer
    template = tokenizer.chat_template.source
    end = tokenizer.chat_template.thought_syntax.end
    capabilities = {
        "completion": generates,
        "tools": generates and info.markup.calls,
        "vision": info.takes_images,
        "insert": generates and tokenizer.infill,
        "thinking": generates and (end in template or tokenizer.token_id(end) is not None),
        "embedding": info.task == "embed",
    }
    if capabilities["insert"]:  # Continue sends a suffix only if it finds that word
        template = "{# A request's .Suffix is filled in without this template. #}" + template
    model_info = {"context_length": info.max_model_len, "embedding_length": info.vector_size}
    return {
        "capabilities": [name for name, has_it in capabilities.items() if has_it],
        "details": _details(card),
        "template": template,
        "system": engine.config.default_system_prompt or "",
        "model_info": {
            "general.architecture": card.family,
            **{f"{card.family}.{name}": value for name, value in model_info.items()},
        },
        "modified_at": write_time(card.modified_at),
    }


def _details(card: Card) -> Json:
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": card.parameters,
        "quantization_level": card.quantization,
    }
