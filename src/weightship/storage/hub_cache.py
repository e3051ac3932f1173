"""What can be known of a Hub repository without the Hub.

The Hub's cache holds only the files that someone asked for, so it cannot say which ones exist.
That takes a listing: one that `hf download` left beside the files, or one that weightship kept.
"""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from weightship.storage.cache_folder import cache_folder
from weightship.storage.drafts import draft_of


@dataclass(frozen=True)
class Listing:
    """Every file of one commit."""

    repository: str
    commit: str
    paths: tuple[str, ...]


def remember(listing: Listing, revision: str) -> None:
    """Keeps what the Hub has just said of `revision`, if the cache can be written to."""
    record = json.dumps({"commit": listing.commit, "paths": listing.paths})
    for name in {revision, listing.commit}:
        path = _record_path(listing.repository, name)
        with contextlib.suppress(OSError), draft_of(path) as draft:
            draft.write_text(record, encoding="ascii")


def last_listing(repository: str, revision: str) -> Listing | None:
    """The commit that `revision` was last seen to name, if its files were ever listed."""
    commit = _cached_commit(repository, revision)
    seen_by_the_client = _written_at(_hub_folder(repository) / "refs" / revision)
    if seen_by_the_client > _written_at(_record_path(repository, revision)):
        revision = commit
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_record_path(repository, revision).read_bytes())
        return Listing(repository, record["commit"], tuple(record["paths"]))
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
        return Listing(repository, commit, tuple(file.path for file in tree))
    return None


def cached_snapshot(repository: str, revision: str) -> Path | None:
    """The folder in which the Hub's cache has some of the revision's files."""
    snapshot = _hub_folder(repository) / "snapshots" / _cached_commit(repository, revision)
    return snapshot if snapshot.is_dir() else None


def _cached_commit(repository: str, revision: str) -> str:
    with contextlib.suppress(errors.RevisionResolutionError):
        return huggingface_hub.resolve_revision(
            repository, revision=revision, local_files_only=True
        ).resolved
    return revision


def _hub_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type="model")


def _record_path(repository: str, revision: str) -> Path:
    return cache_folder() / "hub" / f"{quote(f'{repository}@{revision}', safe='')}.json"


def _written_at(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
