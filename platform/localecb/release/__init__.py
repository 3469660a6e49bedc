"""Evaluation, promotion, export and retraining as functions that an orchestrator can call.

Open a home with `open_home`, and pass it to one of these functions:

- `evaluate_version` estimates a version's reward off-policy.
- `check_promotion` applies the promotion gate and changes nothing.
- `promote_version` applies the gate and moves the `champion` alias.
- `export_journal` writes the journal as a log.
- `retrain_champion` trains on the journal and promotes the result if the gate allows.

None of them prints or starts Ray. They report progress through `Hooks`, and raise `InputError` or
`PromotionRejectedError`. The `to_dict()` of a result is the JSON of the matching command.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from localecb.errors import PromotionRejectedError
    from localecb.release.evaluation import Evaluation, EvaluationResult, evaluate_version
    from localecb.release.export import ExportResult, export_journal
    from localecb.release.gate import PromotionDecision, check_promotion
    from localecb.release.home import Home, open_home
    from localecb.release.hooks import Hooks
    from localecb.release.promotion import PromotionResult, promote_version
    from localecb.release.retraining import RetrainingResult, retrain_champion

__all__ = [
    "Evaluation",
    "EvaluationResult",
    "ExportResult",
    "Home",
    "Hooks",
    "PromotionDecision",
    "PromotionRejectedError",
    "PromotionResult",
    "RetrainingResult",
    "check_promotion",
    "evaluate_version",
    "export_journal",
    "open_home",
    "promote_version",
    "retrain_champion",
]

_MODULES = {
    "Evaluation": "release.evaluation",
    "EvaluationResult": "release.evaluation",
    "ExportResult": "release.export",
    "Home": "release.home",
    "Hooks": "release.hooks",
    "PromotionDecision": "release.gate",
    "PromotionRejectedError": "errors",
    "PromotionResult": "release.promotion",
    "RetrainingResult": "release.retraining",
    "check_promotion": "release.gate",
    "evaluate_version": "release.evaluation",
    "export_journal": "release.export",
    "open_home": "release.home",
    "promote_version": "release.promotion",
    "retrain_champion": "release.retraining",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that importing `release.home` loads neither MLflow nor Numba.
    if name not in _MODULES:
        raise AttributeError(f"module 'localecb.release' has no attribute {name!r}")
    return getattr(import_module(f"localecb.{_MODULES[name]}"), name)
