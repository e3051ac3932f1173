"""Decides whether a server runs a release, and not its base or another release."""

from collections.abc import Iterator, Sequence

from weightship.checks.server import chats
from weightship.checks.server.asking import Transcript, ask_generator, sentence_outputs, to_outputs
from weightship.checks.server.client import Server, open_server
from weightship.checks.server.earlier import judge_by_answers
from weightship.checks.server.findings import NO_LOG_PROBABILITIES, ServerFinding
from weightship.checks.server.identity import Comparison, check_answers, check_pictures, check_rival
from weightship.checks.server.rivals import (
    Neighbours,
    Rival,
    changed_settings,
    has_same_weights,
    neighbours_of,
    other_releases,
)
from weightship.release.evidence import CHAT, SAVED, Evidence
from weightship.release.manifest import Manifest
from weightship.release.output import serving_name

_UNRECORDED = (
    "the release records no answers. It has them if it generates text, embeds or reranks, and was "
    "made with the behaviour check or an export"
)


def check_server(
    release: str, manifest: Manifest, url: str, model: str | None
) -> list[ServerFinding]:
    """Checks whether the server at `url` runs a release, and returns a finding for each test.

    It puts the probes that `manifest` records. The answers are compared with the release's recorded
    ones, and with those of its base and of other releases. If `manifest` records no answers, the
    only finding is inconclusive.

    Args:
        release: The location of the release that `manifest` describes.
        url: The address of an OpenAI-compatible server.
        model: The model to ask for. With None, the server's only one, or the one named like the
            release.
    """
    evidence, answers = manifest.evidence, manifest.answers
    if answers and any(SAVED not in each.probabilities for each in answers.questions):
        answers = None
    with open_server(url) as server:
        if not (evidence or answers):
            return [ServerFinding("server answers", "cannot tell", _UNRECORDED)]
        server.choose_model(serving_name(manifest.name), model)
        neighbours = neighbours_of(release, manifest)
        if evidence is None:
            assert answers is not None
            return judge_by_answers(server, manifest, answers, neighbours)
        rivals = [*other_releases(manifest, evidence, neighbours)]
        if evidence.base:
            rivals.insert(0, Rival("its base", {SAVED: evidence.base}))
        findings = _judge(server, evidence, rivals)
    findings += _check_same_weights(manifest, evidence, neighbours, findings)
    if manifest.base and not evidence.base:
        why = "its weights were not at hand, or it cannot read the release's prompts"
        findings.append(ServerFinding("server is not its base", "not run", why))
    return findings


def _judge(server: Server, evidence: Evidence, rivals: Sequence[Rival]) -> list[ServerFinding]:
    """Puts the probes to a server, and returns the findings on the release and on its rivals."""
    if evidence.probes.endpoint != CHAT:
        found = []
        for reading in sentence_outputs(server, evidence.probes):
            found.append(Comparison.of(evidence, reading))
            if check_answers(found[-1]).status == "passed":
                break
        comparison = min(found, key=lambda each: sum(each.distances(each.nearest())))
        return [check_answers(comparison), *_check_rivals(comparison, rivals)]
    return judge_generator(ask_generator(server, evidence.probes), evidence, rivals)


def judge_generator(
    transcript: Transcript, evidence: Evidence, rivals: Sequence[Rival]
) -> list[ServerFinding]:
    """Returns the findings on what a text generator's server has answered."""
    findings = [*chats.check_prompts(evidence, transcript)]
    if not (listed := transcript.in_chats | transcript.at_cuts):
        return [*findings, ServerFinding("server answers", "cannot tell", NO_LOG_PROBABILITIES)]
    comparison = Comparison.of(evidence, to_outputs(listed))
    return [
        *findings,
        *chats.check_first_tokens(comparison, transcript),
        check_answers(comparison),
        *check_pictures(comparison),
        chats.check_stops(comparison, transcript),
        *_check_rivals(comparison, rivals),
    ]


def _check_rivals(comparison: Comparison, rivals: Sequence[Rival]) -> Iterator[ServerFinding]:
    """Yields a finding for each rival that has to be ruled out, and any that the server runs."""
    for rival in rivals:
        finding = check_rival(comparison, rival)
        if rival.must_be_ruled_out or finding.status == "failed":
            yield finding


def _check_same_weights(
    manifest: Manifest, evidence: Evidence, near: Neighbours, findings: Sequence[ServerFinding]
) -> list[ServerFinding]:
    """Returns a finding if the release before has the same weights, so that they rule nothing out.

    A server that still has that one's template or sampling settings is the wrong one all the same.
    """
    before = near.others.get(near.before or "")
    if before is None or not has_same_weights(before, manifest):
        return []
    name, changed = f"server is not {near.label(before.id)}", changed_settings(before, manifest)
    if not changed:
        return [ServerFinding(name, "not run", "it has the same weights, template and sampling")]
    if before.evidence and chats.would_fail_prompts(evidence.probes, before.evidence.probes):
        prompts = next((each for each in findings if each.name == chats.PROMPTS), None)
        if prompts and prompts.status != "not run":
            return []
    why = f"it has the same weights, and no probe is sure to show the change to {changed[0]}"
    return [ServerFinding(name, "cannot tell", why)]
