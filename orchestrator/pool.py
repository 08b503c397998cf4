"""The replicas of one service: finding them, and choosing one for a request."""

import asyncio
import logging
import random
import socket
from collections.abc import Sequence

from orchestrator.link import Credentials
from orchestrator.prefixes import name_prefixes
from orchestrator.replica import Admit, Replica
from specserve.errors import SetupError
from specserve.rpc.channel import join_address

log = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2.0
_TOKENS_PER_REQUEST = 512  # of cached prefix, that outweigh one more request on a replica


class Pool:
    def __init__(
        self, service: str, names: Sequence[str], credentials: Credentials, admit: Admit
    ) -> None:
        """Each name is HOST:PORT or unix:PATH. A host stands for every address that it has."""
        for name in names:
            host, _, port = name.rpartition(":")
            if not name.startswith("unix:") and not (host and port.isdigit() and int(port) < 2**16):
                raise SetupError(f"{name!r} is not HOST:PORT")
        self.names = names
        self._service, self._credentials, self._admit = service, credentials, admit
        self._replicas: dict[str, tuple[Replica, asyncio.Task[None]]] = {}
        self._addresses: dict[str, set[str]] = {name: set() for name in names}
        self._task = asyncio.create_task(self._discover())

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replica, _ in self._replicas.values()]

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_ready]

    def choose(self, tokens: list[int], scope: bytes, context_length: int) -> Replica | None:
        """A lightly loaded replica. A cached prefix outweighs at most two requests of load."""
        candidates = [r for r in self.ready if r.info.context_length >= context_length]
        if not candidates:
            return None
        prefixes = name_prefixes(tokens, scope)

        def burden(replica: Replica) -> tuple[float, float]:
            relief = min(replica.prefixes.tokens_held(prefixes) / _TOKENS_PER_REQUEST, 2)
            return replica.load - relief, random.random()

        chosen = min(candidates, key=burden)
        chosen.prefixes.add(prefixes)
        return chosen

    async def close(self) -> None:
        self._task.cancel()
        for address in list(self._replicas):
            await self._remove(address)

    async def _discover(self) -> None:
        while True:
            await asyncio.gather(*map(self._resolve, self.names))
            listed = set().union(*self._addresses.values())
            for address, (replica, _) in list(self._replicas.items()):
                if address not in listed:
                    replica.rest(2 * _RESOLVE_SECONDS)  # its requests may finish; it gets no more
                    if not replica.load:
                        await self._remove(address)
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _resolve(self, name: str) -> None:
        host, _, port = name.rpartition(":")
        if name.startswith("unix:") or host == "localhost":  # one server, however many addresses
            self._addresses[name] = {name}
        else:
            try:
                lookup = asyncio.get_running_loop().getaddrinfo
                found = await lookup(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except OSError:
                return  # a failed lookup is no reason to drop replicas that answer
            self._addresses[name] = {join_address(str(entry[4][0]), int(port)) for entry in found}
        for address in self._addresses[name] - self._replicas.keys():
            replica = Replica(self._service, address, name, self._credentials)
            self._replicas[address] = (replica, asyncio.create_task(replica.watch(self._admit)))

    async def _remove(self, address: str) -> None:
        replica, watcher = self._replicas.pop(address)
        watcher.cancel()
        await replica.close()
