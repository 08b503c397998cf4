"""The replicas of one service: finding them, and choosing one for a request."""

import asyncio
import logging
import random
import re
import socket
import time
from collections.abc import Sequence

from orchestrator.fleet.link import Credentials
from orchestrator.fleet.prefixes import name_prefixes
from orchestrator.fleet.replica import Admit, Replica
from specserve.errors import SetupError
from specserve.rpc.channel import join_address

log = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2.0
_REMEMBER_SECONDS = 300.0  # an address that has gone: a pod that restarts leaves DNS meanwhile
_TOKENS_PER_REQUEST = 512  # of cached prefix, that outweigh one more request on a replica


def choose[M](candidates: Sequence[Replica[M]], tokens: list[int], scope: bytes) -> Replica[M]:
    """A lightly loaded replica. A cached prefix outweighs at most two requests of load."""
    prefixes = name_prefixes(tokens, scope)

    def burden(replica: Replica[M]) -> tuple[float, float]:
        relief = min(replica.prefixes.tokens_held(prefixes) / _TOKENS_PER_REQUEST, 2)
        return replica.load - relief, random.random()

    chosen = min(candidates, key=burden)
    chosen.prefixes.add(prefixes)
    return chosen


def _read_name(name: str) -> str:
    plain = re.sub(r"^dns:(///|(?=.*:))", "", name)  # gRPC's own spellings
    host, _, port = plain.rpartition(":")
    is_address = host and "/" not in host and port.isdecimal() and int(port) < 2**16
    if not (is_address or name.startswith("unix:")):
        raise SetupError(f"{name!r} is not HOST:PORT")
    return plain


class Pool[M]:
    def __init__(
        self, service: str, names: Sequence[str], credentials: Credentials, admit: Admit[M]
    ) -> None:
        """Each name is HOST:PORT or unix:PATH. A host stands for every address that it has."""
        self.names = [*dict.fromkeys(map(_read_name, names))]
        self._service, self._credentials, self._admit = service, credentials, admit
        self._replicas: dict[str, tuple[Replica[M], asyncio.Task[None]]] = {}
        self._gone: dict[str, tuple[Replica[M], float]] = {}
        self._addresses: dict[str, set[str]] = {name: set() for name in self.names}
        self._unresolved: set[str] = set()
        self._task = asyncio.create_task(self._discover())

    @property
    def replicas(self) -> list[Replica[M]]:
        return [replica for replica, _ in self._replicas.values()]

    @property
    def ready(self) -> list[Replica[M]]:
        return [replica for replica in self.replicas if replica.is_ready]

    @property
    def recent(self) -> list[Replica[M]]:
        """With those whose address has lately gone."""
        return [*self.replicas, *(replica for replica, _ in self._gone.values())]

    async def close(self) -> None:
        self._task.cancel()
        for address in list(self._replicas):
            await self._remove(address)

    async def _discover(self) -> None:
        while True:
            await asyncio.gather(*map(self._resolve, self.names))
            listed = set().union(*self._addresses.values())
            for address, (replica, _) in list(self._replicas.items()):
                replica.is_listed = address in listed  # if not, its requests may still finish
                if not replica.is_listed and not replica.load:
                    self._gone[address] = (replica, time.monotonic() + _REMEMBER_SECONDS)
                    await self._remove(address)
            for address, (_, until) in list(self._gone.items()):
                if address in listed or until < time.monotonic():
                    del self._gone[address]
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _resolve(self, name: str) -> None:
        host, _, port = name.rpartition(":")
        if name.startswith("unix:") or host == "localhost":  # one server, however many addresses
            self._addresses[name] = {name}
        else:
            try:
                lookup = asyncio.get_running_loop().getaddrinfo
                found = await lookup(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:
                if name not in self._unresolved:
                    log.warning("%s does not resolve (%s); trying again every 2 s", name, error)
                self._unresolved.add(name)
                return  # a failed lookup is no reason to drop replicas that answer
            self._unresolved.discard(name)
            self._addresses[name] = {join_address(str(entry[4][0]), int(port)) for entry in found}
        for address in self._addresses[name] - self._replicas.keys():
            replica: Replica[M] = Replica(self._service, address, name, self._credentials)
            self._replicas[address] = (replica, asyncio.create_task(replica.watch(self._admit)))

    async def _remove(self, address: str) -> None:
        replica, watcher = self._replicas.pop(address)
        watcher.cancel()
        await replica.close()
