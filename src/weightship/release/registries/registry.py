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
        """Tells whether the releases in this registry can be read by anyone."""

    def find(self, release_id: str) -> str | None:
        """Returns the name by which to load a release, such as hf://ORG/NAME@ID.

        Returns None if the registry lacks the release, or has only part of it.
        """

    def add(self, folder: Path, manifest: Manifest, evaluation: Evaluation | None) -> None:
        """Uploads the verified release in `folder`, without making it the default.

        The registry counts as having it only once the uploaded files' digests have been checked.
        """

    def served(self) -> Manifest | None:
        """Returns the manifest of the registry's default release, or None if it has none.

        That is the release on the Hub's main branch, or the one with MLflow's alias `live`.
        """

    def serve(self, release_id: str) -> str:
        """Makes a release that was added the default: the Hub's main, or MLflow's alias `live`.

        Returns the name by which readers load the default release, such as hf://ORG/NAME.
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
    """Re-raises a Hub or MLflow client's error from the block as InputError or TransientError.

    Signed URLs are removed from the message. Use it inside `with workspace(...)` too, since that
    scratch folder's context would report an HTTP error as a failure of its disk.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Each client, and its HTTP library, has errors of its own.
        is_wrapper = isinstance(error, RuntimeError) and error.__cause__
        raise _as_own_error(error.__cause__ or error if is_wrapper else error) from None


def _as_own_error(error: BaseException) -> Error:
    """Converts a Hub or MLflow client's exception to one of weightship's errors.

    It is an InputError if no retry can help, as with a missing package or HTTP 401, and otherwise a
    TransientError.
    """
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
