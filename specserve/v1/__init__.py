"""Messages and stubs generated from protos/ by `make protos`."""

# ruff: noqa: F403
from specserve.v1.batch_pb2 import *
from specserve.v1.batch_pb2_grpc import BatchDraftStub as BatchDraftStub
from specserve.v1.batch_pb2_grpc import BatchTargetStub as BatchTargetStub
from specserve.v1.common_pb2 import *
from specserve.v1.draft_pb2 import *
from specserve.v1.draft_pb2_grpc import DraftStub as DraftStub
from specserve.v1.orchestrator_pb2 import *
from specserve.v1.orchestrator_pb2_grpc import OrchestratorStub as OrchestratorStub
from specserve.v1.target_pb2 import *
from specserve.v1.target_pb2_grpc import TargetStub as TargetStub
