"""Starts a recipe's deployment over HTTP."""

import hashlib
import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import CheckFailed, Error, InputError, listed
from ..references import is_url, path_or_hub_id
from . import names
from .access import require_server
from .api import Api, NotFound

_POLL_SECONDS = 1
_OUTAGE_SECONDS = 300  # A server may restart while a run is followed.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A flow run on the Prefect server, as it was last seen.

    Attributes:
        id: Its id on the server.
        name: Its name in the UI.
        state: Such as Scheduled, Running, Completed, UpToDate, Superseded or Failed.
        message: The state's message, or "".
        url: Its page in the UI.
        release: Where the release is, once there is one.
    """

    id: str
    name: str
    state: str
    message: str
    url: str
    release: str | None


class RunFailed(Error):
    """A run that `trigger` waited for has failed, crashed or been cancelled.

    Attributes:
        run: The run, in its last state.
        exit_status: That of the error with which the run failed, or else that of a failed check.
    """

    def __init__(self, run: Run, exit_status: int) -> None:
        super().__init__(f"{run.message or 'No reason was given.'}\n{run.state}: {run.url}")
        self.run = run
        self.exit_status = exit_status


def trigger(
    name: str,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    wait: bool = False,
    api_url: str | None = None,
    patience: float = 30,
) -> Run:
    """Asks the Prefect server to release a checkpoint with the recipe `name`, and returns the run.

    Sending the same local files twice gives one run, unless it failed, crashed or was cancelled.

    Args:
        name: The recipe's name, as `weightship serve` or `weightship deploy` registered it.
        checkpoint: A path, Hub id or URL. Default: the one in the recipe.
        wait: Follow the run to its end, and raise unless it completes.
        api_url: The server's API. Default: PREFECT_API_URL, else that of a running
            `weightship serve`.
        patience: For how many seconds to keep trying a server that does not answer. It does not
            limit `wait`.

    Raises:
        weightship.Error: The run was not created or, with `wait`, did not complete.
    """
    reference = "" if checkpoint is None else _checkpoint_reference(os.fspath(checkpoint))
    with Api(api_url or require_server(), timeout=patience) as api:
        run = _create_run(api, _find_deployment(api, name), reference)
        if wait:
            api.timeout = max(patience, _OUTAGE_SECONDS)
            run = _wait_for_run(api, run)
            if run["state_type"] in names.UNSUCCESSFUL:
                status = run["labels"].get(names.EXIT_STATUS_LABEL, CheckFailed.exit_status)
                raise RunFailed(_as_run(api, run), int(status))
        return _as_run(api, run)


def _checkpoint_reference(text: str) -> str:
    """Turns a checkpoint's location into an absolute path, a Hub id or a URL, for a Prefect worker.

    A relative path that does not exist raises InputError, unless it is taken for a Hub id. A
    missing absolute path only logs a warning, since the worker may see other disks.
    """
    if not text.strip() or "\0" in text:
        raise InputError("The checkpoint is empty. Name a path, a Hub id or a URL.")
    reference = path_or_hub_id(text, Path.cwd())
    if reference.startswith("/") and not os.path.lexists(reference):
        if not text.startswith("/"):
            raise InputError(
                f"{reference} does not exist.\n"
                "For a checkpoint that only the server's side can see, give its absolute path."
            )
        _log.warning("%s does not exist on this machine; sending it all the same.", reference)
    return reference


def _find_deployment(api: Api, name: str) -> dict[str, Any]:
    """Returns the Prefect deployment that makes releases with the recipe `name`.

    If the server has none, it raises an InputError that lists the recipes that it does have.
    """
    try:
        return api.get(f"/deployments/name/{names.RELEASE_FLOW}/{name}")
    except NotFound:
        known = api.post("/deployments/filter", {"flows": {"name": {"any_": [names.RELEASE_FLOW]}}})
    raise InputError(
        f"The server at {api.url} has no recipe named {name!r}.\n"
        + (
            f"It has:{listed(deployment['name'] for deployment in known)}"
            if known
            else "Register some with `weightship serve` or `weightship deploy`."
        )
    )


def _create_run(api: Api, deployment: dict[str, Any], reference: str) -> dict[str, Any]:
    """Creates a flow run of `deployment` for the checkpoint at `reference`, and returns its record.

    If the same deployment, parameters and checkpoint files were sent before, that earlier run is
    returned, unless it failed, crashed or was cancelled. For files that this machine cannot see,
    only an unfinished run is reused.
    """
    files = _fingerprint(reference)
    # Files that cannot be seen from here may have changed, so no finished run counts for them.
    unusable_states = names.UNSUCCESSFUL if files else names.FINISHED
    key = _digest(deployment["id"], deployment["parameters"], reference, files)
    while True:
        run = api.post(
            f"/deployments/{deployment['id']}/create_flow_run",
            {
                "name": names.run_name(deployment["name"], reference),
                "parameters": {"checkpoint": reference},
                "labels": {names.SEEN_LABEL: True} if files else {},
                "idempotency_key": key,
            },
        )
        if run["state_type"] not in unusable_states:
            return run
        # Every sender derives the same next key, so resends that race still give one run.
        key = _digest(key, run["id"])


def _fingerprint(reference: str) -> list[tuple[str, int, int, int]]:
    """Returns the path, inode, size and mtime of each file in a checkpoint, to notice a rewrite.

    The list is empty unless `reference` is an existing absolute local path.
    """
    if is_url(reference) or not reference.startswith("/"):
        return []
    path, found = Path(reference), []
    inside = (Path(folder, name) for folder, _, files in os.walk(path) for name in files)
    for file in sorted(inside) or [path]:
        try:
            status = file.stat()
        except OSError:
            continue
        found.append((str(file), status.st_ino, status.st_size, status.st_mtime_ns))
    return found


def _digest(*parts: object) -> str:
    """Returns the SHA-256 of the parts as JSON, for use as an idempotency key."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _wait_for_run(api: Api, run: dict[str, Any]) -> dict[str, Any]:
    """Polls a run until it has finished, logs each new state, and returns its last record."""
    _log.info("Following %s", api.run_url(run["id"]))
    shown = None
    while run["state_type"] not in names.FINISHED:
        if run["state_name"] != shown:
            shown = run["state_name"]
            _log.info("%s is %s", run["name"], shown)
        time.sleep(_POLL_SECONDS)
        try:
            run = api.get(f"/flow_runs/{run['id']}")
        except NotFound:
            raise InputError(f"The run {run['name']} was deleted from the server.") from None
    return run


def _as_run(api: Api, run: dict[str, Any]) -> Run:
    """Converts the server's record of a flow run to a `Run`."""
    return Run(
        id=run["id"],
        name=run["name"],
        state=run["state_name"],
        message=run["state"]["message"] or "",
        url=api.run_url(run["id"]),
        release=run["labels"].get(names.RELEASE_LABEL),
    )
