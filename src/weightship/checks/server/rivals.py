"""Finds the models that a server may be running in place of a release: its rivals."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    is_chat_template,
)
from weightship.references import parent_of
from weightship.release.destinations.disk_links import history_of
from weightship.release.destinations.lookup import releases_around
from weightship.release.evidence import SAVED, Evidence, Recorded
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import ids_in
from weightship.storage.locate import locate
from weightship.storage.paths import is_path_or_url, local_path, resolve_links

_CONFIGS = (CONFIG, ADAPTER_CONFIG)


@dataclass(frozen=True)
class Neighbours:
    """The other releases of the same name that lie beside a release.

    Attributes:
        others: Their manifests, by id.
        before: The id of the one that a server most likely ran before, even if it was deleted.
        has_history: Whether the moves of the release's `latest` link told that.
    """

    others: Mapping[str, Manifest] = field(default_factory=dict)
    before: str | None = None
    has_history: bool = False

    def label(self, release_id: str) -> str:
        """Returns how a finding names another release."""
        return f"the release {'before, ' * (release_id == self.before)}{release_id}"


@dataclass(frozen=True)
class Rival:
    """A model that a server may be running by mistake.

    Attributes:
        label: How the findings name it.
        models: The recorded answers of its saved model and its exports, if there are any.
        must_be_ruled_out: If False, it gets a finding only if the server is found to run it.
    """

    label: str
    models: Mapping[str, Recorded]
    must_be_ruled_out: bool = True


def neighbours_of(release: str, manifest: Manifest) -> Neighbours:
    """Returns the releases beside the one at `release`. A Hub repository has none.

    The one before is the last other release that `latest` pointed to, if that link is on a local
    disk. Otherwise it is the newest of those that are older.
    """
    folder = locate(release).label
    if not is_path_or_url(folder):
        return Neighbours()
    folder = resolve_links(folder)
    beside = releases_around(f"{parent_of(folder)}/{{id}}").values()
    others = {m.id: m for m in beside if m.name == manifest.name and m.id != manifest.id}
    if manifest.latest and (path := local_path(folder)):
        link = Path(os.path.normpath(path / manifest.latest))
        if link.is_symlink():
            served = (each for each in reversed(ids_in(history_of(link))) if each != manifest.id)
            return Neighbours(others, next(served, None), has_history=True)
    earlier = [other for other in others.values() if other.created_at < manifest.created_at]
    newest = max(earlier, key=lambda other: other.created_at, default=None)
    return Neighbours(others, newest.id if newest else None)


def other_releases(manifest: Manifest, evidence: Evidence, near: Neighbours) -> Iterator[Rival]:
    """Yields the release before, which has to be ruled out, and then every other that is known.

    Without the history of `latest`, the one before is the one whose answers the release has kept.
    A release with the same weights is no rival.
    """
    kept = evidence.before
    if kept and not near.has_history:
        near = Neighbours(near.others, kept.id)
    known = [near.before, kept.id if kept else None, *near.others]
    asked = {evidence.probes.texts_key, *(passage.key for passage in evidence.probes.passages)}
    for release_id in dict.fromkeys(filter(None, known)):
        other = near.others.get(release_id)
        if other and has_same_weights(other, manifest):
            continue
        models = dict(other.evidence.models) if other and other.evidence else {}
        if kept and kept.id == release_id:
            models = kept.models if SAVED in kept.models else models
        # With another chat template, it was asked other questions.
        models = {label: each for label, each in models.items() if asked & each.tables.keys()}
        yield Rival(near.label(release_id), models, release_id == near.before)


def changed_settings(one: Manifest, other: Manifest) -> list[str]:
    """Names the chat templates and the generation config, where two releases differ in them."""
    first, second = (
        {
            (name, record.sha256)
            for name, record in manifest.files.items()
            if name == GENERATION_CONFIG or is_chat_template(name)
        }
        for manifest in (one, other)
    )
    return sorted({name for name, _ in first ^ second})


def has_same_weights(one: Manifest, other: Manifest) -> bool:
    """Tells whether two releases hold the same model, whatever their exports and templates."""

    def identity(manifest: Manifest) -> object:
        """Returns the digests of the weights and their config, and an unmerged adapter's base."""
        files = {
            name: record.sha256
            for name, record in manifest.files.items()
            if "/" not in name or name[0].isdigit()  # sentence-transformers numbers its modules.
            if name.endswith(".safetensors") or name.rpartition("/")[2] in _CONFIGS
        }
        return files, manifest.base.digest if manifest.base and ADAPTER_CONFIG in files else None

    return identity(one) == identity(other)
