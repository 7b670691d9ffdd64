PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The library's and the agent's tests, which also run on the ends of the range that we support.
STACK_TESTS := $(addprefix tests/,budget bundle catalogue cli codec containers device keys mqtt \
	protocol publishing rollouts subscribing cloud/operations cloud/checkpoints \
	cloud/training/test_distributed.py)
STACK_oldest := python=3.10 numpy=1.26 "pytorch=2.6.*=cpu*"
STACK_newest := python=3.13 "pytorch=*=cpu*"
# LeRobot needs Python 3.12 and torchvision, and PyPI's torch would bring gigabytes of CUDA.
STACK_lerobot := python=3.12 numpy=2.2 "pytorch=2.10.*=cpu*" "torchvision=0.25.*=cpu*"
STACK_PACKAGES := ".[test]"
LEROBOT_TESTS := tests/integrations/lerobot
# The native codec is compiled in place, as it is by an editable install.
NATIVE := $(BIN)/python edge_pulse/codec/c/build.py
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix

.PHONY: demo test test-oldest test-newest test-integrations test-frameworks test-lerobot \
	test-arm lint docs

demo: .venv/.demo
	-@$(NATIVE)
	$(BIN)/edge-pulse demo $(ARGS)

test: .venv/.dev
	$(NATIVE)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

test-oldest: .stacks/oldest/.ready .stacks/sqlite/lib
test-oldest: PRELOAD := $(CURDIR)/.stacks/sqlite/lib/libsqlite3.so.0
test-newest: .stacks/newest/.ready
test-oldest test-newest: test-%:
	.stacks/$*/bin/python edge_pulse/codec/c/build.py
	PATH="$(CURDIR)/.stacks/$*/bin:$$PATH" LD_PRELOAD="$(PRELOAD)" OMP_NUM_THREADS=1 \
		python -m pytest --numprocesses 4 --dist worksteal $(or $(ARGS),$(STACK_TESTS))

.stacks/%/.ready: pyproject.toml
	rm -rf $(@D)
	$(CONDA) "$(CURDIR)/$(@D)" pip $(STACK_$*)
	$(@D)/bin/python -m pip list --format freeze | grep -iE '^(numpy|torch|torchvision)==' > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/pins.txt --editable $(STACK_PACKAGES)
	@touch $@

.stacks/sqlite/lib:
	$(CONDA) "$(CURDIR)/$(@D)" sqlite=3.34

test-integrations: test-frameworks $(if $(ARGS),,test-lerobot)

# In an environment of its own, on top of .venv, since these packages are large and pin others:
# Ray chooses gymnasium, and TensorFlow h5py.
test-frameworks: .stacks/integrations/.installed
	$(NATIVE)
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest --numprocesses 2 --ignore $(LEROBOT_TESTS) \
		$(or $(ARGS),tests/integrations)

.stacks/integrations/.installed: .venv/.dev
	rm -rf $(@D)
	$(BIN)/python -m venv $(@D)
	realpath .venv/lib/python3*/site-packages > $$(echo $(@D)/lib/python3*/site-packages)/venv.pth
	grep -vE '^(gymnasium|h5py)==' constraints.txt > $(@D)/pins.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/pins.txt --editable ".[integrations]"
	@touch $@

# The test extra is left out, since it brings other trainers.
.stacks/lerobot/.ready: STACK_PACKAGES := ".[lerobot]" amqtt pytest pytest-timeout
test-lerobot: .stacks/lerobot/.ready
	$(<D)/bin/python edge_pulse/codec/c/build.py
	OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest $(or $(ARGS),$(LEROBOT_TESTS))

test-arm: .venv/.dev .arm/python
	$(NATIVE)
	CC=.arm/cc $(NATIVE) aarch64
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
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "edge-pulse needs Python 3.10 or newer; try: make PYTHON=python3.10"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; torch and MuJoCo take a few minutes."
	$(INSTALL) ".[cloud,sims]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; torch and MuJoCo take a few minutes."
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.demo
