"""These tests run the CUDA back end on CPU tensors under Triton's interpreter. Marked `gpu`, the
same tests run on a real GPU. Triton reads its mode on import, so one pytest run has one mode.
"""

import os

import pytest

from tests.conftest import ON_GPU

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if (request.param == "cuda") != ON_GPU:
        pytest.skip("`make gpu-check` runs on a GPU, and `make test` under the interpreter")
    return request.param
