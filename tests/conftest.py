"""Shared fixtures. GPU machines load this too, where no client library may be installed."""

import contextlib
import os
import shutil
import signal
import uuid

import pytest

from camshaft import LLM
from tests.support.agent_model import save_agent_model
from tests.support.models import save_scripted_model, save_tiny_model
from tests.support.processes import CHECKOUT
from tests.support.sentence_models import save_body, save_embedder
from tests.support.servers import Server

with contextlib.suppress(ImportError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.register_profile("long", max_examples=20_000, deadline=None, database=None)
    settings.load_profile("seeded")  # `make properties` picks the other

# A background job inherits an ignored SIGINT, and would pass that on to what tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """`-m gpu` runs the CUDA back end on a GPU. Any other run is on the CPU alone.

    Triton reads its mode when it is imported, so one run can't have both.
    """
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    # Tests run side by side, and torch's threads spin while they wait for a busy core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def runtime_folder(tmp_path_factory):
    """Keeps the tests from the user's own daemons and state. Its path is too long for a socket."""
    folder = tmp_path_factory.mktemp("run") / ("long" * 25)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAMSHAFT_RUNTIME_DIR", str(folder))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("CAMSHAFT_KV_DIR", str(tmp_path_factory.mktemp("kv")))
        patch.setenv("CAMSHAFT_MODELS_DIR", str(tmp_path_factory.mktemp("models")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        for name in ("CAMSHAFT_API_KEY", "VLLM_API_KEY"):
            patch.delenv(name, raising=False)
        yield folder


@pytest.fixture(autouse=True)
def kv_folder(tmp_path_factory, monkeypatch):
    """An engine that a test starts finds no KV of another test's. The folder isn't made yet."""
    folder = tmp_path_factory.getbasetemp() / f"kv-{uuid.uuid4().hex}"
    monkeypatch.setenv("CAMSHAFT_KV_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session")
def llm(tiny_model):
    """Shared, so a test must leave nothing running on it."""
    with LLM(tiny_model, device="cpu") as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tiny_model, runtime_folder):
    """The default daemon. Shared, like `llm`."""
    with Server(tiny_model, "--served-model-name", "tiny", name="default") as running:
        yield running


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory, runtime_folder):
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    with Server(model, "--max-model-len", 32, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent_server(agent_model, runtime_folder):
    """With no flag for tools or thoughts."""
    with Server(agent_model, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "find: "})


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return save_body(tmp_path_factory.mktemp("reranker"), is_reranker=True)


@pytest.fixture(scope="session")
def slow_model(tmp_path_factory):
    """Its requests can run for minutes, so a test never races one to its end."""
    return save_tiny_model(tmp_path_factory.mktemp("slow"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="session")
def rough_copy(tmp_path_factory):
    """A draft model for `tiny_model`, which is often right and often wrong."""

    def blur(model):
        model.lm_head.weight.mul_(model.lm_head.weight.clone().uniform_(0.7, 1.3))

    return save_tiny_model(tmp_path_factory.mktemp("draft"), edit=blur)


@pytest.fixture
def steady_clock(monkeypatch):
    """For a test that counts drafts: engines that it starts report the same step times every
    run.
    """
    folder = CHECKOUT / "tests" / "support" / "steady_clock"
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
