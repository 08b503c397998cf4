# Each example asks the orchestrator at SPECSERVE_ADDRESS the same question.
SPECSERVE_ADDRESS ?= localhost:50050
export SPECSERVE_ADDRESS
PYTHON ?= $(abspath ../.venv/bin/python)
PROTOS := specserve/v1/common.proto specserve/v1/orchestrator.proto
INTO_MAIN := Mspecserve/v1/common.proto=./;main,Mspecserve/v1/orchestrator.proto=./;main

.PHONY: all python node go grpcurl

all: python node go grpcurl

python:
	$(PYTHON) python/stream.py

node:
	cd node && npm install --silent --no-package-lock && node stream.js

# Needs protoc-gen-go and protoc-gen-go-grpc on PATH. With GO111MODULE=off, Go takes gRPC from
# GOPATH, such as Debian's /usr/share/gocode, and downloads nothing.
go:
	$(PYTHON) -m grpc_tools.protoc --proto_path=../protos \
		'--go_out=$(INTO_MAIN):go' '--go-grpc_out=$(INTO_MAIN):go' $(PROTOS)
	cd go && { [ "$$GO111MODULE" = off ] || go mod tidy; } && go run .

grpcurl:
	grpcurl -plaintext -d '{"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 40, "sampling": {"temperature": 0}}' \
		$(SPECSERVE_ADDRESS) specserve.v1.Orchestrator/Generate
