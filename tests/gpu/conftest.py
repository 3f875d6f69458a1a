"""These tests run the CUDA back end on CPU tensors, under Triton's interpreter. With `-m gpu`, the
same tests run on a real GPU. They need no package beyond pytest and Camshaft's own dependencies.
"""

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    wants_gpu = request.config.option.markexpr == "gpu"
    if request.param == "cuda" and not wants_gpu:
        pytest.skip("`-m gpu` runs it")
    if wants_gpu and not torch.cuda.is_available():
        pytest.exit("torch sees no GPU. Without `-m gpu`, the tests run under the interpreter.", 1)
    return request.param
