# `make demo`, `make test`, `make lint` and `make bench` set up their own environment in .venv.
# `make gpu` needs no network: it uses the Python on PATH, with the packages that it already has.

SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -p no:benchmark
NATIVE := not interpreted and not compiled and not emulated and not slow
LATEST_TRITON := build/triton-latest
CXX_SOURCES := $(shell find csrc tests/emulator -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# The C++ library is preloaded too, or AddressSanitizer cannot follow an exception.
WITH_ASAN = ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:malloc_context_size=0 \
  LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)"

.PHONY: install demo test test-cpu test-sanitized test-triton test-triton-latest test-cuda lint bench clean
.PHONY: test-slow test-install test-aarch64 gpu gpu-build gpu-test gpu-sanitize gpu-bench

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt torch setuptools pybind11 ninja
	$(BIN)/python -m pip install -q -c constraints.txt --no-build-isolation -e '.[dev]'
	touch $@

install: $(VENV)/installed
	@$(BIN)/python setup.py -q build_ext --inplace

demo: install
	$(BIN)/fastlm chat --model HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0.7 --top-p 0.9 \
	  "Why is the sky blue?"

test: test-cpu test-sanitized test-triton test-triton-latest test-cuda

test-cpu: install
	$(PYTEST) -m '$(NATIVE)'

test-slow: install
	$(PYTEST) -m slow

test-sanitized: install
	$(WITH_ASAN) OMP_WAIT_POLICY=passive $(PYTEST) -n auto --capture=sys -p tests.emulator.sanitized_cpu \
	  -m '$(NATIVE) and not hub' -k 'cpu- or test_cpu_ or test_matmul' --ignore tests/test_cpu_build.py

test-triton test-triton-latest: install
	TRITON_INTERPRET=1 OMP_NUM_THREADS=1 $(PYTEST) -n auto -m interpreted
	$(PYTEST) -n auto -m compiled

test-triton-latest: export PYTHONPATH := $(abspath $(LATEST_TRITON))
test-triton-latest: $(LATEST_TRITON)
$(LATEST_TRITON): | $(VENV)/installed
	$(BIN)/python -m pip install -q --no-deps --target $@ triton

test-cuda: install
	$(WITH_ASAN) OMP_NUM_THREADS=1 $(PYTEST) -n auto --capture=sys -m emulated

# Installs as a new user would, outside the checkout, and generates text. FROM may be a wheel or an sdist too.
FROM ?= git+file://$(CURDIR)
TORCH ?= $(shell grep ^torch constraints.txt)
test-install:
	home=$$(mktemp -d) && trap 'rm -r $$home' EXIT && $(PYTHON) -m venv $$home && \
	  $$home/bin/pip install -q '$(TORCH)' '$(FROM)' && cd $$home && unset PYTHONPATH && \
	  bin/fastlm info && bin/fastlm check && bin/python -I $(CURDIR)/tests/installed.py

# Debian's arm64 Python runs the kernels' tests under qemu-user, and borrows pure Python packages from $(VENV).
# Needs the Debian packages g++-aarch64-linux-gnu, qemu-user and mmdebstrap.
ARM := $(abspath build/aarch64)
ARM_TESTS ?= -k 'cpu-baseline and test_case' $(shell grep -l '^def test_case.target' tests/test_*.py)
test-aarch64: $(VENV)/installed $(ARM)/system $(ARM)/packages
	CXX=aarch64-linux-gnu-g++ CXXFLAGS='-I$(ARM)/system/usr/include/python3.11 -idirafter $(ARM)/system/usr/include' \
	  $(BIN)/python -c 'import setup; setup.build_with_ninja("aarch64", *setup.cpu_recipe()).replace("$(ARM)/_cpu.so")'
	cp $(ARM)/_cpu.so fastlm/_cpu.cpython-311-aarch64-linux-gnu.so
	PYTHONPATH=$(ARM)/packages:$$(echo $(VENV)/lib/python*/site-packages) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  qemu-aarch64 -cpu neoverse-n1 -L $(ARM)/system $(ARM)/system/usr/bin/python3.11 -m pytest -q $(ARM_TESTS)

$(ARM)/system:
	mkdir -p $(ARM)
	mmdebstrap --variant=extract --arch=arm64 --include=python3,libpython3-dev,libgomp1,libstdc++6 bookworm $@

# PyPI's later releases for aarch64 do not import without gigabytes of CUDA libraries.
$(ARM)/packages: | $(VENV)/installed
	$(BIN)/python -m pip install -q --no-deps --target $@ --python-version 3.11 --platform manylinux_2_28_aarch64 \
	  torch==2.10.0 numpy

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

bench: install
	$(BIN)/fastlm bench --table full

# Each part can run alone, and leaves its log in $(RESULTS). REHEARSE=1 runs the same flow with no GPU: the
# emulator stands in for the card, AddressSanitizer for compute-sanitizer, and the benchmark's sizes are tiny.
RESULTS ?= results
JOBS ?= $(shell nproc | awk '{ print ($$1 > 12 ? 12 : $$1) }')
GPU_PYTHON := env PYTHONPATH=$(CURDIR):$(CURDIR)/kernels HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 $(PYTHON)
GPU_PYTEST := $(GPU_PYTHON) -m pytest -q -p no:benchmark -p no:cacheprovider --tb=short
LOGGED = 2>&1 | tee $(RESULTS)/$@.log
ifdef REHEARSE
  GPU_TESTS := -m emulated
  SANITIZERS := address
  SANITIZER = $(WITH_ASAN)
  BENCH_FLAGS ?= --table gpu --device cpu --tiny --no-compile
else
  GPU_TESTS := -m gpu
  SANITIZERS := memcheck racecheck synccheck
  # Without torch's allocator cache, every tensor's end is a boundary that memcheck knows.
  SANITIZER = PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    timeout 180 compute-sanitizer --tool $* --error-exitcode 1 --print-limit 20 --kernel-name kns=fastlm
  BENCH_FLAGS ?= --table gpu --warm $(JOBS)
endif

gpu:
	$(MAKE) --keep-going --jobs=1 gpu-build gpu-test gpu-sanitize gpu-bench

gpu-build: | $(RESULTS)
	FASTLM_BUILD=cuda $(GPU_PYTHON) setup.py -q build_ext --inplace $(LOGGED)

gpu-test: | $(RESULTS)
	OMP_NUM_THREADS=1 $(GPU_PYTEST) -n $(JOBS) --dist worksteal $(GPU_TESTS) $(LOGGED)

gpu-sanitize:
	$(MAKE) --keep-going --jobs $(SANITIZERS:%=gpu-sanitize-%)

gpu-sanitize-%: | $(RESULTS)
	$(SANITIZER) $(GPU_PYTEST) $(GPU_TESTS) -k 'test_case and cuda- and bfloat16' $(LOGGED)

gpu-bench: | $(RESULTS)
	$(GPU_PYTHON) -m fastlm bench $(BENCH_FLAGS) --json $(RESULTS)/bench.json $(LOGGED)

$(RESULTS):
	mkdir -p $@

clean:
	rm -rf build results fastlm/*.so
