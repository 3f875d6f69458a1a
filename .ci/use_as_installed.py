"""Uses an installed Camshaft as a new user would, so that every dependency gets used.

Run it with the environment's own Python, from outside the checkout. It needs no test packages.
Its arguments are GGUF files to try as well.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from urllib.request import Request, urlopen

README = (Path(__file__).resolve().parent.parent / "README.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAMSHAFT = str(Path(sys.executable).with_name("camshaft"))
QUESTION = "What is the capital of France?"


def run(*command: str) -> str:
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output.strip()[:300], flush=True)
    return output


def show_versions() -> None:
    required = [line for line in metadata.requires("camshaft") or () if "extra ==" not in line]
    names = [re.split("[<>=!]", line)[0] for line in required]
    print(sys.version, *(f"{name}=={metadata.version(name)}" for name in names), flush=True)


def follow_the_readme() -> None:
    assert "Paris" in run(CAMSHAFT, "generate", MODEL, QUESTION, "--temperature", "0")
    example = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
    assert "Hello" in run(sys.executable, "-c", example)


def use_the_daemon(folder: Path) -> None:
    (folder / "flags.yaml").write_text("served-model-name: [small]\nmax-model-len: 2k\n")
    started = run(CAMSHAFT, "start", MODEL, "--port", "0", "--config", str(folder / "flags.yaml"))
    try:
        url = re.findall(r"http://[\d.:]+", started)[0]
        body = {"model": "small", "messages": [{"role": "user", "content": QUESTION}]}
        body |= {"temperature": 0, "structured_outputs": {"choice": ["Paris", "Madrid", "Oslo"]}}
        data = json.dumps(body | {"logprobs": True}).encode()
        with urlopen(f"{url}/v1/chat/completions", data) as response:
            assert json.load(response)["choices"][0]["message"]["content"] == "Paris"
        with urlopen(Request(url, headers={"Accept": "text/html"})) as response:
            for file in re.findall(r'"(static/.*?)"', response.read().decode()) or ["none"]:
                urlopen(f"{url}/{file}").close()
        with urlopen(f"{url}/metrics") as response:
            assert b"vllm:generation_tokens_total" in response.read()
        line = {"custom_id": "a", "url": "/v1/chat/completions", "body": json.loads(data)}
        (folder / "in.jsonl").write_text(json.dumps(line))
        assert "Paris" in run(CAMSHAFT, "run-batch", "-i", str(folder / "in.jsonl"), "-o", "-")
        assert "Restarted" in run(CAMSHAFT, "restart", "--max-num-seqs", "8")
        assert "Paris" in run(CAMSHAFT, "generate", QUESTION, "--url", url, "--temperature", "0")
        assert "KV cache" in run(CAMSHAFT, "top", "--interval", "0.1")
    finally:
        run(CAMSHAFT, "stop")


def use_torch() -> None:
    """The default back end never imports it."""
    flags = "--temperature", "0", "--max-tokens", "8", "--backend", "reference", "-tp", "2"
    assert "Paris" in run(CAMSHAFT, "generate", MODEL, QUESTION, *flags)


def use_no_tokenizer(folder: Path) -> None:
    sizes = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 1, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    run(CAMSHAFT, "generate", str(folder), "Hi", "--load-format", "dummy", "--max-tokens", "1")


def use_gguf(file: str) -> None:
    flags = "--temperature", "0", "--max-tokens", "4"
    run(CAMSHAFT, "generate", file, "Hi", *flags)
    run(CAMSHAFT, "generate", file, "Hi", *flags, "--dtype", "float32")  # `gguf` expands it


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAMSHAFT_RUNTIME_DIR"] = scratch  # away from the user's own daemons
        os.environ["CAMSHAFT_KV_DIR"] = f"{scratch}/kv"
        show_versions()
        follow_the_readme()
        use_the_daemon(Path(scratch))
        use_torch()
        assert "a crash loses nothing" in run(CAMSHAFT, "check")
        use_no_tokenizer(Path(scratch))
        for gguf_file in sys.argv[1:]:
            use_gguf(gguf_file)
    print("The installed Camshaft works.")
