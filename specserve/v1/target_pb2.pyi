from specserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class VerifyRequest(_message.Message):
    __slots__ = ("context", "decoding", "proposal", "logprobs", "fingerprint")
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    context: _common_pb2.Context
    decoding: _common_pb2.Decoding
    proposal: _common_pb2.Proposal
    logprobs: int
    fingerprint: str
    def __init__(self, context: _Optional[_Union[_common_pb2.Context, _Mapping]] = ..., decoding: _Optional[_Union[_common_pb2.Decoding, _Mapping]] = ..., proposal: _Optional[_Union[_common_pb2.Proposal, _Mapping]] = ..., logprobs: _Optional[int] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class VerifyResponse(_message.Message):
    __slots__ = ("acceptance", "corrections", "logprobs", "total_ms", "last_pass", "cached_tokens", "overflows")
    ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    LAST_PASS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWS_FIELD_NUMBER: _ClassVar[int]
    acceptance: _containers.RepeatedScalarFieldContainer[float]
    corrections: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    total_ms: float
    last_pass: Pass
    cached_tokens: int
    overflows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, acceptance: _Optional[_Iterable[float]] = ..., corrections: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., total_ms: _Optional[float] = ..., last_pass: _Optional[_Union[Pass, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., overflows: _Optional[_Iterable[int]] = ...) -> None: ...

class Pass(_message.Message):
    __slots__ = ("rows", "sequences", "model_ms", "sampling_ms", "prefill_rows", "start_ms")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MODEL_MS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ROWS_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    sequences: int
    model_ms: float
    sampling_ms: float
    prefill_rows: int
    start_ms: float
    def __init__(self, rows: _Optional[int] = ..., sequences: _Optional[int] = ..., model_ms: _Optional[float] = ..., sampling_ms: _Optional[float] = ..., prefill_rows: _Optional[int] = ..., start_ms: _Optional[float] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("tokens", "values")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("session_id", "keep")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    keep: int
    def __init__(self, session_id: _Optional[str] = ..., keep: _Optional[int] = ...) -> None: ...

class RollbackResponse(_message.Message):
    __slots__ = ("length",)
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    length: int
    def __init__(self, length: _Optional[int] = ...) -> None: ...
