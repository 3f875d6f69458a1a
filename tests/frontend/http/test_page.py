"""The page at `/`, in Chromium."""

import io
import os
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.agent_model import save_agent_model
from tests.support.browser import chromium, find_chromium
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server
from tests.support.vision_models import save_vision_model

HTML = ['<img src=x onerror="window.ran=1">', "<script>window.ran=1</script>", "&amp; <b>it</b>"]
SCRIPTS = {"?": ["<think>", "<i>Hm</i>", "</think>", "Sure", " thing"], "!": HTML}
HOSTILE_NAME = "<img src=x onerror=window.ran=1>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not find_chromium() and not os.environ.get("CI"):
        pytest.skip("There is no chromium on the PATH.")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """It fails the test if a script fails, or if anything is asked of another host."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        is_own = re.compile(r"data:|http://127\.0\.0\.1:").match
        page.on("request", lambda request: is_own(request.url) or problems.append(request.url))
        yield page
    assert not problems


@pytest.fixture(scope="module")
def scripted(tmp_path_factory, runtime_folder):
    model = save_agent_model(tmp_path_factory.mktemp("page"), SCRIPTS)
    with Server(model, "--served-model-name", HOSTILE_NAME, "--max-model-len", 256) as server:
        yield server


def visit(page, server):
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("Connected")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_has_thoughts_a_tier_a_speed_and_a_history(page, scripted):
    visit(page, scripted)
    page.get_by_label("Tier").select_option("flex")
    say(page, "Well?")
    expect(page.locator(".speed")).to_have_text(re.compile(r"first token in \d+ ms.*priority 10"))
    assert page.locator(".thought").text_content() == "<i>Hm</i>"
    assert page.locator(".answer").text_content() == "Sure thing"
    with page.expect_request("**/v1/responses") as sent:
        say(page, "And?")
    roles = [item["role"] for item in sent.value.post_data_json["input"]]
    assert roles == ["user", "assistant", "user"]
    expect(page.locator(".answer").last).to_have_text("Sure thing")
    expect(page.locator("#priorities td:first-child").last).to_contain_text("10")


def test_html_stays_text(page, scripted):
    visit(page, scripted)
    say(page, "<img src=x onerror=window.ran=1>!")
    expect(page.locator(".answer")).to_have_text("".join(HTML))
    expect(page.locator("#models td").first).to_have_text(HOSTILE_NAME)
    assert page.locator("main :is(img, script, b)").count() == 0
    assert page.evaluate("window.ran") is None


def test_an_error_is_shown_and_the_message_comes_back(page, scripted):
    visit(page, scripted)
    say(page, "x" * 300)
    expect(page.locator("#messages .problem")).to_contain_text("256 tokens")
    expect(page.get_by_label("Message")).to_have_value("x" * 300)
    say(page, "Well?")  # the refused turn isn't in the history
    expect(page.locator(".answer").last).to_have_text("Sure thing")


def test_it_fits_a_phone(page, scripted):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, scripted)
    say(page, "w" * 150 + "!")
    expect(page.locator(".speed")).to_contain_text("tokens")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.long
def test_a_stream_and_bulk_work_can_be_stopped(page, slow_model):
    with Server(slow_model) as server:
        visit(page, server)

        def without_end(route):
            route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

        page.route("**/v1/responses", without_end)
        page.get_by_role("button", name="Start bulk work").click()
        expect(page.locator("#priorities tbody tr")).to_have_count(2)
        page.get_by_role("button", name="Stop bulk work").click()
        for stop in (page.locator("#stop").click, lambda: page.keyboard.press("Escape")):
            page.get_by_role("button", name="New chat").click()
            say(page, "Go")
            expect(page.locator(".answer")).not_to_be_empty()  # while it still runs
            stop()
            expect(page.locator(".speed")).to_have_text("Stopped.")
            server.wait_until_idle()
        assert server.metric("camshaft:request_outcomes_total", priority="0", outcome="abort") == 2


@pytest.mark.long
def test_it_asks_for_a_key_and_shows_only_that_keys_batches(page, slow_model):
    with Server(slow_model, "--api-key", "none", "other") as server:
        body = '{"prompt": "a", "max_tokens": 100000, "ignore_eos": true}'
        line = f'{{"custom_id": "a", "url": "/v1/completions", "body": {body}}}'
        file = server.openai.files.create(file=line.encode(), purpose="batch")
        batch = server.openai.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        page.goto(server.url)

        def give(key):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")

        give("wrong")
        expect(page.get_by_text("The server refuses that key.")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        give("none")
        expect(page.locator("#batches")).to_contain_text(batch.id)
        page.get_by_role("button", name="Forget the key").click()
        give("other")
        expect(page.locator("main")).to_be_visible()
        assert batch.id not in page.content()
        assert [server.request(path).status for path in ("/", "/overview")] == [401, 401]


@pytest.mark.long
def test_it_outlives_the_daemon(page, tiny_model):
    flags = "--override-generation-config", '{"max_new_tokens": 4}'
    with Server(tiny_model, *flags, "--served-model-name", "first") as server:
        visit(page, server)
        done = run(CAMSHAFT, "restart", "--name", server.name, "--served-model-name", "second")
        assert done.returncode == 0, done.stderr
        expect(page.get_by_label("Model")).to_have_value("second")
    expect(page.get_by_role("status")).to_contain_text("Trying again")
    say(page, "Hi")
    expect(page.locator("#messages .problem")).to_contain_text("connection")
    with Server(tiny_model, *flags, "--served-model-name", "third", "--port", server.port):
        expect(page.get_by_label("Model")).to_have_value("third")
        page.keyboard.press("Enter")
        expect(page.locator(".speed")).to_contain_text("first token")


@pytest.mark.long
def test_an_image_reaches_the_model(page, tmp_path):
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    model = save_vision_model(tmp_path)
    with Server(model, "--override-generation-config", '{"max_new_tokens": 4}') as server:
        visit(page, server)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add images").click()
        chooser.value.set_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()}
        )
        expect(page.locator("#attached img")).to_have_count(1)
        with page.expect_request("**/v1/responses") as sent:
            say(page, "What?")
        assert sent.value.post_data_json["input"][0]["content"][0]["type"] == "input_image"
        expect(page.locator(".speed")).to_contain_text("first token")


def test_programs_get_no_page(server):
    assert server.request("/").body == b"Camshaft is running"
    page = server.request("/", headers={"Accept": "text/html"})
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert server.request("/static/../page.py").status == 404
