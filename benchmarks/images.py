"""Images: the time to the first token beside the peers, priority beside bulk work, and bad files.

--llama-server takes the command that serves the same model, without a port. Every image is new, so
no cache helps. Each engine cuts it into the same tiles, as the counts of tokens show.
"""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import random
import shlex
import time
import zlib
from collections.abc import Callable
from statistics import median
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import psutil
from PIL import Image
from serving import OwnServer, Timing, camshaft_server, llama_server
from several_models import BULK, Models, once
from workloads import describe_machine, sized, summary

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = sized(4032, 400), sized(3024, 300)
PROCESSOR = {"size": {"longest_edge": sized(2048, 512)}}
QUESTION = "Describe this photo."

Engine = Callable[[bytes], int]  # answers with one token, and returns the prompt's length


def new_photo() -> bytes:
    coarse = Image.frombytes("RGB", (400, 300), random.randbytes(3 * 400 * 300))
    coarse.resize(PHOTO, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def chat_about(photo: bytes, *later: dict, **fields: object) -> dict:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}, *later]
    return {"messages": messages, "max_tokens": 1, "temperature": 0, **fields}


def post(url: str, body: dict) -> int:
    headers = {"Content-Type": "application/json"}
    with urlopen(
        Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)["usage"]["prompt_tokens"]


def timed(function: Callable, *arguments: object) -> tuple[float, int]:
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def with_transformers(dtype: str) -> Engine:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(MODEL, **PROCESSOR)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]

    def answer(photo: bytes) -> int:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(photo))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    return answer


def first_token(server: OwnServer, peers: dict[str, Engine], rounds: int) -> None:
    engines = {"Camshaft": lambda photo: post(server.url, chat_about(photo)), **peers}
    seconds = {name: [] for name in [*engines, "Camshaft's second turn"]}
    tokens = {}
    turn = {"role": "assistant", "content": "It is colourful."}, {"role": "user", "content": "Why?"}
    for _ in range(rounds):
        photo = new_photo()
        for name, engine in engines.items():
            took, tokens[name] = timed(engine, photo)
            seconds[name].append(took)
        took, tokens["Camshaft's second turn"] = timed(post, server.url, chat_about(photo, *turn))
        seconds["Camshaft's second turn"].append(took)
    print("| to the first token | prompt's tokens | seconds | against Camshaft |")
    for name, times in seconds.items():
        ratio = median(times) / median(seconds["Camshaft"])
        print(f"| {name} | {tokens[name]} | {summary(times, 2)} | {ratio:.3f} |", flush=True)


def report(name: str, idle: list[Timing], loaded: list[Timing]) -> None:
    first = median(each.first_token_ms for each in idle)
    firsts = [each.first_token_ms / first for each in loaded]
    alone, beside = (median(each.per_token_ms for each in some) for some in (idle, loaded))
    figures = f"{first:.1f} | {median(firsts):.2f} | {max(firsts):.2f} | {beside / alone:.2f}"
    print(f"| {name} | {figures} |", flush=True)


async def priority(server: OwnServer, rounds: int) -> None:
    """Each round begins as eight photos arrive, so some chats meet their decoding too."""
    models = Models(server.url)
    urgent = models.generate(server.model, 64, 16)
    idle, loaded = [], []

    async def sample(into: list[Timing], count: int) -> None:
        for _ in range(count):
            await asyncio.sleep(sized(1.0, 0.1) * random.uniform(0.8, 1.2))
            into.append(await once(urgent))

    async def scan(data: bytes) -> None:
        async for _ in models.post("/v1/chat/completions", data):
            pass

    await once(urgent)
    for _ in range(rounds):
        bodies = [json.dumps(chat_about(new_photo(), **BULK)).encode() for _ in range(8)]
        await sample(idle, 4)
        tasks = [asyncio.create_task(scan(each)) for each in bodies]
        await sample(loaded, sized(12, 2))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    report("bulk photos", idle, loaded)


async def bad_files(server: OwnServer, rounds: int) -> None:
    photo = new_photo()
    Image.new("1", (8, 8)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + (40_000).to_bytes(4) + (25_000).to_bytes(4) + file.getvalue()[24:29]
    bomb = file.getvalue()[:12] + header + zlib.crc32(header).to_bytes(4) + file.getvalue()[33:]
    files = {"a billion pixels": bomb, "half a photo": photo[: len(photo) // 2]}
    files["noise"] = random.randbytes(len(photo))
    urgent = Models(server.url).generate(server.model, 64, 16)

    def refused(body: dict) -> int:
        try:
            post(server.url, body)
        except HTTPError as error:
            return error.code
        return 200

    idle, loaded, seconds = [], [], {name: [] for name in files}
    frontend = server.processes[0]
    # The cap: decoding the billion pixels would take four times as much.
    frontend.rlimit(psutil.RLIMIT_AS, (frontend.memory_info().vms + (1 << 30), -1))
    await once(urgent)
    for _ in range(3 * rounds):
        for name, data in files.items():
            body = chat_about(data)
            idle.append(await once(urgent))
            timing, (took, status) = await asyncio.gather(
                once(urgent), asyncio.to_thread(timed, refused, body)
            )
            assert status == 400, status
            loaded.append(timing)
            seconds[name].append(1000 * took)
    report("bad files, of its own priority", idle, loaded)
    for name, times in seconds.items():
        print(f"A 400 for {name}: {summary(times, 0)} ms")


def main() -> None:
    cases = ["first-token", "priority", "bad-files"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--llama-server", nargs="*", default=[], metavar="COMMAND")
    parser.add_argument("--transformers", nargs="*", default=[], metavar="DTYPE")
    arguments = parser.parse_args()
    print(describe_machine())
    with contextlib.ExitStack() as stack:
        flags = "--mm-processor-kwargs", json.dumps(PROCESSOR), "--disable-log-requests"
        server = stack.enter_context(camshaft_server(MODEL, *flags))
        if "first-token" in arguments.cases:
            peers = {
                f"transformers, {each}": with_transformers(each) for each in arguments.transformers
            }
            for number, command in enumerate(arguments.llama_server, 1):
                url = stack.enter_context(llama_server(shlex.split(command)))
                peers[f"llama.cpp {number}"] = lambda photo, url=url: post(url, chat_about(photo))
            first_token(server, peers, arguments.rounds)
        print("| an urgent chat beside | idle, ms | first token | worst | per token |")
        if "priority" in arguments.cases:
            asyncio.run(priority(server, arguments.rounds))
        if "bad-files" in arguments.cases:
            asyncio.run(bad_files(server, arguments.rounds))


if __name__ == "__main__":
    main()
