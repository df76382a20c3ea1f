PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2

# For `gpu-wheels`: the Python and the processor of the machine that has no network, and what its image may lack.
TARGET_PYTHON ?= 3.12
TARGET_MACHINE ?= x86_64
MISSING := einops hjson msgpack ninja psutil py-cpuinfo pydantic xopen xxhash
PEERS := fla-core==0.6.2 mambapy==1.2.0
TARGET = --only-binary :all: --implementation cp --python-version $(TARGET_PYTHON) \
	$(foreach tag,_2_28 _2_27 _2_24 _2_17 2014,--platform manylinux$(tag)_$(TARGET_MACHINE))
PIP = $(PYTHON) -m pip --disable-pip-version-check --quiet

.PHONY: setup demo test test-wide test-quick test-gpu gpu-wheels lint format keys benchmark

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

# Only the files with such tests are collected, since the others import extras that a GPU image lacks.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.gpu|ON_GPU' tests)
# A Python that has it, such as that of an image with no network, is used as it is.
HAS_DEEPSPEED := $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("deepspeed") else "")')

test-gpu: WORKERS = 8
test-gpu: $(if $(HAS_DEEPSPEED),,setup) ## kernels, training, resuming and generation on a GPU
	$(if $(HAS_DEEPSPEED),$(PYTHON),$(BIN)/python) -m pytest -n $(WORKERS) -m gpu $(GPU_TESTS)

gpu-wheels: ## gather in wheels/ what a stock PyTorch image lacks; see docs/performance.md
	rm -rf wheels
	DS_BUILD_OPS=0 $(PIP) wheel --wheel-dir wheels --constraint requirements.txt --no-deps deepspeed
	$(PIP) download --dest wheels --constraint requirements.txt $(TARGET) $(MISSING)
	$(PIP) download --dest wheels --no-deps $(TARGET) $(PEERS)
	du -sh wheels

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
