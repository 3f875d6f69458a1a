"""Help, and the advice that a mistaken command line gets."""

import click
import pytest
from click.testing import CliRunner

from camshaft.frontend.cli import help, main
from camshaft.frontend.cli.daemon import SERVING, serve
from camshaft.frontend.cli.options import ENGINE_OPTIONS
from tests.support.processes import CAMSHAFT, run
from tests.support.servers import Server


def output_of(*words):
    return CliRunner().invoke(main, list(map(str, words))).output


def test_every_command_is_listed():
    listed = [line.split()[0] for line in output_of("--help").splitlines() if line[:2] == "  "]
    assert set(main.commands) <= set(listed)


@pytest.mark.parametrize("name", sorted(main.commands))
def test_help_is_short_and_has_no_markdown(name):
    short = output_of(name, "--help")
    assert len(short.splitlines()) < 70
    whole = output_of(name, "--help-all") if "--help-all" in short else short
    assert "`" not in whole and "](" not in whole
    shown = [each for each in main.commands[name].params if isinstance(each, click.Option)]
    assert all(each.opts[0] in whole for each in shown if not each.hidden)


def test_each_engine_flag_has_a_group():
    grouped = " ".join((help._EVERYDAY | help._RARER).values()).split()
    assert {each.name for each in ENGINE_OPTIONS if not each.hidden} <= set(grouped)
    assert set(grouped) <= {each.name for each in (*SERVING, *main.commands["chat"].params)}


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("serve -m a.gguf", "as MODEL"),
        ("chat -hf owner/repo", "as MODEL"),
        ("start a -c 4096", "--max-model-len"),
        ("serve a --n-gpu-layers=99", "--device"),
        ("run a", "camshaft chat"),
        ("generate HuggingFaceTB/SmolLM2-135M-Instruct", "looks like a model"),
        ("generate Hello model.gguf", "looks like a model"),
        ("generate and/or --name absent --stop -c", "No daemon"),
    ],
)
def test_advice(words, advice):
    assert advice in output_of(*words.split())


def test_a_prompt_in_place_of_the_model():
    assert "camshaft generate" in output_of("chat", "What is a camshaft?")


def test_a_model_that_writes_no_text(embedder):
    assert "is an embedding model" in run(CAMSHAFT, "chat", embedder, input="Hi").stderr


def test_a_new_command_line_replaces_only_what_it_names():
    old = ["a", "--api-key", "k", "l", "--no-http", "-sc.method", "ngram", "--max_model_len=9"]
    merged = serve.merge(old, ["--http", "--max-model-len", "5"])
    with serve.make_context("serve", merged) as context:
        flags = context.params
    assert (flags["model"], flags["api_keys"], flags["http"]) == (("a",), ("k", "l"), True)
    assert (flags["max_model_len"], flags["speculative_config"]) == (5, {"method": "ngram"})
    assert serve.merge(merged, ["b", "-sc", "{}"])[-4:] == ["-sc", "{}", "--", "b"]


def test_chat_over_http_is_as_over_the_socket(tiny_model):
    flags = "--temperature", "0", "--max-tokens", "8"
    with Server(tiny_model, "--api-key", "k") as server:
        remote = "--url", f"{server.url}/v1", "--api-key", "k"
        for command, typed in ((["chat"], "Hi\nAnd?\n"), (["generate", "Hi", "--raw"], "")):
            local = run(CAMSHAFT, *command, *flags, "--name", server.name, input=typed)
            assert local.stdout.strip()
            assert run(CAMSHAFT, *command, *flags, *remote, input=typed).stdout == local.stdout
        assert "--api-key" in output_of("generate", "Hi", "--url", server.url)
        assert "not served here" in output_of("generate", "Hi", *remote, "--use", "other")
    assert "No daemon answers" in output_of("generate", "Hi", *remote)
