import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from camshaft import ModelError
from camshaft.frontend.model.gguf.choosing import find_parts, names_gguf
from tests.support.processes import CAMSHAFT, CHECKOUT, run

FILES = [
    *("m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m-Q8_0.gguf", "m-IQ4_XS.gguf"),
    *("m-UD-Q4_K_M.gguf", "m.q4_k_m.gguf", "a-Q5_0.gguf", "b-Q5_0.gguf"),
    *("Q6_K/m-Q6_K-00002-of-00002.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
]


def fill(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def chosen(name, cache=None):
    assert names_gguf(str(name))
    return [part.name for part in find_parts(str(name), None, cache, None)]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", ["m.q4_k_m.gguf"]),
        (":f16", ["m-F16.gguf"]),
        (":BF16", ["m-BF16.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":a-Q5_0.gguf", ["a-Q5_0.gguf"]),
        (":Q6_K", ["m-Q6_K-00001-of-00002.gguf", "m-Q6_K-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_matches_whole_and_in_any_case(tmp_path, tag, expected):
    assert chosen(f"{fill(tmp_path, FILES)}{tag}") == expected


def test_without_a_tag_q8_0_comes_second(tmp_path):
    assert chosen(fill(tmp_path, FILES[:5])) == ["m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("tag", "message"), [("Q4_XS", "no GGUF file.*m-F16.gguf"), ("Q5_0", "several.*a-Q5_0.*b-Q5_0")]
)
def test_a_doubtful_tag_lists_the_choices(tmp_path, tag, message):
    with pytest.raises(ModelError, match=message):
        chosen(f"{fill(tmp_path, FILES)}:{tag}")


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="There is no file"):
        chosen(tmp_path / "m.gguf")


def test_a_folder_of_safetensors_is_not_taken_for_gguf(tmp_path):
    assert not names_gguf(str(fill(tmp_path / "m-GGUF", ["model.safetensors", "m-F16.gguf"])))


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as its client needs for a repository with `FILES`."""

    commit = "a" * 40

    def do_GET(self):
        self.server.asked.append((self.command, path := urlsplit(self.path).path))
        body = b"GGUF"
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": 10**15} for name in FILES]
            body = json.dumps({"id": "o/r", "sha": self.commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", etag(path.partition(f"{self.commit}/")[2]))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


def etag(name):
    return hashlib.sha1(name.encode()).hexdigest()


def test_only_the_chosen_parts_are_downloaded_and_then_the_hub_is_not_needed(tmp_path):
    def find(tag, **environment):
        program = f"from {__name__} import *; print(chosen('o/r:{tag}', {str(tmp_path)!r}))"
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        return run(sys.executable, "-c", program, env=os.environ | environment, cwd=CHECKOUT)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        too_large = "generate", "o/r:Q6_K", "Hi", "--download-dir", tmp_path
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        assert (
            "weights take 2000000.0 GB"
            in run(CAMSHAFT, *too_large, env=os.environ | endpoint).stderr
        )
        assert not list(tmp_path.rglob("*.gguf"))
        first = find("q6_k")
        assert "m-Q6_K-00002-of-00002.gguf" in first.stdout, first.stderr
        assert len(list(tmp_path.rglob("*.gguf"))) == 2
        hub.asked.clear()
        assert find("Q6_K").stdout == first.stdout and not hub.asked
        assert "The cache has no F16 file" in find("F16", HF_HUB_OFFLINE="1").stderr
        assert "m-F16.gguf" in find("F16").stdout
        hub.shutdown()
