"""KV that comes from the disk gives the same bits, through kills and damage."""

import mmap
import os
import random
import shutil
from array import array
from hashlib import sha256

import psutil
import pytest

from camshaft import LLM, SamplingParams
from camshaft.workers.disk.segments import ENTRY
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.processes import CHECKOUT, ExitWatch, engine_processes
from tests.support.servers import Server, until
from tests.test_one_answer import answers

# Whether KV is worth writing depends on the steps' times.
pytestmark = pytest.mark.usefixtures("steady_clock")
long = pytest.mark.long

DISK = {"kv_disk_bytes": 1 << 30}
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True, logprobs=2)
RECURRENT, WINDOWED_AND_FULL, WINDOWED = "qwen3_5_text", "gemma4_text", "mistral"


def make_prompt(seed, length=280):
    return random.Random(seed).choices(range(3, 250), k=length)


PROMPT = make_prompt(0)


def wait_until_written(folder, prompt, ranks=1):
    """Waits for the prompt's last block but one, in any group. Keys lead their files."""
    key = b""
    for first in range(0, len(prompt) - 31, 16):
        key = sha256(key + array("i", prompt[first : first + 16]).tobytes()).digest()

    def writers():
        return {file.name[:32] for file in folder.glob("*.kv") if key in file.read_bytes()}

    until(lambda: len(writers()) >= ranks)


class Engine:
    def __init__(self, llm, known, folder):
        self.llm, self._known, self._folder = llm, known, folder
        self._markers = iter(range(1, 100))

    def run(self):
        [result] = self.llm.generate([PROMPT], PARAMS)
        return answers([result]), result.num_cached_tokens

    def flush(self, ranks=1):
        """Writes go in order, so all earlier ones are done once a new prompt's are."""
        self.llm.generate([marker := make_prompt(next(self._markers))], PARAMS)
        wait_until_written(self._folder, marker, ranks)

    def kill(self):
        worker = engine_processes(os.getpid(), self._known)[-1]
        watch = ExitWatch([worker])
        worker.kill()
        assert watch.all_gone_within(30)


@pytest.fixture
def start(kv_folder):
    engines = []

    def start(model, **settings):
        known = psutil.Process().children()
        engines.append(LLM(model, **DISK | settings))
        return Engine(engines[-1], known, kv_folder)

    yield start
    for llm in engines:
        llm.close()


def save(folder, family):
    return save_tiny_model(folder, family=family, **FAMILIES[family])


def flip_a_bit_in_each_first_record(folder):
    for file in folder.glob("*.kv"):
        record_bytes = int(file.name.split("-")[-3])
        table = file.stat().st_size // (record_bytes + ENTRY.size) * ENTRY.size
        with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
            content[table + record_bytes // 3] ^= 4


@long
@pytest.mark.parametrize("family", ["llama", RECURRENT, WINDOWED_AND_FULL, WINDOWED])
def test_through_a_kill_in_mid_write_and_flipped_bits(
    family, start, kv_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests/support/disk_faults"))
    monkeypatch.setenv("TALLY_OF_WRITES", str(tally := tmp_path / "tally"))
    tally.touch()
    engine = start(save(tmp_path / "model", family))
    expected, _ = engine.run()  # a kill in the midst of it leaves too little to read
    while tally.stat().st_size <= 13:
        assert engine.run()[0] == expected

    def cached_after_a_kill():
        engine.flush()
        engine.kill()
        answer, cached = engine.run()
        assert answer == expected
        return cached

    cached_after_a_kill()  # by now it has met the torn entry, and writes that block again
    assert cached_after_a_kill() >= 256
    flip_a_bit_in_each_first_record(kv_folder)
    assert cached_after_a_kill() < 256


@long
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (RECURRENT, {"backend": "reference"}),
        (RECURRENT, {"tensor_parallel_size": 2, "steps_in_flight": 2}),
        (WINDOWED_AND_FULL, {"speculative_config": "a draft model"}),
    ],
    ids=["reference", "two ranks", "a draft model"],
)
def test_with_other_workers(family, settings, start, tmp_path):
    model = save(tmp_path, family)
    if "speculative_config" in settings:
        settings = {"speculative_config": {"model": str(save(tmp_path / "draft", RECURRENT))}}
    engine = start(model, **settings)
    engine.run()
    engine.run()  # this takes a snapshot where it branches off the first
    from_memory = engine.run()
    engine.flush(settings.get("tensor_parallel_size", 1))
    engine.kill()
    assert engine.run() == from_memory and from_memory[1] >= 256


@long
def test_other_weights_and_settings_share_nothing(start, model_copy):
    engine = start(model_copy)
    engine.run()
    engine.flush()
    assert start(model_copy, dtype="float32").run()[1] == 0
    assert start(model_copy, max_num_seqs=3, max_model_len=300).run()[1] == 272

    before = (weights := model_copy / "model.safetensors").stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(model_copy).run()[1] == 0


@long
def test_a_folder_that_is_deleted_or_unusable_fails_no_request(start, tiny_model, kv_folder, capfd):
    engine = start(tiny_model, num_gpu_blocks_override=18)
    expected = engine.run()
    engine.flush()  # this takes every block
    assert engine.run() == (expected[0], 272)
    engine.flush()
    shutil.rmtree(kv_folder)
    assert engine.run() == expected
    engine.flush()

    engine.llm.close()
    shutil.rmtree(kv_folder)
    kv_folder.touch()
    assert start(tiny_model).run() == expected
    assert capfd.readouterr().err.count("No KV is written") == 1


def test_a_daemon_keeps_kv_by_default(tiny_model, kv_folder):
    body = {"prompt": PROMPT, "max_tokens": 4, "seed": 0, "logprobs": 2}
    with Server(tiny_model) as server:
        assert f"encodes prompts and answers, in {kv_folder}" in server.log
        first = server.complete(**body).json()
        wait_until_written(kv_folder, PROMPT)
        server.process.kill()
    with Server(tiny_model) as server:
        salted = server.complete(**body, cache_salt="mine").json()
        second = server.complete(**body).json()
    assert salted["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
    assert second["choices"] == first["choices"]
