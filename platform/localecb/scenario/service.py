"""Settings of the request stages and of the running service."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from localecb.scenario.ranker_registry import get_builtin_ranker_names, get_signal_source_names
from localecb.scenario.section import FieldName, Section

_DEFAULT_REPLICAS = 1, 1


class Rules(Section):
    """Business rules that apply to every request."""

    is_changeable: ClassVar[bool] = True
    retrieval: Literal["catalogue", "favourites"] = "catalogue"
    """With no `candidates`: the whole catalogue, or the user's favourites and area's specials."""
    exclude: list[str] = []
    """Items never shown."""
    category: FieldName = "category"
    """The item attribute that `max_per_category` counts."""
    max_per_category: PositiveInt | None = None
    """Maximum items of one category in a slate."""


class Limits(Section):
    """Limits on the size and rate of input."""

    is_changeable: ClassVar[bool] = True
    body_bytes: PositiveInt = 4 * 2**20
    """Maximum size of an HTTP body."""
    buffered_bytes: PositiveInt = 64 * 2**20
    """Maximum bytes of incomplete uploads, and of large bodies in progress, per replica."""
    transfer_seconds: PositiveFloat = 30.0
    """Timeout for a request's headers, for its body, and for a client to read more response."""
    k: int = Field(default=100, ge=1, le=1000)
    """Maximum length of a slate."""
    candidates: PositiveInt = 50_000
    """Maximum items in a request's `candidates` or `exclude`."""
    feature_values: PositiveInt = 100_000
    """Maximum values in a request's context and features, or attributes, counting list elements."""
    batch: PositiveInt = 1024
    """Maximum entries in a batch request."""
    segments: PositiveInt = 2048
    """Maximum distinct segments. Further ones are ranked by the arms' overall rates."""
    arms: PositiveInt = 200_000
    """Maximum distinct items learned while serving. Further ones stay cold."""
    queued: PositiveInt = 4096
    """Maximum rankings, and feedback entries, in progress per replica, for admitting a batch."""
    calls: PositiveInt = 1024
    """Maximum HTTP calls for rankings, and for feedback, in progress per replica."""
    pending: PositiveInt = 1_000_000
    """Maximum decisions awaiting feedback. Past it the oldest close early."""
    seconds_ahead: float = Field(default=300.0, ge=0)
    """How far in the future a request's `timestamp` may be."""


class Serving(Section):
    """The deployments of a running service."""

    is_changeable: ClassVar[bool] = True
    fused: bool = False
    """Run the rankers inside the composition replica, with no hop."""
    replicas: dict[str, tuple[PositiveInt, PositiveInt]] = Field(default={}, validate_default=True)
    """Each deployment's minimum and maximum replicas. Autoscaling targets half a core for each."""
    cpus: float = Field(default=0.0, ge=0)
    """CPUs that each replica, each shard and the learner reserve, which is what adds Ray nodes."""
    timeout_seconds: PositiveFloat = 2.0
    """Timeout for a ranker, a shard or the journal, after which a request proceeds without it."""
    cached_users: PositiveInt = 50_000
    """Users whose rows each composition replica keeps."""
    snapshot_seconds: PositiveFloat = 300.0
    """Time between snapshots of the learned state."""
    retention_days: PositiveFloat = 30.0
    """Age past which decisions and feedback that no version needs leave the journal."""

    @field_validator("replicas")
    @classmethod
    def _complete_replicas(cls, ranges: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
        for name, (minimum, maximum) in ranges.items():
            if minimum > maximum:
                raise ValueError(f"{name} has a minimum of {minimum} above its maximum {maximum}")
        names = ["composition", *get_builtin_ranker_names()]
        names = [name for name in names if name not in get_signal_source_names()]
        return dict.fromkeys(names, _DEFAULT_REPLICAS) | ranges

    def get_replica_range(self, deployment: str) -> tuple[int, int]:
        """Return the minimum and maximum replicas of a ranker's deployment, or `composition`."""
        return self.replicas.get(deployment, _DEFAULT_REPLICAS)


class Release(Section):
    """The thresholds of the promotion gate."""

    is_changeable: ClassVar[bool] = True
    margin: float = Field(default=0.03, ge=0, lt=1)
    """How much worse, as a share of the champion's reward, a challenger may turn out to be."""
    diversity_floor: float = Field(default=0.5, ge=0)
    """The minimum Diversity of a challenger's slates, as a share of the champion's."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    """The confidence level of every interval."""
