# Each target sets up what it needs in .venv. `make bench ARGS="latency --rows vit"` passes options.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MINILM := hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench bytecode

demo: $(VENV)/has-core bytecode
	$(BIN)/onnxkiln prepare $(MINILM)
	@echo
	$(BIN)/onnxkiln bench $(MINILM) --shape input_ids=1,128

test: $(VENV)/has-test bytecode
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not slow and not system" $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# pip compiles what it installs, but not an editable package. Every start would pay for that
# where Python may not write bytecode.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q src

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "onnxkiln needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The type checker reads the packages of the extras too.
EXTRAS_test := [test,serve]
EXTRAS_lint := [lint,serve,ray]
EXTRAS_bench := [bench,export,serve,ray,webgpu]
AFTER_bench := $(BIN)/python -m pip uninstall -qy openvino-telemetry

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e ".$(EXTRAS_$*)"
	$(AFTER_$*)
	@touch $@
