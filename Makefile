PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: install docs train test test-long lint gpu wheels slurm

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python -m trainer $(ARGS)

# `make gpu` runs tests/gpu.
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses auto --dist worksteal --ignore tests/gpu
# The Python API's tests run again under Lightning's other package.
UNDER_LIGHTNING := TEST_LIGHTNING_PACKAGE=lightning.pytorch $(PYTEST) --ignore tests/lightning/test_command_line.py
API_TESTS := tests/lightning $(addprefix tests/engine/test_,python_api.py python_api_page.py evaluation.py)

test: install
	$(PYTEST) -m 'not long' $(ARGS)
	$(if $(ARGS),,$(UNDER_LIGHTNING) -m 'not long' $(API_TESTS))

# The slowest tests, which would take CI past its time.
test-long: install
	$(PYTEST) -m long $(ARGS)
	$(if $(ARGS),,$(UNDER_LIGHTNING) tests/engine tests/lightning)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual as a searchable site, in site/.
docs: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/python -m docs.make_reference
	$(BIN)/mkdocs build

# Needs no network, and changes no environment. Without a GPU it runs at toy size. See docs/gpu.md.
gpu:
	$(GPU_PYTHON) -m tests.gpu $(ARGS)

# Gathers into wheels/ what `make gpu` needs on a machine without a network, such as with WHEELS_PYTHON=3.12.
wheels: install
	$(BIN)/python -m tests.gpu.wheels --python='$(WHEELS_PYTHON)' --machine='$(WHEELS_MACHINE)'

# Starts a real two-node SLURM on loopback. Needs root and Debian's packages: see docs/cluster.md.
slurm: install
	$(BIN)/python -m tests.slurm.daemons $(BIN)/python -m pytest --verbose tests/slurm/cases.py $(ARGS)
