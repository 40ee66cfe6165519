PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: install train test lint gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python -m trainer $(ARGS)

test: install
	$(BIN)/python -m pytest --quiet --numprocesses auto --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it works offline. A failed test does not cost a rented GPU its figures.
gpu:
	$(GPU_PYTHON) -m pytest --quiet tests/gpu tests/blocks/test_offload.py; tested=$$?; \
	$(GPU_PYTHON) -m benchmarks.peers --device auto $(ARGS) && exit $$tested
