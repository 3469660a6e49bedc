"""Converts timestamps to model days, for recency and decay, and resolves UTC offsets."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from localecb.core.jit import Floats

SECONDS_PER_DAY = 86400.0
REQUIRED_VOTES = 16
"""Net number of decisions that must agree on a time before the clock jumps to it."""
_MAX_PAUSE_SECONDS = 2 * SECONDS_PER_DAY
"""A longer interval after the training log is a gap, which the clock skips."""
_MAX_STEP_DAYS = 7.0
"""A decision up to this far past the last learned day needs no confirmation."""


@dataclass
class Clock:
    """Converts Unix timestamps to days, skipping the gap between a training log and live traffic.

    Callers supply the timestamps, so a jump in time is only a candidate until it wins a
    Boyer-Moore majority vote among the decisions that follow. The fields are stored by name in
    `model.json`.
    """

    origin: float = 1.8e9
    """The timestamp of day 0. Rows store days as float32, so it should be near the data."""
    usual_offset: int = 0
    """The training log's UTC offset in minutes, used for a request that has no timestamp."""
    paused_at: float | None = None
    """The last timestamp before the gap. None if the model was not trained on a log."""
    resumed_at: float | None = None
    """The first timestamp after the gap. None until a vote confirms it."""
    candidate_start: float = 0.0
    """The first timestamp that voted for the candidate."""
    candidate_end: float = 0.0
    """The latest timestamp that voted for the candidate."""
    candidate_votes: int = 0
    """Net votes for the candidate, or 0 if there is no candidate."""
    is_origin_provisional: bool = False
    """The model started with no log, and its first decisions have not agreed on a time yet."""

    def to_days(self, timestamps: Floats) -> Floats:
        """Return the days from `origin` to each of `timestamps`, excluding the gap."""
        if self.paused_at is not None:
            since_pause = timestamps - self.paused_at
            if self.resumed_at is None:
                gap = np.where(since_pause > _MAX_PAUSE_SECONDS, since_pause, 0.0)
                if self.candidate_votes:
                    candidate_gap = since_pause.clip(0.0, self.candidate_start - self.paused_at)
                    gap = np.where(self._is_near_candidate(timestamps), candidate_gap, gap)
            else:
                gap = since_pause.clip(0.0, self.resumed_at - self.paused_at)
            timestamps = timestamps - gap
        return (timestamps - self.origin) / SECONDS_PER_DAY

    def advance(self, timestamps: Floats) -> int:
        """Count `timestamps`, which are about to be learned, as votes on when live traffic starts.

        Return how many of them were used, which is 0 once that time is confirmed.
        """
        used_count = 0
        while used_count < len(timestamps) and self._is_start_unconfirmed:
            self._vote_on_start(float(timestamps[used_count]))
            used_count += 1
        return used_count

    def assign_days(self, timestamps: Floats, last_day: float | None) -> Floats:
        """Advance the clock, and return the day on which to learn each of `timestamps`.

        `last_day` is the latest day learned so far, or None for a model that has learned nothing.
        A timestamp in an unconfirmed forward jump gets the current day, so that it decays nothing.
        """
        if not len(timestamps):
            return timestamps
        if last_day is None and self.paused_at is None:
            self.is_origin_provisional = True
        used_count = self.advance(timestamps)
        days, current_day = self.to_days(timestamps), -np.inf if last_day is None else last_day
        if used_count:
            latest_timestamp = max(self.candidate_end, self.paused_at or -np.inf)
            current_day = max(current_day, float(self.to_days(np.array(latest_timestamp))))
        if self.candidate_votes == 0 and days.max() <= current_day + _MAX_STEP_DAYS:
            return days
        for timestamp, day in zip(timestamps[used_count:], days[used_count:].tolist(), strict=True):
            if day > current_day + _MAX_STEP_DAYS:
                if self._add_vote(float(timestamp)):
                    current_day = float(self.to_days(np.array(self.candidate_end)))
            elif day >= current_day - _MAX_STEP_DAYS:
                self._subtract_vote()
                current_day = max(current_day, day)
        return np.minimum(days, current_day)

    def resolve_utc_offset(
        self, timestamp: float, request_offset_minutes: int | None, timezone: str | None
    ) -> int:
        """Return a request's UTC offset in minutes.

        The offset of `timezone` at `timestamp` takes precedence, then `request_offset_minutes`,
        which is None for a request with no timestamp, and then the training log's offset.
        """
        if timezone is None:
            return self.usual_offset if request_offset_minutes is None else request_offset_minutes
        return get_utc_offset_minutes(datetime.fromtimestamp(timestamp, ZoneInfo(timezone)))

    @property
    def _is_start_unconfirmed(self) -> bool:
        is_paused = self.paused_at is not None and self.resumed_at is None
        return is_paused or self.is_origin_provisional

    def _vote_on_start(self, timestamp: float) -> None:
        if self.paused_at is None:
            previous_end, had_candidate = self.candidate_end, self.candidate_votes > 0
            self.is_origin_provisional = not self._add_vote(timestamp)
            # A row's day never decreases, so the origin moves with a backward jump.
            backward_seconds = previous_end - self.candidate_end
            if had_candidate and backward_seconds > _MAX_STEP_DAYS * SECONDS_PER_DAY:
                self.origin -= backward_seconds
        elif timestamp - self.paused_at > _MAX_PAUSE_SECONDS:
            if self._add_vote(timestamp):
                self.resumed_at = self.candidate_start
        else:
            self._subtract_vote()
            self.paused_at = max(self.paused_at, timestamp)
            if self.candidate_votes == 0 or self.candidate_start <= self.paused_at:
                self.candidate_votes, self.candidate_end = 0, 0.0

    def _add_vote(self, timestamp: float) -> bool:
        """Count a vote for `timestamp`, and return whether that confirmed the candidate."""
        if self.candidate_votes and self._is_near_candidate(timestamp):
            self.candidate_end = max(self.candidate_end, timestamp)
            self.candidate_votes = (self.candidate_votes + 1) % REQUIRED_VOTES
            return self.candidate_votes == 0
        self._subtract_vote()
        if self.candidate_votes == 0:
            self.candidate_start = self.candidate_end = timestamp
            self.candidate_votes = 1
        return False

    def _subtract_vote(self) -> None:
        self.candidate_votes = max(self.candidate_votes - 1, 0)

    def _is_near_candidate(self, timestamps: Floats | float) -> Floats | bool:
        max_step_seconds = (
            _MAX_STEP_DAYS * SECONDS_PER_DAY if self.candidate_votes > 1 else _MAX_PAUSE_SECONDS
        )
        earliest = self.candidate_start - _MAX_PAUSE_SECONDS
        latest = self.candidate_end + max_step_seconds
        return (earliest <= timestamps) & (timestamps <= latest)


def get_utc_offset_minutes(local_time: datetime) -> int:
    """Return the UTC offset of `local_time` in minutes, or 0 if it has no time zone."""
    utc_offset = local_time.utcoffset()
    return int(utc_offset.total_seconds() // 60) if utc_offset else 0
