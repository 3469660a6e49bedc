"""MLflow: runs, model versions, aliases and the traffic table. Never on the request path."""

import getpass
import importlib.metadata
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

# MLflow reads these as it is imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from localecb.errors import InputError
from localecb.filesystem.directories import create_home_directory, replace_directory_atomically
from localecb.model.serialization import MANIFEST, read_manifest
from localecb.model.stored_layout import check_ranker_classes
from localecb.online.buckets import ALL_TO_CHAMPION, CHAMPION, Buckets
from localecb.online.learner import PENDING_DECISIONS_FILE
from localecb.scenario import Scenario
from localecb.storage.home import relocate_artifacts
from localecb.storage.version_store import StoredVersion

logging.getLogger("mlflow").setLevel(logging.ERROR)
logging.getLogger("alembic").setLevel(logging.ERROR)

_MODEL_DIRECTORY = "model"
_MODEL_ARTIFACT_PATH = f"data/{_MODEL_DIRECTORY}"
"""The saved model's path within a version's artifacts."""
_LOCAL_URI_PREFIXES = ("file:", "/")
_NOT_FOUND_ERROR_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
_ALIAS_TAG_PREFIX = "made "
"""Starts the name of each version tag that records the assignment of an alias."""


def get_tracking_uri(home: Path) -> str:
    """Return `MLFLOW_TRACKING_URI` if it is set, and otherwise the SQLite database in `home`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or _get_default_uri(home)


def _get_default_uri(home: Path) -> str:
    return f"sqlite:///{home.absolute() / 'mlflow.db'}"


class Registry:
    """One scenario's MLflow experiment and registered model, both called `name`.

    A `version` parameter is a version number as a string. A `target` may also be an alias.
    """

    def __init__(self, home: Path, name: str, uri: str | None = None) -> None:
        """Create `home` if it is missing, and set the process's MLflow URIs to `uri`."""
        create_home_directory(home)
        self.home, self.name, self.uri = home.absolute(), name, uri or get_tracking_uri(home)
        self.cache_directory = self.home / "versions" / name
        """Where the files of versions in a remote artifact store are cached."""
        if self.uri == _get_default_uri(home):
            relocate_artifacts(self.home)
        self._set_global_uris()
        self.client = mlflow.MlflowClient(self.uri, self.uri)

    @contextmanager
    def start_run(
        self, title: str, scenario: Scenario | None = None, run_id: str | None = None
    ) -> Iterator[str]:
        """Start a run, or resume `run_id`, and yield its id. It is nested in any active run.

        The settings of `scenario` are logged. Raises `InputError` if the experiment was deleted.
        """
        # A registry of another home in this process may have changed them.
        self._set_global_uris()
        if not self.client.get_experiment_by_name(self.name):
            is_embedded = self.uri.startswith("sqlite:")
            location = (self.home / "artifacts").as_uri() if is_embedded else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            with _suppress_already_exists():
                self.client.create_experiment(self.name, location, tags)
        experiment: Any = self.client.get_experiment_by_name(self.name)
        if experiment.lifecycle_stage != "active":
            command = f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
            raise InputError(f"the MLflow experiment {self.name!r} was deleted; run `{command}`")
        is_nested = mlflow.active_run() is not None
        with mlflow.start_run(run_id, experiment.experiment_id, title, nested=is_nested) as run:
            if scenario:
                log_settings(scenario)
            yield run.info.run_id

    def register_model(self, directory: Path, description: str, tags: Mapping[str, str]) -> str:
        """Log the model saved in `directory` to the active run, and return its version number.

        It becomes the champion if there is none.
        """
        with tempfile.TemporaryDirectory() as temp_directory:
            data_path = Path(temp_directory) / _MODEL_DIRECTORY
            data_path.symlink_to(directory.absolute())
            model_info = mlflow.pyfunc.log_model(
                name=self.name,
                loader_module="localecb.storage.pyfunc",
                data_path=str(data_path),
                pip_requirements=[f"localecb=={importlib.metadata.version('localecb')}"],
            )
        with _suppress_already_exists():
            self.client.create_registered_model(self.name)
        entry = self.client.create_model_version(
            self.name,
            model_info.model_uri,
            model_info.run_id,
            dict(tags),
            description=description,
            model_id=model_info.model_id,
        )
        version = str(entry.version)
        if CHAMPION not in self.get_aliases():
            self.set_alias(CHAMPION, version, "the first version")
        return version

    def get_aliases(self) -> dict[str, str]:
        """Return the version number of each alias."""
        return self.get_routing()[0]

    def get_routing(self) -> tuple[dict[str, str], Buckets]:
        """Return the aliases and the traffic table from one read, so that they are consistent."""
        try:
            model = self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code not in _NOT_FOUND_ERROR_CODES:
                raise
            return {}, ALL_TO_CHAMPION
        table_json = model.tags.get("buckets")
        aliases = {alias: str(version) for alias, version in model.aliases.items()}
        return aliases, Buckets.model_validate_json(table_json) if table_json else ALL_TO_CHAMPION

    def set_buckets(self, buckets: Buckets) -> None:
        """Store `buckets` as the traffic table."""
        self.client.set_registered_model_tag(self.name, "buckets", buckets.model_dump_json())

    def get_model_tags(self) -> dict[str, str]:
        """Return the registered model's tags, or none if it has no aliases."""
        return self.client.get_registered_model(self.name).tags if self.get_aliases() else {}

    def get_versions_in_use(self) -> set[str]:
        """Return the numbers of the versions that have an alias or a bucket."""
        aliases, buckets = self.get_routing()
        bucket_versions = (bucket.version for bucket in buckets.root if bucket.version.isdigit())
        return {*aliases.values(), *bucket_versions}

    def resolve_version(self, target: str) -> str:
        """Return the version number for `target`, such as `champion`, `3` or `v3`.

        Raises `InputError` if no model is registered, or `target` names no version.
        """
        aliases = self.get_aliases()
        if not aliases:
            hint = "run `localecb train LOG` first, with the same --home and --scenario"
            raise InputError(f"no model named {self.name!r} is registered; {hint}")
        version = aliases.get(target, target.removeprefix("v"))
        if version not in self.list_versions():
            choices = ", ".join([*aliases, *self.list_versions()])
            raise InputError(f"no version or alias {target!r}; there are: {choices}", "target")
        return version

    def list_versions(self) -> dict[str, Any]:
        """Return MLflow's `ModelVersion` for each version number, in ascending order."""
        entries = self.client.search_model_versions(f"name = '{self.name}'")
        return {
            str(entry.version): entry
            for entry in sorted(entries, key=lambda entry: int(entry.version))
        }

    def get_version_tags(self, version: str) -> dict[str, str]:
        """Return the tags of `version`."""
        return self.client.get_model_version(self.name, version).tags

    def set_version_tag(self, version: str, name: str, value: str) -> None:
        """Set the tag `name` of `version` to `value`."""
        self.client.set_model_version_tag(self.name, version, name, value)

    def set_alias(self, alias: str, version: str, reason: str) -> None:
        """Assign `alias` to `version`, and tag it with the time, the user, the run and `reason`."""
        self.client.set_registered_model_alias(self.name, alias, version)
        run = mlflow.active_run()
        record = {"by": getpass.getuser(), "evidence": reason, "run": run and run.info.run_id}
        utc_time = datetime.now(UTC).strftime("%Y-%m-%d %H.%M.%S")
        self.set_version_tag(version, f"{_ALIAS_TAG_PREFIX}{alias} {utc_time}", json.dumps(record))

    def delete_alias(self, alias: str) -> None:
        """Delete `alias`. Its version is kept."""
        self.client.delete_registered_model_alias(self.name, alias)

    def has_had_alias(self, version: str) -> bool:
        """Return whether `set_alias` was ever called for `version`."""
        return any(name.startswith(_ALIAS_TAG_PREFIX) for name in self.get_version_tags(version))

    def fetch_files(self, version: str, temp_directory: Path | None = None) -> Path:
        """Return a local directory with the saved model of `version`.

        A local artifact store's directory is returned as it is. Remote files are downloaded into
        `temp_directory`, or if that is None into `cache_directory`, unless they are already there.
        """
        model_uri = f"{self._get_artifact_location(version)}/{_MODEL_ARTIFACT_PATH}"
        if model_uri.startswith(_LOCAL_URI_PREFIXES):
            return Path(mlflow.artifacts.download_artifacts(model_uri))
        version_key = _get_version_key(self.client.get_model_version(self.name, version))
        download_directory = (temp_directory or self.cache_directory) / version_key
        if not download_directory.exists():
            with replace_directory_atomically(download_directory) as staging_directory:
                mlflow.artifacts.download_artifacts(model_uri, dst_path=str(staging_directory))
        return download_directory / _MODEL_DIRECTORY

    def fetch_version(self, version: str) -> StoredVersion:
        """Fetch the files of `version`, and return what loading it needs."""
        entry = self.client.get_model_version(self.name, version)
        directory = self.fetch_files(version)
        return StoredVersion(
            version, _get_version_key(entry), str(directory), entry.creation_timestamp / 1e3
        )

    def read_manifest(self, version: str) -> dict[str, Any]:
        """Return the migrated manifest of `version`, without downloading the model's arrays."""
        model_uri = f"{self._get_artifact_location(version)}/{_MODEL_ARTIFACT_PATH}"
        if model_uri.startswith(_LOCAL_URI_PREFIXES):
            return read_manifest(self.fetch_files(version))
        with tempfile.TemporaryDirectory() as directory:
            mlflow.artifacts.download_artifacts(f"{model_uri}/{MANIFEST}", dst_path=directory)
            manifest = read_manifest(Path(directory))
            # The migration of a snapshot of format 1 reads its header from this file.
            if PENDING_DECISIONS_FILE in manifest["files"] and "snapshot" not in manifest:
                pending_uri = f"{model_uri}/{PENDING_DECISIONS_FILE}"
                mlflow.artifacts.download_artifacts(pending_uri, dst_path=directory)
                return read_manifest(Path(directory))
            return manifest

    def read_scenario(self, target: str) -> Scenario:
        """Return the training scenario of `target`. Raises `RankerError` for a missing plug-in."""
        version = self.resolve_version(target)
        manifest = self.read_manifest(version)
        check_ranker_classes(Path(f"version {version}"), manifest)
        return Scenario.model_validate(manifest["scenario"])

    def is_in_home(self, version: str) -> bool:
        """Return whether the artifacts of `version` are stored under `home`."""
        return self._get_artifact_location(version).startswith(f"{self.home.as_uri()}/")

    @contextmanager
    def edit_files(self, version: str, temp_directory: Path) -> Iterator[Path]:
        """Yield a directory with the files of `version`, and upload the changes on exit.

        The caller may add files, delete files and replace the manifest, but not modify other files.
        """
        location = self._get_artifact_location(version)
        directory = self.fetch_files(version, temp_directory)
        old_names = {path.name for path in directory.iterdir()}
        yield directory
        if not location.startswith(_LOCAL_URI_PREFIXES):
            repository = get_artifact_repository(location)
            new_names = {path.name for path in directory.iterdir()}
            for name in [*(new_names - old_names), MANIFEST]:
                repository.log_artifact(str(directory / name), _MODEL_ARTIFACT_PATH)
            for name in old_names - new_names:
                repository.delete_artifacts(f"{_MODEL_ARTIFACT_PATH}/{name}")

    def delete_version(self, version: str) -> None:
        """Delete `version` and its artifacts, which MLflow would otherwise keep."""
        location = self._get_artifact_location(version)
        self.client.delete_model_version(self.name, version)
        get_artifact_repository(location).delete_artifacts()

    def _set_global_uris(self) -> None:
        """Direct MLflow's module-level functions, which use process-wide URIs, to `uri`."""
        # MLflow exports the URI, which `get_tracking_uri` would then take for the user's setting.
        user_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        mlflow.set_tracking_uri(self.uri)
        mlflow.set_registry_uri(self.uri)
        os.environ["MLFLOW_TRACKING_URI"] = user_uri

    def _get_artifact_location(self, version: str) -> str:
        source = self.client.get_model_version(self.name, version).source or ""
        if source.startswith("models:/m-") and source.count("/") == 1:
            return self.client.get_logged_model(source.removeprefix("models:/")).artifact_location
        # This call loads every version of the registered model, so it is slow.
        return self.client.get_model_version_download_uri(self.name, version)


def _get_version_key(entry: Any) -> str:
    """Return `StoredVersion.key` for an MLflow `ModelVersion`."""
    return f"{entry.version}-{entry.run_id or entry.creation_timestamp}"


@contextmanager
def _suppress_already_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def log_settings(scenario: Scenario) -> None:
    """Log `scenario`, without secrets, to the active run as parameters and as `scenario.yaml`."""
    scenario = scenario.redact_secrets()
    mlflow.log_params(scenario.to_flat_dict())
    mlflow.log_dict(scenario.model_dump(mode="json"), "scenario.yaml")


def sanitize_metric_name(name: str) -> str:
    """Return `name` with `@` written as `at`, and without other characters that MLflow rejects."""
    return re.sub(r"[^\w./ -]", "", name.replace("@", " at "))
