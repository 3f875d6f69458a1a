"""Qwen3: a norm on each head's query and key."""

from camshaft.frontend.model.families import llama, qwen2
from camshaft.frontend.model.families.options import Description, Fields

ARCHITECTURES = ("Qwen3ForCausalLM",)
HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def describe(given: Fields) -> Description:
    given.setdefault("head_dim", 128)
    return llama.describe(given, qwen2.mixers(given)) | {"tensor_names": HEAD_NORMS}
