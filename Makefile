PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

.PHONY: setup demo test test-wide test-quick test-gpu lint format keys benchmark

setup: .venv/.everything ## install the package, every CPU extra and the development tools

demo: .venv/.core ## train a small model on text that is already on this machine, and sample from it
	$(BIN)/megatron-lite train demo --default-save checkpoints/demo
	$(BIN)/megatron-lite generate checkpoints/demo --prompt "    def " --max-tokens 240 --temperature 0.7

test: setup
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder -m "not wide"

test-wide: setup ## more layouts, real clusters, and the rehearsal of the GPU path
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder -m wide

test-quick: setup ## leaves out the tests that start processes
	$(BIN)/pytest -n $(WORKERS) --dist loadfile -m "not slow and not wide"

test-gpu: setup
	$(BIN)/pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

keys: .venv/.core ## regenerate the key reference
	$(BIN)/python -m megatron_lite.config.reference > docs/keys.md

benchmark: setup
	$(BIN)/python -m benchmarks

.venv/.core: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check --quiet -r requirements.txt -e .
	touch $@

.venv/.everything: .venv/.core requirements-dev.txt
	$(BIN)/python -m pip install --disable-pip-version-check --quiet -r requirements-dev.txt
	touch $@
