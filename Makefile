PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, what does a camshaft do?
BIN ?= .venv/bin

.PHONY: install run test test-long properties large-models tool-check batch-check lint format docs wheel-check lowest-check gpu-compile gpu-check gpu-rehearsal

install: .venv/installed

.venv/runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch .venv/runnable $@

run: .venv/runnable
	.venv/bin/camshaft generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 128

test: install
	.venv/bin/pytest --numprocesses 2 --dist loadfile -m "not long"

test-long: install
	.venv/bin/pytest --numprocesses 2 --dist loadfile -m long

# The property tests, with 20,000 fresh examples each.
properties: install
	.venv/bin/pytest --numprocesses 2 -m hypothesis --hypothesis-profile long

# Real weights that are too large for CI.
large-models: install
	.venv/bin/pytest tests/large_models.py

# Files from llama.cpp's converter and from quantizers. tests/other_tools.py says what it needs.
tool-check: install
	.venv/bin/pytest tests/other_tools.py

# The daemon's batches under 20 kills, under random damage and limits, and at 200 MB.
batch-check: install
	.venv/bin/python benchmarks/stored_batches.py --cases kills damage large

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy -p camshaft
	.venv/bin/lint-imports

format: install
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

docs: install
	.venv/bin/python docs/write_pages.py

# Each installs the wheel into a fresh environment made by PYTHON, and uses it as the README does.
wheel-check: install
	PYTHON=$(PYTHON) bash .ci/check-wheel newest

lowest-check: install
	PYTHON=$(PYTHON) bash .ci/check-wheel lowest

# Real models' Triton kernels: each model, GPU, quantized type and dtype. It needs no GPU.
gpu-compile: install
	.venv/bin/python -m tests.gpu.compile_kernels --gpus 86 90 --types Q8_0 Q4_K Q6_K
	.venv/bin/python -m tests.gpu.compile_kernels --gpus 80 89 --models llama-8b --types Q4_K
	.venv/bin/python -m tests.gpu.compile_kernels --gpus 86 --models gpt-oss-20b gemma2-9b lfm2-1.2b mpnet-base
	.venv/bin/python -m tests.gpu.compile_kernels --gpus 86 --dtypes float16 float32 --models llama-8b --types Q4_K

# These two are offline and install nothing. BIN names an environment with a CUDA build of torch.
gpu-check:
	$(BIN)/python -m pytest -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py

gpu-rehearsal:
	$(BIN)/python -m pytest -m "not gpu" tests/gpu
	$(BIN)/python benchmarks/gpu.py --rehearse
