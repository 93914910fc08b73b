# Every target builds .venv first if it has to. Needs Linux, Python 3.11 and make.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
READY := .venv/.ready
# Without compiled bytecode, each of the pool's processes takes twice as long to import vLLM.
BYTECODE ?= --compile-bytecode

# `make demo IMAGE=photo.jpg QUESTION="What is this?" CONFIG=pool.yaml`. They reach the demo through
# the environment, unexpanded, so that no character in them means anything to make or to the shell.
unexport IMAGE QUESTION CONFIG
export DEMO_CONFIG := $(value CONFIG)
export DEMO_IMAGE := $(value IMAGE)
export DEMO_QUESTION := $(value QUESTION)

.PHONY: setup compiler promtool demo test test-models test-all test-fast lint constraints

setup: $(READY) compiler

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^uv==' constraints.txt)
	$(BIN)/uv pip install --python $(BIN)/python $(BYTECODE) -c constraints.txt -e '.[dev]'
	touch $@

# torch compiles the CPU tower with g++; without it, that tower runs eagerly. The tests also need it
# for the simulated GPU.
compiler:
	@command -v g++ >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -q && apt-get install -qy g++; } \
		|| echo "g++ is missing, so the tower cannot be compiled: install it, as in 'sudo apt-get install g++'"

# It tests the alerts. It is only unpacked, as installing Debian's package would start a server.
promtool: $(READY)
	@command -v promtool >/dev/null || test -x $(BIN)/promtool \
		|| (cd .venv && { apt-get download -qq prometheus || { apt-get update -qq && apt-get download -qq prometheus; }; } \
			&& dpkg -x prometheus_*.deb prometheus && mv prometheus/usr/bin/promtool bin/ && rm -r prometheus prometheus_*.deb) \
		|| echo "promtool is missing, so the alerts will not be tested"

demo: setup
	$(BIN)/python examples/demo.py "$$DEMO_IMAGE" "$$DEMO_QUESTION" "$$DEMO_CONFIG"

# Much of a pool's start-up uses one core. tests/conftest.py chooses the workers and the groups.
test: setup promtool
	$(BIN)/pytest -n auto --dist loadgroup --no-loadscope-reorder -m 'not extended'

# Every model family against stock vLLM, with the tower compiled where it can be.
test-models: setup
	$(BIN)/pytest tests/end_to_end/test_families.py tests/end_to_end/test_crowds.py tests/encoders/vllm/processor/test_crowds.py tests/end_to_end/test_clips.py tests/encoders/test_clips.py tests/vllm_compat/test_support.py tests/encoders/vllm/processor/test_tensors.py

# Also the whole programs that each start a pool of their own, one at a time: two of them beside
# the shared servers need more than 24 GB. They run in three parts, because pytest's process keeps
# its models and shared servers, which would come to 10 GB. Run it before a release.
test-all: test
	$(BIN)/pytest -m extended tests/end_to_end/*/
	$(BIN)/pytest -m extended tests/end_to_end/test_*.py
	$(BIN)/pytest -m extended --ignore tests/end_to_end

test-fast: $(READY)
	$(BIN)/pytest -m 'not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: $(READY)
	$(BIN)/uv pip compile --quiet --all-extras --no-header --no-annotate pyproject.toml -o constraints.txt
