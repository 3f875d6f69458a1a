"""Damage, the state limit and owners. Storages come and go on one engine, so a restart is quick."""

import asyncio
import contextlib
import functools
import hashlib
import json
import os
import random
import sqlite3

import pytest

from camshaft import ConfigError
from camshaft.config import build_config
from camshaft.frontend.apis.api import Api
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance, read_key_file
from camshaft.frontend.batches.stored.folder import Page
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.library.session import Session
from camshaft.frontend.storage import Storage
from tests.support.batches import ENDED, line

EVERYTHING = Page(None, 100, is_ascending=True)
LINES = [line(number, max_tokens=1) for number in range(20)]
ALL_IDS = [f"r{number}" for number in range(20)]


class RationedApi(Api):
    """It answers only so many lines, which leaves a batch half done."""

    ration = 0

    async def answer(self, *arguments, **options):
        self.ration -= 1
        if self.ration < 0:
            await asyncio.Future()
        return await super().answer(*arguments, **options)


class Folder:
    """A state folder, and what a client does with the storage that has it open."""

    def __init__(self, path, engines):
        self.path, self._engines = path, engines
        self.owner = ""

    @contextlib.asynccontextmanager
    async def served(self, ration=10**9, max_bytes=1 << 30):
        self.storage, api = (
            Storage(self.path, 1 << 30, max_bytes),
            RationedApi(self._engines),
        )
        api.ration = ration
        try:
            await self.storage.recover()
            await self.storage.start(api)
            yield self.storage
        finally:
            await self.storage.close()

    async def upload(self, lines):
        async with self.storage.files.upload(0) as upload:
            await upload.write("\n".join(lines).encode())
            return (await upload.keep(self.owner, "in.jsonl", {"purpose": "batch"}))["id"]

    async def create(self, file_id):
        body = {"input_file_id": file_id, "endpoint": "/v1/completions"}
        return (await self.storage.batches.create(Allowance(owner=self.owner), body))["id"]

    async def wait(self, id, condition=lambda batch: batch["status"] in ENDED):
        async with asyncio.timeout(60):
            while True:
                if condition(batch := await self.storage.batches.retrieve(self.owner, id)):
                    return batch
                await asyncio.sleep(0.005)

    async def half_done(self, keeps_input=True):
        async with self.served(ration=10) as storage:
            id = await self.create(file_id := await self.upload(LINES))
            await self.wait(id, lambda batch: batch["request_counts"]["completed"] == 10)
            if not keeps_input:
                await storage.files.delete(self.owner, file_id)
        return id

    async def answered(self, batch):
        if not batch["output_file_id"]:
            return []
        with await self.storage.files.open(self.owner, batch["output_file_id"]) as file:
            records = list(map(json.loads, file))
        assert all(record["response"]["body"]["object"] == "text_completion" for record in records)
        return [record["custom_id"] for record in records]

    def execute(self, *statement):
        with contextlib.closing(sqlite3.connect(self.path / "state.sqlite3")) as database, database:
            database.execute(*statement)

    def bytes_taken(self):
        sizes = {}  # by inode, since a batch has a link to its input
        for path in self.path.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                sizes[found.st_ino] = found.st_size
        return sum(sizes.values())


@pytest.fixture(scope="module")
def served(tiny_model):
    engines = Engines(build_config({"model": tiny_model, "device": "cpu"}), ["tiny"])
    with contextlib.closing(Session(engines.load)) as session:
        yield engines, session.loop


@pytest.fixture
def folder(served, tmp_path, monkeypatch):
    monkeypatch.setattr("camshaft.frontend.batches.stored.run._RETRY_SECONDS", 0.01)
    monkeypatch.setattr("camshaft.frontend.batches.stored.unsaved._SECONDS_BETWEEN_SAVES", 0.005)
    engines, loop = served
    folder = Folder(tmp_path / "state", engines)
    folder.call = loop.call
    return folder


def on_the_engines_loop(test):
    @functools.wraps(test)
    def run(folder, **arguments):
        folder.call(functools.partial(test, folder, **arguments))

    return run


def replace(path, old, new):
    data = path.read_bytes()
    assert old in data
    with path.open("r+b") as file:
        file.write(data.replace(old, new))


DAMAGES = {
    "empty": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "missing": os.unlink,
    "altered": lambda path: replace(path, b" 17", b" 71"),  # in a prompt
}


@pytest.mark.parametrize("damage", DAMAGES)
@on_the_engines_loop
async def test_a_batch_with_a_damaged_work_file_runs_again(folder, damage, caplog):
    id = await folder.half_done()
    DAMAGES[damage](folder.path / "work" / id)
    async with folder.served():
        batch = await folder.wait(id)
        assert (batch["status"], await folder.answered(batch)) == ("completed", ALL_IDS)
        assert "runs again from its input" in caplog.text


@pytest.mark.parametrize("damage", DAMAGES)
@on_the_engines_loop
async def test_without_its_input_it_fails_and_says_why(folder, damage):
    id = await folder.half_done(keeps_input=False)
    DAMAGES[damage](folder.path / "work" / id)
    async with folder.served():
        batch = await folder.wait(id)
        assert batch["status"] == "failed" and "work file" in batch["errors"]["data"][0].message
        assert len(await folder.answered(batch)) == (10 if damage == "altered" else 0)


@on_the_engines_loop
async def test_a_damaged_result_runs_again(folder):
    id = await folder.half_done(keeps_input=False)
    replace(folder.path / "work" / id, b"text_completion", b"text_cumpletion")
    async with folder.served():
        assert await folder.answered(await folder.wait(id)) == ALL_IDS


@pytest.mark.parametrize("damage", ["empty", "halved", "missing"])
@on_the_engines_loop
async def test_cancelling_ends_whatever_became_of_the_work_file(folder, damage):
    id = await folder.half_done()
    async with folder.served(ration=0) as storage:
        await storage.batches.cancel("", id)
        await storage.batches.stop()
        if (work := folder.path / "work" / id).exists():
            DAMAGES[damage](work)
    async with folder.served():
        batch = await folder.wait(id)
        assert batch["status"] == "cancelled" and "work file" in batch["errors"]["data"][0].message
        assert not list((folder.path / "work").iterdir())


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("batch = substr(batch, 1, 100)", "failed"),
        ("batch = NULL", "failed"),
        ("""batch = CAST(replace(batch, '"total":20', '"total":10') AS BLOB)""", "failed"),
        ("has_ended = 1", "completed"),
        ("owner = 'nobody'", "completed"),
    ],
)
@on_the_engines_loop
async def test_a_damaged_row_ends_its_batch_and_no_other(folder, change, status):
    id = await folder.half_done()
    async with folder.served(ration=0):
        other = await folder.create(await folder.upload(LINES))
    folder.execute(f"UPDATE batches SET {change} WHERE id = ?", [id])
    async with folder.served() as storage:
        assert await folder.answered(await folder.wait(other)) == ALL_IDS
        batch = await folder.wait(id)
        assert batch["status"] == status
        assert len(await folder.answered(batch)) == (10 if status == "failed" else 20)
        assert status != "failed" or "record is damaged" in batch["errors"]["data"][0].message
        assert len((await storage.batches.list("", EVERYTHING))["data"]) == 2


@pytest.mark.parametrize("damage", DAMAGES)
@on_the_engines_loop
async def test_a_damaged_file_is_neither_sent_nor_run(folder, damage):
    async with folder.served() as storage:
        id = await folder.create(file_id := await folder.upload(LINES))
        await storage.batches.stop()  # before it has read its input
    DAMAGES[damage](folder.path / "files" / file_id)
    if damage == "missing":
        (folder.path / "work" / f"{id}.input").unlink()
    async with folder.served() as storage:
        batch = await folder.wait(id)
        assert (batch["status"], batch["errors"]["data"][0].code) == ("failed", "damaged_input")
        for act in (storage.files.open("", file_id), folder.create(file_id)):
            with pytest.raises(StatusError, match="damaged or missing"):
                await act
        assert (await storage.files.delete("", file_id))["deleted"]


@pytest.mark.parametrize("damage", ["empty", "halved", "missing"])
@on_the_engines_loop
async def test_a_damaged_database_is_refused_and_nothing_is_removed(folder, damage):
    await folder.half_done()
    DAMAGES[damage](folder.path / "state.sqlite3")
    taken = folder.bytes_taken()
    with pytest.raises(ConfigError, match=r"state\.sqlite3, is damaged"):
        async with folder.served():
            pass
    assert folder.bytes_taken() == taken


@pytest.mark.parametrize("seed", range(int(os.environ.get("DAMAGE_SEEDS", 10))))
@on_the_engines_loop
async def test_flipped_bytes_never_pass_for_a_complete_batch(folder, seed):
    rng = random.Random(seed)
    id = await folder.half_done(keeps_input=rng.random() < 0.5)
    path = folder.path / rng.choice(["state.sqlite3", f"work/{id}"])
    data = bytearray(path.read_bytes())
    headers = [start + offset for start in range(0, len(data), 4096) for offset in range(20)]
    used = [offset for offset, byte in enumerate(data) if byte]
    for offset in rng.sample(rng.choice([used, headers, range(108)]), rng.randint(1, 3)):
        data[offset] ^= 1 << rng.randrange(8)
    path.write_bytes(data)
    try:
        async with folder.served():
            batch = await folder.wait(id)
            answered = await folder.answered(batch)
    except (ConfigError, StatusError) as error:
        assert path.name == "state.sqlite3"
        assert "is damaged" in str(error) or "newer Camshaft" in str(error)
    else:
        assert answered == ALL_IDS or "damaged" in batch["errors"]["data"][0].message
        assert (batch["status"] == "completed") == (answered == ALL_IDS)


async def wait_within(folder, limit, id):
    def has_ended(batch):
        assert folder.bytes_taken() <= limit
        return batch["status"] in ENDED

    return await folder.wait(id, has_ended)


@on_the_engines_loop
async def test_a_batch_that_could_never_finish_is_refused(folder):
    async with folder.served(max_bytes=1_000_000):
        file_id = await folder.upload([line(number) for number in range(2000)])
        with pytest.raises(StatusError, match="To make room, raise --max-state-bytes") as refusal:
            await folder.create(file_id)
        assert refusal.value.status == 507


@on_the_engines_loop
async def test_an_input_takes_its_room_until_its_batch_has_read_it(folder):
    async with folder.served(max_bytes=1_000_000) as storage:
        file_id = await folder.upload([line(number, padding="x" * 13_000) for number in range(20)])
        await storage.batches.stop()
        id = await folder.create(file_id)
        await storage.files.delete("", file_id)
        with pytest.raises(StatusError, match=r"Files take 26\d{4},"):
            await folder.upload(["x" * 300_000])
    async with folder.served(max_bytes=1_000_000):
        assert await folder.answered(await wait_within(folder, 1_000_000, id)) == ALL_IDS
        await folder.upload(["x" * 970_000])
        with pytest.raises(StatusError, match="--max-state-bytes"):
            await folder.upload(["x" * 30_000])


@on_the_engines_loop
async def test_of_twelve_batches_at_once_those_accepted_finish(folder):
    async with folder.served(max_bytes=(limit := 2_000_000)):
        file_id = await folder.upload([line(number, padding="x" * 13_000) for number in range(20)])
        made = await asyncio.gather(
            *(folder.create(file_id) for _ in range(12)), return_exceptions=True
        )
        accepted = [each for each in made if isinstance(each, str)]
        assert len(accepted) == 3
        assert all("other batches end" in str(each) for each in made if each not in accepted)
        with pytest.raises(StatusError, match="other batches have reserved"):
            await folder.upload(["x" * 500_000])
        for id in accepted:
            assert await folder.answered(await wait_within(folder, limit, id)) == ALL_IDS
        await folder.upload(["x" * 1_500_000])


@on_the_engines_loop
async def test_batches_that_outgrow_the_limit_wait_and_then_fail_with_what_they_have(folder):
    lines = [line(number, max_tokens=50, logprobs=5) for number in range(20)]
    async with folder.served():
        batch = await folder.wait(await folder.create(await folder.upload(lines)))
        size = (await folder.storage.files.retrieve("", batch["output_file_id"]))["bytes"]
    async with folder.served(max_bytes=(limit := 4 * size)):
        ids = await asyncio.gather(*(folder.create(batch["input_file_id"]) for _ in range(2)))
        ended = [await wait_within(folder, limit, id) for id in ids]
        assert "failed" in [batch["status"] for batch in ended]
        for batch in ended:
            answered = await folder.answered(batch)
            assert len(answered) == batch["request_counts"]["completed"] > 0
            assert answered == ALL_IDS or "--max-state-bytes" in batch["errors"]["data"][0].message


@on_the_engines_loop
async def test_an_accepted_batch_keeps_its_room_under_a_lower_limit(folder):
    id = await folder.half_done()
    async with folder.served(max_bytes=1):
        assert await folder.answered(await folder.wait(id)) == ALL_IDS


@pytest.mark.parametrize("is_second", [False, True])
@on_the_engines_loop
async def test_a_folder_in_use_is_an_error_and_not_an_empty_list(folder, is_second):
    other = Storage(folder.path, 1000, 1000)
    if not is_second:
        await other.recover()  # there is no folder yet
    async with folder.served():
        id = await folder.create(file_id := await folder.upload(LINES))
        if is_second:
            await other.recover()
        for act in (
            functools.partial(other.files.list, "", EVERYTHING, None),
            functools.partial(other.files.retrieve, "", file_id),
            functools.partial(other.batches.list, "", EVERYTHING),
            functools.partial(other.batches.cancel, "", id),
        ):
            with pytest.raises(StatusError, match="Another daemon"):
                await act()


@on_the_engines_loop
async def test_what_a_keys_text_owned_passes_to_its_name(folder, tmp_path):
    def keys(text):
        (tmp_path / "keys.toml").write_text(f'[nightly]\nkey = "{text}"')
        return read_key_file(tmp_path / "keys.toml")

    folder.owner = hashlib.sha256(b"camshaft owner old").hexdigest()  # as format 1 has it
    async with folder.served():
        ended = await folder.wait(await folder.create(await folder.upload(LINES)))
    unfinished = await folder.half_done()
    async with folder.served(ration=0) as storage:
        for text in ("old", "old", "new"):
            await storage.set_keys(keys(text))
        assert not (await storage.files.list(folder.owner, EVERYTHING, None))["data"]
    folder.owner = keys("new")["new"].owner
    async with folder.served():
        for id in (ended["id"], unfinished):
            assert await folder.answered(await folder.wait(id)) == ALL_IDS
