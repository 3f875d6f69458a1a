"""Qwen3: a norm on each head's query and key."""

from typing import Any

from camshaft.frontend.model.families import llama, qwen2
from camshaft.frontend.model.families.options import Fields

ARCHITECTURES = ("Qwen3ForCausalLM",)
HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def describe(given: Fields) -> dict[str, Any]:
    given.setdefault("head_dim", 128)
    return llama.describe(given) | qwen2.read_window(given) | {"tensor_names": HEAD_NORMS}
