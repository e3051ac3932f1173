"""The chain of proof: a release's checks, by the link that each one proves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Check, CheckKind, Manifest
from weightship.release.proof import proven_link, witness_proof
from weightship.reports.facts import targets_in

Status = Literal["proven", "partly proven", "not checked", "too close to tell", "failed"]


@dataclass(frozen=True)
class Link:
    claim: str
    status: Status
    remark: str = ""
    checks: tuple[Check, ...] = ()


def chain_of(manifest: Manifest, evaluation: Evaluation | None) -> list[Link]:
    def of_kinds(*kinds: CheckKind) -> tuple[Check, ...]:
        return tuple(check for check in manifest.checks if check.kind in kinds)

    witnessed, of_files, targets = of_kinds("witness"), of_kinds("files"), []
    for name in targets_in(manifest):
        own = tuple(check for check in manifest.checks if check.output == name)
        targets.append(Link(f"The {name} output answers like its source", _status(own), "", own))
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
                of_kinds("behaviour", "reference load"),
            ),
        ]
    whole = Link("The files were whole when it was published", _status(of_files), checks=of_files)
    return [*links, whole, *targets, _no_worse(evaluation)]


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
