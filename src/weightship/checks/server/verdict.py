"""Whether a server's replies are a release's, and not its base's or an earlier release's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightship.checks.server.client import Reply
from weightship.checks.server.evidence import Behaviour, Observed, Place, behaviours, observed
from weightship.checks.server.findings import Finding, Status
from weightship.release.answers import BASE, SAVED, STOP, Answers, Question

# Distances, which are about a KL. Another runtime's arithmetic stays under the first.
SAME = 0.02
# No quantisation that is in use goes this far.
OTHER = 0.5
# As near as the F16 file is proven to be. No other weights are, so no comparison is needed.
EXACT = 1e-4
# Two models are told apart where they differ by this many times the server's own distance.
_CLEAR = 4
_ROUNDING = 1e-5
_DATE_TOKENS = 4
_NO_LOG_PROBABILITIES = (
    "the server gives no log-probabilities, and its text alone does not show which model it runs"
)


@dataclass(frozen=True)
class Rival:
    """A model that the server may be running by mistake.

    Attributes:
        models: Its SAVED model and its files. Empty where its answers are not known.
        must_be_ruled_out: Otherwise it is named only if the server is found to run it.
    """

    label: str
    models: Mapping[str, Behaviour]
    must_be_ruled_out: bool = True


def own_models(answers: Answers) -> dict[str, Behaviour]:
    return {label: model for label, model in behaviours(answers).items() if label != BASE}


def ends(question: Question) -> bool:
    """Whether every model of the release is sure to stop after the recorded reply."""
    own = [odds[-1] for label, odds in question.odds.items() if odds and label != BASE]
    return all(odds.get(STOP, 0) > 0.9 for odds in own)


def judge(answers: Answers, replies: Sequence[Reply], rivals: Sequence[Rival]) -> Iterator[Finding]:
    """Yields a finding on the server's prompts, its answers, its stops, and each of the rivals."""
    seen, own = observed(answers, replies), own_models(answers)
    yield _prompts(answers, replies)
    places = seen.odds.keys() & own[SAVED].keys()  # Where both have log-probabilities.
    if not places:
        yield Finding("server answers", "cannot tell", _NO_LOG_PROBABILITIES)
        return
    yield _by_odds(seen, own, places)
    yield from _stops(answers, replies)
    for rival in rivals:
        status, detail = _apart_by_odds(seen, own, places, rival)
        if rival.must_be_ruled_out or status == "failed":
            yield Finding(f"server is not {rival.label}", status, detail)


def _prompts(answers: Answers, replies: Sequence[Reply]) -> Finding:
    name = "server prompts"
    expected = [question.prompt_tokens for question in answers.questions]
    found = [reply.prompt_tokens or 0 for reply in replies]
    if not all(found):
        return Finding(name, "not run", "the server does not count a prompt's tokens")
    off = max(abs(one - other) for one, other in zip(expected, found, strict=True))
    if off > _DATE_TOKENS * answers.is_dated:
        why = "its chat template, system prompt or tokenizer is another"
        return Finding(name, "failed", f"they have {found} tokens, not {expected}: {why}")
    return Finding(name, "passed", f"they have {found} tokens, and {expected} in transformers")


def _by_odds(seen: Observed, own: Mapping[str, Behaviour], places: set[Place]) -> Finding:
    """Judges the server by its distance from the nearest of the release's models."""
    distance, label = seen.nearest(own, places)
    model = own[label]
    agreed = sum(_top(model[place]) in (seen.chosen[place], STOP) for place in places)
    detail = (
        f"log-probabilities are {distance:.2g} from those of {label} (bound {SAME}); its greedy "
        f"answers agree at {agreed} of {len(places)} tokens"
    )
    if SAME < distance <= OTHER:
        why = "it may run another model, or a quantisation that the release does not have"
        return Finding("server answers", "cannot tell", f"{detail}: {why}")
    return Finding("server answers", "passed" if distance <= SAME else "failed", detail)


def _stops(answers: Answers, replies: Sequence[Reply]) -> Iterator[Finding]:
    for question, reply in zip(answers.questions, replies, strict=True):
        length = len(question.reply)
        if length and ends(question) and reply.tokens[:length] == question.reply:
            # A server may count the stop token as one of the reply's.
            if reply.has_stopped and len(reply.tokens) <= length + 1:
                yield Finding("server stops", "passed", "its answer ends where the release's does")
            else:
                yield Finding("server stops", "failed", "it goes on where the release stops")


def _apart_by_odds(
    seen: Observed, own: Mapping[str, Behaviour], places: set[Place], rival: Rival
) -> tuple[Status, str]:
    """Judges whether the server is clearly nearer to the release than to this rival."""
    shared = places.intersection(*rival.models.values()) if SAVED in rival.models else set()
    if not shared:
        if seen.nearest(own, places)[0] <= EXACT:
            return "passed", f"it is within {EXACT:g} of the release, as only the same weights are"
        return "cannot tell", f"the answers of {rival.label} are not on record here"
    ours, theirs = seen.nearest(own, shared)[0], seen.nearest(rival.models, shared)[0]
    # Not `theirs` alone: a quantised base is far from its own record, and may be near ours.
    gap = seen.distance(own[SAVED], rival.models[SAVED], shared)
    detail = (
        f"it is {ours:.2g} from the release and {theirs:.2g} from {rival.label}, which are "
        f"{gap:.2g} apart"
    )
    if ours > _CLEAR * theirs + _ROUNDING:
        return "failed", detail
    is_clear = gap > _CLEAR * ours + _ROUNDING and theirs > 2 * ours
    return "passed" if is_clear else "cannot tell", detail


def _top(odds: Mapping[str, float]) -> str:
    return max(odds, key=odds.__getitem__)
