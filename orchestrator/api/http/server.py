"""Runs the HTTP app in the orchestrator's own event loop."""

import asyncio
import contextlib
import logging
import socket
import ssl
from contextlib import AbstractContextManager
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from specserve.rpc.channel import join_address
from specserve.rpc.security import Tls
from specserve.rpc.server import listen

log = logging.getLogger(__name__)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()  # the orchestrator decides when to stop


class _Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn would not tell the app of the client's certificate."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        tls = transport.get_extra_info("ssl_object")
        self.app_state = {"certificate": tls.getpeercert(binary_form=True) if tls else None}


class HttpServer:
    def __init__(self, app: FastAPI, host: str, port: int, tls: Tls) -> None:
        self._socket = listen(host, port)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self.port: int = self._socket.getsockname()[1]
        self.url = f"{'https' if tls.cert else 'http'}://{join_address(host, self.port)}"
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            http=_Connection,
            ws="none",
            timeout_keep_alive=75,  # longer than the load balancers in front
            timeout_graceful_shutdown=1,
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            ssl_ca_certs=str(tls.ca) if tls.ca else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
        )
        self._server = _Uvicorn(config)

    def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))
        log.info("HTTP is listening on %s", self.url)

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
