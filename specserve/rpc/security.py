"""Who may call a server, and how a connection is encrypted."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from specserve.errors import SetupError, Unauthenticated

ANONYMOUS = b""


@dataclass(frozen=True)
class Tls:
    """PEM files. A server with `ca` requires client certificates; a client trusts only `ca`."""

    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise SetupError("a TLS certificate and its key must be given together")

    def server_credentials(self) -> grpc.ServerCredentials | None:
        if self.cert is None or self.key is None:
            if self.ca:
                raise SetupError("checking client certificates needs --tls-cert and --tls-key")
            return None
        pair = (self.key.read_bytes(), self.cert.read_bytes())
        return grpc.ssl_server_credentials([pair], _read(self.ca), self.ca is not None)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))


def _read(file: Path | None) -> bytes | None:
    return file.read_bytes() if file else None


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = field(default=(), repr=False)  # with none, anyone may call
    allow_anonymous: bool = False
    tls: Tls = Tls()

    def check_exposure(self, host: str, key_flag: str) -> None:
        if not (is_loopback(host) or self.keys or self.tls.ca or self.allow_anonymous):
            raise SetupError(
                f"anyone who can reach {host} could use this server: "
                f"set {key_flag}, or pass --allow-anonymous"
            )

    def identify(self, authorization: str | None, certificate: bytes | None) -> bytes:
        """Tell callers apart by their key, given as `Bearer KEY`, or else by their certificate."""
        if not self.keys:
            return hashlib.sha256(certificate).digest() if certificate else ANONYMOUS
        scheme, _, given = (authorization or "").partition(" ")
        digest = _digest(given.strip())
        known = [hmac.compare_digest(digest, _digest(key)) for key in self.keys]
        if scheme.lower() != "bearer" or not any(known):
            raise Unauthenticated("send a valid key as `authorization: Bearer KEY`")
        return digest


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.startswith("unix:")


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """Call metadata that presents `key`."""
    return (("authorization", f"Bearer {key}"),) if key else ()
