"""Downloads from a stand-in for the hub, which can't list trees."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from camshaft import ModelError
from camshaft.config import build_config
from camshaft.frontend.model.files import SENTENCE_FILES, ModelFiles
from camshaft.frontend.model.gguf.choosing import find_mmproj, find_parts
from camshaft.frontend.model.loading import find_model
from tests.support.gguf_models import save_quantized_model

FIRST_COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.append(path := urlsplit(self.path).path)
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit = revision if len(revision) == 40 else hub.commit
        status, headers = 200, {"X-Repo-Commit": commit}
        content = {"commit": commit, "name": name}
        if path.startswith("/api/") and "/tree/" not in path:
            content = {
                "id": "o/r",
                "sha": commit,
                "siblings": [
                    {"rfilename": n, "size": len(hub.contents.get(n, ""))} for n in hub.files
                ],
            }
        elif name not in hub.files:
            status = 404
            headers = {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        body = hub.contents.get(name) or json.dumps(content).encode()
        self.send_response(status)
        headers |= {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": str(len(body))}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.contents = [], {}
        server.files = ["config.json", "tokenizer.json", "model.safetensors"]
        server.commit = FIRST_COMMIT
        server.is_mirror = False
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def open_model(cache):
    return ModelFiles("o/r", cache_dir=str(cache), token=False)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_the_second_start_needs_no_network(hub, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    open_model(tmp_path)
    assert (tmp_path / "assets").exists() == is_mirror
    hub.asked.clear()
    open_model(tmp_path).require_certainty(SENTENCE_FILES)
    assert not hub.asked


def test_weights_come_from_the_cached_commit_after_the_branch_has_moved(hub, tmp_path):
    open_model(tmp_path)
    hub.commit = "b" * 40
    files = open_model(tmp_path)
    files.fetch(["model.safetensors"])
    assert files.read_json("model.safetensors")["commit"] == FIRST_COMMIT


def test_a_repository_without_a_model_is_refused(hub, tmp_path):
    hub.files = ["README.md"]
    with pytest.raises(ModelError, match=r"o/r has no config\.json"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "mamba"}, "architecture is 'mamba'"),
        ({"*.rope.scaling.type": "dynamic", "*.rope.scaling.factor": 2.0}, "rope_type"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer is 'new'"),
    ],
)
def test_a_gguf_file_is_refused_from_its_header(hub, tmp_path, changes, message):
    def find(**metadata):
        hub.contents["m-Q8_0.gguf"] = save_quantized_model(
            tmp_path / "m", ["Q8_0"], **metadata
        ).read_bytes()
        return find_model(build_config({"model": "o/r:Q8_0", "download_dir": str(tmp_path)}))

    hub.files = ["m-Q8_0.gguf"]
    with pytest.raises(ModelError, match=message):
        find(**changes)
    assert not list(tmp_path.rglob("*.gguf"))
    assert find().start.model.weight_files


def test_weights_that_are_only_a_pickle_get_advice(hub, tmp_path):
    hub.files = ["config.json", "modules.json", "pytorch_model.bin"]
    with pytest.raises(ModelError, match=r"pickle.*SentenceTransformer\(NAME\).save_pretrained"):
        ModelFiles("o/r", cache_dir=str(tmp_path)).fetch(["model.safetensors"])
    assert not any(path.endswith(".bin") for path in hub.asked)


@pytest.mark.parametrize("listed", [[], ["mmproj-F32.gguf", "mmproj-F16.gguf"]])
def test_a_repositorys_mmproj_is_asked_for_once(hub, tmp_path, listed):
    hub.files = ["m-Q4_K_M.gguf", *listed]
    where = None, str(tmp_path), False
    [model] = find_parts("o/r:Q4_K_M", *where)
    found = find_mmproj("o/r:Q4_K_M", model, *where)
    assert found == (model.with_name("mmproj-F16.gguf") if listed else None)
    assert not found or found.is_file()
    hub.asked.clear()
    assert find_mmproj("o/r:Q4_K_M", model, *where) == found and not hub.asked
