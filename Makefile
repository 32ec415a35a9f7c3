PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cuda
MINUTES ?= 40
SEED ?= $(shell git rev-parse HEAD)

.PHONY: demo test test-all test-slow lint wheel-check benchmarks gpu-check

demo: $(VENV)/.has-plot
	$(BIN)/python -m examples.demo

test: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q

test-all: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q -m ""

# As many of the slow tests as fit, in an order that differs from commit to commit.
test-slow: $(VENV)/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q -m slow --shuffle $(SEED) --minutes $(MINUTES)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror aca/_compile/native/engine/*.hpp
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the wheel from the source distribution, installs it, and solves outside the checkout.
wheel-check: $(VENV)/.has-dev
	$(BIN)/python .ci/check_wheel.py

benchmarks: $(VENV)/.has-benchmarks $(VENV)/.has-jax
	$(BIN)/python -m benchmarks

# Installs nothing if PYTHON names an interpreter or the environment exists, so it works offline.
ifeq ($(origin PYTHON),file)
gpu-check: $(if $(wildcard $(BIN)/python),,$(VENV)/.has-dev)
	$(BIN)/python -m benchmarks.gpu_check --device $(DEVICE)
else
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE)
endif

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
