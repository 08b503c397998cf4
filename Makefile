PYTHON ?= python3
BIN := .venv/bin
PROTO_OUT ?= .

.PHONY: setup demo test lint protos examples

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/specserve generate --verbose --temperature 0 \
		"Write a Python function that merges two sorted lists, and explain it briefly."

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

protos: setup
	$(BIN)/python -m grpc_tools.protoc --proto_path=protos --python_out=$(PROTO_OUT) \
		--pyi_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) protos/specserve/v1/*.proto

examples: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/with_server.sh $(MAKE) -C examples
