"""Settings of rewards, features, the ensemble and replay. Each ranker declares its own."""

from datetime import date, time
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from localecb.scenario.ranker_registry import get_builtin_ranker_names
from localecb.scenario.section import Changeable, FieldName, Section


class Reward(Section):
    """How feedback becomes a reward."""

    range: tuple[float, float] = (0.0, 1.0)
    """Lowest and highest reward. Anything outside is rejected."""
    default: Annotated[float, Changeable] = 0.0
    """The reward of a seen slot that got none."""
    threshold: float | None = None
    """In a log, values above this are the highest reward and the rest the lowest."""
    window_seconds: Annotated[float, Changeable] = Field(default=600.0, gt=0, le=30 * 86400)
    """How long a decision waits for feedback."""
    combine: Annotated[Literal["first", "sum"], Changeable] = "first"
    """Keep a slot's first reward, or add its rewards up (within `range`)."""
    half_life_days: PositiveFloat | None = 60.0
    """Age at which an outcome counts half. Null: never discount."""
    position_bias: list[Annotated[float, Field(ge=0.01, le=1)]] | None = Field(
        default=None, min_length=1
    )
    """Examination probability by slot; the last applies to later slots. Unset: estimated."""
    prior_strength: PositiveFloat = 200.0
    """Maximum number of impressions that a log of positives counts as, per key."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        low, high = self.range
        if not low < high:
            raise ValueError(f"range [{low:g}, {high:g}] must be in ascending order")
        if not low <= self.default <= high:
            raise ValueError(f"default {self.default:g} is outside the range [{low:g}, {high:g}]")
        return self


class Features(Section):
    """The features that all rankers share."""

    day_parts: list[time] = Field(
        default=[time(8), time(11, 30), time(14), time(17, 30), time(22)],
        min_length=1,
        max_length=24,
    )
    """Local times at which the parts of a day start. Seven days of them are the periods."""
    profile: list[FieldName] | None = None
    """Profile attributes that rankers may use. Unset: all."""
    undeclared_context: bool = False
    """Also learn context fields that `columns.context` omits. Set when that is inferred."""
    h3_resolution: int = Field(default=7, ge=0, le=15)
    """Size of the H3 cell that becomes `area` when the context has `latitude` and `longitude`."""
    familiar_visits: PositiveInt = 3
    """Positives in an area after which it is familiar to the user."""
    taste_half_life_days: PositiveFloat = 90.0
    """Age at which a positive counts half in the user embedding (the explicit preference)."""
    context_dimensions: int = Field(default=12, ge=2, le=128)
    """Length of the vector onto which context fields are projected."""

    @property
    def demographic_fields(self) -> list[str]:
        """The profile attributes that a log's rows may carry, and that a segment may include."""
        return ["age", "gender"] if self.profile is None else self.profile

    @field_validator("day_parts")
    @classmethod
    def _check_day_parts(cls, starts: list[time]) -> list[time]:
        if any(start.tzinfo for start in starts) or starts != sorted(set(starts)):
            raise ValueError('give ascending local times in quotes, such as ["08:00", "17:30"]')
        return starts


class Ensemble(Section):
    """Which rankers take part, and how their predictions are combined."""

    kind: Literal["learned", "fixed"] = "learned"
    """An online logistic model, or the paper's weighted sum of normalised scores."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = Field(
        default_factory=lambda: dict.fromkeys(get_builtin_ranker_names(), 0.25)
    )
    """Each ranker's weight, and the learned ensemble's initial one. 0 leaves the ranker out."""
    habits: bool = True
    """Let the learned ensemble see the user's own counts and recency."""
    habit_arms: int = Field(default=32, ge=4, le=1024)
    """Arms kept in each user's history."""
    optimism: Annotated[float, Changeable] = Field(default=0.3, ge=0)
    """Log-odds added to an arm that the user has not been shown; it shrinks with impressions."""
    shortlist: Annotated[int, Changeable] = Field(default=96, ge=8, le=2048)
    """Of more eligible arms than this, only a shortlist of this length is scored in full."""

    @field_validator("weights")
    @classmethod
    def _complete_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        """Add the built-in rankers that `weights` omits, and sort the plug-ins after them."""
        if not any(weights.values()):
            raise ValueError("at least one ranker needs a weight above 0")
        names = [*get_builtin_ranker_names(), *sorted(weights)]
        return {name: weights.get(name, 0.0) for name in names}


class Exploration(Section):
    """How a slate is drawn from the scores."""

    is_changeable: ClassVar[bool] = True
    sharpness: PositiveFloat = 10.0
    """γ of the inverse-gap rule. Lower explores more."""
    uniform: float = Field(default=0.005, gt=0, le=1)
    """Share of each slot divided evenly over all eligible items."""
    new_arms: float = Field(default=0.02, ge=0, le=0.5)
    """Share of each slot given to arms added since training, while they are on trial."""
    trial_impressions: int = Field(default=50, ge=0)
    """Impressions after which a new arm's trial ends."""


class Replay(Section):
    """The replay protocols."""

    history_days: float = Field(default=7.0, ge=0)
    """Length of each user's history, which is not scored."""
    candidates: int = Field(default=25, ge=2, le=1000)
    """Candidates per event."""
    negatives: Literal["uniform", "other-periods"] = "uniform"
    """Draw the other candidates from all items, or from those the user likes at other times."""
    resample_week: date | None = None
    """Replay only the week from this day, resampled within each period."""
    resample_weeks: int = Field(default=16, ge=1, le=520)
    """Weeks to generate from that week."""
    context: bool = False
    """Show policies the scored row's context. Leave off if it leaks the label."""
    training_days: PositiveInt = 28
    """Days fitted before each test day of the next-day protocols."""
    exclude_consumed: bool = False
    """In the catalogue protocol, every policy excludes the user's earlier positives."""
