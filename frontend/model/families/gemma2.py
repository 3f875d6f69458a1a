"""Gemma 2: Gemma 3 with caps on attention scores and on logits, in place of norms on heads."""

from camshaft.frontend.model.families import gemma3, llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    all_but_every,
    refuse_unless,
)

ARCHITECTURES = ("Gemma2ForCausalLM",)
_DEFAULTS = {
    **{"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096},
    **{"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    **{"max_position_embeddings": 8192, "tie_word_embeddings": True},
}


def describe(given: Fields) -> Description:
    refuse_unless(given, use_bidirectional_attention=(False,))
    given = Fields(_DEFAULTS | dict.fromkeys(given.nulls) | given)
    scores = {
        "query_scale": given.get("query_pre_attn_scalar", 256) ** -0.5,
        "score_cap": given.get("attn_logit_softcapping"),
    }
    mixers = llama.sliding(given, given.get("sliding_window"), all_but_every(2, given))
    return {
        **llama.describe(given, [mixer | scores for mixer in mixers]),
        **gemma3.shared_by_gemmas(given),
        **given.pick("final_logit_softcapping"),
        "tensor_names": gemma3.OUTPUT_NORMS,
        "norm": "rms_plus_one",
        "overflows_float16": True,
    }
