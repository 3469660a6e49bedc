"""The exception that corresponds to an error response of the HTTP API."""

from typing import Any, Self

from localecb.errors import InputError, RankerError


class Problem(Exception):
    """An HTTP error response, raised by the service and raised again by `Client`.

    `status` is the HTTP status code, `code` is a short machine-readable reason, and `field` is
    the dotted name of the request field that caused the error, if there is one.
    """

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field

    @classmethod
    def from_input_error(cls, error: InputError) -> Self:
        """Convert `error` to status 422, or to 500 if a ranker failed and not the request."""
        if isinstance(error, RankerError):
            return cls(500, "ranker_failed", str(error))
        return cls(422, "invalid", str(error), error.field)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON body of the response."""
        return {"error": {"code": self.code, "field": self.field, "message": str(self)}}
