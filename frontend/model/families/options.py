"""Reads the options of config.json that families share, in their older and newer spellings."""

import math
from collections.abc import Mapping
from typing import Any

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh"),
}


class Unsupported(Exception):
    """Its text names the option."""


class Fields(dict[str, Any]):
    """A null counts as left out. `nulls` is for the few options where it means "off"."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in config.items() if value is not None})
        self.nulls = config.keys() - self.keys()

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}


def refuse_unless(given: Mapping[str, Any], **implemented: tuple[Any, ...]) -> None:
    for option, values in implemented.items():
        if option in given and given[option] not in values:
            remedy = " or ".join(map(repr, values)) or "none"
            raise Unsupported(f"its {option} is {given[option]!r}. Use a model with {remedy}.")


def read_activation(given: Fields, option: str, default: str) -> str:
    refuse_unless(given, **{option: tuple(_ACTIVATIONS)})
    return _ACTIVATIONS[given.get(option, default)]


def read_rotary(given: Fields, parameters: Mapping[str, Any], theta: float) -> dict[str, Any]:
    """`theta` counts if the parameters have none."""
    rotary = {"rope_theta": theta, **Fields(parameters)}
    rotary.setdefault("rope_type", rotary.get("type", "default"))
    refuse_unless(
        given | rotary,
        rope_type=("default", "linear", "llama3", "yarn"),
        rope_interleaved=(False,),
        partial_rotary_factor=(1,),
    )
    longest = given.get("max_position_embeddings", 2048)
    original = given.get("original_max_position_embeddings", longest)
    original = rotary.setdefault("original_max_position_embeddings", original)
    if rotary["rope_type"] == "yarn":
        growth = 0.1 * math.log(max(rotary.setdefault("factor", longest / original), 1))
        scale, all_dim = rotary.get("mscale"), rotary.get("mscale_all_dim")
        if not (scale and all_dim):
            scale, all_dim = 1, 0
        rotary.setdefault("attention_factor", (1 + scale * growth) / (1 + all_dim * growth))
    return rotary


def read_sliding(given: Fields, window: int | None, layers: list[int]) -> dict[str, Any]:
    """`layers` slide, unless the file lists each layer's type."""
    if "layer_types" in given:
        for kind in given["layer_types"]:
            refuse_unless(
                {"layer_types": kind}, layer_types=("full_attention", "sliding_attention")
            )
        layers = [n for n, kind in enumerate(given["layer_types"]) if kind == "sliding_attention"]
    return {"sliding_window": window, "sliding_layers": layers} if window else {}
