"""The interface that each registry implements, and the translation of their clients' errors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from weightship.errors import Error, InputError, TransientError, first_line, require_extra
from weightship.recipe.publishing import check_registry_name
from weightship.redaction import redact_logs_of, redacted
from weightship.references import HUB_SCHEME
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest

# HTTP statuses that no retry mends. A 404, 409 or 412 comes of a concurrent push, and is retried.
_REFUSALS = (400, 402, 413, 422)

redact_logs_of("urllib3.connectionpool")


class Registry(Protocol):
    """A service to which releases are copied, and which serves one of them by default.

    Each method may be cut off anywhere, and called again.
    """

    def is_public(self) -> bool:
        """Tells whether anyone may read what is added."""

    def find(self, release_id: str) -> str | None:
        """Returns the name by which to load a release, or None unless all of it is there."""

    def add(self, folder: Path, manifest: Manifest, evaluation: Evaluation | None) -> None:
        """Copies a verified release in. No reader can find it before its digests were compared."""

    def served(self) -> Manifest | None:
        """Returns the release that the default branch or the alias points at."""

    def serve(self, release_id: str) -> str:
        """Points the default branch or the alias at a release that was added.

        Returns the name by which readers load whichever release is served.
        """


def open_registry(destination: str) -> Registry:
    """Returns the registry for an hf:// or models:/ destination, without making a request.

    Raises InputError for an invalid name, or a missing extra, token or server address.
    """
    try:
        check_registry_name(destination)
    except ValueError as error:  # Not quoted: it may hold a token.
        raise InputError(f"The destination {error}.") from None
    if destination.startswith(HUB_SCHEME):
        from weightship.release.registries.hub import open_hub_repository

        return open_hub_repository(destination.removeprefix(HUB_SCHEME))
    require_extra("mlflow", "mlflow", f"A push to {destination}")
    from weightship.release.registries.mlflow_registry import open_registered_model

    return open_registered_model(destination.removeprefix("models:/"))


@contextlib.contextmanager
def registry_errors() -> Iterator[None]:
    """Turns any error of a registry's client into one of weightship's, with no signed URL in it.

    Use it inside a `workspace` too, which would take an HTTP error for an error of its disk.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Each client, and its HTTP library, has errors of its own.
        is_wrapper = isinstance(error, RuntimeError) and error.__cause__
        raise _as_own_error(error.__cause__ or error if is_wrapper else error) from None


def _as_own_error(error: BaseException) -> Error:
    """Returns an InputError for a client's error that a retry cannot mend, or a TransientError."""
    if isinstance(error, ModuleNotFoundError):  # Such as boto3, for MLflow's artifacts in S3.
        package = (error.name or "").partition(".")[0]
        return InputError(
            f"Its client needs the package {package}, which is not installed.\n"
            "Install it beside weightship."
        )
    if type(error) is ValueError:  # The reasons are on its further lines.
        return InputError(redacted(str(error).strip()))
    status = getattr(getattr(error, "response", None), "status_code", None)
    if hasattr(error, "get_http_status_code"):
        status = error.get_http_status_code()
    message = redacted(getattr(error, "server_message", None) or first_line(error))
    message = f"{message} ({status})" if status else message
    if status in (401, 403):
        return InputError(f"{message}\nCheck that the token or login may write there.")
    return InputError(message) if status in _REFUSALS else TransientError(message)
