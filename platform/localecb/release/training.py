"""Fitting a model to a log and registering it. Each function needs an active MLflow run."""

import time
from collections.abc import Mapping

import mlflow

from localecb.filesystem.directories import create_temp_directory
from localecb.model.model import Model
from localecb.model.serialization import save_model
from localecb.online.reconciliation import reconcile_model
from localecb.pipeline.training import train_model
from localecb.recommender import Recommender
from localecb.release.home import Home
from localecb.release.loading import LoadedLog
from localecb.storage.registry import log_settings, sanitize_metric_name

_MAX_LOGGED_POSITIONS = 50


def fit_and_register(home: Home, data: LoadedLog, tags: Mapping[str, str] = {}) -> str:
    """Train on `data`, register the model with `tags`, and return its version number."""
    description = f"Trained on {len(data.log):,} rows of {data.name}."
    version_tags = {"data": data.name, "data digest": data.digest, **tags}
    model = fit_model(home, data)
    _log_model_summary(model)
    return register_model(home, model, description, version_tags)


def fit_model(home: Home, data: LoadedLog, previous_model: Model | None = None) -> Model:
    """Train a model on `data`, and log the dataset and the training time.

    A user with no profile in `data` keeps the profile that `previous_model` has.
    """
    data.log_to_mlflow()
    start_time = time.perf_counter()
    with home.hooks.track_training(len(data.log)) as advance:
        model = train_model(data.log, advance, previous_model)
    if data.facts:
        reconcile_model(model, data.log, data.facts)
    mlflow.log_metric("training seconds", time.perf_counter() - start_time)
    return model


def register_model(home: Home, model: Model, description: str, tags: Mapping[str, str]) -> str:
    """Register `model`, log its scenario, and return its version number."""
    mlflow.log_dict(model.scenario.redact_secrets().model_dump(mode="json"), "scenario.yaml")
    with create_temp_directory(home.directory) as temp_directory:
        save_model(model, temp_directory / "model")
        return home.registry.register_model(temp_directory / "model", description, tags)


def _log_model_summary(model: Model) -> None:
    log_settings(model.scenario)
    mlflow.log_metric("segments", len(model.segments) - 1)
    if model.scenario.ensemble.kind == "learned":
        weights = Recommender(model).weights.items()
        mlflow.log_metrics({sanitize_metric_name(f"weight/{name}"): w for name, w in weights})
    position_bias = model.scenario.reward.position_bias or []
    for position, examination_probability in enumerate(position_bias[:_MAX_LOGGED_POSITIONS]):
        mlflow.log_metric("attention by position", examination_probability, step=position)
