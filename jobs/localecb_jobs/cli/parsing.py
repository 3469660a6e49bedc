"""The options and parsing rules that all commands share.

Parsing only produces an `Invocation`. `main` runs it afterwards, so that Typer does not intercept
a job's exceptions or change its exit code.
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Any

from typer import BadParameter, Option, Typer
from typer.core import TyperCommand, TyperOption

_FLAG_PATTERN = re.compile(r"-[^\d.\s][^\s=]*(=|$)")
"""Matches `--flag`, `--flag=value` and `--`, but not a negative number or text with spaces."""
_VARIADIC_METAVAR_SUFFIX = "...]"


@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The options of every command. Only batch commands accept `--submit`."""

    home: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="Journal, snapshots and MLflow store. Default: $LOCALECB_HOME, else .localecb.",
        ),
    ] = None
    scenario: Annotated[
        str | None,
        Option(metavar="FILE|PRESET", help="Settings from YAML, or a preset such as foursquare."),
    ] = None
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
    ] = None
    prints_json: Annotated[
        bool, Option("--json", help="Print one JSON document to stdout, and progress to stderr.")
    ] = False
    submits: Annotated[
        bool, Option("--submit", help="Run as a Ray job at $RAY_ADDRESS. Batch commands only.")
    ] = False


@dataclass(frozen=True)
class Invocation:
    """A parsed command line. `handler(job, **options)` runs the command."""

    command_name: str
    handler: Callable[..., dict[str, Any]]
    options: dict[str, Any]
    common: CommonOptions


class _Command(TyperCommand):
    """A command with variadic options, whose options never take another flag as their value.

    An option is variadic if its metavar has the form `NAME [NAME ...]`. Typer has no such options,
    so `--policy a b` is rewritten as `--policy a --policy b`. Positional arguments are moved
    behind `--`, so that one such as `-1.csv` is not read as a flag.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: parameter
            for parameter in self.params
            if isinstance(parameter, TyperOption) and not parameter.is_flag
            for flag in parameter.opts
        }
        option_tokens: list[str] = []
        positionals: list[str] = []
        index = 0
        while index < len(args) and args[index] != "--":
            token = args[index]
            index += 1
            if (option := options.get(token)) is None:
                (option_tokens if _FLAG_PATTERN.match(token) else positionals).append(token)
                continue
            values = list(takewhile(lambda value: not _FLAG_PATTERN.match(value), args[index:]))
            if len(values) < option.nargs:
                raise BadParameter(f"expected {option.metavar}", ctx, option)
            if (option.metavar or "").endswith(_VARIADIC_METAVAR_SUFFIX):
                option_tokens += [f"{token}={value}" for value in values]
                index += len(values)
            else:
                option_tokens += [token, *values[: option.nargs]]
                index += option.nargs
        return super().parse_args(ctx, [*option_tokens, "--", *positionals, *args[index + 1 :]])


def register_command[Handler: Callable[..., dict[str, Any]]](
    app: Typer, name: str, *, is_batch: bool = True
) -> Callable[[Handler], Handler]:
    """Return a decorator that adds a handler to `app` as the command `name`.

    The handler's first parameter receives the `Job`. Its other parameters, followed by the fields
    of `CommonOptions`, become the command's arguments and options, and its docstring becomes the
    help text. A command has `--submit` only if `is_batch`.
    """

    def add_handler(handler: Handler) -> Handler:
        # `Job` is imported for type checking only, so its annotation cannot be evaluated.
        signature = inspect.signature(handler, annotation_format=Format.FORWARDREF)
        _, *command_parameters = signature.parameters.values()
        common_parameters = dict(inspect.signature(CommonOptions).parameters)
        if not is_batch:
            del common_parameters["submits"]

        def create_invocation(**options: Any) -> Invocation:
            common = CommonOptions(**{key: options.pop(key) for key in common_parameters})
            return Invocation(name, handler, options, common)

        create_invocation.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [*command_parameters, *common_parameters.values()]
        )
        summary = inspect.getdoc(handler)
        app.command(name, cls=_Command, help=summary, short_help=summary)(create_invocation)
        return handler

    return add_handler
