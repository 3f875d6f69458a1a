"""The language model of Qwen3-VL: Qwen3, with or without experts."""

from camshaft.frontend.model.families import qwen3, qwen3_moe
from camshaft.frontend.model.families.options import Description, Fields

ARCHITECTURES = "Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"


def describe(given: Fields) -> Description:
    if "moe" not in given["model_type"]:
        return qwen3.describe(given)
    names = qwen3.HEAD_NORMS | {"experts_are_transposed": True}
    return qwen3_moe.describe(Fields(given | {"norm_topk_prob": True})) | {"tensor_names": names}
