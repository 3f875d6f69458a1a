"""Reads a vision tower from a GGUF `mmproj` file, as llama.cpp's converter writes them."""

import math
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from camshaft.frontend.model.families.options import Fields, Unsupported, check_value
from camshaft.frontend.model.gguf.container import read_container
from camshaft.protocol.messages import ModelSource
from camshaft.protocol.model_config import ModelConfig

# llama.cpp's types of projector, and the `model_type` whose tower each is
_PROJECTORS = {
    **{"idefics3": "idefics3", "gemma3": "gemma3", "qwen3vl_merger": "qwen3_vl"},
    **{"gemma4v": "gemma4", "gemma4uv": "gemma4_unified"},
}
_OPTIONS = {
    "hidden_size": "embedding_length",
    "mm_embed_dim": "embedding_length",
    "intermediate_size": "feed_forward_length",
    **dict.fromkeys(["num_hidden_layers", "depth"], "block_count"),
    **dict.fromkeys(["num_attention_heads", "num_heads"], "attention.head_count"),
    **dict.fromkeys(["layer_norm_eps", "rms_norm_eps"], "attention.layer_norm_epsilon"),
    **{name: name for name in ("image_size", "patch_size", "spatial_merge_size")},
}
# GGUF's value for each field of `TensorNames`. A field that is None stays so.
_NAMES = {
    **{"layer": "v.blk.{}", "mixer_norm": "ln1", "feed_forward_norm": "ln2"},
    **{"mixer_output_norm": "attn_post_norm", "feed_forward_output_norm": "ffn_post_norm"},
    **{"query_norm": "attn_q_norm", "key_norm": "attn_k_norm", "attention_output": "attn_out"},
    **{"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"},
    **{"final_norm": "v.post_ln", "embedding_norm": "v.patch_norm.2"},
}
_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"


class Mmproj:
    def __init__(self, path: Path) -> None:
        self._path = path
        metadata, self._tensors = read_container([path], is_tower=True)
        given = {
            key.removeprefix("clip.").removeprefix("vision."): v for key, v in metadata.items()
        }
        self._given = Fields(given)
        check_value("projector_type", self._given.get("projector_type"), _PROJECTORS)

    def write_configs(self, text: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what config.json and the image processor's settings would hold."""
        given = self._given
        tensors = self._tensors
        if (width := given["projection_dim"]) != text["hidden_size"]:
            raise Unsupported(f"{self._path.name} is for another model, of the width {width}.")
        kind = _PROJECTORS[given["projector_type"]]
        tower = {ours: given[theirs] for ours, theirs in _OPTIONS.items() if theirs in given}
        tower["hidden_act"] = "silu" if given.get("use_silu") else "gelu_pytorch_tanh"
        processor = {"image_mean": given["image_mean"], "image_std": given["image_std"]}
        config = text | {"model_type": kind, "vision_config": tower}
        scale = given.get("projector.scale_factor")
        if kind == "idefics3":
            config["scale_factor"] = scale
            if "preproc_image_size" in given:
                processor["size"] = {"longest_edge": given["preproc_image_size"]}
        elif kind == "gemma3":
            side = given["image_size"] // given["patch_size"] // (scale or 4)
            config["mm_tokens_per_image"] = side**2
        elif kind == "qwen3_vl":
            stacked = enumerate(given.get("is_deepstack_layers", []))
            tower["deepstack_visual_indexes"] = [layer for layer, is_one in stacked if is_one]
            tower["num_position_embeddings"] = tensors[_POSITIONS].shape[0]
            processor |= {
                f"{end}_pixels": given.get(f"image_{end}_pixels") for end in ("min", "max")
            }
        else:
            # The file doesn't say, but only the small models with per-layer inputs are causal.
            is_causal = text.get("hidden_size_per_layer_input")
            config["use_bidirectional_attention"] = None if is_causal else "vision"
            tower["position_embedding_size"] = tower["mm_posemb_size"] = tensors[_POSITIONS].shape[
                1
            ]
            tower["pooling_kernel_size"] = scale or 3
            tower["standardize"] = "v.std_bias" in tensors
            if norm := tensors.get("v.blk.0.attn_k_norm.weight"):
                [tower["head_dim"]] = norm.shape
                keys = tensors["v.blk.0.attn_k.weight"].shape[0]
                tower["num_key_value_heads"] = keys // tower["head_dim"]
        return config, processor

    def describe_weights(self, shape: ModelConfig) -> ModelSource:
        """Adjusts the tower's config to GGUF's names and conventions."""
        tower = shape.tower
        assert tower
        tensors = self._tensors
        names = shape.tensor_names
        renamed: dict[str, Any] = {
            field: name for field, name in _NAMES.items() if getattr(names, field) is not None
        }
        is_fused = "v.blk.0.attn_qkv.weight" in tensors
        renamed["qkv"] = ("attn_qkv",) if is_fused else ("attn_q", "attn_k", "attn_v")
        if (down := tensors.get("v.blk.0.ffn_down.weight")) and down.shape[0] != shape.hidden_size:
            renamed |= {"up": "ffn_down", "down": "ffn_up"}  # older files have them exchanged
        if tower.pixel_norm:
            renamed["final_norm"] = "v.patch_norm.3"
        matrices = tuple(name for name in (_PATCHES, f"{_PATCHES}.1") if name in tensors)
        for name in matrices:
            outputs, *others = tensors[name].shape
            tensors[name].shape = outputs, math.prod(others)

        last, *stacked = tower.mergers
        only = "mm.model.fc" if "mm.model.fc.weight" in tensors else "mm.input_projection"
        mergers = [
            replace(
                last,
                matrices=("mm.0", "mm.2") if len(last.matrices) == 2 else (only,),
                norm=last.norm and "mm.soft_emb_norm",
                norm_kind=last.norm_kind and "rms",  # the file holds any sum with 1
            )
        ]
        for each in stacked:
            prefix = f"v.deepstack.{each.after_layer}"
            its_matrices = f"{prefix}.fc1", f"{prefix}.fc2"
            mergers.append(replace(each, matrices=its_matrices, norm=f"{prefix}.norm"))
        tower = replace(
            tower,
            pixel_norm=tower.pixel_norm and "v.patch_norm.1",
            patch_matrices=matrices or (_PATCHES,),
            patch_matrix_shape=(shape.hidden_size, 3 * tower.patch_size**2),
            patch_bias=tower.patch_bias and "v.patch_embd.bias",
            channels_first=True,
            positions=_POSITIONS,
            positions_layout="grid" if tower.positions_layout == "grid" else "axis, index",
            standardizer=tower.standardizer and "v.std",
            mergers=tuple(mergers),
        )
        shape = replace(shape, tower=tower, tensor_names=replace(names, **renamed))
        return ModelSource(shape, [str(self._path)], tensors)
