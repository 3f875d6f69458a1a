"""Pulled models and Ollama's store, and a daemon that serves them on demand."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import ollama
import pytest

from camshaft import LLM, ModelError, SamplingParams
from camshaft.config import build_config
from camshaft.frontend.model.catalog import find_entry, list_entries
from camshaft.frontend.model.loading import find_model
from camshaft.frontend.model.pulling import pull, remove
from tests.frontend.model.test_hub import hub  # noqa: F401
from tests.support.gguf_models import save_quantized_model
from tests.support.models import CHAT_TEMPLATE
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server, until

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMSHAFT_MODELS_DIR", str(tmp_path / "models"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    metadata = {"tokenizer.chat_template": CHAT_TEMPLATE}
    save_quantized_model(path, ["Q8_0"], is_small=True, **metadata)
    return path


@pytest.fixture
def tiny_hub(hub, tiny_model, gguf):  # noqa: F811
    hub.contents = {path.name: path.read_bytes() for path in Path(tiny_model).iterdir()}
    hub.contents["tiny-Q8_0.gguf"] = gguf.read_bytes()
    hub.files = list(hub.contents)
    return hub


def add_to_ollama(name, model, **layers):
    """Writes what `ollama create` does."""
    store = Path(os.environ["OLLAMA_MODELS"])
    (store / "blobs").mkdir(parents=True, exist_ok=True)

    def layer(kind, content):
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        kind = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}

    config = layer("config", b'{"model_family": "llama", "file_type": "Q8_0"}')
    rest = [layer(kind, text.encode()) for kind, text in layers.items()]
    manifest = {"config": config, "layers": [layer("model", model.read_bytes()), *rest]}
    (path := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))


def files_in(folder):
    return set(folder.glob("models--*/blobs/*"))


def test_rm_removes_only_what_pull_fetched(tiny_hub, tmp_path):
    def settings(name):
        return build_config({"model": name, "download_dir": tmp_path})

    find_model(settings("o/r"), with_weights=False)  # as another program might have
    theirs = files_in(tmp_path)
    pull(settings("o/r"))
    with_weights = files_in(tmp_path)
    pull(settings("o/r"), "twin")
    assert pull(settings("hf.co/o/r:Q8_0")).name == "o/r:Q8_0"
    assert [entry.name for entry in list_entries()] == ["o/r", "twin", "o/r:Q8_0"]

    assert remove("hf.co/o/r:Q8_0")[1] == len(tiny_hub.contents["tiny-Q8_0.gguf"])
    assert remove("o/r:latest")[1] == 0 and files_in(tmp_path) == with_weights  # its twin has them
    assert remove("twin")[1] == len(tiny_hub.contents["model.safetensors"])
    assert files_in(tmp_path) == theirs != set() and not list_entries()
    with pytest.raises(ModelError, match="has been pulled"):
        remove("twin")
    assert Path(pull(settings("o/r")).path, "model.safetensors").exists()


def test_an_entry_of_format_1_is_read_and_a_damaged_or_newer_one_is_skipped(tmp_path, caplog):
    sample = Path(__file__).with_name("data") / "entry_format_1.json"
    (folder := tmp_path / "models").mkdir()
    shutil.copy(sample, folder)
    (folder / "cut.json").write_text(sample.read_text()[:50])
    (folder / "newer.json").write_text(json.dumps(json.loads(sample.read_text()) | {"format": 2}))
    [entry] = list_entries()
    assert (entry.name, entry.card.task, len(entry.fetched)) == ("owner/model", "generate", 1)
    assert "can't be read" in caplog.text and "newer Camshaft" in caplog.text


def test_ollamas_models_keep_their_names_settings_and_files(gguf):
    params = json.dumps({"temperature": 0, "num_ctx": 2, "stop": ["q"]})
    add_to_ollama("registry.ollama.ai/library/tiny/latest", gguf, system="Be brief.", params=params)
    add_to_ollama("registry.ollama.ai/me/tuned/1b", gguf, adapter="")
    add_to_ollama("hf.co/o/r/Q8_0", gguf, params='{"mirostat": 2}')
    assert {each.name for each in list_entries()} == {
        "tiny:latest",
        "me/tuned:1b",
        "hf.co/o/r:Q8_0",
    }
    for name, cause in (("me/tuned:1b", "LoRA adapter"), ("o/r:Q8_0", "mirostat")):
        with pytest.raises(ModelError, match=cause):
            LLM(name)
    with pytest.raises(ModelError, match="ollama rm"):
        remove("tiny")
    with LLM("tiny") as llm:
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0, stop=["q"])
        assert "Be brief." in llm.chat(HELLO)[0].prompt
        assert "Be brief." not in llm.chat([{"role": "system", "content": "."}, *HELLO])[0].prompt


def test_a_daemon_without_a_model_serves_what_is_pulled(tiny_model, embedder, gguf, tiny_hub):
    def loaded():
        return [each.model for each in client.ps().models]

    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{tiny_hub.server_port}"}
    with Server("--keep-alive=-1", env=environment) as server:
        client = ollama.Client(server.url)
        assert server.request("/health").status == 200 and not client.list().models
        assert "camshaft pull" in server.complete(prompt="a").json()["error"]["message"]
        for name in (str(tiny_model), "o/r", "hf.co/o/r:Q8_0", "../models"):
            assert server.complete(prompt="a", model=name).status == 404
            assert server.request("/api/pull", {"model": name}).status == 403
        assert not tiny_hub.asked

        assert "Pulled e" in run(CAMSHAFT, "pull", embedder, "--as", "e").stdout
        pull(build_config({"model": tiny_model}), "chat")
        add_to_ollama("registry.ollama.ai/library/tiny/1b", gguf)
        assert [each.id for each in server.openai.models.list()] == ["e", "chat", "tiny:1b"]
        assert "tiny:1b" in run(CAMSHAFT, "list").stdout and not loaded()
        assert client.generate("chat", keep_alive=0).done_reason == "unload"  # for this once
        assert server.complete(prompt="a").json()["model"] == "chat"
        assert client.show("chat").capabilities == ["completion"]
        assert client.chat("tiny:1b", HELLO, options={"num_predict": 1}, keep_alive="1ms").done
        until(lambda: loaded() == ["chat:latest"])

        assert "Its files stay" in run(CAMSHAFT, "rm", "chat").stdout
        assert server.complete(prompt="a", model="chat").status == 404
        server.read_log_until("Unloading chat")
        assert Path(tiny_model, "model.safetensors").exists()


@pytest.mark.long
def test_with_allow_pull_a_client_fetches_from_the_hub_and_opens_no_path(
    tiny_hub, tiny_model, tmp_path, monkeypatch
):
    shutil.copytree(tiny_model, tmp_path / "private" / "model")
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{tiny_hub.server_port}"}
    with Server("--allow-pull", "--download-dir", tmp_path / "cache", env=environment) as server:
        client = ollama.Client(server.url)
        for name in ("private/model", "private/model:Q8_0", "./private/model", str(tiny_model)):
            with pytest.raises(ollama.ResponseError, match="a name on the hub"):
                client.pull(name)
        with pytest.raises(ollama.ResponseError, match="no GGUF file"):
            list(client.pull("o/r:Q2_K", stream=True))
        assert [each.status for each in client.pull("hf.co/o/r:Q8_0", stream=True)][-1] == "success"
        assert client.generate("hf.co/o/r:Q8_0", "a", options={"num_predict": 2}).eval_count
        client.delete("hf.co/o/r:Q8_0")
        assert not client.list().models and not find_entry("o/r:Q8_0")
