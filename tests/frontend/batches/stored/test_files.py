import resource

import openai
import pytest

from tests.support.batches import answers, line, submit, upload, wait_for
from tests.support.servers import Server, until


def form(*parts, end=b"--b--\r\n"):
    pieces = (b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts)
    return b"".join(pieces) + end


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PURPOSE, FILE = (b'name="purpose"', b"batch"), (b'name="file"; filename="a"', b"{}")


def test_upload_list_retrieve_download_and_delete(server):
    files, content = server.openai.files, bytes(range(256)) * 10_000 + b"\r\n--"
    names = ["../../né 'x';\u202e.jsonl", "b", "c"]
    made = [upload(server.openai, content, name) for name in names]
    assert [each.filename for each in made] == names
    assert files.wait_for_processing(made[0].id) == made[0]
    assert made[0].bytes == len(content) and files.content(made[0].id).content == content
    assert list(files.list(limit=2, purpose="batch"))[:3] == made[::-1]
    assert list(files.list(limit=1, order="asc", after=made[0].id)) == made[1:]
    for each in files.list(limit=1):  # each page begins after a file that is gone
        assert files.delete(each.id).deleted
    assert not list(files.list())
    with pytest.raises(openai.NotFoundError, match="There is no file"):
        files.content(made[0].id)


def test_a_file_expires(server):
    made = upload(server.openai, b"x", expires_after={"anchor": "created_at", "seconds": 1})
    assert made.expires_at == made.created_at + 1
    until(lambda: server.request(f"/v1/files/{made.id}").status == 404)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (form(PURPOSE), "no field named file"),
        (form(FILE), "purpose must be"),
        (form(PURPOSE, FILE, FILE), "two files"),
        (form(PURPOSE, FILE, end=b""), "ends before"),
        (b"--b\r\nnonsense\r\n", "not valid"),
        (form(FILE, (b'name="notes"', b"x" * 70_000)), "may have 65536 bytes"),
        (form(PURPOSE, FILE, (b'name="expires_after[seconds]"', b"9")), "anchor must be"),
        (form(PURPOSE, (b'name="file"; filename="%s"' % (b"n" * 2000), b"")), "name is over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_names_its_cause(server, body, cause):
    answer = server.request("/v1/files", body, FORM)
    assert answer.status == 400 and cause in answer.json()["error"]["message"]


def test_limits_and_a_full_disk_lose_nothing(tiny_model, tmp_path):
    state = tmp_path / "made" / "at first use"
    flags = "--state-dir", state, "--max-file-bytes", "2M", "--max-state-bytes", "5M"
    with Server(tiny_model, *flags) as server:
        client = server.openai
        assert (
            not list(client.files.list()) and not list(client.batches.list()) and not state.exists()
        )
        kept = [upload(client, b"x" * (2 << 20)) for _ in range(2)]
        assert state.stat().st_mode & 0o777 == 0o700
        for size, status, flag in ((3 << 20, 413, "file"), (2 << 20, 507, "state")):
            with pytest.raises(openai.APIStatusError, match=f"--max-{flag}-bytes") as refusal:
                upload(client, b"x" * size)
            assert refusal.value.status_code == status
        chunked = server.request(
            "/v1/files", iter([form(PURPOSE, (FILE[0], b"x" * (3 << 20)))]), FORM
        )
        assert "over the limit" in chunked.body.decode() or chunked.status == 507
        client.files.delete(kept.pop().id)

        def limit_files_to(size):  # to the daemon, that is a full disk
            resource.prlimit(
                server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY)
            )

        limit_files_to(100_000)
        with pytest.raises(openai.APIStatusError, match="disk is full"):
            upload(client, b"x" * 200_000)
        assert {path.name for path in (state / "files").iterdir()} == {kept[0].id}
        lines = [line(number, logprobs=3) for number in range(200)]
        batch = wait_for(client, submit(client, lines), lambda batch: batch.errors)
        assert batch.status == "in_progress" and batch.errors.data[0].code.startswith("storage")
        assert server.complete(prompt="a").status == 200
        limit_files_to(0)  # not even the database can be written
        assert client.files.delete(kept[0].id).deleted
        assert [file.id for file in client.files.list()] == [batch.input_file_id]
        limit_files_to(resource.RLIM_INFINITY)
        assert answers(client, batch) == answers(client, submit(client, lines))
        assert wait_for(client, batch).errors is None
