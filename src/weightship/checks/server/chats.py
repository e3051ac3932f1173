"""Checks what lies around a chat model's weights in a server: its prompts, and where it stops."""

import math
from collections.abc import Iterator, Sequence

from weightship.checks.server.asking import Transcript, to_outputs
from weightship.checks.server.client import Refused, Reply, Token
from weightship.checks.server.findings import ServerFinding
from weightship.checks.server.identity import OTHER_MODEL, SAME_MODEL, Comparison
from weightship.checks.server.outputs import distance, recorded_outputs
from weightship.errors import first_line
from weightship.release.evidence import Evidence, Probes, Request

# By so many tokens, two dates may differ, or two ways to write the empty text beside a tool call.
_LEEWAY = 4
PROMPTS, _TOOLS, _PICTURE = "server prompts", "server tool prompts", "server picture prompt"
_CAUSES = {
    PROMPTS: "its chat template, system prompt, tokenizer or default for thinking (llama-server's "
    "--reasoning) is another",
    _TOOLS: "it drops the tools, or writes them otherwise than the chat template did in training",
    _PICTURE: "it scales or tiles a picture otherwise than the model's processor",
}


def check_prompts(evidence: Evidence, transcript: Transcript) -> Iterator[ServerFinding]:
    """Checks that the server counts as many tokens in each chat's prompt as transformers did.

    Plain chats, those with tools and the one with a picture each get a finding.
    """
    pictures = [each.request for each in evidence.probes.passages if each.has_picture]
    kinds: dict[str, list[tuple[Request, Reply | Refused]]] = {}
    for request, reply in transcript.chats:
        name = _PICTURE if request in pictures else _TOOLS if "tools" in request.body else PROMPTS
        kinds.setdefault(name, []).append((request, reply))
    # Tools have to be switched on in vLLM, and some formats have no part for pictures.
    optional = {_TOOLS: True, _PICTURE: any(each.is_blind for each in evidence.models.values())}
    for name, chats in kinds.items():
        yield _check_lengths(name, chats, evidence.probes, may_refuse=optional.get(name, False))


def would_fail_prompts(probes: Probes, theirs: Probes) -> bool:
    """Tells whether a server with another release's template would fail on a chat's length."""
    ours, others = (
        [request for request in (*(p.request for p in each.passages), *each.requests) if request]
        for each in (probes, theirs)
    )
    return any(
        abs(own.prompt_tokens - other.prompt_tokens) > _leeway(own, probes)
        for own in ours
        for other in others
        if own.body == other.body and "tools" not in own.body
    )


def check_first_tokens(comparison: Comparison, transcript: Transcript) -> Iterator[ServerFinding]:
    """Yields a failure if a chat's prompt is as long as it should be, but is another text.

    The start of the reply is then far further from the record than any cut of a passage is. Chats
    with tools are left out, since vLLM hands the template the keys of a call in its own order.
    """
    label = comparison.nearest()
    raw = [each for each in comparison.positions(of_pictures=False) if each in transcript.at_cuts]
    furthest = max(comparison.distances(label), default=0) if raw else math.inf
    bound = max(SAME_MODEL * furthest, OTHER_MODEL * comparison.noise(label))
    probes, found = comparison.evidence.probes, to_outputs(transcript.in_chats)
    expected = recorded_outputs(comparison.evidence.models[label], probes, found)
    for passage in probes.passages:
        request, at = passage.request, (passage.key, 0)
        if request is None or passage.has_picture or "tools" in request.body:
            continue
        if at in found and at in expected and distance(found[at], expected[at]) > bound:
            detail = f"it answers {request.about} otherwise than the same prompt sent as raw text"
            yield ServerFinding("server chat template", "failed", f"{detail}: {_CAUSES[PROMPTS]}")
            return


def check_stops(comparison: Comparison, transcript: Transcript) -> ServerFinding:
    """Checks that the server ends a reply where a stop token is more likely than not.

    That goes by its own probabilities in every reply, and by the release's at a passage's end.
    """
    name, probes = "server stops", comparison.evidence.probes
    replies = [reply for _, reply in transcript.chats if isinstance(reply, Reply)]
    replies += transcript.endings.values()
    own = recorded_outputs(comparison.evidence.models[comparison.nearest()], probes, {})
    due = (
        reply
        for position, reply in transcript.endings.items()
        if position in own
        and any(own[position].values.get(stop, -math.inf) > math.log(0.9) for stop in probes.stops)
    )
    if any(_is_stop(top[0], probes) for reply in replies for top in reply.tokens[:-1]) or not all(
        reply.has_stopped for reply in due
    ):
        return ServerFinding(name, "failed", "it goes on where the release stops")
    if any(reply.has_stopped for reply in replies):
        return ServerFinding(name, "passed", "its replies end where the release's do")
    return ServerFinding(name, "not run", "the model came to the end of no reply")


def _check_lengths(
    name: str, chats: Sequence[tuple[Request, Reply | Refused]], probes: Probes, *, may_refuse: bool
) -> ServerFinding:
    """Compares the lengths of the prompts of the chats that belong to one finding."""
    counted = 0
    for request, reply in chats:
        if isinstance(reply, Refused):
            detail = f"it refuses {request.about}. {first_line(reply)}"
            return ServerFinding(name, "not run" if may_refuse else "failed", detail)
        found, expected = reply.prompt_tokens, request.prompt_tokens
        if found and abs(found - expected) > _leeway(request, probes):
            detail = f"{request.about} has {found} tokens, not {expected}: {_CAUSES[name]}"
            return ServerFinding(name, "failed", detail)
        counted += bool(found)
    if not counted:
        return ServerFinding(name, "not run", "the server does not count a prompt's tokens")
    return ServerFinding(
        name, "passed", f"{counted} of {len(chats)} are as long as in transformers"
    )


def _leeway(request: Request, probes: Probes) -> int:
    """Returns by how many tokens a right server's prompt for a chat may differ from the record."""
    return _LEEWAY * (probes.is_dated + ("tools" in request.body))


def _is_stop(token: Token, probes: Probes) -> bool:
    """Tells whether a token is one that ends a reply, and is more likely than not."""
    is_stop = token.text in probes.stops.values() if token.id is None else token.id in probes.stops
    return is_stop and token.logprob > math.log(0.5)
