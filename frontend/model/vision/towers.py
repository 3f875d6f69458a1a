"""Each family's vision tower, from its `vision_config` and its image processor's settings."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from camshaft.frontend.images import layouts
from camshaft.frontend.model.families import gemma3, llama
from camshaft.frontend.model.families.options import (
    Description,
    Fields,
    Unsupported,
    read_activation,
    refuse_unless,
)

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's filters
_SIGLIP = {
    **{"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12},
    **{"num_attention_heads": 16, "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6},
}
_QWEN = {
    **{"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
    **{"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2},
    "num_position_embeddings": 2304,
}
_GEMMA4 = {
    **{"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "head_dim": 64},
    **{"num_attention_heads": 12, "num_key_value_heads": 12, "rms_norm_eps": 1e-6},
    **{"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240},
    **{"mm_embed_dim": 3840, "mm_posemb_size": 1120},
}
_WITH_BIASES = {"norm": "layer", "qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}


class Vision(NamedTuple):
    shape: Description  # the tower's `ModelConfig`
    layout: layouts.Layout
    pictures: Description  # the language model's `PictureConfig`
    rotary_sections: Sequence[int] = ()  # if its rotary has axes, each one's number of frequencies
    options: tuple[str, ...] = ()  # the processor's settings that the user may override


def _pixel_scaling(processor: Fields, normalizes: bool = True) -> Description:
    refuse_unless(processor, do_resize=(True,), do_rescale=(True,))
    if not math.isclose(processor.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        refuse_unless(processor, rescale_factor=(1 / 255,))
    if not processor.get("do_normalize", normalizes):
        return {"pixel_mean": [0] * 3, "pixel_deviation": [1] * 3}
    return {
        "pixel_mean": processor.get("image_mean", [0.5] * 3),
        "pixel_deviation": processor.get("image_std", [0.5] * 3),
    }


def _siglip(tower: Fields, processor: Fields, prefix: str, merging: Description) -> Description:
    width = tower["hidden_size"]
    patch = tower["patch_size"]
    side = tower["image_size"] // patch
    if side % merging["merge_size"]:
        raise Unsupported(f"its {side} patches on a side don't make whole tokens.")
    layer = llama.plain_layer(width, tower["num_attention_heads"], tower["intermediate_size"])
    return _WITH_BIASES | {
        "hidden_size": width,
        "layers": [layer] * tower["num_hidden_layers"],
        "rms_norm_eps": tower["layer_norm_eps"],
        "activation": read_activation(tower, "hidden_act", "gelu_pytorch_tanh"),
        "tensor_names": {
            **{"layer": f"{prefix}.encoder.layers.{{}}", "final_norm": f"{prefix}.post_layernorm"},
            **{"mixer_norm": "layer_norm1", "feed_forward_norm": "layer_norm2"},
            **{"attention_output": "self_attn.out_proj"},
            **{"gate": None, "up": "mlp.fc1", "down": "mlp.fc2"},
        },
        "tower": {
            **_pixel_scaling(processor),
            **merging,
            "patch_size": patch,
            "max_tokens": (side // merging["merge_size"]) ** 2,
            "patch_matrices": [f"{prefix}.embeddings.patch_embedding.weight"],
            "patch_matrix_shape": [width, 3, patch, patch],
            "patch_bias": f"{prefix}.embeddings.patch_embedding.bias",
            "positions": f"{prefix}.embeddings.position_embedding.weight",
            "positions_on_a_side": side,
        },
    }


def _smolvlm(given: Fields, tower: Fields, processor: Fields) -> Vision:
    tower = Fields(_SIGLIP | tower)
    merge = given.get("scale_factor", 2)
    side = tower["image_size"]
    refuse_unless(processor, max_image_size=({"longest_edge": side},))
    merging = {
        "merge_size": merge,
        "mergers": [{"matrices": ["connector.modality_projection.proj"]}],
    }
    layout = layouts.Tiles(
        token_pixels=merge * tower["patch_size"],
        resample=processor.get("resample", _LANCZOS),
        tile_side=side,
        longest_side=processor.get("size", {"longest_edge": 4 * side})["longest_edge"],
        splits=processor.get("do_image_splitting", True),
    )
    shape = _siglip(tower, processor, "vision_model", merging)
    return Vision(shape, layout, {}, options=("size", "do_image_splitting"))


def _gemma3(given: Fields, tower: Fields, processor: Fields) -> Vision:
    tower = Fields(
        _SIGLIP | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16} | tower
    )
    side = tower["image_size"]
    refuse_unless(processor, do_pan_and_scan=(False,), size=({"height": side, "width": side},))
    merge = side // tower["patch_size"] // math.isqrt(given.get("mm_tokens_per_image", 256))
    merger = {
        "norm_kind": "rms_plus_one",
        "norm": "multi_modal_projector.mm_soft_emb_norm",
        "epsilon": tower["layer_norm_eps"],
        "matrices": ["multi_modal_projector.mm_input_projection"],
        "is_transposed": True,
    }
    merging = {"merge_size": merge, "averages": True, "mergers": [merger]}
    layout = layouts.Square(
        token_pixels=merge * tower["patch_size"],
        resample=processor.get("resample", _BILINEAR),
        is_indivisible=True,
        side=side,
    )
    shape = _siglip(tower, processor, "vision_tower", merging)
    return Vision(shape, layout, {"sees_ahead_in": "all"}, options=("do_pan_and_scan",))


def _axial_rotary(tower: Fields, theta: float, head_dim: int, axes: tuple[int, int]) -> Description:
    options = Fields(tower.get("rope_parameters", {}))
    refuse_unless(options, rope_type=("axial", "default"))
    if head_dim % 4:
        raise Unsupported(f"its heads of {head_dim} can't rotate along two axes.")
    return {
        "rope_type": "axial",
        "rope_theta": options.get("rope_theta", theta),
        "axes": [axis for axis in axes for _ in range(head_dim // 4)],
    }


def _qwen(given: Fields, tower: Fields, processor: Fields) -> Vision:
    is_qwen3_5 = given["model_type"].startswith("qwen3_5")
    tower = Fields(_QWEN | tower)
    width = tower["hidden_size"]
    patch = tower["patch_size"]
    merge = tower["spatial_merge_size"]
    rotary = given.get("rope_scaling") or given.get("rope_parameters", {})
    refuse_unless(rotary, mrope_interleaved=(True,))
    usual_sections = [11, 11, 10] if is_qwen3_5 else [24, 20, 20]
    sections = given.get("mrope_section") or rotary.get("mrope_section", usual_sections)
    size = processor.get("size", {})
    layout = layouts.BoundedArea(
        token_pixels=merge * patch,
        resample=processor.get("resample", _BICUBIC),
        min_pixels=processor.get("min_pixels", size.get("shortest_edge", 256**2)),
        max_pixels=processor.get("max_pixels", size.get("longest_edge", 4096**2)),
    )
    layer = llama.plain_layer(width, tower["num_heads"], tower["intermediate_size"])
    layer["mixer"]["rotary"] = _axial_rotary(tower, 1e4, layer["mixer"]["head_dim"], (1, 2))

    def merger(prefix: str) -> Description:
        return {"matrices": [f"{prefix}.linear_fc1", f"{prefix}.linear_fc2"], "has_bias": True}

    mergers = [merger("visual.merger")]
    for index, after in enumerate(
        [] if is_qwen3_5 else tower.get("deepstack_visual_indexes", [8, 16, 24])
    ):
        prefix = f"visual.deepstack_merger_list.{index}"
        norm = {"norm_kind": "layer", "norm": f"{prefix}.norm"}
        mergers.append(merger(prefix) | norm | {"after_layer": after})
    shape = _WITH_BIASES | {
        "hidden_size": width,
        "layers": [layer] * tower["depth"],
        "activation": read_activation(tower, "hidden_act", "gelu_pytorch_tanh"),
        "tensor_names": {
            **{"layer": "visual.blocks.{}", "final_norm": "visual.merger.norm"},
            **{"mixer_norm": "norm1", "feed_forward_norm": "norm2"},
            **{"qkv": ["attn.qkv"], "attention_output": "attn.proj"},
            **{"gate": None, "up": "mlp.linear_fc1", "down": "mlp.linear_fc2"},
        },
        "tower": {
            **_pixel_scaling(processor),
            **{"patch_size": patch, "merge_size": merge, "max_tokens": layout.max_tokens},
            "patch_matrices": ["visual.patch_embed.proj.weight"],
            "patch_matrix_shape": [width, 3, tower["temporal_patch_size"], patch, patch],
            "patch_bias": "visual.patch_embed.proj.bias",
            "positions": "visual.pos_embed.weight",
            "positions_on_a_side": math.isqrt(tower["num_position_embeddings"]),
            "mergers": mergers,
        },
    }
    pictures = {"added_layers": len(mergers) - 1}
    return Vision(shape, layout, pictures, sections, ("size", "min_pixels", "max_pixels"))


def _gemma4(given: Fields, tower: Fields, processor: Fields) -> Vision:
    tower = Fields(_GEMMA4 | tower)
    is_unified = given["model_type"].startswith("gemma4_unified")
    usual = "vision" if is_unified and "use_bidirectional_attention" not in given.nulls else None
    sees_ahead = given.get("use_bidirectional_attention", usual) == "vision"
    layout = layouts.FixedArea(
        token_pixels=tower["patch_size"] * tower["pooling_kernel_size"],
        resample=processor.get("resample", _BICUBIC),
        is_indivisible=sees_ahead,
        max_tokens=processor.get("max_soft_tokens", 280),
    )
    shape = _gemma4_without_layers(tower) if is_unified else _gemma4_with_layers(tower)
    scaling = _pixel_scaling(processor, normalizes=False)
    if not is_unified:  # the tower itself then maps 0 and 1 to -1 and 1
        means, deviations = scaling.values()
        scaling["pixel_mean"] = [m + d / 2 for m, d in zip(means, deviations, strict=True)]
        scaling["pixel_deviation"] = [each / 2 for each in deviations]
    if layout.max_tokens * shape["tower"]["merge_size"] > shape["tower"]["positions_on_a_side"]:
        raise Unsupported(f"it has too few positions for max_soft_tokens={layout.max_tokens}.")
    merger = {"norm_kind": "rms", "epsilon": tower["rms_norm_eps"]}
    shape["tower"] |= scaling | {
        "max_tokens": layout.max_tokens,
        "channels_first": False,
        "mergers": [merger | {"matrices": ["embed_vision.embedding_projection"]}],
    }
    pictures = {"sees_ahead_in": "windowed" if sees_ahead else "none"}
    if not is_unified and given.get("hidden_size_per_layer_input", True):
        pictures["stand_in_token"] = given.get("pad_token_id", 0)
    return Vision(shape, layout, pictures, options=("max_soft_tokens",))


def _gemma4_with_layers(tower: Fields) -> Description:
    width = tower["hidden_size"]
    patch = tower["patch_size"]
    attention = llama.attention(tower, _axial_rotary(tower, 100.0, tower["head_dim"], (2, 1)))
    layer = {
        "mixer": attention | {"query_scale": 1.0, "normalizes_values": True},
        "feed_forward": llama.dense(tower["intermediate_size"]),
    }
    return {
        **tower.pick("hidden_size", "rms_norm_eps"),
        "layers": [layer] * tower["num_hidden_layers"],
        "activation": read_activation(tower, "hidden_activation", "gelu_pytorch_tanh"),
        "tensor_names": {
            **gemma3.NAMES,
            **{"layer": "vision_tower.encoder.layers.{}", "final_norm": None},
            "qkv": [f"self_attn.{each}_proj.linear" for each in "qkv"],
            "attention_output": "self_attn.o_proj.linear",
            **{each: f"mlp.{each}_proj.linear" for each in ("gate", "up", "down")},
        },
        "tower": {
            **{"patch_size": patch, "merge_size": tower["pooling_kernel_size"]},
            "patch_matrices": ["vision_tower.patch_embedder.input_proj.weight"],
            "patch_matrix_shape": [width, 3 * patch**2],
            "positions": "vision_tower.patch_embedder.position_embedding_table",
            "positions_layout": "axis, index",
            "positions_on_a_side": tower["position_embedding_size"],
            **{"rotates_by_halves": True, "averages": True, "average_scale": width**0.5},
            "standardizer": "vision_tower.std" if tower.get("standardize") else None,
        },
    }


def _gemma4_without_layers(tower: Fields) -> Description:
    """Gemma 4 12B embeds each token's pixels at once, and leaves the rest to the language model."""
    width = tower["mm_embed_dim"]
    patch = tower["patch_size"] * tower["pooling_kernel_size"]
    return {
        **{"hidden_size": width, "layers": [], "norm": "layer", "rms_norm_eps": 1e-5},
        "tensor_names": {
            "embedding_norm": "vision_embedder.patch_ln2",
            "final_norm": "vision_embedder.pos_norm",
        },
        "tower": {
            **{"patch_size": patch, "merge_size": 1, "pixel_norm": "vision_embedder.patch_ln1"},
            "patch_matrices": ["vision_embedder.patch_dense.weight"],
            "patch_matrix_shape": [width, 3 * patch**2],
            "patch_bias": "vision_embedder.patch_dense.bias",
            "positions": "vision_embedder.pos_embedding",
            "positions_layout": "index, axis",
            "positions_on_a_side": tower["mm_posemb_size"],
        },
    }


# By `model_type`. Each takes the language model's config, the tower's and the processor's.
TOWERS: dict[Any, Callable[[Fields, Fields, Fields], Vision]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    "gemma3": _gemma3,
    **dict.fromkeys(["gemma4", "gemma4_unified"], _gemma4),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _qwen),
}
