"""Reads the options of config.json that families share, in their older and newer spellings."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

Description = dict[str, Any]  # the fields of one of the structs in `protocol.model_config`

_LayerCount = Annotated[int, msgspec.Meta(ge=1, le=4096)]
_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh"),
    "gelu": "gelu",
}


class Unsupported(Exception):
    """The model has an option that isn't implemented. The message names it."""


class Fields(dict[str, Any]):
    """A config.json without its nulls. `nulls` serves the few options where null means "off"."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in config.items() if value is not None})
        self.nulls = config.keys() - self.keys()

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self[name] for name in names if name in self}


def check_value(option: str, value: Any, implemented: Collection[Any]) -> None:
    """Raises `Unsupported` if an option's value isn't among those that are implemented."""
    if value not in tuple(implemented):  # a tuple, because the value may be unhashable
        remedy = " or ".join(map(repr, implemented)) or "none"
        raise Unsupported(f"its {option} is {value!r}. Use a model with {remedy}.")


def refuse_unless(given: Mapping[str, Any], **implemented: Collection[Any]) -> None:
    """Checks the value of each listed option that is given."""
    for option, values in implemented.items():
        if option in given:
            check_value(option, given[option], values)


def read_activation(given: Fields, option: str, default: str) -> str:
    name = given.get(option, default)
    check_value(option, name, _ACTIVATIONS)
    return _ACTIVATIONS[name]


def read_rotary(
    given: Fields, parameters: Mapping[str, Any], theta: float, may_be_partial: bool = False
) -> Description:
    """Describe the rotary embedding. `theta` is the default for `rope_theta`."""
    rotary = {"rope_theta": theta, **Fields(parameters)}
    rotary.setdefault("rope_type", rotary.get("type", "default"))
    refuse_unless(
        given | rotary,
        rope_type=("default", "linear", "llama3", "yarn", "proportional"),
        rope_interleaved=(False,),
    )
    if not may_be_partial and rotary["rope_type"] != "proportional":
        refuse_unless(given | rotary, partial_rotary_factor=(1,))
    longest = given.get("max_position_embeddings", 2048)
    original = given.get("original_max_position_embeddings", longest)
    original = rotary.setdefault("original_max_position_embeddings", original)
    if rotary["rope_type"] == "yarn":
        growth = 0.1 * math.log(max(rotary.setdefault("factor", longest / original), 1))
        scale = rotary.get("mscale")
        all_dim = rotary.get("mscale_all_dim")
        if not (scale and all_dim):
            scale = 1
            all_dim = 0
        rotary.setdefault("attention_factor", (1 + scale * growth) / (1 + all_dim * growth))
    else:
        rotary.pop("attention_factor", None)
    return rotary


def layer_numbers(given: Fields, option: str = "num_hidden_layers") -> range:
    try:
        return range(msgspec.convert(given.get(option), _LayerCount))
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"{error} - at `$.{option}`") from None


def read_per_layer(given: Fields, option: str, default: list[Any]) -> list[Any]:
    values = list(given.get(option, default))
    if len(values) < (count := len(layer_numbers(given))):
        raise msgspec.ValidationError(f"{option} has {len(values)} entries for {count} layers")
    return values[:count]


def read_layer_types(given: Fields, special: str, default: list[bool]) -> list[bool]:
    """A flag for each layer: true if its type is `special`, false for full attention."""
    kinds = given.get("layer_types", [])
    for kind in kinds:
        check_value("layer_types", kind, ("full_attention", special))
    if not kinds:
        return default
    return [kind == special for kind in read_per_layer(given, "layer_types", [])]


def all_but_every(period: int, given: Fields) -> list[bool]:
    """A flag for each layer, false for every `period`th one."""
    return [(layer + 1) % period != 0 for layer in layer_numbers(given)]
