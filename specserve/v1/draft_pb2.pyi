from specserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProposeRequest(_message.Message):
    __slots__ = ("context", "decoding", "gamma", "prices", "vocab_size", "pending")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    PRICES_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    context: _common_pb2.Context
    decoding: _common_pb2.Decoding
    gamma: int
    prices: Prices
    vocab_size: int
    pending: Pending
    def __init__(self, context: _Optional[_Union[_common_pb2.Context, _Mapping]] = ..., decoding: _Optional[_Union[_common_pb2.Decoding, _Mapping]] = ..., gamma: _Optional[int] = ..., prices: _Optional[_Union[Prices, _Mapping]] = ..., vocab_size: _Optional[int] = ..., pending: _Optional[_Union[Pending, _Mapping]] = ...) -> None: ...

class Pending(_message.Message):
    __slots__ = ("proposal", "budget_ms")
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    BUDGET_MS_FIELD_NUMBER: _ClassVar[int]
    proposal: _common_pb2.Proposal
    budget_ms: float
    def __init__(self, proposal: _Optional[_Union[_common_pb2.Proposal, _Mapping]] = ..., budget_ms: _Optional[float] = ...) -> None: ...

class Branch(_message.Message):
    __slots__ = ("outcome", "proposal")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    outcome: _containers.RepeatedScalarFieldContainer[int]
    proposal: _common_pb2.Proposal
    def __init__(self, outcome: _Optional[_Iterable[int]] = ..., proposal: _Optional[_Union[_common_pb2.Proposal, _Mapping]] = ...) -> None: ...

class Prices(_message.Message):
    __slots__ = ("nodes", "millisecond")
    NODES_FIELD_NUMBER: _ClassVar[int]
    MILLISECOND_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[float]
    millisecond: float
    def __init__(self, nodes: _Optional[_Iterable[float]] = ..., millisecond: _Optional[float] = ...) -> None: ...

class ProposeResponse(_message.Message):
    __slots__ = ("proposal", "total_ms", "catch_up_ms", "steps", "branches")
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_MS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    proposal: _common_pb2.Proposal
    total_ms: float
    catch_up_ms: float
    steps: int
    branches: _containers.RepeatedCompositeFieldContainer[Branch]
    def __init__(self, proposal: _Optional[_Union[_common_pb2.Proposal, _Mapping]] = ..., total_ms: _Optional[float] = ..., catch_up_ms: _Optional[float] = ..., steps: _Optional[int] = ..., branches: _Optional[_Iterable[_Union[Branch, _Mapping]]] = ...) -> None: ...
