"""Chooses the number formats that the kernels compute with, from the settings and the CPU."""

from typing import Literal, NamedTuple

from camshaft.config import EngineConfig
from camshaft.workers.backends.cpu.codegen.host import MULTIPLIES_BFLOAT16, MULTIPLIES_INT16
from camshaft.workers.backends.cpu.kernels.operation import BFLOAT16_PAIRS, FLOAT16, FLOAT32

_CACHE_NAMES = {FLOAT32: "float32", FLOAT16: "float16", BFLOAT16_PAIRS: "bfloat16"}


class Arithmetic(NamedTuple):
    """The formats of weights and of the KV cache. Sums are always float32 or exact integers."""

    linear: Literal["float32", "bfloat16", "int16", "int8"]  # for matrices stored as floats
    cache_format: int
    expands_quantized: bool  # to float32, rather than multiply them as bytes

    @property
    def cache_name(self) -> str:
        return _CACHE_NAMES[self.cache_format]


def choose_arithmetic(config: EngineConfig) -> Arithmetic:
    """Resolve the settings. `auto` is the fastest choice that keeps perplexity within 0.1%.

    x86 multiplies int16 twice as fast as float32, and as fast as bfloat16, which is less exact.
    """
    chosen = Arithmetic("float32", FLOAT32, config.dtype in ("float32", "float"))
    if config.dtype == "auto" and MULTIPLIES_INT16:
        cache_format = BFLOAT16_PAIRS if MULTIPLIES_BFLOAT16 else FLOAT16
        chosen = chosen._replace(linear="int16", cache_format=cache_format)
    elif config.dtype == "bfloat16" and MULTIPLIES_BFLOAT16:
        chosen = chosen._replace(linear="bfloat16", cache_format=BFLOAT16_PAIRS)
    if config.quantization == "int8":
        chosen = chosen._replace(linear="int8", expands_quantized=False)
    if config.kv_cache_dtype == "float16":
        chosen = chosen._replace(cache_format=FLOAT16)
    return chosen
