"""What clients can do below the level of a request."""

import contextlib
import json
import socket

import pytest

from tests.support.servers import ENDLESS, Server, read_answer


def post(body):
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.fixture(scope="module")
def slow(slow_model):
    with Server(slow_model) as running:
        yield running


@pytest.mark.parametrize(("size", "status"), [(65_536, 200), (65_537, 400), (70_000, 400)])
def test_the_limit_on_the_request_line_and_headers_is_exact(slow, size, status):
    head = b"GET /health HTTP/1.1\r\nX-Padding: %s\r\n\r\n"
    connection = socket.create_connection(slow.address, 60)
    connection.sendall(head % (b"x" * (size - len(head % b""))))
    answer = read_answer(connection)
    assert answer.status == status and (b"limit of 65536" in answer.body) == (status == 400)


def test_a_header_that_never_ends_is_cut_off(slow):
    with socket.create_connection(slow.address, 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Padding: " + b"x" * (64 << 20))


def test_pipelined_requests_are_answered_in_order_up_to_the_limit(slow):
    last = b"GET /version HTTP/1.1\r\nConnection: close\r\n\r\n"
    for waiting, answers in ((64, 65), (66, 0)):
        with socket.create_connection(slow.address, 60) as connection:
            first = post({"prompt": "a", "max_tokens": 300, "ignore_eos": True})
            connection.sendall(first + b"GET /health HTTP/1.1\r\n\r\n" * (waiting - 1) + last)
            assert read_until_closed(connection).count(b"HTTP/1.1 200") == answers


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_pipelines_and_vanishes_leaves_no_work(slow, stream):
    with socket.create_connection(slow.address, 60) as connection:
        connection.sendall(2 * post(ENDLESS | {"stream": stream}))
        slow.wait_for_load(running=1)
    slow.wait_until_idle()
    assert slow.metric("vllm:request_success_total", finished_reason="length") <= 1
