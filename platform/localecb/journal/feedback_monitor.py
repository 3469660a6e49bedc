"""Detects a feedback outage, during which missing feedback does not imply a skipped slate.

The feedback rate is the fraction of decisions that get any feedback.
"""

import math

import msgspec

from localecb.features.clock import SECONDS_PER_DAY

_OUTAGE_RATE_RATIO = 0.1
"""The test's alternative hypothesis: the feedback rate is this fraction of the baseline rate."""
_OUTAGE_THRESHOLD = 20.0
"""The log-likelihood ratio that starts an outage. With no feedback at all, it is reached after
about 22 decisions that would have had feedback."""
_MIN_FEEDBACK_COUNT = 30
"""The number of decisions with feedback that an estimate of the baseline rate needs."""
BASELINE_FEEDBACK_COUNT = 500
"""The baseline rate is measured over about this many decisions with feedback."""
_MAX_BASELINE_RATE = 0.8
"""Keeps a short run without feedback plausible, even if every earlier decision had feedback."""


class FeedbackMonitor(msgspec.Struct):
    """Page's CUSUM test on whether each decision got any feedback.

    Decisions must be recorded in journal order. Closing order would bias the test, since `final`
    feedback closes a decision one reward window before the rest. Snapshots store it by name.
    """

    feedback_count: float = msgspec.field(default=0.0, name="answer_count")
    """The exponentially decayed count of decisions with feedback."""
    decision_count: float = 0.0
    """The decayed count of all decisions, which is the denominator of the baseline rate."""
    statistic: float = 0.0
    """The CUSUM statistic, from 0 to `_OUTAGE_THRESHOLD`."""
    outage_start: float | None = None
    """The journal time at which the current outage was detected."""
    outage_feedback_count: int = msgspec.field(default=0, name="outage_answer_count")
    outage_decision_count: int = 0

    @property
    def is_outage(self) -> bool:
        """Whether an outage is in progress."""
        return self.outage_start is not None

    def record_feedback(self, decision_count: int) -> None:
        """Record `decision_count` consecutive decisions with feedback, which may end an outage."""
        self.statistic = max(self.statistic + decision_count * math.log(_OUTAGE_RATE_RATIO), 0.0)
        if self.is_outage:
            self.outage_feedback_count += decision_count
            self.outage_decision_count += decision_count
            if self.statistic == 0:
                self.outage_start = None
            return
        decay = (1 - 1 / BASELINE_FEEDBACK_COUNT) ** decision_count
        increment = BASELINE_FEEDBACK_COUNT * (1 - decay)
        self.feedback_count = decay * self.feedback_count + increment
        self.decision_count = decay * self.decision_count + increment

    def record_missing_feedback(self, now: float) -> None:
        """Record a decision that closed without feedback at journal time `now`."""
        if self.feedback_count >= _MIN_FEEDBACK_COUNT:
            baseline_rate = min(self.feedback_count / self.decision_count, _MAX_BASELINE_RATE)
            log_ratio = math.log((1 - _OUTAGE_RATE_RATIO * baseline_rate) / (1 - baseline_rate))
            self.statistic = min(self.statistic + log_ratio, _OUTAGE_THRESHOLD)
        if self.outage_start is None:
            self.decision_count += 1
            if self.statistic == _OUTAGE_THRESHOLD:
                self.outage_start = now
                self.outage_feedback_count = self.outage_decision_count = 0
            return
        self.outage_decision_count += 1
        # A rate that stays low for a day becomes the baseline: a caller may now send only clicks.
        if (
            now > self.outage_start + SECONDS_PER_DAY
            and self.outage_feedback_count >= _MIN_FEEDBACK_COUNT
        ):
            self.feedback_count = self.outage_feedback_count
            self.decision_count = self.outage_decision_count
            self.statistic, self.outage_start = 0.0, None
