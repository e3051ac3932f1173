"""What a registry has to provide. Each method may be cut off anywhere, and called again."""

from pathlib import Path
from typing import Protocol

from weightship.errors import InputError, require_extra
from weightship.recipe.publishing import registry_name
from weightship.references import HUB_SCHEME
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest


class Registry(Protocol):
    def is_public(self) -> bool:
        """Whether anyone may read what is added."""

    def find(self, release_id: str) -> str | None:
        """The name by which to load that release, if all of it is there."""

    def add(self, folder: Path, manifest: Manifest, evaluation: Evaluation | None) -> None:
        """Copies a verified release. No reader can find it before its digests were compared."""

    def served(self) -> Manifest | None:
        """Returns the release that the default branch or the alias points at."""

    def serve(self, release_id: str) -> str:
        """Points the default branch or the alias at a release that is there, and names that."""


def open_registry(destination: str) -> Registry:
    """Refuses a missing extra, token or address. Makes no request."""
    try:
        registry_name(destination)
    except ValueError as error:  # Not quoted: it may hold a token.
        raise InputError(f"The destination {error}.") from None
    if destination.startswith(HUB_SCHEME):
        from weightship.release.registries.hub import open_hub_repository

        return open_hub_repository(destination.removeprefix(HUB_SCHEME))
    require_extra("mlflow", "mlflow", f"A push to {destination}")
    from weightship.release.registries.mlflow_registry import open_registered_model

    return open_registered_model(destination.removeprefix("models:/"))
