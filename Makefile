PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find cpp kernels/cuda -type f)
CPP_FILES := $(shell find bench cpp kernels tests -name '*.[ch]pp' -o -name '*.cu')
# A process for each core, up to four, is quicker than one whose threads wait for each other.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest \
	--numprocesses auto --maxprocesses 4 --dist worksteal
MODEL_TESTS := tests/common/lm tests/repair tests/cli/test_editing.py \
	$(addprefix tests/audit/,forgetting hallucination harm saliency) \
	tests/serve/scheduling/test_transformers.py

.PHONY: demo test test-all test-slow test-lowest lint bench gpu-check test-vision sanitize wheels

demo: .venv/installed-models,serve
	$(BIN)/stanchion detect examples/chats.jsonl --output out/chats.jsonl --overwrite
	$(BIN)/stanchion hallucination report out/chats.jsonl --output out/report.html --overwrite

test: .venv/installed-test .venv/torchcfm
	$(PYTEST) -m 'not slow'

# Adds experiments, Triton's interpreter, compilers, Ray and real servers.
test-all: test test-slow

test-slow: .venv/installed-test .venv/torchcfm
	$(PYTEST) -m slow

test-lowest: .venv/installed-test .venv/lowest
	PYTHONPATH=$(CURDIR)/.venv/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(PYTEST) -p xdist.plugin -m 'not slow' $(MODEL_TESTS)

# The object detector needs torchvision, and with it a torch of its own: about 6 GB.
test-vision: .venv/vision/installed
	STANCHION_TEST_DETECTOR=1 .venv/vision/bin/python -m pytest tests/audit/saliency

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/lint-imports

sanitize: .venv/installed-test
	.ci/sanitize address,undefined libasan.so
	.ci/sanitize thread libtsan.so

wheels: .venv/installed-release
	.ci/wheels

bench: .venv/installed-bench .venv/byzfl .venv/mergekit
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

# The oldest releases that pyproject.toml allows, to stand before the environment's own.
.venv/lowest: pyproject.toml | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'huggingface-hub<2' \
		$$(grep '^models = ' $< | grep -oE '(accelerate|peft|transformers)>=[0-9.]+' | tr '>' '=')

.venv/vision/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv/vision
	.venv/vision/bin/python -m pip install --quiet --editable '.[vision]' pybind11 pytest 'transformers[serving]'
	touch $@

# A peer in tests, which need none of the large packages that it asks for.
.venv/torchcfm: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps 'torchcfm==1.0.*'
	touch $@

# Likewise, peers in the benchmarks.
.venv/mergekit: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps 'mergekit==0.1.*' immutables
	touch $@

.venv/byzfl: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps 'byzfl==0.0.11'
	touch $@

# NVIDIA's own compiler, for a CI machine that has none.
.venv/nvcc: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
