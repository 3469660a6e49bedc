"""The ranker contract and the built-in rankers: mathematics only, with no I/O and no cluster.

A plug-in imports the names below. `TorchRanker` is in `localecb.rankers.torch_ranker`, because
importing PyTorch takes seconds.
"""

from localecb.core.tables import Arrays, ArraySpec, Scope
from localecb.rankers.base import Ranker, RankerSettings, Trainer
from localecb.rankers.batches import Batch, LogSummary, OutcomeBatch, TrainingBatch
from localecb.rankers.compiled_ranker import CompiledRanker
from localecb.scenario.section import Changeable

__all__ = [
    "ArraySpec",
    "Arrays",
    "Batch",
    "Changeable",
    "CompiledRanker",
    "LogSummary",
    "OutcomeBatch",
    "Ranker",
    "RankerSettings",
    "Scope",
    "Trainer",
    "TrainingBatch",
]
