"""`camshaft check`, with smaller models than its own."""

import re

import pytest
from click.testing import CliRunner

from camshaft.frontend import checkup
from camshaft.frontend.cli import check as command
from camshaft.frontend.cli import main
from tests.support.models import TINY_SHAPE

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def small(monkeypatch):
    model = TINY_SHAPE | {"model_type": "llama", "max_position_embeddings": 32}
    model |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    workload = checkup.Workload(model, (17, 4), (2, 2), [(3, 2)] * 2)
    monkeypatch.setattr(command, "WORKLOADS", {"cpu": workload})
    monkeypatch.setattr(command, "COMPARED_MODELS", {"a dense model": model})
    monkeypatch.setattr(command, "COMPARED_TOKENS", 20)


def test_a_report():
    done = CliRunner().invoke(main, ["check"])
    assert done.exit_code == 0, done.output
    passed = re.findall(r"^ok +(.*?):", done.output, re.MULTILINE)
    assert passed == ["a dense model", "one answer", "a crash loses nothing"]
    assert "usable cores" in done.output and "priority, against idle: first token" in done.output


def test_a_trial_that_fails_is_named_and_the_others_go_on(monkeypatch):
    monkeypatch.setitem(command.COMPARED_MODELS, "a dense model", {"model_type": "unheard of"})
    monkeypatch.setattr(checkup, "is_one_answer", lambda *_: False)
    done = CliRunner().invoke(main, ["check"])
    assert done.exit_code == 1
    verdicts = re.findall(r"^(ok|FAILED) +(.*?):", done.output, re.MULTILINE)
    assert verdicts == [
        ("FAILED", "the engine"),
        ("FAILED", "one answer"),
        ("ok", "a crash loses nothing"),
    ]
