"""The daemon dies, and comes back."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import openai
import pytest

from tests.support.batches import answers, line, records, submit, upload, wait_for
from tests.support.models import CHAT_TEMPLATE
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server, until

SAMPLES = Path(__file__).parent / "data"
SAMPLE_FLAGS = "--load-format", "dummy", "--served-model-name", "tiny"


@pytest.mark.long
def test_kills_lose_and_double_nothing(tiny_model, tmp_path):
    flags = "--state-dir", tmp_path, "--seed", 1, "--disable-log-requests"
    lines = [
        line(number, max_tokens=10 + number % 40, logprobs=1, seed=None) for number in range(800)
    ]
    batch, done = None, 0
    for stop in ("kill", "terminate", "kill"):
        with Server(tiny_model, *flags) as server:
            client = server.openai
            if batch:
                assert client.batches.retrieve(batch.id).request_counts.completed >= done
            batch = batch or submit(client, lines)
            unfinished = server.begin_upload()
            until(lambda: len(list((tmp_path / "files").iterdir())) == 2)
            batch = wait_for(
                client, batch, lambda it, done=done: it.request_counts.completed > done
            )
            done = batch.request_counts.completed
            getattr(server.process, stop)()
            unfinished.close()
    assert done < 800
    with Server(tiny_model, *flags) as server:
        client = server.openai
        assert answers(client, batch) == answers(client, submit(client, lines))
        assert len({str(choices) for _, choices in answers(client, batch)}) == 800
        assert {p.name for p in (tmp_path / "files").iterdir()} == {
            f.id for f in client.files.list()
        }
        until(lambda: not list((tmp_path / "work").iterdir()))


@pytest.mark.long
def test_with_another_model_a_batch_waits_and_says_why(tiny_model, rough_copy, tmp_path):
    flags = "--state-dir", tmp_path, "--served-model-name", "tiny"
    with Server(tiny_model, *flags) as server:
        batch = submit(server.openai, [line(number, max_tokens=300) for number in range(100)])
        server.process.kill()
    for model, more, cause in (
        (rough_copy, (), "other weights"),
        (tiny_model, ("-q", "int8"), "quantization"),
    ):
        with Server(model, *flags, *more) as server:
            waiting = wait_for(server.openai, batch, lambda batch: batch.errors)
            assert waiting.status == "in_progress" and cause in waiting.errors.data[0].message
            assert cause in run(CAMSHAFT, "batches", "--name", server.name).stdout
    with Server(tiny_model, *flags) as server:
        assert len(answers(server.openai, batch)) == 100
        with Server(tiny_model, *flags) as second:
            assert "Another daemon" in second.log and second.complete(prompt="a").status == 200
            with pytest.raises(Exception, match="--state-dir of its own"):
                upload(second.openai, b"x")
            with pytest.raises(openai.APIStatusError, match="Another daemon"):
                second.openai.batches.retrieve(batch.id)
            assert "Another daemon" in run(CAMSHAFT, "batches", "--name", second.name).stderr


@pytest.mark.long
def test_new_keys_and_settings_leave_a_batch_to_its_name(slow_model, tmp_path):
    keys, template = tmp_path / "keys.toml", tmp_path / "template.jinja"
    flags = "--state-dir", tmp_path / "state", "--api-key-file", keys, "--chat-template", template
    flags += "--api-key", "plain"
    keys.write_text('[1]\nkey = "old"')
    template.write_text(CHAT_TEMPLATE)
    with Server(slow_model, *flags) as server:
        named, plain = (server.openai.with_options(api_key=key) for key in ("old", "plain"))
        stored = named.responses.create(model="", input="Hi", max_output_tokens=2)
        assert named.responses.retrieve(stored.id).id == stored.id
        with pytest.raises(openai.NotFoundError):
            plain.responses.retrieve(stored.id)
        batch = submit(named, [line(0), line(1, max_tokens=100_000), line(2, top_p=0)])
        wait_for(named, batch, lambda batch: batch.request_counts.completed)
    keys.write_text('[1]\nkey = "new"')
    template.write_text(CHAT_TEMPLATE + "Well,")
    with Server(slow_model, *flags) as server:
        named = server.openai.with_options(api_key="new")
        waiting = wait_for(named, batch, lambda batch: batch.errors)
        assert "another chat_template" in waiting.errors.data[0].message
        export = CAMSHAFT, "batches", "--name", server.name, "--export"
        so_far = run(*export, batch.id).stdout
        assert [json.loads(text)["custom_id"] for text in so_far.splitlines()] == ["r0", "r2"]
        named.batches.cancel(batch.id)
        assert wait_for(named, batch).status == "cancelled"
        assert run(*export, batch.id).stdout == so_far
        assert "There is no batch" in run(*export, "other").stderr


@pytest.mark.parametrize("format", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_folder_of_each_format_still_opens(tmp_path, format):
    """It has a finished batch with an error, one that is half done, and one not yet validated."""
    state = shutil.copytree(SAMPLES / f"state_format_{format}", tmp_path / "state")
    model = SAMPLES / "model"  # format 2 knows it by its files
    with Server(model, *SAMPLE_FLAGS, "--state-dir", state) as server:
        client = server.openai
        unread, half_done, finished = client.batches.list()
        assert finished.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
        assert finished.metadata == {"job": "né"}
        assert [record["line"] for record in records(client, finished.error_file_id)] == [2]
        assert client.files.retrieve(finished.input_file_id).filename == "in.jsonl"
        assert [name for name, _ in answers(client, unread)] == ["r0"]
        found = records(client, wait_for(client, half_done).output_file_id)
        was_kept = [record["response"]["body"]["created"] <= unread.created_at for record in found]
        assert was_kept == [True, False]


@pytest.mark.parametrize("fault", ["newer Camshaft", "not a database"])
def test_a_folder_that_cant_be_read_is_refused_and_left_alone(tiny_model, tmp_path, fault):
    state = shutil.copytree(SAMPLES / "state_format_1", tmp_path / "state")
    if fault == "not a database":
        (state / "state.sqlite3").write_bytes(b"junk" * 1000)
    else:
        with contextlib.closing(sqlite3.connect(state / "state.sqlite3")) as database:
            database.execute("PRAGMA user_version = 99")

    def contents():
        return {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}

    before = contents()
    done = run(
        CAMSHAFT, "serve", tiny_model, "--name", "refused", "--port", "0", "--state-dir", state
    )
    assert done.returncode == 1 and fault in done.stderr and "Traceback" not in done.stderr
    assert contents() == before
