"""Decides whether a server runs a release, and not its base or an earlier release.

The server is asked the questions that the release records. Its probabilities for each next token
must be near the recorded ones, and clearly nearer to those than to the record of any other model
that it might be running by mistake.

In order, the module finds those other models, lines up the probabilities, and judges them.
"""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from weightship.checks.server.client import Reply, open_server
from weightship.checks.server.findings import ServerFinding, Status
from weightship.references import parent_of
from weightship.release.answers import BASE, BLANK, SAVED, STOP, Answers, Question, token_key
from weightship.release.destinations.disk_links import history_of
from weightship.release.destinations.lookup import releases_around
from weightship.release.manifest import Manifest
from weightship.release.output import serving_name
from weightship.release.promotion.history import ids_in
from weightship.storage.locate import locate
from weightship.storage.paths import is_path_or_url, local_path, resolve_links

_UNRECORDED = (
    "the release records no answers. It has them if it is a chat model, and was made by this "
    "version with gguf or the behaviour check"
)

# What a model has read before it predicts a token: the turns of the conversation, and the keys of
# the tokens of the reply so far.
Context = tuple[tuple[str, ...], tuple[str, ...]]
# One model's probabilities for the next token, in each context in which they are known.
Predictions = Mapping[Context, Mapping[str, float]]

# Bounds on `_token_distance`, which is about a KL divergence.
# The same weights stay below this, whatever the runtime's arithmetic.
_SAME_DISTANCE = 0.02
# Above this it is another model: no quantisation that is in use goes so far.
_OTHER_DISTANCE = 0.5
# The F16 file is proven to be this near. No other weights are, so they need not be ruled out.
_EXACT_DISTANCE = 1e-4
# Two models are told apart where they differ by this many times the server's own distance.
_CLEAR_FACTOR = 4
_ROUNDING = 1e-5
_DATE_TOKENS = 4
# A tokenizer may split a tag anywhere.
_UNLISTED_KEYS = frozenset(
    token_key(tag[start:stop])
    for tag in ("<think>", "</think>")
    for stop in range(len(tag) + 1)
    for start in range(stop + 1)
)
_NO_LOG_PROBABILITIES = (
    "the server gives no log-probabilities, and its text alone does not show which model it runs"
)


def check_server(
    release: str, manifest: Manifest, url: str, model: str | None
) -> list[ServerFinding]:
    """Checks whether the server at `url` runs a release, and returns a finding for each test.

    It asks the questions that are recorded in `manifest`. The replies are compared with the
    release's recorded answers, and with those of its base and of other releases. If `manifest`
    records no answers, the only finding is inconclusive.

    Args:
        release: The location of the release that `manifest` describes.
        url: The address of an OpenAI-compatible server.
        model: The model to ask for. With None, the server's only one, or the one named like the
            release.
    """
    answers = manifest.answers
    with open_server(url) as server:
        if answers is None or any(SAVED not in each.probabilities for each in answers.questions):
            return [ServerFinding("server answers", "cannot tell", _UNRECORDED)]
        model = model or server.model_for(serving_name(manifest.name))
        replies = [
            # Where the release stops, there is room to see the server go on.
            server.ask(
                model,
                answers.conversation[: q.turns],
                len(q.reply) + (3 if _ends_in_stop(q) else 1),
            )
            for q in answers.questions
        ]
    replies = list(map(_with_unlisted_tokens, answers.questions, replies))
    other_models = [*_base_model(manifest, answers), *_other_releases(release, manifest)]
    return list(_judge(answers, replies, other_models))


@dataclass(frozen=True)
class _OtherModel:
    """A model that the server might be running in place of the release.

    Attributes:
        label: How the findings name it.
        models: The recorded predictions of its SAVED model and of its files, by label. Empty if its
            answers are not on record.
        must_be_ruled_out: If False, it gets a finding only if the server is found to run it.
    """

    label: str
    models: Mapping[str, Predictions]
    must_be_ruled_out: bool = True


def _base_model(manifest: Manifest, answers: Answers) -> Iterator[_OtherModel]:
    """Yields the release's base model, if it has one, as a model that a server may run by mistake.

    It comes with the base's next-token probabilities, if `answers` records them.
    """
    base = _recorded_predictions(answers).get(BASE)
    if base or manifest.base:
        yield _OtherModel(BASE, {SAVED: base} if base else {})


def _other_releases(release: str, manifest: Manifest) -> Iterator[_OtherModel]:
    """Yields the other releases in `release`'s parent folder that have the same recipe name.

    A server may be running one of them by mistake. Each comes with its recorded answers, if any.
    The release that was live before `release` comes first, even if it has been deleted, and only
    that one is marked as needing to be ruled out. Nothing is yielded for a Hub repository.
    """
    folder = locate(release).label
    if not is_path_or_url(folder):  # A Hub repository holds one release.
        return
    folder = resolve_links(folder)
    beside = releases_around(f"{parent_of(folder)}/{{id}}").values()
    others = {m.id: m for m in beside if m.name == manifest.name and m.id != manifest.id}
    before = _release_before(folder, manifest, list(others.values()))
    for release_id in dict.fromkeys([*filter(None, [before]), *others]):
        answers = others[release_id].answers if release_id in others else None
        label = f"the release {'before, ' * (release_id == before)}{release_id}"
        yield _OtherModel(
            label, _release_predictions(answers) if answers else {}, release_id == before
        )


def _release_before(folder: str, manifest: Manifest, others: Sequence[Manifest]) -> str | None:
    """Returns the id of the release that a server most likely ran before `manifest`'s, or None.

    If the release in `folder` has a `latest` link on a local disk, that is the last other release
    that the link pointed to. Otherwise it is the newest of `others` that is older than `manifest`.
    """
    if manifest.latest and (path := local_path(folder)):
        link = Path(os.path.normpath(path / manifest.latest))
        if link.is_symlink():
            served = ids_in(history_of(link))
            return next((each for each in reversed(served) if each != manifest.id), None)
    earlier = [other for other in others if other.created_at < manifest.created_at]
    return max(earlier, key=lambda other: other.created_at).id if earlier else None


@dataclass(frozen=True)
class _ServerPredictions:
    """What the server predicted after each context: a conversation and the reply's tokens so far.

    Attributes:
        chosen: The token that it chose.
        probabilities: Its likeliest tokens, where it gave log-probabilities.
        ignored: The keys of stop, blank and special tokens, which servers spell in different ways.
    """

    chosen: Mapping[Context, str]
    probabilities: Predictions
    ignored: Collection[str]

    def distance(
        self, one: Predictions, other: Predictions, contexts: Collection[Context]
    ) -> float:
        """Returns how far apart two models' next-token probabilities are, averaged over `contexts`.

        A context is a conversation with the reply's tokens so far. The measure is close to a KL
        divergence. Stop, blank and special tokens do not count.
        """
        distances = [
            _token_distance(one[context], other[context], self.ignored) for context in contexts
        ]
        return sum(distances) / len(distances)

    def nearest(
        self, models: Mapping[str, Predictions], contexts: Collection[Context]
    ) -> tuple[float, str]:
        """Finds which of `models` predicts most like the server, and returns (distance, label).

        Their next-token probabilities are compared after each of the prompts in `contexts`.
        """
        return min(
            (self.distance(self.probabilities, m, contexts), label) for label, m in models.items()
        )


def _with_unlisted_tokens(question: Question, reply: Reply) -> Reply:
    """Fills in from the recorded reply the tokens that a server left out of its list.

    Ollama leaves out the tags around a model's reasoning, and the blanks after them. Such a token
    gets no probabilities.
    """
    if not (reply.unlisted and reply.probabilities):
        return reply
    pending, gaps = list(zip(reply.tokens, reply.probabilities, strict=True)), reply.unlisted
    placed: list[tuple[str, dict[str, float]]] = []
    for token in question.reply:
        if pending and pending[0][0] == token:
            placed.append(pending.pop(0))
        elif gaps and token in _UNLISTED_KEYS:
            placed.append((token, {}))
            gaps -= 1
        else:
            break
    placed += pending
    tokens, probabilities = tuple(key for key, _ in placed), tuple(each for _, each in placed)
    return replace(reply, tokens=tokens, probabilities=probabilities)


def _server_predictions(answers: Answers, replies: Sequence[Reply]) -> _ServerPredictions:
    """Indexes the server's tokens and probabilities by the conversation and the tokens before them.

    They can then be looked up like the recorded ones. `replies` has one reply for each question in
    `answers`.
    """
    chosen: dict[Context, str] = {}
    probabilities: dict[Context, Mapping[str, float]] = {}
    for question, reply in zip(answers.questions, replies, strict=True):
        turns = answers.conversation[: question.turns]
        contexts = [(turns, reply.tokens[:count]) for count in range(len(reply.tokens))]
        chosen |= dict(zip(contexts, reply.tokens, strict=True))
        given = zip(contexts, reply.probabilities, strict=False)
        probabilities |= {context: each for context, each in given if each}
    return _ServerPredictions(chosen, probabilities, {STOP, BLANK, *answers.special})


def _recorded_predictions(answers: Answers) -> dict[str, Predictions]:
    """Returns the next-token probabilities that `answers` records, by model and then by context.

    The models are the saved one, its base and any exported files. A context is a conversation with
    the reply's tokens so far.
    """
    found: dict[str, dict[Context, Mapping[str, float]]] = {}
    for question in answers.questions:
        turns = answers.conversation[: question.turns]
        for label, probabilities in question.probabilities.items():
            for count, each in enumerate(probabilities):
                found.setdefault(label, {})[turns, question.reply[:count]] = each
    return dict(found)


def _release_predictions(answers: Answers) -> dict[str, Predictions]:
    """Returns the next-token probabilities that `answers` records for the release's own models.

    Those are the saved model and any exported files, each under its label. The base model is left
    out.
    """
    return {
        label: model for label, model in _recorded_predictions(answers).items() if label != BASE
    }


def _token_distance(
    one: Mapping[str, float], other: Mapping[str, float], ignored: Collection[str]
) -> float:
    """Returns the distance between two distributions, of which only the top tokens are known.

    It is twice the sum of the squared differences of the square roots, relative to the listed
    probability. That is about the KL divergence where it is small, and at most 4. The tokens in
    `ignored` do not count. A token that one side does not list gets the other side's probability,
    but no more than the lowest that its own side lists.
    """
    total = 0.0
    for token in (one.keys() | other.keys()).difference(ignored):
        p = one.get(token, min(other.get(token, 1), *one.values()))
        q = other.get(token, min(p, *other.values()))
        total += (math.sqrt(p) - math.sqrt(q)) ** 2
    return 4 * total / max(sum(one.values()) + sum(other.values()), 1e-30)


def _judge(
    answers: Answers, replies: Sequence[Reply], other_models: Sequence[_OtherModel]
) -> Iterator[ServerFinding]:
    """Compares a server's `replies` with the recorded `answers`, and yields a finding per test.

    The tests are whether the prompts have the same lengths, whether the probabilities match,
    whether replies stop where they should, and whether the server runs one of `other_models`. One
    of those that need not be ruled out gets a finding only if the server runs it. Without
    log-probabilities, only the prompts are judged, and one inconclusive finding replaces the rest.
    """
    served, own = _server_predictions(answers, replies), _release_predictions(answers)
    yield _check_prompts(answers, replies)
    contexts = served.probabilities.keys() & own[SAVED].keys()  # Where both have log-probabilities.
    if not contexts:
        yield ServerFinding("server answers", "cannot tell", _NO_LOG_PROBABILITIES)
        return
    yield _check_probabilities(served, own, contexts)
    yield from _check_stops(answers, replies)
    for other_model in other_models:
        status, detail = _rule_out(served, own, contexts, other_model)
        if other_model.must_be_ruled_out or status == "failed":
            yield ServerFinding(f"server is not {other_model.label}", status, detail)


def _check_prompts(answers: Answers, replies: Sequence[Reply]) -> ServerFinding:
    """Checks that the server counts as many tokens in each prompt as transformers did.

    Another count means another chat template, system prompt or tokenizer. A prompt that holds the
    date may be off by 4 tokens. If the server gives no counts, the check is reported as not run.
    """
    name = "server prompts"
    expected = [question.prompt_tokens for question in answers.questions]
    found = [reply.prompt_tokens or 0 for reply in replies]
    if not all(found):
        return ServerFinding(name, "not run", "the server does not count a prompt's tokens")
    off = max(abs(one - other) for one, other in zip(expected, found, strict=True))
    if off > _DATE_TOKENS * answers.is_dated:
        why = (
            "its chat template, system prompt, tokenizer or default for thinking (llama-server's "
            "--reasoning) is another"
        )
        return ServerFinding(name, "failed", f"they have {found} tokens, not {expected}: {why}")
    return ServerFinding(
        name, "passed", f"they have {found} tokens, and {expected} in transformers"
    )


def _check_probabilities(
    served: _ServerPredictions, own: Mapping[str, Predictions], contexts: set[Context]
) -> ServerFinding:
    """Checks that the server's next-token probabilities match those of one of the release's models.

    `own` has the recorded probabilities of the saved model and of each exported file, and the
    nearest counts. A distance, roughly a KL divergence, of up to 0.02 passes, and one above 0.5
    fails. In between, the finding is inconclusive.
    """
    distance, label = served.nearest(own, contexts)
    model = own[label]
    agreed = sum(
        _top_token(model[context]) in (served.chosen[context], STOP) for context in contexts
    )
    detail = (
        f"log-probabilities are {distance:.2g} from those of {label} (bound {_SAME_DISTANCE}); "
        f"its greedy answers agree at {agreed} of {len(contexts)} tokens"
    )
    if _SAME_DISTANCE < distance <= _OTHER_DISTANCE:
        why = "it may run another model, or a quantisation that the release does not have"
        return ServerFinding("server answers", "cannot tell", f"{detail}: {why}")
    return ServerFinding(
        "server answers", "passed" if distance <= _SAME_DISTANCE else "failed", detail
    )


def _check_stops(answers: Answers, replies: Sequence[Reply]) -> Iterator[ServerFinding]:
    """Yields findings on whether the server ends its replies where the release ends them.

    A question gets a finding only if the release is over 90% likely to stop after its recorded
    reply, that reply is not empty, and the server gave the same tokens up to there.
    """
    for question, reply in zip(answers.questions, replies, strict=True):
        length = len(question.reply)
        if length and _ends_in_stop(question) and reply.tokens[:length] == question.reply:
            # A server may count the stop token as one of the reply's.
            if reply.has_stopped and len(reply.tokens) <= length + 1:
                yield ServerFinding(
                    "server stops", "passed", "its answer ends where the release's does"
                )
            else:
                yield ServerFinding("server stops", "failed", "it goes on where the release stops")


def _rule_out(
    served: _ServerPredictions,
    own: Mapping[str, Predictions],
    contexts: set[Context],
    other_model: _OtherModel,
) -> tuple[Status, str]:
    """Checks that the server's probabilities are clearly nearer the release's than `other_model`'s.

    `served` has the server's next-token probabilities, and `own` the release's. Returns the status
    and the text of the finding, which fails if `other_model` is clearly nearer, and is inconclusive
    if neither is. If `other_model` has no answers to compare, only an almost exact match with the
    release passes.
    """
    shared = (
        contexts.intersection(*other_model.models.values())
        if SAVED in other_model.models
        else set()
    )
    if not shared:
        if served.nearest(own, contexts)[0] <= _EXACT_DISTANCE:
            return (
                "passed",
                f"it is within {_EXACT_DISTANCE:g} of the release, as only the same weights are",
            )
        return "cannot tell", f"the answers of {other_model.label} are not on record here"
    ours, theirs = served.nearest(own, shared)[0], served.nearest(other_model.models, shared)[0]
    # Not `theirs` alone: a quantised base is far from its own record, and may be near ours.
    gap = served.distance(own[SAVED], other_model.models[SAVED], shared)
    detail = (
        f"it is {ours:.2g} from the release and {theirs:.2g} from {other_model.label}, which are "
        f"{gap:.2g} apart"
    )
    if ours > _CLEAR_FACTOR * theirs + _ROUNDING:
        return "failed", detail
    is_clear = gap > _CLEAR_FACTOR * ours + _ROUNDING and theirs > 2 * ours
    return "passed" if is_clear else "cannot tell", detail


def _ends_in_stop(question: Question) -> bool:
    """Tells whether the release is over 90% likely to stop after the question's recorded reply.

    That must hold for the saved model and for each exported file.
    """
    own = [
        probabilities[-1]
        for label, probabilities in question.probabilities.items()
        if probabilities and label != BASE
    ]
    return all(probabilities.get(STOP, 0) > 0.9 for probabilities in own)


def _top_token(probabilities: Mapping[str, float]) -> str:
    """Returns the key of the most probable token."""
    return max(probabilities, key=probabilities.__getitem__)
