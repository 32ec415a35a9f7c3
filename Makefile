PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint wheel-check benchmarks

demo: $(VENV)/.has-plot
	$(BIN)/python -m examples.demo

test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -q

test-all: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -q -m ""

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel from the source distribution, installs it, and solves outside the checkout.
wheel-check: $(VENV)/.has-dev
	$(BIN)/python .ci/check_wheel.py

benchmarks: $(VENV)/.has-benchmarks
	$(BIN)/python -m benchmarks.speed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
