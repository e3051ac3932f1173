"""Judges a server by the `answers` that releases of version 0.2.0 hold in place of `evidence`.

Such a record has three positions, or about twenty with a GGUF file, and no measure of noise. That
is too little for the statistical rule, so it is judged by fixed distances. None of them is wider
than in the version that made the record.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightship.checks.server import outputs
from weightship.checks.server.client import Reply, Server
from weightship.checks.server.findings import NO_LOG_PROBABILITIES, ServerFinding, Status
from weightship.checks.server.rivals import Neighbours
from weightship.release.answers import BASE, BLANK, STOP, Answers, Question, token_key
from weightship.release.evidence import SAVED
from weightship.release.manifest import Manifest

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
# Near a certain token, such as `<think>`, `_token_distance` is about 0 between any two models. The
# runners-up then have to agree too, in their logarithms.
_CERTAIN, _EXACT_LOGARITHMS = 0.9, 0.01


@dataclass(frozen=True)
class _Reply:
    """A server's reply, with its tokens under the keys that the record has."""

    tokens: tuple[str, ...]
    probabilities: tuple[dict[str, float], ...]
    has_stopped: bool
    prompt_tokens: int | None


def judge_by_answers(
    server: Server, manifest: Manifest, answers: Answers, neighbours: Neighbours
) -> list[ServerFinding]:
    """Asks a server the recorded questions, and returns a finding for each test of its replies."""
    replies = []
    for question in answers.questions:
        turns = zip(("user", "assistant") * question.turns, answers.conversation, strict=False)
        messages = [{"role": role, "content": turn} for role, turn in turns][: question.turns]
        # Where the release stops, there is room to see the server go on.
        length = len(question.reply) + (3 if _ends_in_stop(question) else 1)
        replies.append(_with_keys(question, server.chat({"messages": messages}, length)))
    others = [*_base_model(manifest, answers), *_other_releases(manifest, neighbours)]
    return list(_judge(answers, replies, others))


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


def _other_releases(manifest: Manifest, neighbours: Neighbours) -> Iterator[_OtherModel]:
    """Yields the releases beside this one, of which only the one before has to be ruled out.

    A copy that has left its `latest` link behind may have had one before it too.
    """
    before, others = neighbours.before, neighbours.others
    if manifest.latest and not (before or others or neighbours.has_history):
        yield _OtherModel("the release before", {})
    for release_id in dict.fromkeys([*filter(None, [before]), *others]):
        answers = others[release_id].answers if release_id in others else None
        models = _release_predictions(answers) if answers else {}
        yield _OtherModel(neighbours.label(release_id), models, release_id == before)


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

    def is_exact(self, models: Mapping[str, Predictions], contexts: Collection[Context]) -> bool:
        """Tells whether the server is as near to one of `models` as only the same weights are."""
        distance, label = self.nearest(models, contexts)
        pairs = ((self.probabilities[each], models[label][each]) for each in contexts)
        apart = (outputs.distance(*map(self._logarithms, pair)) for pair in pairs)
        return distance <= _EXACT_DISTANCE and statistics.median(apart) <= _EXACT_LOGARITHMS

    def _logarithms(self, probabilities: Mapping[str, float]) -> outputs.Output:
        """Returns the log-probabilities of the tokens that every server spells alike."""
        return outputs.by_text(
            (outputs.UNSPELT if key in self.ignored else hash(key), math.log(max(each, 1e-30)))
            for key, each in probabilities.items()
        )


def _with_keys(question: Question, reply: Reply) -> _Reply:
    """Returns a server's reply by the keys of its tokens, with any that it left out filled in.

    Ollama leaves out the tags around a model's reasoning, and the blanks after them. Such a token
    is taken from the recorded reply, and gets no probabilities.
    """
    pending, gaps = [], reply.unlisted if reply.tokens else 0
    for likeliest in reply.tokens:
        sums: dict[str, float] = {}
        for token in likeliest:
            key = token_key(token.text)
            sums[key] = sums.get(key, 0.0) + math.exp(token.logprob)
        pending.append((token_key(likeliest[0].text), sums))
    placed: list[tuple[str, dict[str, float]]] = []
    for recorded in question.reply:
        if pending and pending[0][0] == recorded:
            placed.append(pending.pop(0))
        elif gaps and recorded in _UNLISTED_KEYS:
            placed.append((recorded, {}))
            gaps -= 1
        else:
            break
    placed += pending
    tokens, probabilities = tuple(key for key, _ in placed), tuple(each for _, each in placed)
    return _Reply(tokens, probabilities, reply.has_stopped, reply.prompt_tokens)


def _server_predictions(answers: Answers, replies: Sequence[_Reply]) -> _ServerPredictions:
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
    answers: Answers, replies: Sequence[_Reply], other_models: Sequence[_OtherModel]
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
        yield ServerFinding("server answers", "cannot tell", NO_LOG_PROBABILITIES)
        return
    yield _check_probabilities(served, own, contexts)
    yield from _check_stops(answers, replies)
    for other_model in other_models:
        status, detail = _rule_out(served, own, contexts, other_model)
        if other_model.must_be_ruled_out or status == "failed":
            yield ServerFinding(f"server is not {other_model.label}", status, detail)


def _check_prompts(answers: Answers, replies: Sequence[_Reply]) -> ServerFinding:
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
    is_vacuous = all(max(model[context].values()) > _CERTAIN for context in contexts)
    if distance <= _SAME_DISTANCE and is_vacuous and not served.is_exact(own, contexts):
        why = "every recorded token is near certain, as it would be for many a model"
        return ServerFinding("server answers", "cannot tell", f"{detail}, but {why}")
    return ServerFinding(
        "server answers", "passed" if distance <= _SAME_DISTANCE else "failed", detail
    )


def _check_stops(answers: Answers, replies: Sequence[_Reply]) -> Iterator[ServerFinding]:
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
        if served.is_exact(own, contexts):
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
