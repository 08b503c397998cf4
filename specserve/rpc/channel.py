"""Connection settings. Both ends stand here, because their keepalives must agree."""

from typing import Any

from specserve.protocol import limits
from specserve.rpc.security import Tls

_PING_MS = 2000
_BURST = 2**16
_REPLY_BYTES = 256 * 2**20  # a tokenizer, or a long output with logprobs

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # a second server on a busy port must fail, not share it
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),  # frees the requests of a client that vanished
    # gRPC would cancel calls at random in a burst of over 1,000. The services count for themselves.
    ("grpc.server.max_pending_requests", _BURST),
    ("grpc.server.max_pending_requests_hard_limit", _BURST),
)
_LARGE_REPLIES = ("grpc.max_receive_message_length", _REPLY_BYTES)


def _pings(every_ms: int, timeout_ms: int) -> tuple[tuple[str, int], ...]:
    """While a call is open. They fail it when the other end is frozen or unreachable."""
    return (
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    )


CLIENT_OPTIONS = (_LARGE_REPLIES, *_pings(10_000, 10_000))
REPLICA_PINGS = _pings(_PING_MS, 4000)
REPLICA_OPTIONS = (
    _LARGE_REPLIES,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 4000),  # despite its name, the time allowed for connecting
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
)


def connect(api: Any, address: str, tls: Tls | None, options: tuple[tuple[str, Any], ...]) -> Any:
    """`api` is `grpc` or `grpc.aio`."""
    if tls is None:
        return api.insecure_channel(address, options)
    return api.secure_channel(address, tls.channel_credentials(), options)


def join_address(host: str, port: int) -> str:
    if host.startswith("unix:"):
        return host
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"
