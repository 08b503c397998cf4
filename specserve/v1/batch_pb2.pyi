from specserve.v1 import common_pb2 as _common_pb2
from specserve.v1 import draft_pb2 as _draft_pb2
from specserve.v1 import target_pb2 as _target_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Batch(_message.Message):
    __slots__ = ("id", "releases", "openings", "sessions", "keeps", "counts", "tokens", "endings")
    ID_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    OPENINGS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    id: int
    releases: _containers.RepeatedScalarFieldContainer[int]
    openings: _containers.RepeatedCompositeFieldContainer[Opening]
    sessions: _containers.RepeatedScalarFieldContainer[int]
    keeps: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    endings: _containers.RepeatedCompositeFieldContainer[Ending]
    def __init__(self, id: _Optional[int] = ..., releases: _Optional[_Iterable[int]] = ..., openings: _Optional[_Iterable[_Union[Opening, _Mapping]]] = ..., sessions: _Optional[_Iterable[int]] = ..., keeps: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., endings: _Optional[_Iterable[_Union[Ending, _Mapping]]] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("session", "tokens")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    session: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, session: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Opening(_message.Message):
    __slots__ = ("entry", "decoding", "cache_scope", "tenant", "request_id", "logprobs", "vocab_size", "is_planned", "skipped", "priority", "traceparent", "tokenizer_id")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    DECODING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SCOPE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    IS_PLANNED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_ID_FIELD_NUMBER: _ClassVar[int]
    entry: int
    decoding: _common_pb2.Decoding
    cache_scope: bytes
    tenant: bytes
    request_id: str
    logprobs: int
    vocab_size: int
    is_planned: bool
    skipped: int
    priority: int
    traceparent: str
    tokenizer_id: bytes
    def __init__(self, entry: _Optional[int] = ..., decoding: _Optional[_Union[_common_pb2.Decoding, _Mapping]] = ..., cache_scope: _Optional[bytes] = ..., tenant: _Optional[bytes] = ..., request_id: _Optional[str] = ..., logprobs: _Optional[int] = ..., vocab_size: _Optional[int] = ..., is_planned: _Optional[bool] = ..., skipped: _Optional[int] = ..., priority: _Optional[int] = ..., traceparent: _Optional[str] = ..., tokenizer_id: _Optional[bytes] = ...) -> None: ...

class IntroduceRequest(_message.Message):
    __slots__ = ("tokenizer",)
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    tokenizer: bytes
    def __init__(self, tokenizer: _Optional[bytes] = ...) -> None: ...

class IntroduceResponse(_message.Message):
    __slots__ = ("tokenizer_id",)
    TOKENIZER_ID_FIELD_NUMBER: _ClassVar[int]
    tokenizer_id: bytes
    def __init__(self, tokenizer_id: _Optional[bytes] = ...) -> None: ...

class HiddenStates(_message.Message):
    __slots__ = ("entry", "start", "rows")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    entry: int
    start: int
    rows: bytes
    def __init__(self, entry: _Optional[int] = ..., start: _Optional[int] = ..., rows: _Optional[bytes] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("id", "deferred", "failures", "total_ms", "passes")
    ID_FIELD_NUMBER: _ClassVar[int]
    DEFERRED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MS_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    id: int
    deferred: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    total_ms: float
    passes: _containers.RepeatedCompositeFieldContainer[_target_pb2.Pass]
    def __init__(self, id: _Optional[int] = ..., deferred: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., total_ms: _Optional[float] = ..., passes: _Optional[_Iterable[_Union[_target_pb2.Pass, _Mapping]]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("entry", "code", "details")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    entry: int
    code: int
    details: str
    def __init__(self, entry: _Optional[int] = ..., code: _Optional[int] = ..., details: _Optional[str] = ...) -> None: ...

class Proposals(_message.Message):
    __slots__ = ("sizes", "tokens", "parents", "probabilities", "distributions")
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTIONS_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    distributions: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ..., probabilities: _Optional[_Iterable[float]] = ..., distributions: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ProposeBatchRequest(_message.Message):
    __slots__ = ("batch", "gammas", "prices", "budget_ms", "pending", "states")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    GAMMAS_FIELD_NUMBER: _ClassVar[int]
    PRICES_FIELD_NUMBER: _ClassVar[int]
    BUDGET_MS_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    gammas: _containers.RepeatedScalarFieldContainer[int]
    prices: _draft_pb2.Prices
    budget_ms: float
    pending: _draft_pb2.Pending
    states: _containers.RepeatedCompositeFieldContainer[HiddenStates]
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., gammas: _Optional[_Iterable[int]] = ..., prices: _Optional[_Union[_draft_pb2.Prices, _Mapping]] = ..., budget_ms: _Optional[float] = ..., pending: _Optional[_Union[_draft_pb2.Pending, _Mapping]] = ..., states: _Optional[_Iterable[_Union[HiddenStates, _Mapping]]] = ...) -> None: ...

class ProposeBatchResponse(_message.Message):
    __slots__ = ("outcome", "proposals", "branches")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    proposals: Proposals
    branches: _containers.RepeatedCompositeFieldContainer[_draft_pb2.Branch]
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ..., proposals: _Optional[_Union[Proposals, _Mapping]] = ..., branches: _Optional[_Iterable[_Union[_draft_pb2.Branch, _Mapping]]] = ...) -> None: ...

class VerifyBatchRequest(_message.Message):
    __slots__ = ("batch", "proposals", "fingerprint", "hidden_layers", "state_entries", "steps")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PROPOSALS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_LAYERS_FIELD_NUMBER: _ClassVar[int]
    STATE_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    proposals: Proposals
    fingerprint: str
    hidden_layers: _containers.RepeatedScalarFieldContainer[int]
    state_entries: _containers.RepeatedScalarFieldContainer[int]
    steps: int
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., proposals: _Optional[_Union[Proposals, _Mapping]] = ..., fingerprint: _Optional[str] = ..., hidden_layers: _Optional[_Iterable[int]] = ..., state_entries: _Optional[_Iterable[int]] = ..., steps: _Optional[int] = ...) -> None: ...

class VerifyBatchResponse(_message.Message):
    __slots__ = ("outcome", "corrections", "acceptance", "overflows", "cached_tokens", "logprobs", "states", "steps")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    OVERFLOWS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    corrections: _containers.RepeatedScalarFieldContainer[int]
    acceptance: _containers.RepeatedScalarFieldContainer[float]
    overflows: _containers.RepeatedScalarFieldContainer[int]
    cached_tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[bytes]
    states: _containers.RepeatedCompositeFieldContainer[HiddenStates]
    steps: int
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ..., corrections: _Optional[_Iterable[int]] = ..., acceptance: _Optional[_Iterable[float]] = ..., overflows: _Optional[_Iterable[int]] = ..., cached_tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[bytes]] = ..., states: _Optional[_Iterable[_Union[HiddenStates, _Mapping]]] = ..., steps: _Optional[int] = ...) -> None: ...
