"""What is said of a release wherever it is shown: its verdict, dtype, outputs and scores."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from weightship.errors import InputError
from weightship.release.evaluation import Evaluation, figure
from weightship.release.manifest import Manifest, State
from weightship.release.promotion.catalogue import Entry
from weightship.release.promotion.history import Move
from weightship.release.scores import SUMMARY, ScoreFolder, Summary
from weightship.release.unproven import hold_sentence, unproven_checks
from weightship.storage.locate import locate
from weightship.storage.release_files import TENSOR_TABLE

TensorRows = list[dict[str, Any]]

_STATES: dict[State, str] = {
    "live": "`latest` points at it.",
    "held": "It is published, and goes into service only if a person promotes it.",
    "waiting": "It is published, and has not been promoted.",
    "rolled back": "It was live, until a person moved `latest` back.",
    "replaced": "It was live, until another release took its place.",
    "published": "",
}


def headline(state: State, manifest: Manifest, evaluation: Evaluation | None) -> str:
    """Such as "Held: 16% worse than checkpoint-200"."""
    if state == "held" and unproven_checks(manifest) and not (evaluation and evaluation.is_worse):
        return "Held: an export was never run"
    if evaluation and evaluation.stopping and evaluation.stopping.never_stops:
        return f"{state.capitalize()}: it never stops"
    if evaluation is None or evaluation.rival is None:
        return state.capitalize()
    rival = evaluation.rival if evaluation.against else "its base"
    if rival == manifest.origin.name:
        rival = f"release {evaluation.against}"
    deciding = [each for each in evaluation.comparisons if each.decides]
    if evaluation.fails_to_stop:
        outcome = "stops less often than"
    elif best := evaluation.only_behind_the_best:
        outcome, rival = "too far behind", f"{best.checkpoint}, the best that has been live"
    elif any(each.lost for each in deciding):
        outcome = "takes fewer records than"
    elif len(deciding) > 1:
        outcome = "worse than" if evaluation.is_worse else "as good as"
    elif deciding[0].is_level:
        outcome = "level with"
    else:
        outcome = f"{deciding[0].change()} than"
    doubt = ", on too few records to tell" if evaluation.is_unclear else ""
    return f"{state.capitalize()}: {outcome} {rival}{doubt}"


def verdict_sentences(state: State, manifest: Manifest, evaluation: Evaluation | None) -> list[str]:
    scores = evaluation.sentences() if evaluation else ["It was not scored on held-out data."]
    unproven = hold_sentence(manifest) if state == "held" else ""
    is_only_unproven = unproven and not (evaluation and evaluation.is_worse)
    return [*scores, *filter(None, [unproven, "" if is_only_unproven else _STATES[state]])]


def tensors_of(entry: Entry) -> TensorRows:
    """The rows of tensors.parquet. None for a Core ML bundle, or where the table is damaged."""
    from weightship.release.tensor_table import read_rows

    with contextlib.suppress(InputError):
        if record := entry.manifest.files.get(TENSOR_TABLE):
            table = locate(f"{entry.place}/{TENSOR_TABLE}").open()
            return read_rows(table) if table.sha256() == record.sha256 else []
    return []


def parameters_by_dtype(tensors: TensorRows) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row in tensors:
        counts[row["dtype"]] += math.prod(row["shape"])
    return counts


def dtype_of(tensors: TensorRows) -> str | None:
    return next((dtype for dtype, _ in parameters_by_dtype(tensors).most_common(1)), None)


def targets_in(manifest: Manifest) -> list[str]:
    """Names a release's exports. Each export has at least one check, even if that was not run."""
    names = {check.output for check in manifest.checks if check.output}
    # `--json` lists them by name, with the compressed folders last.
    return sorted(names, key=lambda name: (name in ("fp8", "int8"), name))


def outputs_of(manifest: Manifest) -> list[str]:
    kinds = {"model": "transformers", "adapter": "peft"}
    return [*([kinds[manifest.model.kind]] if manifest.model else []), *targets_in(manifest)]


def scores_of(entry: Entry) -> Summary | None:
    """Its latest, even those that it got as the live side of another's evaluation."""
    if found := ScoreFolder(entry.place, entry.manifest.id).read(SUMMARY, Summary):
        return found
    if evaluation := entry.evaluation:
        values = {each.metric: each.value for each in evaluation.comparisons}
        return Summary(exam=evaluation.exam, values=values)
    return None


def moves_to(entry: Entry) -> list[Move]:
    """Returns the moves of `latest` that made this release live, the earliest first."""
    return [move for move in entry.history or () if move.id == entry.manifest.id]


def scores_in_words(scores: Mapping[str, float]) -> str:
    """Writes scores on one line, such as "loss 1.406, bits per byte 3.538"."""
    return ", ".join(f"{name} {figure(value)}" for name, value in scores.items())


def when(time: str | None) -> str:
    try:
        return datetime.fromisoformat(time or "").astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC")
    except (ValueError, OverflowError):  # A move by version 0.1 has no time.
        return "-"
