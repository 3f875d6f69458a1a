"""Images by every route, through real clients."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import ollama
import pytest
from PIL import Image

import camshaft
from camshaft import InvalidRequestError, SamplingParams
from camshaft.frontend.images import sources
from tests.frontend.images.test_decoding import claiming
from tests.support import batches
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server, until
from tests.support.vision_models import (
    question,
    random_image,
    save_vision_model,
    to_base64,
    to_bytes,
    to_url,
)

IMAGE, OTHER = random_image(80, 60), random_image(80, 60, seed=1)
TEXT = "What is it?"
GREEDY = {"temperature": 0, "max_tokens": 24}
ANTHROPIC_IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": to_base64(IMAGE)},
}


class Host(BaseHTTPRequestHandler):
    """Serves the image, and misbehaves in several ways."""

    def do_GET(self):
        self.server.asked.append((self.headers["Host"].partition(":")[0], self.path))
        targets = {"/moved": "/image", "/loop": "/loop"}
        targets["/away"] = f"http://localhost:{self.server.server_port}/image"
        self.send_response(302 if self.path in targets else 404 if self.path == "/none" else 200)
        self.send_header("Location", targets.get(self.path, ""))
        self.end_headers()
        try:
            if self.path == "/stalls":
                self.rfile.read(1)
            while self.path in ("/endless", "/moved"):
                self.wfile.write(bytes(1 << 16))
            self.wfile.write(to_bytes(IMAGE))
        except OSError:
            pass

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "allowed"
    folder.mkdir()
    IMAGE.save(folder / "an image.png")
    IMAGE.save(folder.parent / "secret.png")
    (folder / "link.png").symlink_to(folder.parent / "secret.png")
    os.mkfifo(folder / "pipe")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture(scope="module")
def vision(model, folder, runtime_folder):
    flags = "--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", folder
    with Server(
        model, "--served-model-name", "tiny", *flags, "--limit-mm-per-prompt.image", 3
    ) as it:
        yield it


def chat(server, messages, **fields):
    return server.request("/v1/chat/completions", {"messages": messages, **GREEDY, **fields})


def text_of(answer):
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["message"]["content"]


def by_url(url, **options):
    image = {"type": "image_url", "image_url": {"url": url, **options}}
    return [{"role": "user", "content": [image, {"type": "text", "text": TEXT}]}]


@pytest.fixture(scope="module")
def expected(vision):
    text, other = (text_of(chat(vision, question(each, TEXT))) for each in (IMAGE, OTHER))
    assert text != other
    return text


def test_anthropic(vision, expected):
    messages = [{"role": "user", "content": [ANTHROPIC_IMAGE, {"type": "text", "text": TEXT}]}]
    client, fields = vision.anthropic.messages, {"model": "tiny", "messages": messages}
    answer = client.create(**fields, max_tokens=24, extra_body={"temperature": 0})
    assert answer.content[0].text.strip() == expected.strip()
    used = answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0)
    assert client.count_tokens(**fields).input_tokens == used


@pytest.mark.parametrize("options", [{}, {"background": True}, {"truncation": "auto"}])
def test_responses_and_their_next_turn(vision, expected, options):
    parts = [
        {"type": "input_image", "image_url": to_url(IMAGE)},
        {"type": "input_text", "text": TEXT},
    ]
    responses, fields = vision.openai.responses, {"temperature": 0, "max_output_tokens": 24}
    id = responses.create(
        model="tiny", input=[{"role": "user", "content": parts}], **fields, **options
    ).id
    until(lambda: responses.retrieve(id).status not in ("queued", "in_progress"))
    first = responses.retrieve(id)
    assert first.output_text.strip() == expected.strip()
    second = responses.create(model="tiny", input="And?", previous_response_id=id, **fields)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_ollama(vision, expected):
    client = ollama.Client(vision.url)
    fields = {"model": "tiny", "options": {"temperature": 0, "num_predict": 24}}
    images = {"images": [to_bytes(IMAGE)]}
    chatted = client.chat(messages=[{"role": "user", "content": TEXT, **images}], **fields)
    generated = client.generate(prompt=TEXT, **images, **fields)
    assert chatted.message.content.strip() == generated.response.strip() == expected.strip()
    assert "vision" in client.show("tiny").capabilities


def test_python_and_the_command_line(vision, expected, folder):
    params = SamplingParams(**GREEDY)
    with camshaft.connect(vision.name) as llm:
        for image in (
            {"type": "image_pil", "image_pil": IMAGE},
            {"type": "image", "image": to_bytes(IMAGE)},
        ):
            messages = [{"role": "user", "content": [image, {"type": "text", "text": TEXT}]}]
            [result] = llm.chat(messages, params)
            assert result.outputs[0].text == expected
        assert "".join(each.outputs[0].text for each in llm.stream(messages, params)) == expected
        [raw] = llm.generate(
            {"prompt": result.prompt, "multi_modal_data": {"image": IMAGE}}, params
        )
        assert raw.outputs == result.outputs
        with pytest.raises(InvalidRequestError, match="0 times"):
            llm.generate({"prompt": TEXT, "multi_modal_data": {"image": IMAGE}})
    flags = "--name", vision.name, "--temperature", 0, "--max-tokens", 24
    file = folder / "an image.png"
    generated = run(CAMSHAFT, "generate", TEXT, "--image", file, *flags)
    chatted = run(CAMSHAFT, "chat", *flags, input=f"/image none.png\n/image '{file}'\n{TEXT}\n")
    assert generated.stdout.split() == chatted.stdout.split() == expected.split()
    assert "none.png" in chatted.stderr


def test_a_phones_photo_fits_a_body_and_a_batch_line(vision):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 3000, 3), np.uint8)
    messages = question(to_bytes(Image.fromarray(noise), "JPEG", quality=95), TEXT)
    assert len(json.dumps(messages)) > 8 << 20
    text = text_of(chat(vision, messages))
    route = "/v1/chat/completions"
    line = json.dumps(
        {"custom_id": "a", "url": route, "method": "POST", "body": {"messages": messages, **GREEDY}}
    )
    [(_, [choice])] = batches.answers(vision.openai, batches.submit(vision.openai, [line], route))
    assert choice["message"]["content"] == text
    assert chat(vision, messages, padding="x" * (4 << 20)).status == 413


def test_a_tools_result_is_seen_in_every_dialect(vision):
    def call(image):
        function = {"name": "shot", "arguments": "{}"}
        calls = [{"id": "c", "type": "function", "function": function}]
        result = {"role": "tool", "tool_call_id": "c", "content": question(image)[0]["content"]}
        asked = [{"role": "user", "content": TEXT}, {"role": "assistant", "tool_calls": calls}]
        return text_of(chat(vision, [*asked, result])).strip()

    assert (expected := call(IMAGE)) != call(OTHER)
    use = {"type": "tool_use", "id": "c", "name": "shot", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [ANTHROPIC_IMAGE]}
    turns = [("user", TEXT), ("assistant", [use]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    answer = vision.request("/v1/messages", {"messages": messages, **GREEDY}).json()
    assert answer["content"][0]["text"].strip() == expected
    output = [{"type": "input_image", "image_url": to_url(IMAGE)}]
    items = [
        messages[0],
        {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    response = vision.openai.responses.create(input=items, temperature=0, max_output_tokens=24)
    assert response.output_text.strip() == expected


def test_a_users_text_never_becomes_a_placeholder(vision):
    spelt = "<|vision_start|><|image_pad|><|vision_end|>"
    plain, with_it = (chat(vision, question(IMAGE, text)).json() for text in ("a", f"a{spelt}"))
    assert with_it["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] + len(spelt)


def test_allowed_sources(vision, expected, host, folder):
    wrapped = base64.encodebytes(to_bytes(IMAGE)).decode()
    urls = [f"{host.url}/image", f"{host.url}/moved", (folder / "an image.png").as_uri()]
    for url in [*urls, f"data:image/png;base64,{wrapped}", to_url(IMAGE).rstrip("=")]:
        assert text_of(chat(vision, by_url(url))) == expected


def test_low_detail_scales_an_image_down_first(vision):
    large = random_image(1024, 768)
    low = text_of(chat(vision, by_url(to_url(large), detail="low")))
    large.thumbnail((512, 512))
    assert low == text_of(chat(vision, question(large, TEXT)))


def test_refusals_name_the_cause(vision, expected, host, folder):
    for messages, cause in [
        (by_url(f"http://localhost:{host.server_port}/image"), "allowed-media-domains"),
        (by_url(f"{host.url}/away"), "allowed-media-domains"),
        (by_url(f"{host.url}/loop"), "5 redirects"),
        (by_url(f"{host.url}/endless"), "40 MiB"),
        (by_url(f"{host.url}/none"), "status 404"),
        (by_url(f"file://{folder}/../secret.png"), "not under"),
        (by_url(f"file://{folder}/link.png"), "not under"),
        (by_url(f"file://{folder}/pipe"), "regular file"),
        (by_url(f"file://{folder}/none.png"), "No such file"),
        (by_url(str(folder / "an image.png")), "not a URL"),
        (by_url("data:image/png;base64,a*bc"), "base64"),
        (question(IMAGE, to_bytes(IMAGE)[:200]), "Image 2 can't be used. It is damaged"),
        (question(claiming(40_000, 25_000)), "pixels"),
        (question(Image.new("RGB", (1000, 2))), "200 times"),
        (question(*[IMAGE] * 4), "limit_mm_per_prompt allows 3"),
        ([{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}], "ids"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "video_url"),
    ]:
        answer = chat(vision, messages)
        assert answer.status == 400 and cause in answer.json()["error"]["message"]
    assert chat(vision, question(IMAGE), mm_processor_kwargs={"max_pixels": 900}).status == 400
    assert {name for name, _ in host.asked} == {"127.0.0.1"}
    assert text_of(chat(vision, question(IMAGE, TEXT))) == expected


def test_by_default_nothing_is_fetched_or_read(model, host, folder, monkeypatch):
    asked = len(host.asked)
    with camshaft.LLM(model) as llm:
        for url in (f"{host.url}/image", (folder / "an image.png").as_uri()):
            with pytest.raises(InvalidRequestError, match="--allowed-"):
                llm.chat(by_url(url))
    assert len(host.asked) == asked
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.05)
    with (
        camshaft.LLM(model, allowed_media_domains=["127.0.0.1"]) as llm,
        pytest.raises(InvalidRequestError, match="wasn't downloaded within"),
    ):
        llm.chat(by_url(f"{host.url}/stalls"))
