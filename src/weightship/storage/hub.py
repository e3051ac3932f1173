"""A Hub repository as a folder. Files are downloaded when opened, all from one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from weightship.errors import Error, InputError, PassingFault, first_line
from weightship.storage.files import File, LocalFile
from weightship.storage.folders import Folder

_REFUSALS = (400, 401, 403, 404)


class HubFolder(Folder):
    commit: str

    def __init__(self, repository: str, commit: str, paths: list[str], prefix: str = "") -> None:
        self.label = f"{repository}/{prefix}".rstrip("/")
        self.commit = commit
        self._repository = repository
        self._prefix = prefix
        self._paths = paths
        inside = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        self.files = tuple(sorted(path for path in inside if "/" not in path))
        self.folders = tuple(sorted({path.split("/")[0] for path in inside if "/" in path}))

    def open(self, name: str) -> File:
        with _explained(f"{self.label}/{name}"):
            path = huggingface_hub.hf_hub_download(
                self._repository, self._prefix + name, revision=self.commit
            )
        return LocalFile(Path(path))

    def subfolder(self, name: str) -> Folder:
        return HubFolder(self._repository, self.commit, self._paths, f"{self._prefix}{name}/")


def open_repository(reference: str) -> HubFolder:
    """Lists `id` or `id@revision`; where the Hub does not answer, its copy in the cache."""
    repository, _, revision = reference.partition("@")
    try:
        with _explained(reference):
            info = huggingface_hub.model_info(repository, revision=revision or None, timeout=30)
    except PassingFault:
        config = huggingface_hub.try_to_load_from_cache(
            repository, "config.json", revision=revision or None
        )
        if not isinstance(config, str):
            raise
        snapshot = Path(config).parent
        paths = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]
        return HubFolder(repository, snapshot.name, paths)
    return HubFolder(repository, str(info.sha), [file.rfilename for file in info.siblings or []])


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    # The Hub client lets the errors of its HTTP library through, and that library varies.
    except Exception as error:
        raise _explain(what, error) from error


def _explain(what: str, error: Exception) -> Error:
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{what} is gated on the Hub.\n"
            "Accept its terms there, then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{what}: the Hub has no such revision.")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in _REFUSALS or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{what} is not on disk, and the Hub does not serve it.\n"
            "Check the spelling; for a private model, set HF_TOKEN."
        )
    return PassingFault(
        f"{what} is not on disk, and the Hub cannot be reached: {first_line(error)}\n"
        "Check the network, or name a local copy."
    )
