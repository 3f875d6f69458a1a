import shutil

import pytest

from camshaft import LLM
from tests.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session")
def llm(tiny_model):
    """Shared, so a test must leave nothing running on it."""
    with LLM(tiny_model) as engine:
        yield engine
