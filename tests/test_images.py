"""A prompt with images gives the same bits under any schedule, from any cache and after a kill."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image, ImageDraw, ImageFont

from camshaft import LLM, SamplingParams
from camshaft.frontend.images import reader
from tests.support.models import quick_or_long
from tests.support.processes import engine_processes
from tests.support.servers import until
from tests.support.vision_models import (
    REAL_VISION_MODEL,
    question,
    random_image,
    save_vision_model,
)
from tests.test_one_answer import answers

FAMILIES = "idefics3", "gemma3", "qwen3_5", "qwen3_vl", "gemma4 that sees ahead"
A, B, WIDE = random_image(90, 70), random_image(90, 70, seed=1), random_image(300, 40)
LONG_TEXT = "Describe all that you can see here, and leave nothing out. " * 3
CHATS = [
    question(A, LONG_TEXT),
    question(B, LONG_TEXT),  # the same tokens as the first
    question("Well? ", A, WIDE, A, LONG_TEXT),
    question(LONG_TEXT),
    question(LONG_TEXT, WIDE, "?"),
]
PARAMS = SamplingParams(seed=0, n=2, max_tokens=12, ignore_eos=True, logprobs=2)
UNCACHED = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@pytest.fixture(scope="module", params=quick_or_long(FAMILIES, ["gemma3", "qwen3_5"]))
def case(request, tmp_path_factory):
    model = save_vision_model(tmp_path_factory.mktemp("model"), request.param)
    with LLM(model, max_num_seqs=1, spec_tokens=0, num_threads=1, **UNCACHED) as llm:
        alone = answers(llm.chat(CHATS, PARAMS))
    assert alone[0] != alone[1]
    return model, alone


def test_crowded_cached_interrupted_and_after_a_kill(case):
    (model, alone), known = case, psutil.Process().children()
    settings = {"max_num_seqs": 3, "mm_processor_cache_gb": 0}
    with LLM(model, **settings) as llm:
        assert answers(llm.chat(CHATS, PARAMS)) == alone
        again = llm.chat(CHATS, PARAMS)
        assert answers(again) == alone
        assert again[2].num_cached_tokens > len(again[2].prompt_token_ids) - 64

    with LLM(model, max_num_seqs=3, **UNCACHED) as llm, ThreadPoolExecutor() as threads:
        bulk = threads.submit(llm.chat, CHATS * 4, PARAMS, priority=10)
        urgent = [llm.chat(chat, PARAMS)[0] for chat in CHATS]
        engine_processes(os.getpid(), known)[-1].kill()
        assert answers(urgent) == alone and answers(bulk.result()) == alone * 4


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_chunked_with_a_draft_model_and_steps_in_flight(case):
    model, alone = case
    settings = {"max_num_batched_tokens": 19, "num_threads": 3, "steps_in_flight": 3}
    with LLM(model, speculative_config={"model": model}, **settings) as llm:
        results = llm.chat(CHATS, PARAMS)
    assert answers(results) == alone and sum(each.metrics.draft_tokens for each in results)


@pytest.mark.long
@pytest.mark.usefixtures("steady_clock")
def test_from_the_disk(case, kv_folder):
    model, alone = case
    chats, expected = CHATS[:3], alone[:3]

    def read_by_a_new_engine():
        with LLM(model, kv_disk_bytes=1 << 30) as llm:
            results = llm.chat(chats, PARAMS)
            assert answers(results) == expected
            until(lambda: any(file.stat().st_size for file in kv_folder.glob("*.kv")))
        return results[2].num_cached_tokens > len(results[2].prompt_token_ids) // 2

    assert not read_by_a_new_engine()
    until(read_by_a_new_engine)


def test_requests_wait_while_live_ones_hold_too_many_pixels(case, monkeypatch):
    model, alone = case
    monkeypatch.setattr(reader, "MAX_LIVE_PIXEL_BYTES", 0)
    monkeypatch.setattr(reader, "_RECHECK_SECONDS", 0.001)
    live = []
    with LLM(model) as llm:
        engine = llm._session.service
        start = engine.start

        def counting(job, stream):
            start(job, stream)
            live.append(sum(bool(each.prompt.pictures) for each in engine._journal.live_requests()))

        engine.start = counting
        assert answers(llm.chat(CHATS * 2, PARAMS)) == alone * 2
    assert max(live) <= 2  # the next may be read before the last has started


@pytest.mark.long
@pytest.mark.real_model
def test_smolvlm_gives_transformers_greedy_answers():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    sign = Image.new("RGB", (900, 400), "white")
    ImageDraw.Draw(sign).text((60, 120), "OPEN 24H", "navy", ImageFont.load_default(150))
    disc = Image.new("RGB", (300, 330), "white")
    ImageDraw.Draw(disc).ellipse((40, 40, 260, 260), "red")
    size = {"size": {"longest_edge": 1024}}
    processor = AutoProcessor.from_pretrained(REAL_VISION_MODEL, **size)
    model = AutoModelForImageTextToText.from_pretrained(REAL_VISION_MODEL, dtype=torch.float32)
    with LLM(REAL_VISION_MODEL, mm_processor_kwargs=size) as llm:
        for image, text, word in [
            (sign, "What does it say?", "OPEN"),
            (disc, "Describe it.", "red"),
        ]:
            parts = [{"type": "image", "image": image}, {"type": "text", "text": text}]
            chat = [{"role": "user", "content": parts}]
            [ours] = llm.chat(chat, SamplingParams(temperature=0, max_tokens=24))
            prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
            inputs = processor(text=prompt, images=[image], return_tensors="pt")
            [theirs] = model.generate(**inputs, do_sample=False, max_new_tokens=24).tolist()
            assert ours.prompt_token_ids + ours.outputs[0].token_ids == theirs
            assert word.lower() in ours.outputs[0].text.lower()
