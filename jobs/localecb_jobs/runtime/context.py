"""The context that every command receives: a home, settings, and consoles to print to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table

from localecb.release.home import Home
from localecb.scenario import Scenario

if TYPE_CHECKING:
    from localecb.journal.store import Journal
    from localecb.storage.registry import Registry

Result = dict[str, Any]
"""The document that `--json` prints."""


def create_plain_console(file: Any = None, *, stderr: bool = False) -> Console:
    """Return a console that prints text verbatim, since users' text must not be read as markup."""
    return Console(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)


@dataclass
class Job:
    """One run of a command. Access to the stores is delegated to `base_home`."""

    home: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """The dotted settings from `--scenario` and `--set`, without the defaults."""
    result_console: Console = field(default_factory=create_plain_console)
    """Writes to stdout, or to stderr under `--json`."""
    log_console: Console = field(default_factory=lambda: create_plain_console(stderr=True))

    @cached_property
    def base_home(self) -> Home:
        """The library's view of `home` and `settings`, without hooks."""
        return Home(self.home, self.settings)

    @property
    def scenario(self) -> Scenario:
        """The default scenario with `settings` applied."""
        return self.base_home.scenario

    @property
    def registry(self) -> Registry:
        """The MLflow registry of the scenario's model."""
        return self.base_home.registry

    @property
    def journal_url(self) -> str:
        """The database URL of the scenario's journal."""
        return self.base_home.get_journal_url()

    @property
    def service_url_path(self) -> Path:
        """The file in which `serve` records its URL while it runs."""
        return self.home / f"{self.scenario.name}.url"

    def open_journal(self) -> Journal:
        """Return the scenario's journal, creating it if necessary."""
        return self.base_home.open_journal()

    def resolve_model_name(self) -> Self:
        """Return a job for the home's only model if `settings` has no `name`, else this job."""
        name = self.base_home.find_only_model_name()
        return self if name is None else replace(self, settings=self.settings | {"name": name})

    def print_result(self, text: str) -> None:
        """Print a line of the command's result."""
        self.result_console.print(text, soft_wrap=True)

    def print_log(self, text: str) -> None:
        """Print a progress message or a warning to stderr."""
        self.log_console.print(text, soft_wrap=True)

    def print_table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Print a result table, with all columns but the first right-aligned."""
        table = Table(title=title, title_justify="left", box=None, header_style="bold")
        for index, name in enumerate(header):
            table.add_column(name, justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(str, row))
        self.result_console.print(table)

    @contextmanager
    def track_progress(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Show a progress bar of `total` steps, and yield a function that advances it."""
        columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(
            *columns, console=self.log_console, redirect_stdout=False, redirect_stderr=False
        ) as progress:
            task = progress.add_task(title, total=total)
            yield lambda step_count: progress.advance(task, step_count)
