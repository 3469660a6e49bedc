"""The MLflow pyfunc loader. Every registered version stores this module's import path."""

from typing import Any

import pandas as pd

from localecb.recommender import Recommender


class RankingModel:
    """The model that `mlflow.pyfunc.load_model` wraps for a registered version."""

    def __init__(self, directory: str) -> None:
        self.recommender = Recommender.load(directory)

    def predict(
        self, model_input: Any, params: dict[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Return a ranking for each request in `model_input`. `params` is ignored.

        `model_input` is a dict as for `POST /v1/rank`, a list of them, or a data frame with a row
        per request, whose null cells are omitted.
        """
        if isinstance(model_input, pd.DataFrame):
            rows = model_input.astype(object).where(model_input.notna(), None).to_dict("records")
            model_input = [
                {name: value for name, value in row.items() if value is not None} for row in rows
            ]
        requests = [model_input] if isinstance(model_input, dict) else model_input
        return [{"items": slate.items} for slate in self.recommender.rank_batch(requests)]


def _load_pyfunc(path: str) -> RankingModel:
    """Load the model saved in `path`. MLflow calls this function by name."""
    return RankingModel(path)
