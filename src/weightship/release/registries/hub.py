"""The registry for hf:// destinations: a repository on the Hugging Face Hub.

A release is committed on a branch of its own, compared there, and then tagged with its id. To serve
it, one commit copies the tag's files to main, and sends no weights.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, RepoFile
from huggingface_hub.utils import validate_repo_id

from weightship.checkpoints.files.known_names import CARD
from weightship.errors import CheckFailed, InputError, listed
from weightship.references import HUB_SCHEME
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.verify import can_change_the_model
from weightship.storage.files import LocalFile
from weightship.storage.hub import HubFile
from weightship.storage.release_files import MANIFEST

_MAIN = "main"
_REJECTED_CARD = (
    f"The Hub rejects the release's {CARD}, whose licence is by default copied from the base's.\n"
    f"Put a card that it accepts in the checkpoint, list {CARD} under files.include, and run the "
    "recipe again. For a licence that the Hub does not know, write `license: other`."
)


@dataclass(frozen=True)
class _Commit:
    """A commit of the repository: its files by path, and the manifest of its release, if any."""

    id: str
    files: Mapping[str, RepoFile]
    manifest: Manifest | None

    @property
    def release_id(self) -> str | None:
        """The id of the release that the commit holds, or None if it holds none."""
        return self.manifest.id if self.manifest else None

    @property
    def release_files(self) -> set[str]:
        """The names of the commit's files that belong to its release. People added the others."""
        return self.manifest.every_file & self.files.keys() if self.manifest else set()


@dataclass(frozen=True)
class HubRepository:
    """The `Registry` of one model repository, in which each release is a tag and main is served."""

    name: str
    api: huggingface_hub.HfApi

    def is_public(self) -> bool:
        """Tells whether the Hub repository exists and is public."""
        try:
            return not self.api.model_info(self.name).private
        except huggingface_hub.errors.RepositoryNotFoundError:
            return False

    def find(self, release_id: str) -> str | None:
        """Returns hf://NAME@ID if the repository has a tag for this release, and None otherwise.

        If so, it also deletes the branch `upload-ID`, which a killed push may have left. Raises
        InputError if the tag holds something other than that release.
        """
        try:
            tagged = self._tagged_commit(release_id)
        except huggingface_hub.errors.RepositoryNotFoundError:
            return None
        if tagged and self._read_commit(tagged).release_id != release_id:
            raise InputError(f"Its tag {release_id} holds no such release.\nRemove the tag.")
        if tagged:  # A push may have been killed between the tag and this.
            self._remove_branch(_branch_for(release_id))
        return tagged and f"{HUB_SCHEME}{self.name}@{release_id}"

    def add(self, folder: Path, manifest: Manifest, evaluation: Evaluation | None) -> None:
        """Uploads the release in `folder` to a temporary branch, checks it, and tags it by id.

        A missing repository is created as private. `evaluation` is not used. Raises CheckFailed if
        the Hub's digests show that a file is missing or differs.
        """
        self.api.create_repo(self.name, private=True, exist_ok=True)
        # A branch that an earlier attempt left may hold what is since gone from main.
        self._remove_branch(branch := _branch_for(manifest.id))
        before, names = self._read_commit(self._branches()[_MAIN]), sorted(manifest.every_file)
        removals = _deletions_for(before, names)
        self.api.create_branch(self.name, branch=branch, revision=before.id, exist_ok=True)
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        with self._explaining_rejected_card(branch), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*commit a data file")  # tensors.parquet
            made = self.api.create_commit(
                self.name,
                [*removals, *additions],
                commit_message=f"Release {manifest.id}",
                revision=branch,
                parent_commit=before.id,
            )
        found = self._read_commit(made.oid).files
        if wrong := [n for n in names if not _has_same_content(found.get(n), folder / n, manifest)]:
            raise CheckFailed(
                f"The Hub lacks these, or has other digests for them:{listed(wrong)}\n"
                "A .gitignore in the repository may keep them out."
            )
        self.api.create_tag(self.name, tag=manifest.id, revision=made.oid, exist_ok=True)
        self._remove_branch(branch)

    def served(self) -> Manifest | None:
        """Returns the manifest on main, or None if main has none or the repository is missing."""
        try:
            return self._read_commit(self._branches()[_MAIN]).manifest
        except huggingface_hub.errors.RepositoryNotFoundError:
            return None

    def serve(self, release_id: str) -> str:
        """Copies a tagged release to main in one commit, and returns the repository's hf:// name.

        It also deletes the files that only main's old release has, and does nothing if main holds
        this release already. The commit fails if main has moved meanwhile. Raises CheckFailed if
        main then differs from the tag.
        """
        before = self._read_commit(self._branches()[_MAIN])
        if before.release_id != release_id:
            wanted = self._read_commit(self._tagged_commit(release_id) or release_id)
            copies = [
                CommitOperationCopy(name, name, wanted.id) for name in sorted(wanted.release_files)
            ]
            made = self.api.create_commit(
                self.name,
                [*_deletions_for(before, wanted.release_files), *copies],
                commit_message=f"Serve release {release_id}",
                revision=_MAIN,
                parent_commit=before.id,
            )
            found = _digests(self._read_commit(made.oid), wanted.release_files)
            if wrong := dict(_digests(wanted, wanted.release_files).items() - found.items()):
                raise CheckFailed(f"These differ between main and the tag:{listed(sorted(wrong))}")
        return f"{HUB_SCHEME}{self.name}"

    @contextlib.contextmanager
    def _explaining_rejected_card(self, branch: str) -> Iterator[None]:
        """Deletes `branch` and adds advice to the error, if the Hub rejects the model card.

        It wraps the block that makes the commit. Other errors pass through unchanged.
        """
        try:
            yield
        except ValueError as error:
            if not str(error).startswith(f"Invalid metadata in {CARD}"):
                raise
            self._remove_branch(branch)
            raise ValueError(f"{error}\n{_REJECTED_CARD}") from None

    def _branches(self) -> dict[str, str]:
        """Returns the commit at the head of each branch, by the branch's name."""
        return {ref.name: ref.target_commit for ref in self.api.list_repo_refs(self.name).branches}

    def _tagged_commit(self, release_id: str) -> str | None:
        """Returns the commit that is tagged with a release's id, or None if there is no such tag.

        The commit is asked for by the tag's name, since a tag may have a hash of its own.
        """
        if any(tag.name == release_id for tag in self.api.list_repo_refs(self.name).tags):
            return self.api.model_info(self.name, revision=release_id).sha
        return None

    def _remove_branch(self, branch: str) -> None:
        """Deletes a branch if it exists. Another push may delete it first."""
        if branch in self._branches():
            with contextlib.suppress(huggingface_hub.errors.RevisionNotFoundError):
                self.api.delete_branch(self.name, branch=branch)

    def _read_commit(self, commit: str) -> _Commit:
        """Lists a commit's files, and reads its release.json if it has one."""
        tree = self.api.list_repo_tree(self.name, revision=commit, recursive=True)
        files = {each.path: each for each in tree if isinstance(each, RepoFile)}
        if MANIFEST not in files:
            return _Commit(commit, files, None)
        url = huggingface_hub.hf_hub_url(self.name, MANIFEST, revision=commit)
        record = HubFile(f"{self.name}/{MANIFEST}", url, files[MANIFEST].size, commit)
        return _Commit(commit, files, read_manifest(record))


def open_hub_repository(name: str) -> HubRepository:
    """Returns the registry for ORG/NAME. Raises InputError for an invalid name or no token."""
    try:
        validate_repo_id(name)
    except huggingface_hub.errors.HFValidationError as error:
        raise InputError(f"The Hub allows no such name as {HUB_SCHEME}{name}.\n{error}") from None
    if huggingface_hub.get_token() is None:
        raise InputError(
            f"A push to {HUB_SCHEME}{name} needs a token.\nSet HF_TOKEN, or run `hf auth login`."
        )
    return HubRepository(name, huggingface_hub.HfApi())


def _branch_for(release_id: str) -> str:
    """Returns the name of the temporary branch on which a release is uploaded."""
    return f"upload-{release_id}"


def _deletions_for(before: _Commit, names: Collection[str]) -> list[CommitOperationDelete]:
    """Returns the operations that delete the old release's files from the commit `before`.

    Files that the new release has too are left to be overwritten. Raises InputError if a file that
    belongs to no release would be overwritten, or could be loaded in place of the release's.

    Args:
        names: The files of the new release.
    """
    theirs = before.files.keys() - before.release_files
    if in_the_way := sorted(name for name in theirs if name in names or can_change_the_model(name)):
        raise InputError(
            f"The repository has files of no release, which are never replaced, and which a loader "
            f"could take for the release's:{listed(in_the_way)}\n"
            "Remove them there, or push to another repository."
        )
    return [CommitOperationDelete(name) for name in sorted(before.release_files.difference(names))]


def _digests(commit: _Commit, names: Collection[str]) -> dict[str, str]:
    """Returns the Hub's digest of each named file that the commit has: SHA-256, or git's hash."""
    files = (commit.files[name] for name in names if name in commit.files)
    return {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}


def _has_same_content(found: RepoFile | None, path: Path, manifest: Manifest) -> bool:
    """Tells whether the Hub's file `found` has the same content as the local file at `path`.

    It is false if `found` is None. An LFS file is compared by its SHA-256, taken from `manifest` if
    that lists it, and any other by git's hash.
    """
    if found is None:
        return False
    file = LocalFile(path)
    if found.lfs:
        record = manifest.files.get(found.path)
        return found.lfs.sha256 == (record.sha256 if record else file.sha256())
    digest = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    for chunk in file.chunks():
        digest.update(chunk)
    return found.blob_id == digest.hexdigest()
