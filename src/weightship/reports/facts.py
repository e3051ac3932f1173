"""What is said of a release wherever it is shown: its verdict, proof, dtype, outputs and scores."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from weightship.errors import InputError
from weightship.release.evaluation import Evaluation, format_score
from weightship.release.manifest import Check, CheckKind, Manifest, State
from weightship.release.promotion.catalogue import Entry
from weightship.release.promotion.history import Move
from weightship.release.proof import describe_hold, describe_proof, unproven_checks, witness_proof
from weightship.release.rollout import RolloutOutcome, RolloutRecord
from weightship.release.scores import SUMMARY, ScoreFolder, Summary
from weightship.storage.locate import locate
from weightship.storage.release_files import TENSOR_TABLE

TensorRows = list[dict[str, Any]]

_STATE_SENTENCES: dict[State, str] = {
    "live": "`latest` points at it.",
    "held": "It is published, and goes into service only if a person promotes it.",
    "waiting": "It is published, and has not been promoted.",
    "rolled back": "It was live, until a person moved `latest` back.",
    "reverted": "Its rollout failed, so `latest` went back. Only a person can promote it again.",
    "replaced": "It was live, until another release took its place.",
    "published": "",
}

ProofStatus = Literal[
    "proven", "partly proven", "not checked", "too close to tell", "cannot tell", "failed"
]
_ROLLOUT_STATUSES: dict[RolloutOutcome, ProofStatus] = {
    "unfinished": "not checked",
    "proven": "proven",
    "cannot tell": "cannot tell",
    "unchecked": "not checked",
    "failed": "failed",
}


@dataclass(frozen=True)
class ProofLink:
    """One link in the chain of proof: a claim about a release, and how far it is proven.

    Attributes:
        remark: A sentence that explains the status, or nothing.
        checks: The recorded checks that bear on the claim.
    """

    claim: str
    status: ProofStatus
    remark: str = ""
    checks: tuple[Check, ...] = ()


def headline(state: State, manifest: Manifest, evaluation: Evaluation | None) -> str:
    """Sums up a release's state and verdict, such as "Held: 16% worse than checkpoint-200"."""
    if state == "held" and unproven_checks(manifest) and not (evaluation and evaluation.is_worse):
        return "Held: an export was never run"
    if evaluation and evaluation.stopping and evaluation.stopping.never_stops:
        return f"{state.capitalize()}: it never stops"
    if evaluation is None or evaluation.baseline_name is None:
        return state.capitalize()
    baseline = evaluation.baseline_name if evaluation.against else "its base"
    if baseline == manifest.origin.name:
        baseline = f"release {evaluation.against}"
    deciding = [each for each in evaluation.comparisons if each.decides]
    if evaluation.fails_to_stop:
        outcome = "stops less often than"
    elif best := evaluation.blocking_best:
        outcome, baseline = "too far behind", f"{best.checkpoint}, the best that has been live"
    elif any(each.lost for each in deciding):
        outcome = "takes fewer records than"
    elif len(deciding) > 1:
        outcome = "worse than" if evaluation.is_worse else "as good as"
    elif deciding[0].is_level:
        outcome = "level with"
    else:
        outcome = f"{deciding[0].describe_change()} than"
    doubt = ", on too few records to tell" if evaluation.is_unclear else ""
    return f"{state.capitalize()}: {outcome} {baseline}{doubt}"


def verdict_sentences(state: State, manifest: Manifest, evaluation: Evaluation | None) -> list[str]:
    """Returns the sentences that open a release's report: how it scored, and where it stands.

    A `state` such as "live" or "waiting" is explained. For a held release, they also name any
    export that could not be checked in its runtime.
    """
    scores = evaluation.sentences() if evaluation else ["It was not scored on held-out data."]
    unproven = describe_hold(manifest) if state == "held" else ""
    is_only_unproven = unproven and not (evaluation and evaluation.is_worse)
    return [*scores, *filter(None, [unproven, "" if is_only_unproven else _STATE_SENTENCES[state]])]


def read_tensor_rows(entry: Entry) -> TensorRows:
    """Reads the rows of a release's tensors.parquet.

    There are none for a Core ML bundle, or if the table is missing or damaged.
    """
    from weightship.release.tensor_table import read_rows

    with contextlib.suppress(InputError):
        if record := entry.manifest.files.get(TENSOR_TABLE):
            table = locate(f"{entry.location}/{TENSOR_TABLE}").open()
            return read_rows(table) if table.sha256() == record.sha256 else []
    return []


def parameters_by_dtype(tensors: TensorRows) -> Counter[str]:
    """Counts the elements of a release's tensors in each dtype."""
    counts: Counter[str] = Counter()
    for row in tensors:
        counts[row["dtype"]] += math.prod(row["shape"])
    return counts


def main_dtype(tensors: TensorRows) -> str | None:
    """Returns the dtype that most parameters have, or None if there are no tensors."""
    return next((dtype for dtype, _ in parameters_by_dtype(tensors).most_common(1)), None)


def export_names(manifest: Manifest) -> list[str]:
    """Returns the names of a release's exports, such as gguf or fp8.

    They are read from the manifest's checks, since each export records at least one, if only as not
    run.
    """
    names = {check.output for check in manifest.checks if check.output}
    # `--json` lists them by name, with the compressed folders last.
    return sorted(names, key=lambda name: (name in ("fp8", "int8"), name))


def output_names(manifest: Manifest) -> list[str]:
    """Names a release's formats: transformers or peft if it has such a model, then its exports."""
    kinds = {"model": "transformers", "adapter": "peft"}
    return [*([kinds[manifest.model.kind]] if manifest.model else []), *export_names(manifest)]


def latest_scores(entry: Entry) -> Summary | None:
    """Returns the scores from the last time that a release was scored, or None if it never was.

    That may have been as the baseline in another release's evaluation.
    """
    if found := ScoreFolder(entry.location, entry.manifest.id).read(SUMMARY, Summary):
        return found
    if evaluation := entry.evaluation:
        values = {each.metric: each.value for each in evaluation.comparisons}
        return Summary(eval_set_digest=evaluation.eval_set_digest, values=values)
    return None


def moves_to(entry: Entry) -> list[Move]:
    """Returns the record of each time that `latest` was pointed at this release, earliest first."""
    return [move for move in entry.history or () if move.id == entry.manifest.id]


def scores_in_words(scores: Mapping[str, float]) -> str:
    """Writes scores on one line, such as "loss 1.406, bits per byte 3.538"."""
    return ", ".join(f"{name} {format_score(value)}" for name, value in scores.items())


def format_time(time: str | None) -> str:
    """Formats an ISO time in UTC to the minute, or gives "-" if it is missing or unreadable."""
    try:
        return datetime.fromisoformat(time or "").astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC")
    except (ValueError, OverflowError):  # A move by version 0.1 has no time.
        return "-"


def chain_of_proof(
    manifest: Manifest, evaluation: Evaluation | None, rollout: RolloutRecord | None = None
) -> list[ProofLink]:
    """Groups a release's checks by the claim that they prove, and says how far each is proven.

    The claims are, in order: the checkpoint matches its witness, the saved model answers like the
    checkpoint, the files are whole, each export answers like its source, and the release passes the
    gate. A release with no model, such as a Core ML bundle, lacks the first two. One that has
    had a `rollout` ends with the claim that its server ran it.
    """

    def of_kinds(*kinds: CheckKind) -> tuple[Check, ...]:
        """Returns the release's recorded checks that are of any of these kinds."""
        return tuple(check for check in manifest.checks if check.kind in kinds)

    witnessed, of_files, targets = of_kinds("witness"), of_kinds("files"), []
    for name in export_names(manifest):
        own = tuple(check for check in manifest.checks if check.output == name)
        targets.append(
            ProofLink(f"The {name} output answers like its source", _proof_status(own), "", own)
        )
    links = []
    if manifest.model:
        proof, is_checked = witness_proof(witnessed), "behaviour" in manifest.assurances
        links = [
            ProofLink(
                "The checkpoint is the model that was trained",
                _proof_status(witnessed) if proof else "not checked",
                describe_proof(manifest) if proof else "No witness from training was checked.",
                witnessed,
            ),
            ProofLink(
                "The saved model answers like the checkpoint",
                "proven" if is_checked else "not checked",
                "" if proof else describe_proof(manifest),
                of_kinds("behaviour", "reference load"),
            ),
        ]
    whole = ProofLink(
        "The files were whole when it was published", _proof_status(of_files), checks=of_files
    )
    served = [_rollout_link(rollout)] if rollout else []
    return [*links, whole, *targets, _gate_link(evaluation), *served]


def _rollout_link(rollout: RolloutRecord) -> ProofLink:
    """Returns a report's claim that the server ran the release after its last rollout."""
    when = f" ({format_time(rollout.at)})" if rollout.at else ""
    remark = f"Rollout {rollout.describe()}{when}."
    return ProofLink(
        "Its server ran it once it was live", _ROLLOUT_STATUSES[rollout.outcome], remark
    )


def _proof_status(checks: Sequence[Check]) -> ProofStatus:
    """Returns "proven", "partly proven" or "not checked", as all, some or none of `checks` passed.

    A recorded check that did not pass was not run.
    """
    passed = [check.status == "passed" for check in checks]
    if not any(passed):
        return "not checked"
    return "proven" if all(passed) else "partly proven"


def _gate_link(evaluation: Evaluation | None) -> ProofLink:
    """Returns a report's claim that the release is no worse than its baseline, with its status.

    The status is "proven", "failed", "too close to tell" or "not checked". With no baseline it is
    "not checked", unless the release failed the gate all the same, as by never ending a response.
    """
    claim = "It is no worse than what was live"
    if evaluation is None:
        return ProofLink(claim, "not checked", "The recipe has no `evaluate`.")
    if evaluation.baseline_name is None and not evaluation.is_worse:
        return ProofLink(claim, "not checked", "It was scored, with nothing to compare with.")
    status: ProofStatus = "too close to tell" if evaluation.is_unclear else "proven"
    return ProofLink(
        claim if evaluation.against else "It is no worse than its base",
        "failed" if evaluation.is_worse else status,
        evaluation.sentences()[0],
    )
