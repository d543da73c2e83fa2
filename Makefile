PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
ENGINES := .venv/engines
INSTALL := $(BIN)/pip install --quiet --no-compile
# Tests marked `gpu` run where there is a GPU. A thread that spins would take another test's core.
# glibc would map each large tensor afresh, and its page faults double a float64 reference's time.
TEST_ENV := OMP_WAIT_POLICY=passive MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1000000000
PYTEST := $(TEST_ENV) $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
# The tests start hundreds of processes, and pip leaves it to the first to compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint install

# A real search, on the GPU if there is one, and then the best-config table.
run: $(READY)
	$(BIN)/tuner search -op gemm > /dev/null
	$(BIN)/tuner db best

test: $(READY)
	$(PYTEST) -m 'not slow'

test-slow: $(READY) $(ENGINES)/.installed
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt -e '.[cuda,dev]'
	touch $@

# vLLM's own Python, apart from .venv's packages: the version that the plug-in knows, and the newest.
$(ENGINES)/.installed: tests/engines/requirements.txt | $(READY)
	rm -rf $(ENGINES)
	$(INSTALL) --target $(ENGINES)/common -r $<
	$(INSTALL) --target $(ENGINES)/common --no-deps xgrammar
	$(INSTALL) --target $(ENGINES)/known --no-deps 'vllm==0.26.*' 'compressed-tensors==0.17.*'
	$(INSTALL) --target $(ENGINES)/newest --no-deps vllm
	touch $@
