PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/.demo
	$(BIN)/ampdoctor demo

test: lint
	$(BIN)/pytest -n 2 -q --durations=12

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.demo
	$(BIN)/python -m ampdoctor.rules.manual docs

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

.venv/.dev: .venv/.demo
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	touch $@
