import runpy
from pathlib import Path

import numpy as np
import pytest

from camshaft import ConfigError
from camshaft.config import build_config
from tests.support.processes import CHECKOUT


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 1}, "Did you mean 'max_num_seqs'"),
        ({"colour": 1}, "Remove it, or use one of"),
        ({"max_num_seqs": 0}, "max_num_seqs can't be 0.*>= 1"),
        ({"max_num_seqs": 1.5}, "max_num_seqs"),
        ({"seed": 10**30}, "seed"),
        ({"block_size": 24}, "multiple of 16"),
        ({"scheduling_policy": "lifo"}, "Use one of: fcfs, priority"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization"),
        ({"max_num_scheduled_tokens": 9, "max_num_batched_tokens": 8}, "Lower the first"),
        ({"quantization": "awq"}, "leave it out: its config.json says how"),
        ({"kv_cache_dtype": "fp8"}, "Use one of: auto, float16, int8"),
        ({"quantization": "int8", "backend": "reference"}, "only on the CPU back end"),
        ({"kv_cache_dtype": "float16", "backend": "reference"}, "only on the CPU back end"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_config({"model": "m", **settings})


def test_paths_and_numpy_numbers_are_settings():
    config = build_config({"model": Path("m"), "max_num_seqs": np.int64(3)})
    assert (config.model, config.max_num_seqs) == ("m", 3)


def test_the_written_pages_are_up_to_date():
    for page, render in runpy.run_path(str(CHECKOUT / "docs" / "write_pages.py"))["PAGES"].items():
        assert page.read_text() == render(), "run `make docs`"
