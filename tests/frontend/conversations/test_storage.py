"""Responses in the state folder. Storages come and go on one engine, so a restart is quick."""

import asyncio
import contextlib
import errno
import json
import os
import random
import shutil
import threading
from pathlib import Path

import msgspec
import pytest

from camshaft.config import build_config
from camshaft.frontend.apis.api import Api, Caller
from camshaft.frontend.apis.errors import StatusError
from camshaft.frontend.apis.keys import Allowance, owner_of_key
from camshaft.frontend.apis.response_store import StoredResponse
from camshaft.frontend.apis.responses.resumable import Progress
from camshaft.frontend.conversations import background_run, disk_store, responses
from camshaft.frontend.conversations.parts import pack_part
from camshaft.frontend.engine.engines import Engines
from camshaft.frontend.library.session import Session
from camshaft.frontend.service.interface import Urgency
from camshaft.frontend.storage import Storage
from tests.frontend.apis.test_responses import TOOLS
from tests.frontend.batches.stored.test_storage import on_the_engines_loop

ASKED = {"input": "Hi?", "tools": TOOLS, "temperature": 0}


class Folder:
    """A state folder, and what a client does with the storage that has it open."""

    def __init__(self, path, engines, loop):
        self.path, self.engines, self.call = path, engines, loop.call
        self.owner = ""

    @contextlib.asynccontextmanager
    async def served(self, max_bytes=1 << 30):
        self.storage = Storage(self.path, 1 << 30, max_bytes)
        self.responses = self.storage.responses
        self.api = Api(self.engines, store=self.responses)
        try:
            await self.storage.recover()
            await self.storage.start(self.api)
            yield self.responses
        finally:
            await self.storage.close()

    async def create(self, **fields):
        caller = Caller("id", allowance=Allowance(owner=self.owner))
        reply = await self.api.prepare("/v1/responses", json.dumps(ASKED | fields).encode(), caller)
        if reply.is_background:
            await self.responses.create(self.owner, reply)
        else:
            await (await self.api.start(reply, caller)).whole()
        return reply.id

    async def get(self, id):
        return (await self.responses.get(self.owner, [id], in_full=id)).get(id)

    async def response(self, id):
        return json.loads((await self.get(id)).response)

    async def events(self, id):
        stream = await self.responses.stream(self.owner, id, 0, idle_seconds=9)
        async with asyncio.timeout(60):
            data = b"".join([data async for data in stream])
        return [json.loads(event.partition(b"data: ")[2]) for event in data.split(b"\n\n")[:-1]]

    async def unfinished(self):
        """Leave the log of a response that has no token yet."""
        async with contextlib.AsyncExitStack() as places:
            for _ in range(2):  # all that the feeder has
                await places.enter_async_context(self.engines.feeder.place(Urgency()))
            async with self.served():
                id = await self.create(background=True)
        return id, self.path / "work" / f"{id}.{self.owner}"

    def bytes_taken(self):
        return sum(path.stat().st_size for path in self.path.glob("*/*"))


@pytest.fixture(scope="module")
def served(agent_model):
    config = build_config({"model": agent_model, "device": "cpu", "max_num_seqs": 1})
    engines = Engines(config, ["tiny"])
    with contextlib.closing(Session(engines.load)) as session:
        yield engines, session.loop


@pytest.fixture
def folder(served, tmp_path, monkeypatch):
    monkeypatch.setattr(background_run, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(background_run, "_SECONDS_BETWEEN_SAVES", 0.001)
    return Folder(tmp_path / "state", *served)


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def noise(id, previous=None):
    """Make a response that adds 10 kB, which can't be compressed, to its conversation."""
    history = (previous.history[:-1] if previous else b"") + random.Random(id).randbytes(10_000)
    return StoredResponse(f"resp_{id}", b"{}", history + b"]", previous.id if previous else "")


def refuse(*arguments):
    raise OSError(errno.ENOSPC, "full")


@on_the_engines_loop
async def test_a_conversation_is_written_once_and_outlives_its_deleted_turns(folder):
    rng = random.Random(0)
    ids = [None]
    for _ in range(2):
        async with folder.served():
            for _ in range(5):
                item = {"role": "user", "content": ".", "padding": rng.randbytes(10_000).hex()}
                ids.append(await folder.create(input=[item], previous_response_id=ids[-1]))
            last = await folder.get(ids[-1])
    assert 100_000 < folder.bytes_taken() < 150_000
    async with folder.served() as store:
        for id in ids[1:-1]:
            assert await store.delete("", id)
    async with folder.served() as store:
        assert await store.get("", ids[1:-1]) == {}
        assert (await folder.get(last.id))[:3] == last[:3]
        await store.delete("", last.id)
    assert folder.bytes_taken() == 0


@on_the_engines_loop
async def test_the_largest_owner_loses_its_oldest_and_an_upload_takes_their_room(folder):
    async with folder.served(max_bytes=45_000) as store:
        await store.put("modest", noise("m"))
        for id in "abcde":
            await store.put("greedy", noise(id))
    async with folder.served(max_bytes=45_000) as store:
        assert await store.get("modest", ["resp_m"])
        kept = await store.get("greedy", [f"resp_{id}" for id in "abcde"])
        assert sorted(kept) == ["resp_c", "resp_d", "resp_e"]
        async with folder.storage.files.upload(0) as upload:
            await upload.write(b"x" * 44_000)
            await upload.keep("", "in.jsonl", {"purpose": "batch"})
        await until(lambda: asyncio.to_thread(lambda: not any(folder.path.glob("responses/*"))))
        assert await folder.get(await folder.create(instructions="x" * 500))  # it is in memory
        with pytest.raises(StatusError, match="--max-state-bytes"):
            await folder.create(background=True)
    assert folder.bytes_taken() <= 45_000


@on_the_engines_loop
async def test_responses_expire_but_not_from_a_conversation_that_goes_on(folder):
    old = noise("old")
    new = noise("new", old)
    async with folder.served() as store:
        await store.put("", old)
        await store.put("", new)
    os.utime(next(folder.path.glob("responses/resp_old*")), (0, 0))
    async with folder.served():
        await until(lambda: asyncio.to_thread(lambda: any(folder.path.glob("*/*.history"))))
        assert not await folder.get(old.id)
        assert (await folder.get(new.id)).history == new.history


@pytest.mark.parametrize("seed", range(8))
@on_the_engines_loop
async def test_damage_is_never_taken_for_a_conversation(folder, seed):
    rng = random.Random(seed)
    first = noise("first")
    async with folder.served() as store:
        for stored in (first, second := noise("second", first), other := noise("other")):
            await store.put("", stored)
    path = next(folder.path.glob(f"responses/{rng.choice([first, second]).id}*"))
    data = bytearray(path.read_bytes())
    data[rng.choice([2, 6, 30, 9000])] ^= 1 << rng.randrange(8)
    path.write_bytes(data[: rng.choice([None, 5000])])
    async with folder.served() as store:
        with pytest.raises(StatusError, match="damaged"):
            await folder.get(second.id)
        assert (await folder.get(other.id)).history == other.history
        for stored in (first, second, other):
            assert await store.delete("", stored.id)
    assert folder.bytes_taken() == 0


@pytest.mark.parametrize("fault", ["stuck", "full", "unusable"])
@on_the_engines_loop
async def test_a_bad_disk_holds_up_no_conversation(folder, fault, monkeypatch, caplog):
    unstuck = threading.Event()
    write = (lambda *_: unstuck.wait() and 0) if fault == "stuck" else refuse
    monkeypatch.setattr(disk_store, "_write_response", write)
    monkeypatch.setattr(disk_store, "_FIRST_WRITE_SECONDS", 0.01)
    if fault == "unusable":
        folder.path.write_text("not a folder")
    async with folder.served(), asyncio.timeout(60):
        id = None
        for _ in range(3):
            id = await folder.create(input=".", previous_response_id=id)
        assert (await folder.response(id))["status"] == "completed"
        unstuck.set()
    assert caplog.text.count("won't outlive the daemon") == 1


@on_the_engines_loop
async def test_from_every_point_of_a_log_it_goes_on_to_the_same_events(folder):
    id, path = await folder.unfinished()
    start = background_run.read_log(path)[0]
    parts = [pack_part(start)]
    async with folder.served():
        events = await folder.events(id)
    tokenizer = folder.engines.lone_engine.tokenizer
    script = "<think>", "An Observation", " helps", "</think>", "Sure. ", "<tool_call>"
    tokens = list(map(tokenizer.token_id, script))
    # The last number that is out after each token. A space waits for what follows it.
    for token, last in zip(tokens, (2, 5, 6, 6, 12, 12), strict=True):
        done = len(background_run.read_log(rewrite(path, parts))[1].events)
        wire = [b"event: %s\ndata: %s\n\n" % wire_form(each) for each in events[done : last + 1]]
        parts.append(pack_part(Progress([token], wire)))
        rewrite(path, [*parts, parts[-1][:-3]])  # and a part that was cut short
        async with folder.served():
            resumed = await folder.events(id)
        assert resumed[:-1] == events[:-1]
        assert resumed[-1]["response"]["output"] == events[-1]["response"]["output"]


def rewrite(path, parts):
    path.write_bytes(b"".join(parts))
    return path


def wire_form(event):
    return event["type"].encode(), msgspec.json.encode(event)


@on_the_engines_loop
async def test_events_that_would_now_differ_are_kept_and_the_response_fails(folder):
    id, path = await folder.unfinished()
    shown = {"type": "response.other", "sequence_number": 2}
    part = pack_part(Progress([5], [b"event: %s\ndata: %s\n\n" % wire_form(shown)]))
    rewrite(path, [path.read_bytes(), part])
    async with folder.served():
        *_, kept, failed, error = await folder.events(id)
        assert (kept, failed["sequence_number"], error["sequence_number"]) == (shown, 3, 4)
        assert "differently" in (await folder.response(id))["error"]["message"]


@on_the_engines_loop
async def test_with_another_model_it_waits_and_says_why(folder):
    id, path = await folder.unfinished()
    start = background_run.read_log(path)[0]
    start.model.weights = "other"
    rewrite(path, [pack_part(start)])
    for _ in range(2):
        async with folder.served():
            await folder.create()
            waiting = await folder.response(id)
            assert waiting["status"] == "queued" and "other weights" in waiting["error"]["message"]
    async with folder.served() as store:
        await store.cancel("", id)
    async with folder.served():
        assert (await folder.events(id))[-1]["response"]["status"] == "cancelled"


@on_the_engines_loop
async def test_a_damaged_log_fails_its_response_with_no_further_event(folder):
    id, path = await folder.unfinished()
    rewrite(path, [path.read_bytes(), pack_part(Progress([5], []))[::-1]])
    for _ in range(2):
        async with folder.served():
            assert (await folder.response(id))["status"] == "failed"
            with pytest.raises(StatusError, match="damaged"):
                await folder.events(id)


@on_the_engines_loop
async def test_on_a_full_disk_it_is_refused_or_else_waits_and_shows_nothing(folder, monkeypatch):
    id, _ = await folder.unfinished()
    with monkeypatch.context() as full:
        full.setattr(background_run, "_append", refuse)
        full.setattr(disk_store, "_write_response", refuse)
        async with folder.served(max_bytes=1_000_000):
            with pytest.raises(StatusError, match="disk is full"):
                await folder.create(background=True)

            async def error():
                return (await folder.response(id))["error"]

            await until(error)
            assert (await folder.response(id))["status"] == "queued"
            full.undo()
            assert (await folder.events(id))[-1]["type"] == "response.completed"


@on_the_engines_loop
async def test_unfinished_responses_are_bounded_for_each_key(folder, monkeypatch):
    monkeypatch.setattr(responses, "MAX_UNFINISHED_FOR_OWNER", 1)
    await folder.unfinished()
    with pytest.raises(StatusError, match="A key may have 1 unfinished") as refusal:
        await folder.unfinished()
    assert refusal.value.status == 429
    folder.owner = "other"
    await folder.unfinished()


@on_the_engines_loop
async def test_what_a_keys_text_owned_passes_to_its_name(folder):
    folder.owner = owner_of_key("key")
    async with folder.served():
        finished = await folder.create()
    unfinished, _ = await folder.unfinished()
    async with folder.served() as store:
        recent = await folder.create(input=".", previous_response_id=finished)
        await folder.storage.set_keys({"key": Allowance(owner="name")})
        assert await store.get(folder.owner, [finished, unfinished, recent]) == {}
    folder.owner = "name"
    async with folder.served():
        assert (await folder.events(unfinished))[-1]["type"] == "response.completed"
        earlier = (await folder.get(finished)).history
        assert (await folder.get(recent)).history.startswith(earlier[:-1])


@on_the_engines_loop
async def test_the_sample_of_format_2_opens_whole(folder):
    """It has a deleted turn, a background one that continues it, and one that hasn't begun."""
    folder.owner = "key"
    _, scratch_log = await folder.unfinished()
    model = background_run.read_log(scratch_log)[0].model
    shutil.rmtree(folder.path)
    sample = Path(__file__).with_name("data") / "state_format_2"
    shutil.copytree(sample, folder.path, copy_function=shutil.copyfile)  # or they would be too old
    [finished] = (path.name.split(".")[0] for path in folder.path.glob("responses/*.whole"))
    [log] = folder.path.glob("work/*")
    start = background_run.read_log(log)[0]
    start.model = model  # its weights were made anew for this run
    rewrite(log, [pack_part(start)])
    async with folder.served():
        assert b"first turn" in (await folder.get(finished)).history
        for id in (finished, log.name.split(".")[0]):
            last = (await folder.events(id))[-1]["response"]
            assert last["status"] == "completed" and last["output"][-1]["name"] == "look"
