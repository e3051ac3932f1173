"""The registry for models:/ destinations: a registered model in MLflow.

A release's files go into an MLflow run, and are read back. Only then does a model version name
them. `mlflow_model` lays them out.
"""

import contextlib
import os
import posixpath
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from weightship.errors import CheckFailed, InputError
from weightship.progress import Progress
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.registries.mlflow_model import RELEASE_FOLDER, model_files
from weightship.release.registries.registry import registry_errors
from weightship.storage.cache_folder import cache_folder
from weightship.storage.files import LocalFile
from weightship.storage.release_files import MANIFEST
from weightship.storage.workspace import workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

ALIAS = "live"  # MLflow keeps `latest` for the highest version.

_ID = "weightship.id"
_ARTIFACT = "release"
_MAX_TAG_LENGTH = 5000
# MLflow takes these from the environment alone.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # Its own seven take four minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It would spoil --json.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


@dataclass(frozen=True)
class RegisteredModel:
    """The `Registry` of one registered model, in which each release is a version.

    The alias `live` names the version that is served.
    """

    name: str
    client: "MlflowClient"

    def is_public(self) -> bool:
        """Returns False: an MLflow server counts as private."""
        return False

    def find(self, release_id: str) -> str | None:
        """Returns models:/NAME/VERSION if a version holds the release, and None otherwise.

        It also deletes duplicates of that version, which racing pushes may have made.
        """
        version = self._find_version(release_id)
        return version and f"models:/{self.name}/{version}"

    def add(self, folder: Path, manifest: Manifest, evaluation: Evaluation | None) -> None:
        """Uploads a release into its MLflow run, logs its scores, and registers a version."""
        from mlflow.entities import Metric, RunTag

        tags, run = dict(_tags(manifest, evaluation)), self._find_or_create_run(manifest)
        run_id = run.info.run_id
        with (
            workspace(cache_folder() / "staging", f"mlflow {run_id}") as scratch,
            registry_errors(),
        ):
            files = model_files(folder, manifest, scratch)
            progress = Progress("Uploading", sum(path.stat().st_size for path in files.values()))
            for name, path in files.items():
                self._upload(run_id, f"{_ARTIFACT}/{name}", path, scratch / "copy")
                progress(path.stat().st_size)
        now, step = int(time.time() * 1000), manifest.origin.step or 0
        scores = evaluation.comparisons if evaluation else ()
        metrics = [Metric(_as_key(each.metric), each.value, now, step) for each in scores]
        self.client.log_batch(run_id, metrics, tags=[RunTag(*each) for each in tags.items()])
        self.client.set_terminated(run_id)
        with _ignoring("RESOURCE_ALREADY_EXISTS"):
            self.client.create_registered_model(self.name)
        source = f"{run.info.artifact_uri}/{_ARTIFACT}"
        self.client.create_model_version(self.name, source, run_id, tags)

    def served(self) -> Manifest | None:
        """Returns the manifest of the `live` version, or None if no release has that alias."""
        version = None
        with _ignoring("RESOURCE_DOES_NOT_EXIST"):
            version = self.client.get_registered_model(self.name).aliases.get(ALIAS)
        found = self.client.get_model_version(self.name, version) if version else None
        if found is None or _ID not in found.tags or not found.run_id:  # A person's own version.
            return None
        with tempfile.TemporaryDirectory() as scratch:
            name = f"{_ARTIFACT}/{RELEASE_FOLDER}/{MANIFEST}"
            copy = self.client.download_artifacts(found.run_id, name, scratch)
            return read_manifest(LocalFile(Path(copy)))

    def serve(self, release_id: str) -> str:
        """Gives the alias `live` to the release's version, and returns models:/NAME@live.

        The alias is left alone if no model version holds the release. Duplicates of the version are
        deleted.
        """
        version = self._find_version(release_id)
        if (
            version
            and str(self.client.get_registered_model(self.name).aliases.get(ALIAS)) != version
        ):
            self.client.set_registered_model_alias(self.name, ALIAS, version)
        return f"models:/{self.name}@{ALIAS}"

    def _find_version(self, release_id: str) -> str | None:
        """Returns the number of the first model version that holds the release, or None.

        It also deletes later versions of the same files, which a race or a request that was sent
        twice may have made.
        """
        wanted = f"name = '{self.name}' and tags.`{_ID}` = '{_checked_id(release_id)}'"
        found = sorted(self.client.search_model_versions(wanted), key=lambda v: int(v.version))
        for duplicate in found[1:]:
            if duplicate.source == found[0].source:
                # It is harmless, so the login may lack the right, or another push be quicker.
                with _ignoring("PERMISSION_DENIED", "RESOURCE_DOES_NOT_EXIST"):
                    self.client.delete_model_version(self.name, duplicate.version)
        return str(found[0].version) if found else None

    def _find_or_create_run(self, manifest: Manifest) -> "Run":
        """Returns the first MLflow run that was begun for this release, creating one if need be.

        So a push that is repeated resumes, and pushes that race share one run.
        """
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "weightship"
        while not (experiment := self.client.get_experiment_by_name(name)):
            with _ignoring("RESOURCE_ALREADY_EXISTS"):
                self.client.create_experiment(name)
        title = f"{self.name} {_checked_id(manifest.id)}"
        wanted, order = f"attributes.run_name = '{title}'", ["attributes.start_time ASC"]
        experiments = [experiment.experiment_id]
        while not (runs := self.client.search_runs(experiments, wanted, order_by=order)):
            self.client.create_run(experiment.experiment_id, run_name=title)
        return runs[0]

    def _upload(self, run_id: str, name: str, path: Path, scratch: Path) -> None:
        """Uploads one file as the artifact `name`, unless the run has those bytes already.

        The artifact is downloaded into the new folder `scratch` to be compared. Raises CheckFailed
        if it differs after the upload.
        """
        folder, file = posixpath.dirname(name), LocalFile(path)

        def is_there() -> bool:
            """Tells whether the MLflow run has this artifact, with the local file's SHA-256."""
            listing = self.client.list_artifacts(run_id, folder)
            sizes = {each.path: each.file_size or 0 for each in listing}  # None, if it is empty.
            if sizes.get(name) != file.size:
                return False
            scratch.mkdir()  # MLflow gives no digests, and no stream.
            try:
                copy = self.client.download_artifacts(run_id, name, str(scratch))
                return LocalFile(Path(copy)).sha256() == file.sha256()
            finally:
                shutil.rmtree(scratch)

        if not is_there():
            self.client.log_artifact(run_id, str(path), folder)
            if not is_there():
                raise CheckFailed(f"MLflow gives back other bytes for {name} than it was sent.")


def open_registered_model(name: str) -> RegisteredModel:
    """Returns the registry for a model's name. Raises InputError if no tracking server is set."""
    for variable, value in _DEFAULTS.items():
        os.environ.setdefault(variable, value)
    import mlflow

    if not mlflow.is_tracking_uri_set():  # It would make a registry in the working folder.
        raise InputError(f"A push to models:/{name} needs a server.\nSet MLFLOW_TRACKING_URI.")
    return RegisteredModel(name, mlflow.MlflowClient())


def _tags(manifest: Manifest, evaluation: Evaluation | None) -> Iterator[tuple[str, str]]:
    """Yields the MLflow tags of a release as (key, value) pairs.

    They give its id, name, checkpoint, step, inputs, checks and gate scores. Values are cut to
    5,000 characters.
    """
    facts = {
        "name": manifest.name,
        "checkpoint": manifest.origin.name,
        "step": manifest.origin.step,
    }
    facts |= {f"input.{each.role}": f"{each.location} {each.digest}" for each in manifest.inputs}
    facts |= {f"check.{each.name}": f"{each.status}: {each.detail}" for each in manifest.checks}
    facts |= {f"score.{c.metric}": str(c) for c in evaluation.comparisons} if evaluation else {}
    yield _ID, manifest.id
    for name, value in facts.items():
        if value is not None:
            yield _as_key(f"weightship.{name}"), str(value)[:_MAX_TAG_LENGTH]


def _as_key(name: str) -> str:
    """Makes an MLflow tag or metric key of `name`: up to 250 characters, with `_` for bad ones."""
    return re.sub(r"[^\w. -]+", "_", name)[:250]


def _checked_id(release_id: str) -> str:
    """Returns the id, or raises InputError unless it is alphanumeric, and so safe in a search."""
    if not release_id.isalnum():  # It goes into a search filter.
        raise InputError(f"{release_id!r} is no id that weightship wrote.")
    return release_id


@contextlib.contextmanager
def _ignoring(*error_codes: str) -> Iterator[None]:
    """Suppresses the MLflow errors that have one of these codes."""
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code not in error_codes:
            raise
