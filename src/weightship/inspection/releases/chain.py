"""The chain of proof: a release's checks, by the link that each one proves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightship.inspection.releases.facts import targets_in
from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Check, Manifest
from weightship.release.proof import READING_CHECK, WITNESS_CHECK, proven_link, witness_proof

_FILES, _BEHAVIOUR = "files", "behaviour"
# How the name of the first check of each link starts.
_FIRST = {
    "file set": _FILES,
    **dict.fromkeys(("tokenization", "loads in", READING_CHECK, "behaviour"), _BEHAVIOUR),
    WITNESS_CHECK: WITNESS_CHECK,
}

Status = Literal["proven", "partly proven", "not checked", "too close to tell", "failed"]


@dataclass(frozen=True)
class Link:
    claim: str
    status: Status
    remark: str = ""
    checks: tuple[Check, ...] = ()


def chain_of(manifest: Manifest, evaluation: Evaluation | None) -> list[Link]:
    groups = _by_link(manifest)
    witnessed, of_files = groups[WITNESS_CHECK], groups[_FILES]
    targets = [
        Link(f"The {name} output answers like its source", _status(groups[name]), "", groups[name])
        for name in targets_in(manifest)
    ]
    links = []
    if manifest.model:
        proof, is_checked = witness_proof(witnessed), "behaviour" in manifest.assurances
        links = [
            Link(
                "The checkpoint is the model that was trained",
                _status(witnessed) if proof else "not checked",
                proven_link(manifest) if proof else "No witness from training was checked.",
                witnessed,
            ),
            Link(
                "The saved model answers like the checkpoint",
                "proven" if is_checked else "not checked",
                "" if proof else proven_link(manifest),
                groups[_BEHAVIOUR],
            ),
        ]
    whole = Link("The files were whole when it was published", _status(of_files), checks=of_files)
    return [*links, whole, *targets, _no_worse(evaluation)]


def _by_link(manifest: Manifest) -> dict[str, tuple[Check, ...]]:
    """Each task adds its checks in a row, so one that starts no link goes with the one before."""
    targets = targets_in(manifest)
    firsts = _FIRST | {name: name for name in targets}
    groups: dict[str, tuple[Check, ...]] = defaultdict(tuple)
    link = next(iter(targets), _BEHAVIOUR)
    for check in manifest.checks:
        link = next((own for start, own in firsts.items() if check.name.startswith(start)), link)
        groups[link] += (check,)
    return groups


def _status(checks: Sequence[Check]) -> Status:
    passed = [check.status == "passed" for check in checks]
    if not any(passed):
        return "not checked"
    return "proven" if all(passed) else "partly proven"


def _no_worse(evaluation: Evaluation | None) -> Link:
    claim = "It is no worse than what was live"
    if evaluation is None:
        return Link(claim, "not checked", "The recipe has no `evaluate`.")
    if evaluation.rival is None and not evaluation.is_worse:
        return Link(claim, "not checked", "It was scored, with nothing to compare with.")
    status: Status = "too close to tell" if evaluation.is_unclear else "proven"
    return Link(
        claim if evaluation.against else "It is no worse than its base",
        "failed" if evaluation.is_worse else status,
        evaluation.sentences()[0],
    )
