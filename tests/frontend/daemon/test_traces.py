"""What refused requests and running batches leave in the log and in `/metrics`."""

import json
from unittest import mock

import pytest

from camshaft import InvalidRequestError, SamplingParams, connect
from camshaft.frontend.batches.lines import is_cut_short
from camshaft.frontend.library import progress
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import ENDLESS, Server, until

KEY = {"Authorization": "Bearer none"}


def as_file(**bodies):
    lines = (
        {"custom_id": id, "url": "/v1/completions", "body": each} for id, each in bodies.items()
    )
    return "\n".join(map(json.dumps, lines))


def test_refusals_are_logged_and_counted_without_their_text(tiny_model):
    with Server(tiny_model, "--served-model-name", "tiny", "--api-key", "none") as server:
        server.request(
            "/v1/completions", {"prompt": "a", "top_p": "secret"}, KEY | {"X-Request-Id": "mine"}
        )
        assert server.read_log_until("refused .*")[0] == (
            'refused status=400 param="top_p" model="tiny" route="/v1/completions" id="mine" '
            'tenant="key:1"'
        )
        server.request("/forged%0Aline", None, KEY)
        assert 'route="/forged\\nline"' in server.read_log_until("refused status=404.*")[0]
        server.request("/v1/completions", {}, {"Authorization": "Bearer secret"})
        server.request("/v1/completions", {}, {"Origin": "https://example.com"})
        with connect(server.name) as llm, pytest.raises(InvalidRequestError):
            llm.generate("secret" * 9999, SamplingParams(), use_tqdm=False)
        counted = {
            (each.labels["model_name"], each.labels["status"]): each.value
            for each in server.samples()
            if each.name == "camshaft:requests_refused_total"
        }
        assert counted == {("tiny", "400"): 2, ("", "401"): 1, ("", "403"): 1, ("", "404"): 1}
    assert server.log.count("refused status") == 5 and "secret" not in server.log


def test_a_running_batch_shows_its_results_errors_and_progress(slow_model):
    lines = as_file(
        short={"prompt": "a", "max_tokens": 1, "ignore_eos": True},
        bad={"prompt": "a", "top_p": 9},
        long=ENDLESS,
    )
    with Server(slow_model, "--served-model-name", "tiny", "--api-key", "none", "other") as server:
        file = server.openai.files.create(file=lines.encode(), purpose="batch")
        id = server.openai.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        ).id

        def count(kind):
            return server.metric("camshaft:batch_lines", batch=id, kind=kind)

        for _ in ("as it runs", "after a restart"):
            until(
                lambda: [*map(count, ("total", "completed", "failed", "cut_short"))] == [3, 1, 1, 1]
            )
            batch = server.openai.batches.retrieve(id)
            assert (batch.status, batch.cut_short) == ("in_progress", 1)
            assert batch.first_error.startswith("Line 2: top_p")
            assert batch.first_error in run(CAMSHAFT, "batches", "--name", server.name).stdout
            records = server.request(f"/v1/batches/{id}/results", None, KEY).body.splitlines()
            assert [json.loads(each)["custom_id"] for each in records] == ["short", "bad"]
            if not server.log.count("Restarting"):
                assert run(CAMSHAFT, "restart", "--name", server.name).returncode == 0
                server.read_log_until("Restarting")
        assert (
            server.request(f"/v1/batches/{id}/results", None, {"X-Api-Key": "other"}).status == 404
        )
    assert f'model="tiny" tenant="stored-batch:1" line="{id}/short"' in server.log
    assert f'tenant="stored-batch:1" line="{id}/bad"' in server.log


def test_run_batch_names_its_lines_and_counts_those_cut_short(tiny_model, tmp_path):
    body = {"prompt": "a", "max_tokens": 1, "ignore_eos": True}
    (tmp_path / "in").write_text(as_file(**{"é\n": body}))
    with Server(tiny_model) as server:
        for where in (("--name", server.name), ("--url", server.url)):
            done = run(CAMSHAFT, "run-batch", "-i", tmp_path / "in", "-o", "-", *where)
            assert "cut short by max_tokens or the context: 1." in done.stderr
    assert server.log.count('line="\\u00e9\\n"') == 2


@pytest.mark.parametrize(
    ("body", "is_short"),
    [
        ({"choices": [{"finish_reason": "stop"}, {"finish_reason": "length"}]}, True),
        ({"status": "incomplete"}, True),
        ({"choices": [{"finish_reason": "stop", "text": "length"}]}, False),
        ({"status": "completed", "metadata": {"status": "incomplete"}}, False),
    ],
)
def test_only_an_answers_own_ending_counts_as_cut_short(body, is_short):
    assert is_cut_short(json.dumps({"response": {"body": body}}).encode()) == is_short


def test_progress_reaches_a_file_now_and_then(capsys):
    with mock.patch.object(progress, "time") as clock:
        clock.monotonic.side_effect = [0, 1, 10, 11]
        with progress.progress_bar(9, True, 2, reports_to_files=True) as advance:
            for _ in range(3):
                advance(50)
    assert capsys.readouterr().err.strip() == "Done: 4 of 9, at 10 tok/s."
