"""The callbacks through which the release functions report progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localecb.filesystem.paths import StoragePath

logger = logging.getLogger("localecb.release")


class Hooks:
    """Optional callbacks. Override any of them in a subclass, and pass it to `open_home`."""

    def log_message(self, message: str) -> None:
        """Report a progress message. The default logs it to `localecb.release` at INFO level."""
        logger.info("%s", message)

    @contextmanager
    def track_training(self, row_count: int) -> Iterator[Callable[[int], None]]:
        """Enclose training on `row_count` rows.

        Yields a function that is called with the number of rows in each finished chunk.
        """
        self.log_message(f"Training on {row_count:,} rows.")
        yield lambda chunk_row_count: None

    def prepare_files(
        self, sources: list[StoragePath], settings: dict[str, Any]
    ) -> list[StoragePath]:
        """Return the files to read for the log `sources`, which is parsed with `settings`.

        The default returns `sources`. The commands convert large raw logs to Parquet on Ray here.
        """
        return sources
