"""Errors that the services raise and the client raises again, each with its gRPC status."""

from grpc import StatusCode

from specserve.v1 import Failure


class SpecserveError(Exception):
    code = StatusCode.INTERNAL

    def as_failure(self, entry: int) -> Failure:
        """Of one entry of a batch."""
        return Failure(entry=entry, code=self.code.value[0], details=str(self))


class InvalidRequest(SpecserveError):
    """The message names the field and the limit."""

    code = StatusCode.INVALID_ARGUMENT


class ContextLengthExceeded(InvalidRequest):
    """HTTP gives this a code of its own, on which agents shorten their history."""


class Overflow(SpecserveError):
    """The model's numbers left the range of its type. The same request would fail again."""

    code = StatusCode.OUT_OF_RANGE


class Unauthenticated(SpecserveError):
    code = StatusCode.UNAUTHENTICATED


class Overloaded(SpecserveError):
    """Nothing was done; try again later."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Unavailable(SpecserveError):
    code = StatusCode.UNAVAILABLE


class DeadlineExceeded(SpecserveError):
    code = StatusCode.DEADLINE_EXCEEDED


class NotFound(SpecserveError):
    """From an orchestrator: no such model. From a replica: send the session's whole sequence."""

    code = StatusCode.NOT_FOUND


class Superseded(SpecserveError):
    """A later call on the same session took this one's place."""

    code = StatusCode.ABORTED


class SetupError(SpecserveError):
    """A service cannot start, or cannot work with another. The message is one line for the user."""

    code = StatusCode.FAILED_PRECONDITION


def from_number(number: int, details: str) -> SpecserveError:
    codes = (code for code in StatusCode if code.value[0] == number)
    return from_status(next(codes, StatusCode.UNKNOWN), details)


def from_status(code: StatusCode, details: str | None) -> SpecserveError:
    kinds = {kind.code: kind for kind in SpecserveError.__subclasses__()}
    kinds[StatusCode.CANCELLED] = Unavailable  # by a server that is shutting down
    return kinds.get(code, SpecserveError)(details or code.name)


def one_line(error: Exception) -> str:
    """A library's reason, to quote in a `SetupError`."""
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidRequest(message)
