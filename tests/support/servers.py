"""A real `camshaft serve` process, and clients for it."""

import http.client
import json
import re
import socket
import subprocess
import time
import uuid
from functools import cached_property
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import CAMSHAFT

ENDLESS = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True}  # on `slow_model`


def until(condition, seconds=60):
    """Each try is a round trip to another process, so this needs no sleep."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def events(self):
        *events, done = re.findall(r"^data: (.*)$", self.body.decode(), re.MULTILINE)
        assert done == "[DONE]"
        return [json.loads(event) for event in events]

    def named_events(self):
        """Of a stream in which every frame has an `event:` line."""
        frames = self.body.decode().removesuffix("\n\n").split("\n\n")
        pairs = [re.fullmatch(r"event: (.*)\ndata: (.*)", frame).groups() for frame in frames]
        assert all(json.loads(data)["type"] == name for name, data in pairs)
        return [json.loads(data) for _, data in pairs]


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @cached_property
    def openai(self):
        from openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def request(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        with connection.getresponse() as response:
            return Answer(response.status, response.headers, response.read())

    def complete(self, **body):
        return self.request("/v1/completions", body)

    def begin(self, path="/v1/completions", /, **body):
        """Send a request, and return its socket unread."""
        data, connection = json.dumps(body).encode(), socket.create_connection(self.address, 120)
        head = b"POST %s HTTP/1.1\r\nHost: x\r\nConnection: close\r\n" % path.encode()
        connection.sendall(head + b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        return connection

    def begin_upload(self):
        """Send half a file, and return the socket."""
        connection = socket.create_connection(self.address, 120)
        connection.sendall(
            b"POST /v1/files HTTP/1.1\r\nHost: x\r\nContent-Length: 4000000\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + b"x" * 2_000_000
        )
        return connection

    @property
    def address(self):
        return "127.0.0.1", self.port

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        matching = (s for s in self.samples() if labels.items() <= s.labels.items())
        return sum(sample.value for sample in matching if sample.name == name)

    def wait_for_load(self, running, waiting=0):
        def load():
            values = {sample.name: sample.value for sample in self.samples()}
            return values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]

        until(lambda: load() == (running, waiting))

    def wait_until_idle(self):
        self.wait_for_load(0, 0)
        assert self.metric("vllm:kv_cache_usage_perc") == 0


class Server(Client):
    tracebacks_are_expected = False

    def __init__(self, model, *flags, name=None, env=None):
        self.log = ""  # what has been read of it
        self.name = name or uuid.uuid4().hex[:8]
        command = [CAMSHAFT, "serve", model, "--name", self.name, "--port", 0, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=env
        )
        super().__init__(int(self.read_log_until(r"at http://127.0.0.1:(\d+)")[1]))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            with self.process.stderr:
                self.log += (rest := self.process.stderr.read())
            self.process.wait(60)
            assert self.tracebacks_are_expected or "Traceback" not in rest
        finally:
            self.process.kill()

    def read_log_until(self, pattern):
        for line in self.process.stderr:
            self.log += line
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"The server ended with: {self.log}")


def read_answer(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())
