PYTHON ?= python3
BIN := .venv/bin
EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)

.PHONY: install demo test lint benchmarks gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -e '.[$(EXTRA),dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true  # on every core; a few files are for other Pythons
	touch $@

demo: install
	$(BIN)/taxoscope demo

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal --timeout 600

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/python -m benchmarks

# Installs nothing, so that it works offline: PYTHON must already have the dependencies, MLflow aside.
gpu-check:
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" \
	  $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON)) \
	  -m benchmarks.gpu_check $(or $(OUT),gpu-check)
