# Every target builds .venv first if it has to. Needs Linux, Python 3.11 and make.
PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
READY := .venv/.ready

# `make demo IMAGE=photo.jpg QUESTION="What is this?"`. They reach the demo through the environment,
# unexpanded, so that no character in them means anything to make or to the shell.
unexport IMAGE QUESTION
export DEMO_IMAGE := $(value IMAGE)
export DEMO_QUESTION := $(value QUESTION)

.PHONY: setup demo test test-fast lint constraints

setup: $(READY)

# Without compiled bytecode, each of the pool's processes takes twice as long to import vLLM.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^uv==' constraints.txt)
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py "$$DEMO_IMAGE" "$$DEMO_QUESTION"

test: $(READY)
	$(BIN)/pytest

test-fast: $(READY)
	$(BIN)/pytest -m 'not slow'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: $(READY)
	$(BIN)/uv pip compile --quiet --extra dev --no-header --no-annotate pyproject.toml -o constraints.txt
