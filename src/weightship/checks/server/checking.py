"""The check from end to end: find the rivals, ask the server, judge."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightship.checks.server.client import open_server
from weightship.checks.server.evidence import behaviours
from weightship.checks.server.findings import Finding
from weightship.checks.server.verdict import Rival, ends, judge, own_models
from weightship.references import parent_of
from weightship.release.answers import BASE, SAVED, Answers
from weightship.release.destinations.disk_link import history_of
from weightship.release.destinations.published import releases_around
from weightship.release.manifest import Manifest
from weightship.release.output import serving_name
from weightship.release.promotion.history import ids_in
from weightship.storage.locate import locate
from weightship.storage.places import is_place, local_path, real_place

_UNRECORDED = (
    "the release records no answers. It has them if it is a chat model, and was made by this "
    "version with gguf or the behaviour check"
)


def check_server(release: str, manifest: Manifest, url: str, model: str | None) -> list[Finding]:
    """`release` is where the manifest's release lies."""
    answers = manifest.answers
    with open_server(url) as server:
        if answers is None or any(SAVED not in each.odds for each in answers.questions):
            return [Finding("server answers", "cannot tell", _UNRECORDED)]
        model = model or server.model_for(serving_name(manifest.name))
        replies = [
            # Where the release stops, there is room to see the server go on.
            server.ask(model, answers.conversation[: q.turns], len(q.reply) + (3 if ends(q) else 1))
            for q in answers.questions
        ]
    rivals = [*_base(manifest, answers), *_other_releases(release, manifest)]
    return list(judge(answers, replies, rivals))


def _base(manifest: Manifest, answers: Answers) -> Iterator[Rival]:
    base = behaviours(answers).get(BASE)
    if base or manifest.base:
        yield Rival(BASE, {SAVED: base} if base else {})


def _other_releases(release: str, manifest: Manifest) -> Iterator[Rival]:
    """Those beside it. The one that was live before it must be ruled out."""
    folder = locate(release).label
    if not is_place(folder):  # A Hub repository holds one release.
        return
    folder = real_place(folder)
    beside = releases_around(f"{parent_of(folder)}/{{id}}").values()
    others = {m.id: m for m in beside if m.name == manifest.name and m.id != manifest.id}
    before = _release_before(folder, manifest, list(others.values()))
    for release_id in dict.fromkeys([*filter(None, [before]), *others]):
        answers = others[release_id].answers if release_id in others else None
        label = f"the release {'before, ' * (release_id == before)}{release_id}"
        yield Rival(label, own_models(answers) if answers else {}, release_id == before)


def _release_before(folder: str, manifest: Manifest, others: Sequence[Manifest]) -> str | None:
    if manifest.latest and (path := local_path(folder)):
        link = Path(os.path.normpath(path / manifest.latest))
        if link.is_symlink():
            served = ids_in(history_of(link))
            return next((each for each in reversed(served) if each != manifest.id), None)
    earlier = [other for other in others if other.created_at < manifest.created_at]
    return max(earlier, key=lambda other: other.created_at).id if earlier else None
