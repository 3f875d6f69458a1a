"""Translates Ollama's `options`, which its requests and its stored models both have."""

from typing import Any

from camshaft.errors import InvalidRequestError

# Their names in `SamplingParams`. Options that only place or size a model have no effect here.
_SAMPLING = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
# Options that aren't implemented, and the values at which they change nothing
_UNSUPPORTED = {"mirostat": (0,), "typical_p": (1,), "tfs_z": (1,), "penalize_newline": (True,)}


def read_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns keywords for `SamplingParams`."""
    options = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in options.items()
        if value is not None
    }
    sampling = {ours: options[its] for its, ours in _SAMPLING.items() if its in options}
    for name in ("seed", "max_tokens"):  # negative: random, and no limit
        if isinstance(sampling.get(name), int) and sampling[name] < 0:
            sampling[name] = None
    has_penalty = sampling.get("repetition_penalty", 1) != 1
    neutral = _UNSUPPORTED | ({"repeat_last_n": (-1, 0)} if has_penalty else {})
    for name, values in neutral.items():
        if options.get(name, values[0]) not in values:
            problem = f"The option {name} is not supported. Leave it out, or use {values[0]}."
            raise InvalidRequestError(problem, name)
    if options.get("repeat_last_n") == 0:
        sampling["repetition_penalty"] = 1
    return sampling
