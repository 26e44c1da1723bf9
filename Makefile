# PYTHON is the interpreter that .venv is made from. If it has a torch, that one is used.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
CLANG ?= clang++-22
FUZZ_SECONDS ?= 300
SANITIZED := $(BUILD)/sanitized
MSPROBE := $(VENV)/msprobe
SOURCES = $(shell git ls-files -co --exclude-standard '*.cpp' '*.h' '*.cu')

TORCHES ?= all
PYTHONS ?= 3.12
MINDSPORE := $(VENV)/mindspore
OLDEST_TORCH := 2.11
PYTEST = FREEBENCH_BUILD=$(abspath $(BUILD)) $(BIN)/pytest -q -n $(JOBS) --dist loadgroup
EXAMPLES := tests/python/commands/test_recipes.py

.PHONY: demo build wheel accept docs test test-release test-slow test-device test-docs test-oldest
.PHONY: test-stacks test-mindspore test-wheel test-rules test-threads test-cuda sweep sanitize fuzz cases bench lint format

demo: build
	$(BIN)/freebench run examples/demo.py

build: $(VENV)/.build
	@echo "Building freebench; the first time takes a few minutes."
	$(BIN)/pip install -q --no-build-isolation -e . -Cbuild-dir=$(BUILD) -Ccmake.define.FREEBENCH_DEVELOP=ON

# TORCHES names the releases to build for besides the one in the environment, such as "2.11 2.14".
wheel: build $(VENV)/.wheel
	$(BIN)/python cmake/make_wheel.py $(BUILD) dist $(TORCHES)

# PYTHONS names the versions of Python that the other machine may have.
accept: build
	$(BIN)/python cmake/make_acceptance.py $(BUILD) dist/accept $(PYTHONS)

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --site-dir $(BUILD)/site

test: build $(VENV)/.test test-rules
	cmake --build $(BUILD) --target freebench_tests
	$(BUILD)/tests/freebench_tests --gtest_brief=1
	$(PYTEST) -m "not release"

test-release: test test-slow test-device test-docs test-wheel test-stacks test-mindspore test-threads sanitize test-oldest

# SLOW names some folders or files of tests/python.
test-slow: build $(VENV)/.test
	$(PYTEST) -m release --ignore $(EXAMPLES) $(SLOW)

test-device: build $(VENV)/.test
	cmake --build $(BUILD) --target freebench_simulated
	$(PYTEST) tests/accelerator

test-docs: build $(VENV)/.test docs
	$(PYTEST) $(EXAMPLES)

test-oldest:
	[ -d $(BUILD)/oldest/venv ] || $(PYTHON) -m venv $(BUILD)/oldest/venv
	$(BUILD)/oldest/venv/bin/pip install -q 'torch==$(OLDEST_TORCH).*'
	$(MAKE) test test-device VENV=$(BUILD)/oldest/venv BUILD=$(BUILD)/oldest/build

test-stacks: build $(VENV)/.test $(VENV)/.stacks
	$(BIN)/pytest -q tests/stacks

test-mindspore: build $(VENV)/.test $(MINDSPORE)
	PYTHONPATH=$(abspath $(MINDSPORE)) $(BIN)/pytest -q tests/mindspore

test-wheel: TORCHES =
test-wheel: wheel $(VENV)/.test
	$(BIN)/pytest -q tests/wheel

test-rules: | $(VENV)/.build
	cmake -S tests/rules -B $(BUILD)/rules --log-level=WARNING
	cmake --build $(BUILD)/rules
	$(BUILD)/rules/freebench_rules_tests --gtest_brief=1

# torch is not instrumented, so races are looked for in freebench's code alone. setarch fixes the address layout.
test-threads: | $(VENV)/.build
	cmake -B $(BUILD)/threads -G Ninja -Wno-dev -DPython_EXECUTABLE=$(BIN)/python -DFREEBENCH_DEVELOP=ON \
	  -DFREEBENCH_THREAD_SANITIZER=ON
	cmake --build $(BUILD)/threads --target freebench_threads
	TSAN_OPTIONS="ignore_noninstrumented_modules=1 suppressions=tests/threads/torch.supp" \
	  setarch -R $(BUILD)/threads/tests/freebench_threads $(BUILD)/threads/out

# It needs nvcc, but no GPU.
test-cuda:
	mkdir -p $(BUILD)
	for architecture in sm_80 sm_90; do \
	  nvcc -std=c++17 -I. -cubin -arch=$$architecture -Werror all-warnings -Xptxas -warn-spills,-warn-lmem-usage,-Werror \
	    compare/cuda/kernels.cu -o $(BUILD)/kernels_$$architecture.cubin || exit; \
	done

sweep: build $(VENV)/.test
	$(BIN)/python tests/python/support/catalogues.py

sanitize: $(SANITIZED)/build.ninja
	cmake --build $(SANITIZED) --target freebench_tests
	$(SANITIZED)/tests/freebench_tests --gtest_brief=1

fuzz: $(SANITIZED)/build.ninja
	cmake --build $(SANITIZED) --target freebench_fuzz
	mkdir -p $(SANITIZED)/corpus
	cd $(SANITIZED) && tests/freebench_fuzz -max_total_time=$(FUZZ_SECONDS) -timeout=5 corpus $(CURDIR)/tests/fuzz/seeds

$(SANITIZED)/build.ninja: | $(VENV)/.build
	cmake -B $(SANITIZED) -G Ninja -DCMAKE_CXX_COMPILER=$(CLANG) -DPython_EXECUTABLE=$(BIN)/python \
	  -DFREEBENCH_DEVELOP=ON -DFREEBENCH_SANITIZE=ON

# CASES takes the scorer's arguments, such as "faults --verbose".
cases: build $(VENV)/.test $(VENV)/.zoo
	$(BIN)/python bench/cases/score.py $(CASES)

bench: build $(VENV)/.test $(MSPROBE)
	cmake --build $(BUILD) --target freebench_bench
	$(BUILD)/bench/freebench_bench
	$(BIN)/python bench/agreement.py --msprobe $(MSPROBE)
	$(BIN)/python bench/advice.py
	$(BIN)/python bench/agreements.py
	$(BIN)/python bench/budget.py
	$(BIN)/python bench/compiled.py
	$(BIN)/python bench/fuzzing.py mild
	$(BIN)/python bench/nans.py --msprobe $(MSPROBE)
	$(BIN)/python bench/rescue.py
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/size.py
	$(BIN)/python bench/verify.py --msprobe $(MSPROBE)
	$(BIN)/python bench/verify_catalogue.py
	$(BIN)/python bench/memory.py --msprobe $(MSPROBE)
	$(BIN)/python bench/steps.py --msprobe $(MSPROBE)

lint: build $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@clang-format-22 --dry-run --Werror $(SOURCES)
	$(BIN)/python cmake/includes.py $(BUILD) $(JOBS)
	$(BIN)/python cmake/tidy.py $(BUILD) $(JOBS)

format: $(VENV)/.lint
	$(BIN)/ruff check --fix --exit-zero -q
	$(BIN)/ruff format -q
	@clang-format-22 -i $(SOURCES)

# It pins versions that would replace torch's own dependencies, so it gets a folder of its own.
$(MSPROBE): | $(VENV)/.build
	$(BIN)/pip install -q --no-deps --target $@ --group msprobe

# It needs an older NumPy.
$(MINDSPORE): | $(VENV)/.build
	$(BIN)/pip install -q --no-compile --no-warn-conflicts --target $@ --group mindspore

$(VENV)/.build: pyproject.toml cmake/setup.sh
	sh cmake/setup.sh $(PYTHON) $(VENV)
	$(BIN)/pip install -q --group build
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.wheel $(VENV)/.stacks $(VENV)/.zoo $(VENV)/.docs: $(VENV)/.%: $(VENV)/.build
	$(BIN)/pip install -q --group $*
	touch $@
