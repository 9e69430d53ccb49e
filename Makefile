PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find cpp kernels/cuda -type f)
CPP_FILES := $(shell find cpp kernels tests -name '*.[ch]pp' -o -name '*.cu')

.PHONY: demo test lint bench gpu-check

demo: .venv/installed-models
	$(BIN)/stanchion detect examples/questions.jsonl --output out/demo.jsonl --overwrite

test: .venv/installed-test .venv/torchcfm
	$(BIN)/python -m pytest

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m bench

# Offline, with the packages that PYTHON already has.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra. The install is editable, so only a change to the build inputs repeats it.
.venv/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# A peer in tests, which need none of the large packages that it asks for.
.venv/torchcfm: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps 'torchcfm==1.0.*'
	touch $@

# NVIDIA's own compiler, for a CI machine that has none.
.venv/nvcc: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
