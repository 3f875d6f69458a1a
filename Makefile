PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= In two sentences, what does a camshaft do?
BIN := .venv/bin

.PHONY: install run test lint format docs wheel-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/camshaft generate "$(MODEL)" "$(PROMPT)" --temperature 0 --max-tokens 128

test: install
	$(BIN)/pytest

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
