"""Errors that are shown to users as a message, without a traceback."""

from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from collections.abc import Iterable

    from pydantic import ValidationError


class InputError(ValueError):
    """An invalid file, setting or request. `field` names the invalid part, if there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    @classmethod
    def from_validation_error(cls, error: ValidationError) -> Self:
        """Convert the first of pydantic's errors, with its dotted location as `field`."""
        details = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(str(part) for part in details["loc"]) or None
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "extra_forbidden":
            message = "unknown name"
        return cls(f"{field}: {message}" if field else message, field)


class RankerError(InputError):
    """A ranker plug-in is not installed, does not match the stored state, or raised an error."""


class PromotionRejectedError(Exception):
    """A release that its evaluation does not allow. `result` contains that evaluation."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a hint for an unknown `name`: the closest of `valid_names`, or else all of them."""
    choices = list(valid_names)
    matches = get_close_matches(name, choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choices)}"
