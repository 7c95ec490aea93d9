# Needs only make, and the Python that .python-version names.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Bytecode is compiled, as pip does: a process that compiles its libraries starts slower and stays larger.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt

.PHONY: demo test lint chaos bench bench-all

demo: .venv/.base
	@$(BIN)/toolbus demo

# Most tests wait for servers, so two run at a time. The chaos run needs the machine to itself.
test: lint
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -n 2 --dist loadfile --ignore tests/chaos
	$(BIN)/pytest tests/chaos
endif

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.test
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-all: bench
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.adapters
	$(BIN)/python -m benchmarks.mcp
	$(BIN)/python -m benchmarks.audit

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# The demo's example is copied in at install, so a change to it installs again.
.venv/.base: pyproject.toml constraints.txt $(wildcard examples/meridian/*.py) | $(BIN)/uv
	$(INSTALL) --reinstall-package toolbus --editable .
	@touch $@

.venv/.test: .venv/.base
	$(INSTALL) --editable '.[mcp,openai-agents,pydantic-ai,langgraph]' --group test
	@touch $@

.venv/.bench: .venv/.test
	$(INSTALL) --group bench
	@touch $@
