"""Stored and background responses, through the real SDK and a real daemon."""

import contextlib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import psutil
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.frontend.apis.test_responses import TOOLS
from tests.support.agent_model import ANSWER
from tests.support.servers import ENDLESS, Server, until

LONG = {"input": "né", "background": True, "extra_body": {"ignore_eos": True, "seed": 1}}
NGRAM = "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}'


def events_of(client, id, **options):
    return [event.to_dict() for event in client.responses.retrieve(id, stream=True, **options)]


def status_of(client, id):
    return client.responses.retrieve(id).status


def answer_events(events):
    """Keep what two responses to one request have in common."""
    inner = json.dumps([event for event in events if "response" not in event])
    return json.loads(re.sub("[0-9a-f]{32}", "ID", inner))


def test_it_is_queued_and_then_streamed_polled_and_continued(agent_server):
    client = agent_server.openai
    asked = {"input": "Hi?", "tools": TOOLS, "temperature": 0}
    queued = client.responses.create(background=True, **asked)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    events = events_of(client, queued.id)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    stages = [event["type"].removeprefix("response.") for event in events if "response" in event]
    assert stages == ["created", "queued", "in_progress", "completed"]
    for last in (0, 5, len(events) - 1, len(events) + 5):
        assert events_of(client, queued.id, starting_after=last) == events[last + 1 :]
    with client.responses.stream(response_id=queued.id, starting_after=5) as stream:
        assert next(stream).sequence_number == 6
        assert stream.get_final_response().output_text == "Sure."

    done = client.responses.retrieve(queued.id)
    assert done.to_dict() == events[-1]["response"] and client.responses.cancel(done.id) == done
    assert done.usage.output_tokens == client.responses.create(**asked).usage.output_tokens
    result = {"type": "function_call_output", "call_id": done.output[-1].call_id, "output": "."}
    follow_up = asked | {"input": [result], "previous_response_id": done.id, "background": True}
    with client.responses.stream(model="tiny", **follow_up) as stream:
        assert stream.get_final_response().output_text == ANSWER


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_body": {"stop": "Observation"}},
        {"extra_body": {"stop": "ends here"}},
        {"max_output_tokens": 3, "extra_body": {"stop": "Observation!"}},
        {"prompt_cache_options": {"prewarm": True}},
    ],
)
def test_it_ends_as_an_ordinary_response_does(agent_server, fields):
    client = agent_server.openai
    ordinary = client.responses.create(input=".", temperature=0, **fields)
    *_, last = client.responses.create(
        input=".", temperature=0, background=True, stream=True, **fields
    )
    for part in (lambda it: it.output_text, lambda it: it.status, lambda it: it.usage.total_tokens):
        assert part(last.response) == part(ordinary)


def test_refusals(agent_server):
    client = agent_server.openai
    ordinary = client.responses.create(input=".")
    for act in (client.responses.cancel, lambda id: events_of(client, id)):
        with pytest.raises(openai.BadRequestError, match="background=true"):
            act(ordinary.id)
        with pytest.raises(openai.NotFoundError):
            act("resp_1")
    with pytest.raises(openai.BadRequestError, match="starting_after"):
        events_of(client, ordinary.id, starting_after=-2)
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        client.responses.create(input="a" * 5000, background=True)


@pytest.mark.long
def test_clients_come_and_go_and_one_cancels_or_deletes(slow_model):
    flags = "--api-key", "none", "other", "--max-num-seqs", 1, "--max-waiting-requests", 2
    with Server(slow_model, *flags) as server, ThreadPoolExecutor() as threads:
        client = server.openai
        other = client.with_options(api_key="other")
        with client.responses.create(stream=True, **LONG) as stream:
            seen = [event.to_dict() for event in islice(stream, 20)]
        id = seen[0]["response"]["id"]
        streams = [client.responses.retrieve(id, stream=True) for _ in range(2)]
        watchers = [threads.submit(list, stream) for stream in streams]
        assert status_of(client, id) == "in_progress"
        for act in (other.responses.retrieve, other.responses.cancel, other.responses.delete):
            with pytest.raises(openai.NotFoundError):
                act(id)
        with pytest.raises(openai.BadRequestError, match="has not finished"):
            client.responses.create(input="a", previous_response_id=id)

        # Far more than the queue holds wait behind it, and none of them is refused.
        short = [client.responses.create(max_output_tokens=2, **LONG).id for _ in range(8)]
        assert client.responses.cancel(short.pop()).status == "cancelled"
        client.responses.delete(deleted := short.pop())
        assert {status_of(client, each) for each in short} == {"queued"}
        assert client.responses.cancel(id).status == "cancelled"
        events = events_of(client, id)
        assert events[:20] == seen and events[-1]["response"]["status"] == "cancelled"
        for watcher in watchers:
            assert [event.to_dict() for event in watcher.result()] == events
        until(lambda: {status_of(client, each) for each in short} == {"incomplete"})
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(deleted)
        server.wait_until_idle()


@pytest.mark.long
def test_neither_a_full_queue_nor_a_workers_death_fails_it(slow_model):
    flags = "--max-num-seqs", 1, "--max-waiting-requests", 1, "--shutdown-timeout", 0
    with Server(slow_model, *flags) as server:
        client = server.openai

        def wait_for_more_tokens():
            before = server.metric("vllm:generation_tokens_total")
            until(lambda: server.metric("vllm:generation_tokens_total") > before + 20)

        with client.responses.create(stream=True, service_tier="flex", **LONG) as stream:
            id = next(stream).response.id
            next(event for event in stream if event.type.endswith("delta"))
        with server.begin(**ENDLESS):
            server.wait_for_load(running=1, waiting=1)
            with server.begin(**ENDLESS):
                server.read_log_until(f'id="{id}" .* outcome=shed')
                server.read_log_until(f'id="{id}" .* outcome=queue_full')
        for _ in range(2):
            server.read_log_until("outcome=abort")
        wait_for_more_tokens()
        psutil.Process(server.process.pid).children(recursive=True)[-1].kill()
        until(lambda: server.metric("camshaft:engine_restarts_total"))
        wait_for_more_tokens()
        with client.responses.retrieve(id, stream=True):  # so that what it has is saved
            wait_for_more_tokens()
            assert client.responses.cancel(id).status == "cancelled"
        *events, _ = events_of(client, id)
        with client.responses.create(stream=True, **LONG) as stream:
            undisturbed = [event.to_dict() for event in islice(stream, len(events))]
        assert answer_events(events) == answer_events(undisturbed)


@pytest.mark.long
def test_kills_change_no_event(slow_model, tmp_path):
    rng = random.Random(0)
    flags = "--state-dir", tmp_path, "--shutdown-timeout", 0, "--disable-log-requests"
    asked = LONG | {"max_output_tokens": 4000, "temperature": 0.3}
    asked["extra_body"] = {"ignore_eos": True}  # its seed is the first that the engine draws
    seen = []
    for stop in ("kill", "terminate", "kill"):
        with Server(slow_model, *flags, "--seed", 1, *(NGRAM if seen else ())) as server:
            client = server.openai
            if not seen:
                id = client.responses.create(**asked).id
                ordinary = client.responses.create(input="Hi", max_output_tokens=3)
                until(lambda: list(tmp_path.glob("responses/resp_*")))
            assert status_of(client, id) in ("queued", "in_progress")
            stream = client.responses.retrieve(id, stream=True, starting_after=len(seen) - 1)
            seen += [event.to_dict() for event in islice(stream, rng.randrange(5, 100))]
            getattr(server.process, stop)()
            with contextlib.suppress(Exception):  # a broken connection, or an error event
                for event in stream:
                    seen.append(event.to_dict())
    with Server(slow_model, *flags, "--seed", 1) as server:
        client = server.openai
        assert status_of(client, id) == "in_progress"
        undisturbed = client.responses.create(**asked)
        seen += events_of(client, id, starting_after=len(seen) - 1)
        assert seen == events_of(client, id)
        assert answer_events(seen) == answer_events(events_of(client, undisturbed.id))
        assert client.responses.retrieve(ordinary.id) == ordinary
        turn = client.responses.create(
            input="Hi", previous_response_id=ordinary.id, max_output_tokens=1
        )
        assert turn.usage.input_tokens > 2 * ordinary.usage.input_tokens - 20
        assert not list((tmp_path / "work").iterdir())
