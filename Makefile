PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.base
	$(BIN)/moco demo

test: .venv/.test
	$(BIN)/python -m pytest

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.base
	$(BIN)/python -m benchmarks.training $(DATA)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.%: .venv/.base
	$(BIN)/pip install --quiet -e '.[$*]'
	touch $@
