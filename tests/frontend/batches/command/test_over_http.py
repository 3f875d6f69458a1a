"""`run-batch --url`, against a server that sends scripted replies."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from camshaft.errors import ConfigError, DaemonError, OverloadedError
from camshaft.frontend.batches.command import over_http
from camshaft.frontend.batches.command.over_http import HttpDaemon

ROUTE = "/v1/completions"
ERROR = json.dumps({"error": {"message": "m", "type": "t", "param": None}}).encode()
HANG_UP = None, b""


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, b'{"data": [{"max_num_seqs": 7}]}')

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.barrier.wait()
        self.answer(*(self.server.script.pop(0) if self.server.script else (200, b"{}")))

    def answer(self, status, body):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        if status:
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Scripted)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.barrier = threading.Barrier(1)
        self.script = []
        self.asked = []
        self.bodies = []


@pytest.fixture
def scripted():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.barrier.abort()
        server.shutdown()


def send(daemon):
    return asyncio.run(daemon.answer(ROUTE, b'{"prompt": "a"}'))


def test_requests_go_directly_to_the_url_with_the_key(scripted, monkeypatch):
    # Through a proxy, the path would be a whole URL.
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, scripted.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    url = scripted.url.replace("//", "//user:password@") + "/prefix/v1/?query"
    daemon = HttpDaemon(url, "key\n", 12)
    assert (daemon.count_slots(), send(daemon)) == (7, (200, b"{}"))
    assert scripted.asked == [(f"/prefix{path}", "Bearer key") for path in ("/v1/models", ROUTE)]
    assert scripted.bodies == [{"prompt": "a", "stream": False, "store": False, "priority": 12}]


def test_hundreds_of_lines_are_in_flight_at_once(scripted):
    async def send_all():
        return await asyncio.gather(*(daemon.answer(ROUTE, b"{}") for _ in range(200)))

    daemon = HttpDaemon(scripted.url, None, 10)
    scripted.barrier = threading.Barrier(200)
    assert asyncio.run(send_all()) == [(200, b"{}")] * 200


@pytest.mark.parametrize("fault", [HANG_UP, (502, b"<html>"), (502, b"{}")], ids=str)
def test_a_line_is_sent_again_until_the_daemon_itself_answers(scripted, fault, monkeypatch):
    scripted.script = [fault, (400, ERROR), fault]
    assert send(HttpDaemon(scripted.url, None, 10)) == (400, ERROR)
    monkeypatch.setattr(over_http, "_RETRY_SECONDS", -1)
    with pytest.raises(DaemonError, match=r"has stopped answering: \w"):
        send(HttpDaemon(scripted.url, None, 10))


@pytest.mark.parametrize(("status", "error"), [(401, DaemonError), (429, OverloadedError)])
def test_a_refusal_is_not_taken_for_the_lines_answer(scripted, status, error):
    scripted.script = [(status, ERROR)]
    with pytest.raises(error):
        send(HttpDaemon(scripted.url, None, 10))


@pytest.mark.parametrize("url", ["host:8000", "ftp://h", "http://", "http://h:x", "http://h:70000"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ConfigError, match="--url"):
        HttpDaemon(url, None, 10)
