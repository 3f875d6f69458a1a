import json
import random
from itertools import groupby

import openai
import pytest

from camshaft.frontend.batches.stored.validation import prefix_sort_key
from tests.support.batches import answers, line, records, submit, upload, wait_for
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("/v1/completions", {"n": 2}, "choices"),
        ("/chat/completions", CHAT | {"stream": True}, "choices"),  # as Azure has it
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 6}, "usage"),
    ],
)
def test_each_endpoint_answers_as_over_http(server, endpoint, body, field):
    client, lines = server.openai, [line(number, endpoint, **body) for number in range(5)]
    batch = wait_for(client, submit(client, lines, endpoint, metadata={"job": "né"}))
    assert (batch.status, batch.metadata, batch.error_file_id) == ("completed", {"job": "né"}, None)
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 5, "failed": 0}
    assert batch.usage.output_tokens == 30 * body.get("n", 1)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    for text, record in zip(lines, records(client, batch.output_file_id), strict=True):
        request = json.loads(text)
        direct = server.request(batch.endpoint, request["body"] | {"stream": False}).json()
        assert record["custom_id"] == request["custom_id"]
        if field == "usage":
            assert (
                record["response"]["body"]["output"][0]["content"] == direct["output"][0]["content"]
            )
        else:
            assert record["response"]["body"][field] == direct[field]
    assert next(iter(client.batches.list(limit=1))) == batch


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [("utf-8-sig", "{}\r\n\r\n{}\r\n"), ("utf-8", "\n \n{}  \n\n\ufeff{}"), ("utf-16", "{}\r\n{}")],
)
def test_files_as_people_save_them(server, encoding, layout):
    client, lines = server.openai, [line(0).replace("\\u00e9", "é"), line(1)]
    saved = submit(client, layout.format(*lines).encode(encoding))
    assert answers(client, saved) == answers(client, submit(client, lines))


def test_a_file_with_bad_lines_fails_and_names_each(server):
    lines = [
        line(0),
        "{",
        "",
        line(0),
        line(1, "/v1/responses"),
        '{"url": "/v1/completions"}',
        line(2),
    ]
    batch = submit(server.openai, lines)
    assert batch.status == "validating"
    batch = wait_for(server.openai, batch)
    assert batch.status == "failed" and batch.output_file_id is None
    assert [(error.line, error.code) for error in batch.errors.data] == [
        *[(2, "invalid_json_line"), (4, "duplicate_custom_id")],
        *[(5, "invalid_request"), (6, "invalid_request")],
    ]
    assert wait_for(server.openai, submit(server.openai, [" "])).errors.data[0].code == "empty_file"
    with pytest.raises(openai.BadRequestError, match="is failed"):
        server.openai.batches.cancel(batch.id)


def test_requests_that_fail_go_to_the_error_file(server):
    client, bad = server.openai, [line(1, top_p=0), line(2, model="other", n=-1, prompt=[[]])]
    batch = wait_for(client, submit(client, bad))
    assert (batch.status, batch.output_file_id, batch.request_counts.failed) == (
        "completed",
        None,
        2,
    )
    assert [r["response"]["status_code"] for r in records(client, batch.error_file_id)] == [
        400,
        404,
    ]
    mixed = wait_for(client, submit(client, [*bad, line(3)]))
    assert [name for name, _ in answers(client, mixed)] == ["r3"] and mixed.error_file_id


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"endpoint": "/v1/moderations"}, 400, "endpoint must be"),
        ({"input_file_id": "file-x"}, 404, "no file"),
        ({"input_file_id": None}, 400, "input_file_id"),
        ({"completion_window": 24}, 400, "completion_window"),
        ({"metadata": {"a": 1}}, 400, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 0.5}}, 400, "seconds"),
    ],
)
def test_a_bad_creation_names_its_cause(server, change, status, cause):
    body = {"input_file_id": upload(server.openai, [line(0)]).id, "endpoint": "/v1/completions"}
    answer = server.request("/v1/batches", body | change)
    assert answer.status == status and cause in answer.json()["error"]["message"]


def test_keys_priorities_the_queue_and_cancelling(slow_model, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text(
        '[a]\nkey = "ka"\nmost_urgent_priority = 0\n[b]\nkey = "kb"\nmost_urgent_priority = 20'
    )
    flags = "--api-key-file", keys, "--max-num-seqs", 8, "--max-waiting-requests", 16
    with Server(slow_model, *flags) as server:
        first, second = (server.openai.with_options(api_key=key) for key in ("ka", "kb"))
        endless = [line(number, max_tokens=100_000, priority=-5, n=2) for number in range(1, 40)]
        ours = submit(first, [line(0), *endless[:3]])
        first.files.delete(ours.input_file_id)
        wait_for(first, ours, lambda batch: batch.request_counts.completed)
        theirs = submit(second, endless)
        server.wait_for_load(8, 6)  # each priority has a window of eight
        status = json.loads(run(CAMSHAFT, "status", "--json", "--name", server.name).stdout)
        running = {row["priority"]: row["running"] for row in status["priorities"]}
        assert running == {"0": 0, "10": 6, "20": 2}
        assert first.completions.create(model="", prompt="a", max_tokens=1).choices

        assert [batch.id for batch in second.batches.list()] == [theirs.id]
        assert not list(first.files.list())
        for act, id in (
            *((act, theirs.id) for act in (first.batches.retrieve, first.batches.cancel)),
            *((act, theirs.input_file_id) for act in (first.files.content, first.files.delete)),
        ):
            with pytest.raises(openai.NotFoundError):
                act(id)

        listed = run(CAMSHAFT, "batches", "--name", server.name).stdout
        assert any(
            row.split()[:3] == [ours.id, "in_progress", "1/4"] and ":" in row
            for row in listed.splitlines()
        )
        assert theirs.id in run(CAMSHAFT, "top", "--name", server.name, "--interval", "0.1").stdout
        assert (
            run(CAMSHAFT, "batches", "--name", server.name, "--cancel", theirs.id).returncode == 0
        )
        assert wait_for(second, theirs).status == "cancelled"
        assert first.batches.cancel(ours.id).status == "cancelling"
        assert [name for name, _ in answers(first, ours)] == ["r0"]
        assert first.batches.cancel(ours.id).status == "cancelled"
        server.wait_until_idle()
        assert server.metric("camshaft:request_outcomes_total", outcome="queue_full") == 0
        assert server.metric("camshaft:tenant_generation_tokens_total", tenant="stored-batch:1") > 0


@pytest.mark.long
def test_a_starved_batch_holds_up_no_more_urgent_one(slow_model, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[a]\nkey = "ka"\n[b]\nkey = "kb"\nmost_urgent_priority = 20')
    with Server(slow_model, "--api-key-file", keys, "--max-num-seqs", 2) as server:
        urgent, starved = (server.openai.with_options(api_key=key) for key in ("ka", "kb"))
        flex = {"service_tier": "flex", "ignore_eos": True}
        with urgent.completions.create(
            model="", prompt="a", max_tokens=100_000, stream=True, extra_body=flex
        ):
            first = submit(starved, [line(number, max_tokens=100_000) for number in range(10)])
            server.wait_for_load(2, 3)  # it has filled the window of four
            assert (
                len(answers(urgent, submit(urgent, [line(number) for number in range(10)]))) == 10
            )
            assert starved.batches.retrieve(first.id).request_counts.completed == 0


def test_lines_that_share_a_prefix_run_together():
    rng = random.Random(0)
    common = "You are a careful reader. " * 20

    def text(length):
        return "".join(rng.choices("abc ", k=length))

    documents = [common + text(5000) for _ in range(10)]
    bodies = [
        (number, {"messages": [{"role": "user", "content": document + text(rng.randint(1, 3000))}]})
        for _ in range(20)
        for number, document in enumerate(documents)
    ]
    order = [number for number, body in sorted(bodies, key=lambda pair: prefix_sort_key(pair[1]))]
    assert len([key for key, _ in groupby(order)]) == 10


@pytest.mark.long
def test_a_batch_of_embeddings_is_accepted_only_if_its_vectors_will_fit(embedder, tmp_path):
    def run_batch(count, **fields):
        body = {"input": [f"text {n}" for n in range(20)], **fields}
        request = {"method": "POST", "url": "/v1/embeddings", "body": body}
        lines = [json.dumps(request | {"custom_id": str(n)}) for n in range(count)]
        batch = wait_for(client, submit(client, lines, "/v1/embeddings"))
        assert (batch.status, batch.request_counts.completed) == ("completed", count)
        client.files.delete(batch.output_file_id)

    with Server(embedder, "--state-dir", tmp_path, "--max-state-bytes", "1M") as server:
        client = server.openai
        with pytest.raises(openai.APIStatusError, match="--max-state-bytes") as refusal:
            run_batch(40)
        assert refusal.value.status_code == 507
        run_batch(12)
        run_batch(40, encoding_format="base64")
