"""Keywords and command lines that were written for vLLM."""

import logging
import runpy
import shlex

import click
import pytest

from camshaft import ConfigError, InvalidRequestError, SamplingParams
from camshaft.config import build_config
from camshaft.errors import warn_once
from camshaft.frontend.cli import main
from camshaft.frontend.cli.daemon import read_settings
from tests.support.processes import CHECKOUT


@pytest.fixture(autouse=True)
def nothing_said_yet():
    warn_once.cache_clear()


def parse(line):
    parent = click.Context(main, **main.context_settings)
    return read_settings(
        main.commands["serve"].make_context("", shlex.split(line), parent).params | {"words": []}
    )


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--max-model-len 2k", "max_model_len", 2000),
        ("--max_model_len=32K", "max_model_len", 32768),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-model-len auto", "max_model_len", None),
        ("--max-num-batched-tokens 1.001k", "max_num_batched_tokens", 1001),
        ("--kv-cache-memory-bytes 200M", "kv_cache_memory_bytes", 200 << 20),
        ("--kv-cache-memory-bytes 1.5g", "kv_cache_memory_bytes", 1_500_000_000),
        ("--device-memory-utilization 0.3", "gpu_memory_utilization", 0.3),
        ("-q int8 -tp=2", "tensor_parallel_size", 2),
        ("--hf-overrides.a.b_c 4 --hf-overrides.d=e", "hf_overrides", {"a": {"b_c": 4}, "d": "e"}),
        (
            """--hf-overrides '{"a": 1}' --hf-overrides.b true""",
            "hf_overrides",
            {"a": 1, "b": True},
        ),
        ("--chat-template '--{{ a.b }}'", "chat_template", "--{{ a.b }}"),
    ],
)
def test_values_are_read_as_vllm_reads_them(flags, name, value):
    assert getattr(parse(f"m {flags}").engine, name) == value


@pytest.mark.parametrize(
    "flags",
    ["--spec-method ngram --spec-tokens 3", "-sc.method ngram -sc.num_speculative_tokens 3"],
)
def test_speculation_in_its_other_spellings(flags):
    whole = """m --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'"""
    assert parse(f"m {flags}") == parse(whole)


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name one two --api-key a b --port 1",
        "--served-model-name one two --api-key a b --port 1 m",
        "--port 1 --api-key=a b --served_model_name one two --model m",
        "--port 1 --api-key a --api-key b --served-model-name one --served-model-name two m",
        "--port 1 --api-key a b --served-model-name one two -- m",
    ],
)
def test_several_values_and_the_model_anywhere(line):
    settings = parse(line)
    assert (settings.engine.model, settings.port) == ("m", 1)
    assert (list(settings.served_model_names), list(settings.api_keys)) == (
        ["one", "two"],
        ["a", "b"],
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    lines = [
        *("model: m", "port: 1", "max_model_len: 2k", "served-model-name: [a, b]", "api-key: [x]"),
        *("enable-prefix-caching: false", "no-http: true", "seed:", "trust-remote-code: true"),
        "hf-overrides: {a: 1}",
    ]
    (tmp_path / "f.yaml").write_text("\r\n".join(lines), encoding)
    assert parse(f"--port 2 --config {tmp_path}/f.yaml --api-key y") == parse(
        "m --port 2 --max-model-len 2000 --served-model-name a b --api-key y --no-http "
        "--no-enable-prefix-caching --hf-overrides.a 1"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "must hold lines"),
        ("a: [", "Can't read"),
        ("prot: 1", "'prot'"),
        ("http: 1", "true"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(click.UsageError, match=message):
        parse(f"m --config {tmp_path}/f.yaml")


def test_flags_without_effect_get_one_line_each(caplog):
    flags = (
        "--trust-remote-code --swap-space 4 -pp 1 -O3 --tokenizer-mode auto --no-enable-sleep-mode"
    )
    assert parse(f"m {flags}") == parse(f"m {flags}") == parse("m")
    assert len(caplog.messages) == 6 and all("has no effect" in line for line in caplog.messages)
    assert caplog.messages[0].startswith("--trust-remote-code")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("m -pp 2", "--pipeline-parallel-size is not supported, except as 1. Use tensor_parallel"),
        ("m --enable-sleep-mode", "--enable-sleep-mode is not supported. Stop"),
        ("m --tokenizer-mode mistral", "except as auto or hf"),
        ("m --max-model-len 1.5K", "not a size"),
        ("m --max-model-lem 1", "No such option.*max-model-lem"),
        ("m --port", "requires an argument"),
        ("m n --tokenizer t", "--tokenizer describes one model"),
        ("--max-memory-bytes 0", "above 0"),
        ("m m", "Two models have the name m"),
        ("m --allow-pull", "without a MODEL"),
        ("m --hf-overrides 3 --hf-overrides.a 1", "isn't an object"),
    ],
)
def test_a_flag_is_refused_by_name(flags, message):
    with pytest.raises((ConfigError, click.UsageError), match=message):
        parse(flags)


def test_keywords_of_llm(caplog):
    import torch

    given = {"trust_remote_code": True, "max_num_seqs": None, "max_model_len": -1}
    given |= {"dtype": torch.bfloat16, "enable_sleep_mode": False, "rope_scaling": None}
    assert build_config({"model": "m", **given}) == build_config(
        {"model": "m", "dtype": "bfloat16"}
    )
    assert len(caplog.messages) == 2
    assert build_config({"model": "m", "max_slowdown": None}).max_slowdown is None
    with pytest.raises(ConfigError, match=r"cpu_offload_gb is not supported. Use"):
        build_config({"model": "m", "cpu_offload_gb": 4})


def test_keywords_of_sampling_params(caplog):
    for _ in range(3):
        assert SamplingParams(best_of=1, bad_words=None, detokenize=True) == SamplingParams()
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    with pytest.raises(InvalidRequestError, match=r"guided_decoding .* Use structured_outputs"):
        SamplingParams(guided_decoding=object())


def test_every_name_that_the_docs_say_works_exists():
    flags = {flag for option in main.commands["serve"].params for flag in option.opts}
    for place, names, _ in runpy.run_path(str(CHECKOUT / "docs" / "write_pages.py"))["WORKING"]:
        for name in names.split():
            if place == "`SamplingParams`":
                assert hasattr(SamplingParams(), name)
            else:
                assert "--" + name.replace("_", "-") in flags
