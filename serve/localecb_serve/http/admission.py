"""Load shedding: bounds on the calls, entries and body bytes that a replica has in progress."""

from typing import Self

from localecb.scenario.service import Limits
from localecb_serve.problems import Problem

SMALL_BODY_BYTES = 2**13
"""A body of up to this size is parsed immediately, and does not count toward `buffered_bytes`."""


class AdmissionController:
    """Counts the calls of one type that are in progress. `name` is that type in error messages.

    A call acquires its permit only once its body has arrived.
    """

    def __init__(self, name: str, limits: Limits) -> None:
        self._name, self._limits = name, limits
        self.call_count = self.entry_count = self.byte_count = 0

    def acquire_permit(self, body_bytes: int) -> AdmissionPermit:
        """Count a call of one entry, or raise a 429 `Problem`. Use the permit in a `with` block."""
        byte_count, limits = body_bytes if body_bytes > SMALL_BODY_BYTES else 0, self._limits
        # A few large batches can fill `limits.queued`, and must not block single requests.
        if self.call_count >= min(limits.calls, limits.queued) or (
            byte_count and 0 < self.byte_count > limits.buffered_bytes - byte_count
        ):
            raise self._build_problem()
        self.call_count += 1
        self.entry_count += 1
        self.byte_count += byte_count
        return AdmissionPermit(self, byte_count)

    def replace_entries(self, old_count: int, new_count: int) -> None:
        """Change one call's entry count from `old_count` to `new_count`.

        Raises a 429 `Problem` if other calls are in progress and the total would exceed
        `limits.queued`.
        """
        other_count = self.entry_count - old_count
        if other_count and other_count + new_count > self._limits.queued:
            raise self._build_problem()
        self.entry_count = other_count + new_count

    def _build_problem(self) -> Problem:
        return Problem(429, "overloaded", f"too many {self._name} are in progress; try again")


class AdmissionPermit:
    """One admitted call, which is counted until its `with` block ends."""

    __slots__ = ("_byte_count", "_controller", "_entry_count")

    def __init__(self, controller: AdmissionController, byte_count: int) -> None:
        self._controller, self._byte_count, self._entry_count = controller, byte_count, 1

    def set_entry_count(self, entry_count: int) -> None:
        """Count the call as `entry_count` entries; raise a 429 `Problem` past `limits.queued`."""
        self._controller.replace_entries(self._entry_count, entry_count)
        self._entry_count = entry_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        controller = self._controller
        controller.call_count -= 1
        controller.entry_count -= self._entry_count
        controller.byte_count -= self._byte_count
