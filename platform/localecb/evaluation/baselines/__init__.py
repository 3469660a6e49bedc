"""Baseline policies. They run only in replays, and no serving code imports them."""

from collections.abc import Callable

from localecb.evaluation.baselines.base import Scorer, ScorerSizes, build_baseline
from localecb.evaluation.baselines.counting import Favourites, Popular, Random, Specials
from localecb.evaluation.baselines.factor_ucb import FactorUcb
from localecb.evaluation.baselines.hybrid_linucb import HybridLinUcb
from localecb.evaluation.baselines.linucb import LinUcb
from localecb.evaluation.baselines.nonstationary import Adts, DLinUcb

BASELINES: dict[str, Callable[[ScorerSizes], Scorer]] = {
    "random": Random.from_sizes,
    "popular": Popular.from_sizes,
    "favourites": Favourites.from_sizes,
    "specials": Specials.from_sizes,
    "linucb": LinUcb.from_sizes,
    "hybrid-linucb": HybridLinUcb.from_sizes,
    "dlinucb": DLinUcb.from_sizes,
    "adts": Adts.from_sizes,
    "factor-ucb": FactorUcb.from_sizes,
    "restart-ucb": LinUcb.with_restarts,
}
"""For each policy name, the function that creates its untrained scorer."""

__all__ = ["BASELINES", "build_baseline"]
