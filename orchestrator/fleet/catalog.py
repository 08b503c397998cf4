"""Which model a name stands for, and which of its versions gets new requests."""

import contextlib
from collections import Counter

from orchestrator.fleet.pool import Pool
from orchestrator.fleet.served_model import ServedModel
from specserve.errors import NotFound
from specserve.rpc.logs import startup


class Catalog:
    def __init__(self, targets: Pool[ServedModel]) -> None:
        self._targets = targets
        self._incumbents: dict[str, ServedModel] = {}
        self._default = ""

    def in_service(self) -> list[ServedModel]:
        """For each name, the version with the most replicas. The default model comes first."""
        counts = Counter(r.model for r in self._targets.replicas if r.model and r.is_in_service)
        # A model that is down keeps its name until its addresses are gone or serve another.
        known = {replica.model for replica in self._targets.replicas}
        incumbents = {name: model for name, model in self._incumbents.items() if model in known}
        for model in (*counts, *filter(None, known)):  # one may have come and gone since last time
            if counts[model] > counts[incumbents.setdefault(model.name, model)]:
                incumbents[model.name] = model
        for name, model in incumbents.items():
            if self._incumbents.get(name) is not model:
                startup.info("new requests go to %s", model)
        self._incumbents = incumbents

        ranked = sorted(incumbents.values(), key=lambda m: (-counts[m], m.name != self._default))
        self._default = ranked[0].name if ranked else ""
        for model in ranked:
            # A request that only an absent replica has room for waits, as for any other replica.
            rooms = (r.info.context_length for r in self._targets.recent if r.model is model)
            model.context_length = max(rooms)
        return [model for model in ranked if counts[model]]

    def elect(self, name: str) -> ServedModel | None:
        """It may have no replica in service. None if there is nothing to choose from yet."""
        models = self.in_service()
        if name and name not in self._incumbents and len(models) > 1:
            names = ", ".join(model.name for model in models)
            raise NotFound(f"the model {name[:100]!r} does not exist; the models are {names}")
        return self._incumbents.get(name) or self._incumbents.get(self._default)


class Replaced(Exception):
    """A request that has no token yet must start again, with another version."""


class Pin:
    """The version that answers a request, with all its choices. The first token fixes it."""

    def __init__(self, catalog: Catalog, name: str) -> None:
        self._catalog, self._name = catalog, name
        self._model: ServedModel | None = None
        self.is_fixed = False

    def choose(self) -> ServedModel | None:
        self._model = self._model or self._catalog.elect(self._name)
        return self._model

    def reconsider(self, model: ServedModel) -> None:
        """For when `model` has no replica to offer."""
        if not self.is_fixed:
            with contextlib.suppress(NotFound):  # the name was good when the request came
                self._model = self._catalog.elect(self._name) or self._model
        if self._model is not model:
            raise Replaced

    def fix(self, model: ServedModel) -> None:
        if self._model is not model:  # another choice has moved on
            raise Replaced
        self.is_fixed = True
