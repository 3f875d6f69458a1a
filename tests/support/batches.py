"""Batches through the openai SDK."""

import json

from tests.support.servers import until

ENDED = "completed", "failed", "cancelled"


def line(number, url="/v1/completions", **body):
    asked = (
        {"prompt": f"né {number}"}
        if url.endswith("v1/completions") or url == "/completions"
        else {}
    )
    request = {"seed": number, "max_tokens": 6, "ignore_eos": True} | asked | body
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": url, "body": request})


def upload(client, lines, name="in.jsonl", **options):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    return client.files.create(file=(name, data), purpose="batch", **options)


def submit(client, lines, endpoint="/v1/completions", **options):
    return client.batches.create(
        input_file_id=upload(client, lines).id,
        endpoint=endpoint,
        completion_window="24h",
        **options,
    )


def wait_for(client, batch, condition=lambda batch: batch.status in ENDED):
    until(lambda: condition(client.batches.retrieve(batch.id)))
    return client.batches.retrieve(batch.id)


def records(client, file_id):
    return [json.loads(text) for text in client.files.content(file_id).content.splitlines()]


def answers(client, batch):
    found = records(client, wait_for(client, batch).output_file_id)
    return [(record["custom_id"], record["response"]["body"]["choices"]) for record in found]
