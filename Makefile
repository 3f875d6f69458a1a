PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, what does a camshaft do?
BIN := .venv/bin

.PHONY: install run test lint format docs wheel-check gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/camshaft generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 128

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p camshaft
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/python docs/write_settings.py

wheel-check: install
	bash .ci/check-wheel "$(MODEL)"

# Offline. It installs nothing, so that BIN can name an environment that has a CUDA build of torch.
gpu-check:
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	CAMSHAFT_TEST_GPU=1 $(BIN)/python -m pytest -m gpu tests/gpu
	PYTHONPATH=. $(BIN)/python benchmarks/gpu.py
