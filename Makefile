# Each target sets up what it needs in .venv, with nothing but Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# A machine with NVIDIA's driver gets the CUDA back end too.
DEMO_EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])

.PHONY: demo test lint replay

demo: .venv/demo.stamp
	$(BIN)/tilewise demo --overwrite

test: .venv/test.stamp
	$(BIN)/pytest -n auto $(PYTEST_ARGS)

replay: .venv/test.stamp
	$(BIN)/python tests/replay/compare.py $(REPLAY_ARGS)

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(DEMO_EXTRAS)"
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,$*]"
	touch $@
