PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-arm lint docs

demo: .venv/.demo
	$(BIN)/edge-pulse demo $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

test-arm: .venv/.dev .arm/python
	$(BIN)/pytest -q tests/arm/same_bits.py
	.arm/python -m pytest -q --timeout 600 @tests/arm/emulated.txt

.arm/python: tools/arm_python.sh pyproject.toml constraints.txt | .venv/.dev
	tools/arm_python.sh $(BIN)/python

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m tools.command_reference

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "edge-pulse needs Python 3.11 or newer; try: make PYTHON=python3.11"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; torch and MuJoCo take a few minutes."
	$(INSTALL) ".[cloud,sims]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; torch and MuJoCo take a few minutes."
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.demo
