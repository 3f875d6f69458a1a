"""Web pages can use the server only if their origin is allowed."""

import pytest

from camshaft import ConfigError
from camshaft.frontend.http.addresses import read_origins
from tests.support.servers import Server

BODY = {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize(
    "origin",
    [
        "https://example.com",
        "null",
        "",
        "http://localhost.example.com",
        "http://127.0.0.1.example.com",
        "http://[",
    ],
)
def test_a_foreign_page_is_refused_before_any_work(server, origin):
    before = server.metric("vllm:prompt_tokens_total")
    # As after DNS rebinding, and with a content type that needs no preflight
    headers = {"Origin": origin, "Host": origin.partition("//")[2], "Content-Type": "text/plain"}
    for path, body in (
        ("/v1/completions", BODY),
        ("/flex/v1/completions", BODY),
        ("/metrics", None),
    ):
        answer = server.request(path, body, headers)
        assert answer.status == 403 and b"--allowed-origins" in answer.body
        assert "Access-Control-Allow-Origin" not in answer.headers
    assert server.metric("vllm:prompt_tokens_total") == before


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:8"])
def test_a_loopback_page_is_served(server, origin):
    answer = server.request("/v1/completions", BODY, {"Origin": origin})
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, origin)


def test_an_allowed_page_gets_preflights_streams_and_errors(tiny_model):
    origin = {"Origin": "https://chat.example.com"}
    flags = "--allowed-origins", "HTTPS://Chat.Example.com:443/", "--api-key", "k"
    with Server(tiny_model, *flags) as server:
        asked = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-stainless-os",
        }
        preflight = server.request("/v1/completions", None, origin | asked, method="OPTIONS")
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        keyless = server.request("/v1/completions", BODY, origin)
        stream = server.request(
            "/v1/completions", BODY | {"stream": True}, origin | {"Authorization": "Bearer k"}
        )
        for answer, status in ((preflight, 200), (keyless, 401), (stream, 200)):
            assert answer.status == status
            assert answer.headers["Access-Control-Allow-Origin"] == origin["Origin"]
        other = {"Origin": "https://chat.example.com:8443"}
        assert (
            server.request("/v1/completions", None, other | asked, method="OPTIONS").status == 403
        )


def test_origins_may_be_given_as_vllm_takes_them():
    assert read_origins(['["*", "http://a:80"]', "app://b"]) == ["*", "http://a", "app://b"]
    with pytest.raises(ConfigError, match="not an origin"):
        read_origins(["example.com"])


def test_the_servers_own_page_is_served_at_any_address_and_with_keys_at_any_name(
    server, tiny_model
):
    def status(server, origin, host):
        headers = {"Origin": origin, "Host": host, "Authorization": "Bearer k"}
        return server.request("/v1/completions", BODY, headers).status

    assert status(server, "http://192.0.2.1:8000", "192.0.2.1:8000") == 200
    assert status(server, "http://192.0.2.2:8000", "192.0.2.1:8000") == 403
    assert status(server, "http://box:8000", "box:8000") == 403
    with Server(tiny_model, "--api-key", "k") as keyed:
        assert status(keyed, "http://box:8000", "box:8000") == 200
        assert status(keyed, "http://other:8000", "box:8000") == 403
