"""Streams an answer from a daemon on another machine, for `camshaft chat` and `generate`."""

import base64
import json
import ssl
from collections.abc import Iterator
from typing import Any

import httpx2

from camshaft.errors import DaemonError, InvalidRequestError
from camshaft.frontend.batches.command.over_http import api_root

_TIMEOUT = httpx2.Timeout(None, connect=10.0)  # a request may wait long for its turn


def stream_answer(
    url: str, api_key: str | None, fields: dict[str, Any], prompt: Any
) -> Iterator[tuple[str, str | None]]:
    if isinstance(prompt, list):
        route = "/v1/chat/completions"
        body = {"messages": list(map(_with_data_urls, prompt))}
    elif prompt["multi_modal_data"]["image"]:
        raise InvalidRequestError("With --url, an image needs the chat template. Leave --raw out.")
    else:
        route = "/v1/completions"
        body = {"prompt": prompt["prompt"]}
    try:
        with httpx2.stream(
            "POST",
            api_root(url) + route,
            content=json.dumps(body | fields | {"stream": True}),
            headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            timeout=_TIMEOUT,
            verify=ssl.create_default_context(),
            trust_env=False,
        ) as response:
            if response.status_code == 401:
                raise DaemonError(f"{url} refuses the API key. Give one with --api-key.")
            if response.status_code != 200:
                kind = InvalidRequestError if response.status_code in (400, 413) else DaemonError
                raise kind(json.loads(response.read())["error"]["message"])
            yield from _read_events(httpx2.EventSource(response))
    except (httpx2.HTTPError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DaemonError(f"No daemon answers at {url}: {error}.") from None


def _read_events(events: httpx2.EventSource) -> Iterator[tuple[str, str | None]]:
    for event in events:
        if event.data == "[DONE]":
            return
        chunk = json.loads(event.data)
        if "error" in chunk:
            raise DaemonError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            text = choice["delta"].get("content") if "delta" in choice else choice["text"]
            yield text or "", choice["finish_reason"]
    raise DaemonError("The daemon's answer has broken off.")


def _with_data_urls(message: dict[str, Any]) -> dict[str, Any]:
    def convert(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        url = f"data:image/png;base64,{base64.b64encode(part['image']).decode()}"  # any format does
        return {"type": "image_url", "image_url": {"url": url}}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": [*map(convert, content)]}
