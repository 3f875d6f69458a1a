"""Engines that are measured as libraries. Each is imported only if asked for."""

import time
from typing import Any

import numpy as np
from serving import Timing
from workloads import SLOTS, Shape, random_prompt


class OpenVino:
    """OpenVINO GenAI's continuous batching, with room in its cache for every workload."""

    def __init__(self, folder: str, properties: dict[str, str], caches_prefixes: bool) -> None:
        import openvino_genai

        scheduling = openvino_genai.SchedulerConfig()
        scheduling.max_num_seqs, scheduling.cache_size = SLOTS, 3  # GB
        scheduling.enable_prefix_caching = caches_prefixes
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            folder, scheduling, "CPU", properties
        )

    def run(self, shapes: list[Shape]) -> list[Timing]:
        import openvino
        import openvino_genai

        timings, handles = [Timing() for _ in shapes], []
        for number, (length, tokens) in enumerate(shapes):
            prompt = openvino.Tensor(np.array([random_prompt(length)], np.int64))
            settings = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
            handles.append(self._pipeline.add_request(number, prompt, settings))
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            for handle, timing in zip(handles, timings, strict=True):
                while handle.can_read():
                    for output in handle.read().values():
                        timing.note(len(output.generated_ids))
        return timings


class Transformers:
    """`generate` in float32, on padded batches."""

    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    def run(self, shapes: list[Shape]) -> list[Timing]:
        import torch

        timings = [Timing() for _ in shapes]
        for first in range(0, len(shapes), SLOTS):
            lengths, counts = zip(*shapes[first : first + SLOTS], strict=True)
            ids = torch.tensor([[0] * (max(lengths) - n) + random_prompt(n) for n in lengths])
            options = {"max_new_tokens": max(counts), "do_sample": False}
            self._model.generate(
                ids, attention_mask=ids != 0, streamer=(clock := _Clock()), **options
            )
            for timing, count in zip(timings[first:], counts, strict=False):
                timing.chunks = clock[1 : count + 1]  # the first piece is the prompt
                timing.tokens = len(timing.chunks)
        return timings


class _Clock(list[float]):
    """A transformers streamer that notes when each piece comes."""

    def put(self, tokens: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass
