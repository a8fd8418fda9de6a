PYTHON ?= python3
BIN := .venv/bin
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)

.PHONY: install demo test test-quick lint benchmarks gpu-bundle gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -e '.[$(EXTRA),names,dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true  # on every core; a few files are for other Pythons
	touch $@

demo: install
	$(BIN)/taxoscope demo

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal --timeout 600

test-quick: install
	$(BIN)/python -m pytest -n 2 --dist worksteal --timeout 600 -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/python -m benchmarks

# These two make no environment. They use PYTHON if it is given, else .venv if there is one, else python3.
AT_HAND := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON))

# Wheels for a GPU machine with no network: make gpu-bundle [FOR_PYTHON=3.12] [FOR_MACHINE=x86_64]
gpu-bundle:
	$(AT_HAND) -m benchmarks.gpu_bundle $(FOR_PYTHON:%=--python %) $(FOR_MACHINE:%=--machine %)

# Works offline: make gpu-check [OUT=folder] [CHECKS="name ..."] [TOTAL=seconds] [LIMIT=seconds for each check]
gpu-check:
	$(AT_HAND) -m benchmarks.gpu_check "$(or $(OUT),gpu-check)" $(CHECKS) $(TOTAL:%=--total %) $(LIMIT:%=--limit %)
