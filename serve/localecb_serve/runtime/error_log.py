"""Rate-limited logging of errors that may recur in every request."""

import logging
import math
import time

_MIN_INTERVAL_SECONDS = 60.0


class RateLimitedErrorLog:
    """Logs each source's first error, and then at most one a minute."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._logged_at: dict[str, float] = {}

    def log_error(self, source: str, error: Exception) -> None:
        """Log `error` with its traceback, unless an error of `source` was logged recently."""
        now = time.monotonic()
        if now >= self._logged_at.get(source, -math.inf) + _MIN_INTERVAL_SECONDS:
            self._logged_at[source] = now
            message = "%s failed; its next errors are not logged for %.0f seconds: %s"
            self._logger.error(message, source, _MIN_INTERVAL_SECONDS, error, exc_info=error)
