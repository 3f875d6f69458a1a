import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server, until

DATA = Path(__file__).parent / "data"


def entry(number, **body):
    request = {"model": "tiny", "temperature": 0, "max_tokens": 6, "ignore_eos": True} | body
    url, text = "/v1/completions", f"né\u2028{number}"
    if number % 2:
        url, request["messages"] = "/v1/chat/completions", [{"role": "user", "content": text}]
    else:
        request["prompt"] = text
    line = {"custom_id": f"r{number}", "method": "POST", "url": url, "body": request}
    return json.dumps(line, ensure_ascii=False)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    return [(record["custom_id"], record["response"]["body"]["choices"]) for record in read(path)]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def run_batch(files, *flags):
    return run(CAMSHAFT, "run-batch", "-i", files[0], "-o", files[1], *flags)


def expected(server, lines):
    requests = map(json.loads, lines)
    return [
        (r["custom_id"], server.request(r["url"], r["body"]).json()["choices"]) for r in requests
    ]


def test_embedded_through_the_daemon_and_by_url_equal_http(server, tiny_model, files):
    lines = [entry(number) for number in range(5)]
    files[0].write_text("\n".join(lines) + "\n")
    before = server.metric("camshaft:generation_tokens_total", priority="10")
    for flags in ([], ["--url", f"{server.url}/v1/"], [tiny_model, "--served-model-name", "tiny"]):
        assert run_batch(files, *flags).returncode == 0
        assert answers(files[1]) == expected(server, lines)
        files[1].unlink()
    assert server.metric("camshaft:generation_tokens_total", priority="10") == before + 60
    piped = run(CAMSHAFT, "run-batch", "-i", "-", "-o", "-", input=files[0].read_text())
    assert piped.stdout.count('"status_code":200') == 5


@pytest.mark.parametrize(
    ("encoding", "layout"),
    [
        ("utf-8-sig", "{}\r\n{}\r\n"),
        ("utf-8", "\n \n{}  \n\n\ufeff{}"),
        ("utf-8", "{}\r{}\r"),
        ("utf-16", "{}\r\n\r\n{}"),
        ("utf-16-be", "{}\n{}\n"),
    ],
)
def test_files_as_people_save_them(server, files, encoding, layout):
    lines = [entry(0), entry(1)]
    files[0].write_bytes(layout.format(*lines).encode(encoding))
    run_batch(files)
    assert answers(files[1]) == expected(server, lines)


def test_a_bad_line_gets_an_error_record_and_the_rest_go_on(server, files):
    bad = {
        "not valid JSON": b'{"custom_id": "cut',
        "must be an object": b"[1]",
        "not valid text": entry(2).encode("cp1252", errors="replace"),
        "no url": b'{"custom_id": "a", "body": {}}',
        "url must be": entry(2).replace("completions", "moderations").encode(),
        "top_p": entry(2, top_p=0).encode(),
        "not served": entry(2, model="other").encode(),
        "over the limit": entry(2, user="x" * (9 << 20)).encode(),
    }
    files[0].write_bytes(b"\n".join([b"", *bad.values(), entry(0, stream=True).encode()]))
    done = run_batch(files)
    *failed, last = read(files[1])
    for number, (cause, record) in enumerate(zip(bad, failed, strict=True), 2):
        assert cause in record["error"]["message"] and record["error"]["line"] == number
    assert (last["line"], last["error"], last["response"]["status_code"]) == (10, None, 200)
    assert done.returncode == 0 and "error record: 8" in done.stderr


@pytest.mark.long
def test_interrupted_runs_neither_lose_nor_repeat_a_line(server, files):
    lines = [entry(number, max_tokens=20) for number in range(1500)]
    files[0].write_text("\n".join(lines))
    files[1].touch()
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        size = files[1].stat().st_size
        command = [CAMSHAFT, "run-batch", "-i", files[0], "-o", files[1]]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            until(lambda size=size: files[1].stat().st_size > size + 2000)
            job.send_signal(signal.SIGSTOP)
            assert "Another run" in run_batch(files).stderr
            job.send_signal(number)
            job.send_signal(signal.SIGCONT)
        server.wait_until_idle()
    files[1].write_bytes(files[1].read_bytes()[:-30])  # as a full disk would leave it
    kept = files[1].read_bytes().rpartition(b"\n")[0]
    assert 0 < kept.count(b"\n") < 1490

    assert run_batch(files).returncode == 0 and files[1].read_bytes().startswith(kept)
    found = answers(files[1])
    assert [name for name, _ in found] == [f"r{number}" for number in range(1500)]
    assert found[::50] == expected(server, lines[::50])


def test_a_file_that_is_not_this_inputs_output_is_left_alone(server, files):
    files[0].write_text(entry(0))
    run_batch(files)
    files[0].write_text(entry(1))
    for content in (files[1].read_bytes(), b"my notes", files[0].read_bytes()):
        files[1].write_bytes(content)
        done = run_batch(files)
        assert done.returncode == 1 and "Can't resume" in done.stderr
        assert files[1].read_bytes() == content


def test_output_of_format_1_still_resumes(server, files):
    shutil.copy(DATA / "batch_input.jsonl", files[0])
    shutil.copy(DATA / "batch_output_format_1.jsonl", files[1])
    earlier = files[1].read_bytes()
    run_batch(files)
    assert files[1].read_bytes().startswith(earlier)
    assert [record["line"] for record in read(files[1])] == [1, 2, 3]


def test_a_full_queue_delays_lines_but_fails_none(tiny_model, files):
    files[0].write_text("\n".join(entry(number, n=4, max_tokens=200) for number in range(6)))
    flags = "--served-model-name", "tiny", "--max-num-seqs", 2, "--max-waiting-requests", 4
    with Server(tiny_model, *flags) as server:
        run_batch(files, "--name", server.name)
        assert server.metric("camshaft:request_outcomes_total", outcome="queue_full") > 0
    assert [record["error"] for record in read(files[1])] == [None] * 6


@pytest.mark.long
def test_lines_that_finish_behind_a_slow_one_are_kept(slow_model, files):
    lines = [entry(0, max_tokens=100_000), *(entry(number) for number in range(1, 3000))]
    files[0].write_text("\n".join(lines))
    flags = "--served-model-name", "tiny", "--disable-log-requests", "--api-key", "secret"
    with Server(slow_model, *flags) as server:

        def answered():
            return server.metric("vllm:request_success_total")

        assert "--api-key" in run_batch(files, "--url", server.url).stderr
        command = [CAMSHAFT, "run-batch", "-i", files[0], "-o", files[1], "--name", server.name]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            until(lambda: answered() == 2999)
            until(lambda: count_pending(files[1]) == 2999)
            job.send_signal(signal.SIGINT)
        server.wait_until_idle()
        before = answered()
        assert files[1].read_bytes() == b""
        lines[0], lines[5] = entry(0), entry(5, max_tokens=1)
        files[0].write_text("\n".join(lines))
        assert run_batch(files, "--url", server.url, "--api-key", "secret").returncode == 0
        assert answered() == before + 2  # only the two lines that changed
    assert [name for name, _ in answers(files[1])] == [f"r{number}" for number in range(3000)]
    assert sorted(files[1].parent.iterdir()) == sorted(files)


def count_pending(output):
    with contextlib.closing(sqlite3.connect(f"{output}.pending")) as database:
        return database.execute("SELECT count(*) FROM results").fetchone()[0]


def test_errors_can_fail_the_command_and_be_tried_again(server, tiny_model, files):
    azure = entry(2).replace("/v1/", "/")
    files[0].write_text("\n".join([entry(0), entry(1, model="other"), azure, "{", entry(4)]))
    assert run_batch(files, "--fail-on-error").returncode == 1
    before = read(files[1])
    assert [bool(record["error"]) for record in before] == [False, True, False, True, False]
    done = run_batch(files, tiny_model, "--served-model-name", "other", "--retry-errors")
    after = read(files[1])
    assert done.returncode == 0 and "error record: 1." in done.stderr
    assert after[::2] == before[::2] and after[1]["response"]["status_code"] == 200
    assert sorted(files[1].parent.iterdir()) == sorted(files)
