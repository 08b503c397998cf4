PYTHON ?= python3
BIN := .venv/bin
PROTO_OUT ?= .

WHEELS := .gpu-wheels
GPU_PYTHON_VERSION ?= 3.12

.PHONY: setup demo test test-long lint protos examples gpu-stage gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/specserve generate --verbose --temperature 0 \
		"Write a Python function that merges two sorted lists, and explain it briefly."

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not (long or triton)"

test-long: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "long or triton"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy/vllm/specserve_vllm.py

protos: setup
	$(BIN)/python -m grpc_tools.protoc --proto_path=protos --python_out=$(PROTO_OUT) \
		--pyi_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) protos/specserve/v1/*.proto

examples: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" examples/with_server.sh $(MAKE) -C examples

# For a GPU machine with no network, whose own Python has torch, Triton, transformers and Numba.
# Run gpu-stage where there is a network, and copy the tree with its wheels.
gpu-stage:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary=:all: \
		--python-version $(GPU_PYTHON_VERSION) --implementation cp \
		$(foreach glibc,2014 _2_17 _2_28 _2_31 _2_34,--platform manylinux$(glibc)_x86_64) \
		fastapi uvicorn msgspec llguidance grpcio grpcio-health-checking grpcio-reflection protobuf \
		opentelemetry-api openai pytest-asyncio pytest-timeout
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --no-deps gguf
	du -sh $(WHEELS)

gpu-check:
	@test -d $(WHEELS) || { echo "$(WHEELS) is missing: run make gpu-stage first" >&2; exit 1; }
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \
		--disable-pip-version-check --target "$$site" $(WHEELS)/*.whl && \
	PYTHONPATH="$(CURDIR):$$site" $(PYTHON) -m benchmarks.gpu $(GPU_CHECK)
