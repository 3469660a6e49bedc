"""The traffic table: each bucket's share of users, its model version and whether it learns."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from localecb.core.tables import compute_stable_hash

CHAMPION, CHALLENGER, PREVIOUS = "champion", "challenger", "previous"
HOLDOUT = "holdout"
"""A value of `Bucket.version` that keeps the order of the caller's candidates."""
_MAX_BUCKETS = 32
"""The table is stored in an MLflow tag, which is limited to 5,000 characters."""


class Bucket(BaseModel):
    """A share of users that one version serves. Unless it `learns`, that version is frozen."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,31}$")
    share: float = Field(ge=0, le=1)
    version: str
    """An alias, a version number or `holdout`."""
    learns: bool = True


class Buckets(RootModel[list[Bucket]]):
    """A traffic table, whose buckets have distinct names and shares that sum to 1."""

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if len(self.root) > _MAX_BUCKETS:
            raise ValueError(f"a table has at most {_MAX_BUCKETS} buckets, not {len(self.root)}")
        total_share = sum(bucket.share for bucket in self.root)
        if abs(total_share - 1) > 1e-9:
            raise ValueError(f"the shares add up to {total_share:.0%}, not 100%")
        names = [bucket.name for bucket in self.root]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two buckets have the name {name!r}")
        return self


ALL_TO_CHAMPION = Buckets([Bucket(name="main", share=1, version=CHAMPION)])


def resolve_version(target: str, aliases: Mapping[str, str]) -> str:
    """Return the version number for `target`, which is an alias or a number.

    An alias that is not in `aliases`, such as `challenger` after a promotion, gives the champion.
    """
    return aliases.get(target, target if target.isdigit() else aliases[CHAMPION])


def get_bucket_index(key: str, salt: str, shares: Sequence[float]) -> int:
    """Return the index in `shares` of the bucket to which `key`, such as a user id, is hashed.

    With the same `salt`, increasing the last bucket's share keeps every key that is in it.
    """
    hash_fraction = compute_stable_hash(f"bucket of {key} in {salt}") % 2**32 / 2**32
    for index, share in enumerate(shares):
        hash_fraction -= share
        if hash_fraction < 0:
            return index
    return len(shares) - 1
