PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint benchmark

demo: .venv/.base
	$(BIN)/moco demo

quick: .venv/.test
	$(BIN)/python -m pytest -m "not slow"

test: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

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
