"""Exponential back-off between attempts."""

_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 5.0, 300.0


class Backoff:
    """A retry schedule whose delay doubles after each failure, from 5 to 300 seconds."""

    def __init__(self) -> None:
        self._delay_seconds = _MIN_DELAY_SECONDS
        self._retry_at: float | None = None

    def is_due(self, now: float, uptime_seconds: float = 0.0) -> bool:
        """Return whether to retry at the monotonic time `now`. Poll it after each failure.

        If the failed attempt's `uptime_seconds` exceeds the delay, the retry is due at once and
        the delay is reset.
        """
        if self._retry_at is None and uptime_seconds > self._delay_seconds:
            self._delay_seconds = _MIN_DELAY_SECONDS
            return True
        if self._retry_at is None:
            self._retry_at = now + self._delay_seconds
            self._delay_seconds = min(2 * self._delay_seconds, _MAX_DELAY_SECONDS)
        if now < self._retry_at:
            return False
        self._retry_at = None
        return True
