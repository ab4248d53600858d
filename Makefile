# Each target creates .venv/ when it is missing, and installs only what it needs.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
# Compiling uses one core, so test files run side by side.
PYTEST := -m pytest --numprocesses 3 --dist loadfile
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: demo test test-oldest test-oldest-short lint bench

demo: .venv/.core
	$(BIN)/python examples/year.py runs/year-data
	$(BIN)/plait train --config examples/year.toml

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# The compiler and the kernels once more, on the oldest PyTorch and Triton that plait supports.
test-oldest: $(OLDEST)/.test
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest tests/fx tests/passes tests/kernels tests/rl/test_step.py

# The part of that which fits in CI's time.
test-oldest-short: $(OLDEST)/.test
	BUILD_TARGETS=cuda:sm_90 OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest tests/passes tests/rl/test_step.py \
		tests/kernels/test_partial.py tests/kernels/gpu/test_builds.py -k "not llama-biased and not qwen2-dapo"

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.asynchronous
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.experts layer
	$(BIN)/python -m benchmarks.experts dispatch

$(BIN)/uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST)/.test: pyproject.toml constraints-oldest.txt | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(OLDEST)
	$(INSTALL) --python $(OLDEST) --constraint constraints-oldest.txt --editable '.[test]'
	touch $@
