# make demo     train a small network on 4 ranks
# make test     run the tests; SLOW=1 adds the slow ones, ARGS="-k shm" goes to pytest
# make test-cuda   run the GPU tests: on the GPUs if there are any, else on a simulated CUDA runtime
# make test-torch   run the backend's tests on the newest torch, and the recipes on their frameworks; needs 6 GB
# make test-sanitizers   run the compiled core's tests on a separate build with ASan and UBSan
# make test-threads      run the tests of the progress thread and of blocking callers under ThreadSanitizer
# make fuzz     fuzz the frame parser with libFuzzer, ASan and UBSan; SECONDS=3600 for an hour
# make test-packaging    build the sdist and the wheel, and run an allreduce from a fresh installation
# make test-pythons      install a git URL for other Pythons, and run the core tests; PYTHONS="3.13 3.14t" chooses them
# make test-rdma   run the RDMA tests on this machine's device, or else on Soft-RoCE in an emulated guest
# make lint     check style, types and the direction of imports
# make docs     build the manual and the reference into build/docs; a warning or a broken link fails it
# make bench    race against Gloo, Open MPI and MPICH, and write tables and plots to build/bench
# Each installs what it needs into $(VENV), and rebuilds the compiled core if its sources changed.

PYTHON ?= python3
VENV ?= .venv
MPICH_VENV ?= .venv-mpich
TORCH_VENV ?= .venv-torch
SLOW ?= $(CI)
PYTHONS ?= 3.12 3.14 3.14t
SECONDS = 60

# Every process that the tests start would otherwise compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check
NATIVE := $(shell find aiocoll transports -name '*.pyx' -o -name '*.px[di]' -o -name '*.[ch]')
# Prints a list from pyproject.toml, given the keys that lead to it.
LISTED := $(BIN)/python -c 'import functools, sys, tomllib; \
	print(*functools.reduce(dict.get, sys.argv[1:], tomllib.load(open("pyproject.toml", "rb"))), sep="\n")'

.PHONY: demo test test-cuda test-torch test-rdma test-sanitizers test-threads fuzz lint docs bench build clean always
.NOTPARALLEL:

demo: build $(VENV)/extra-demo
	$(BIN)/aiocoll run -n 4 examples/train_digits.py

# The quick tests often wait, so more of them run at once. Some of the slow ones take gigabytes.
test: build $(VENV)/extra-test
	$(BIN)/pytest -q $(if $(filter-out 0 false,$(SLOW)),-n 2,-n 4 -m "not slow") $(ARGS)

# The second pass has one hardware queue, as under Megatron. ARGS may leave it no test, which is status 5.
test-cuda: build $(VENV)/extra-test-cuda
	env -u CUDA_DEVICE_MAX_CONNECTIONS $(BIN)/pytest -q tests/cuda $(ARGS)
	CUDA_DEVICE_MAX_CONNECTIONS=1 $(BIN)/pytest -q tests/cuda $(ARGS) -m queues $(if $(ARGS),|| [ $$? = 5 ])

# Its virtualenv gets a copy of the editable installation, so that the core is not compiled again.
test-torch: build $(TORCH_VENV)/installed
	cp -r $(VENV)/lib/*/site-packages/*aiocoll* $(TORCH_VENV)/lib/*/site-packages
	$(TORCH_VENV)/bin/pytest -q -n 2 tests/pytorch tests/frameworks $(ARGS)

test-rdma: build $(VENV)/extra-test
	PATH="$(abspath $(BIN)):$$PATH" tests/rdma/run $(ARGS)

# Python is not built with the sanitizers, so their libraries are preloaded, and what it keeps until
# exit is not counted as leaked. Its allocator and Cython's free lists would hide freed objects.
# A sanitizer must find the C++ library at its start, to pass on torch's exceptions.
SANITIZE_asan := -fsanitize=address,undefined -fno-sanitize-recover=all -DCYTHON_USE_FREELISTS=0
SANITIZE_tsan := -fsanitize=thread -Wno-tsan
library = $(shell $(CC) -print-file-name=lib$1.so)
sanitized_pytest = PYTHONSAFEPATH=1 PYTHONPATH=$(abspath build/$1/lib):$(abspath tests) \
	$(BIN)/pytest -q -p support.sanitized --sanitizer=$1 --capture=sys --timeout=600 -m "not slow"

SANITIZED_TESTS ?= $(addprefix tests/,links protocol context shm/test_cells.py test_kernels.py \
	compression/test_quantisers.py reshard/test_deltas.py messages/test_scattered.py messages/test_wildcards.py \
	algorithms/test_group.py algorithms/test_schedules.py collectives/test_results.py collectives/test_turns.py)
test-sanitizers: build build/asan/built $(VENV)/extra-test $(VENV)/extra-torch
	LD_PRELOAD="$(call library,asan) $(call library,ubsan) libstdc++.so.6" PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		$(call sanitized_pytest,asan) $(SANITIZED_TESTS) $(ARGS)

THREADED_TESTS ?= tests/links/test_threads.py tests/test_blocking.py tests/shm/test_cells.py::test_ranks_on_threads_hand_over_rings_cells_and_loans_without_a_race
test-threads: build build/tsan/built $(VENV)/extra-test
	LD_PRELOAD="$(call library,tsan) libstdc++.so.6" TSAN_OPTIONS=halt_on_error=1:die_after_fork=0 \
		$(call sanitized_pytest,tsan) $(THREADED_TESTS) $(ARGS)

fuzz: build
	PATH="$(abspath $(BIN)):$$PATH" tests/fuzz/run $(SECONDS) $(ARGS)

.PHONY: test-packaging test-pythons
test-packaging: $(VENV)/extra-packaging
	.ci/packaging $(abspath $(BIN))/python

test-pythons:
	.ci/pythons $(PYTHONS)

lint: build $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: build $(VENV)/extra-docs
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/docs
	@echo "Open build/docs/docs/index.html"

bench: build $(VENV)/extra-bench $(MPICH_VENV)/installed
	MPICH_VENV=$(abspath $(MPICH_VENV)) $(BIN)/python benchmarks/report.py $(ARGS)

build: $(VENV)/installed $(VENV)/built

clean:
	rm -rf build dist *.egg-info $(VENV)/installed $(VENV)/built
	find aiocoll transports -name '*.so' -delete

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

# The build's tools go into the virtualenv, so that later builds can redo only what changed.
$(VENV)/installed: pyproject.toml setup.py | $(BIN)/python
	@$(LISTED) build-system requires > $@.txt
	$(BIN)/python $(INSTALL) -r $@.txt
	$(BIN)/python $(INSTALL) --no-build-isolation --editable .
	@touch $@ $(VENV)/built

# setuptools does not see that one header includes another.
$(VENV)/built: $(NATIVE) | $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace $(if $(filter %.h,$?),--force)
	@touch $@

# A sanitized build has copies of the Python files too, so setuptools is always asked.
build/%/built: $(NATIVE) always | $(VENV)/installed
	AIOCOLL_CFLAGS="-O0 -g1 $(SANITIZE_$*)" $(BIN)/python setup.py --quiet \
		build --build-base $(@D) --build-lib $(@D)/lib $(if $(filter %.h,$?),--force)
	@touch $@

# Asking pip for `.[extra]` would compile the core again.
$(VENV)/extra-%: pyproject.toml | $(BIN)/python
	@$(LISTED) project optional-dependencies $* > $@.txt
	$(BIN)/python $(INSTALL) -r $@.txt
	@touch $@

$(MPICH_VENV)/installed:
	$(PYTHON) -m venv $(MPICH_VENV)
	$(MPICH_VENV)/bin/python $(INSTALL) mpich mpi4py numpy
	@touch $@

$(TORCH_VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv $(TORCH_VENV)
	@$(LISTED) project dependencies > $@.txt
	@for extra in test-torch torchft; do $(LISTED) project optional-dependencies $$extra; done >> $@.txt
	$(TORCH_VENV)/bin/python $(INSTALL) -r $@.txt
	@touch $@
