"""Puts a release's probes to a server, in whichever way that server can be made to read a passage.

vLLM scores many cuts in one request. Other servers continue it from each cut: as a raw
prompt, or else as a reply that has begun. An answer counts only if the server has counted as many
tokens as lie before the cut, which shows that it read the passage and nothing else.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightship.checks.server.client import Refused, Reply, Server, Token
from weightship.checks.server.outputs import (
    Output,
    Outputs,
    Position,
    by_id,
    by_text,
    sentence_numbers,
    text_digest,
)
from weightship.release.evidence import EMBEDDINGS, TOP_TOKENS, Passage, Probes, Request

# Enough for a short reply to end, and for a server to be seen going on past its end.
_REPLY_TOKENS, _TOKENS_PAST_THE_END = 24, 3
# At some cuts a server lists nothing, as where the reply ends or half a character comes next.
_CUTS_TO_TRY = 4
# Behind a load balancer, one request would let one replica answer for all of them.
_CUTS_PER_REQUEST = 4
# vLLM then names tokens by their ids. Two tokens may have one text.
_WITH_IDS: Mapping[str, Any] = {"return_tokens_as_token_ids": True}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

# Takes a passage, a cut's tokens and characters, and a length. Has the server go on from that cut.
Route = Callable[[Passage, tuple[int, int], int], Reply]


@dataclass
class Transcript:
    """What a text generator's server has answered.

    Attributes:
        chats: Each request with its reply, or with the server's refusal.
        at_cuts: The likeliest tokens at each cut that the server could be brought to.
        in_chats: Those at the start of each reply to a passage's chat, through the chat template.
        endings: The server's continuation of each whole passage, by that last position.
    """

    chats: list[tuple[Request, Reply | Refused]] = field(default_factory=list)
    at_cuts: dict[Position, Sequence[Token]] = field(default_factory=dict)
    in_chats: dict[Position, Sequence[Token]] = field(default_factory=dict)
    endings: dict[Position, Reply] = field(default_factory=dict)


def to_outputs(listed: Mapping[Position, Sequence[Token]]) -> Outputs:
    """Returns a server's likeliest tokens by their ids where it gives those, or else by text."""

    def output(tokens: Sequence[Token]) -> Output:
        """Returns the output for one position."""
        with_ids = [(token.id, token.logprob) for token in tokens if token.id is not None]
        if with_ids:
            return by_id(with_ids)
        return by_text((text_digest(token.text), token.logprob) for token in tokens)

    return {position: output(tokens) for position, tokens in listed.items()}


def ask_generator(server: Server, probes: Probes) -> Transcript:
    """Sends a server the chats of the probes, and has it predict at each cut of their passages.

    Raises InputError if the server refuses the first chat.
    """
    transcript = Transcript()
    for passage in probes.passages:
        if passage.request:
            reply = _chat(server, passage.request, 1, transcript)
            tokens, characters = passage.cut_lengths()[0]
            is_at_start = characters <= passage.reply_start and not probes.is_dated
            if reply and is_at_start and reply.prompt_tokens in (tokens, None) and reply.first:
                transcript.in_chats[passage.key, 0] = reply.first
    for request in probes.requests:
        _chat(server, request, _REPLY_TOKENS, transcript)
    if server.gives_logprobs:
        routes = list(_routes(server, probes))
        for_text = _first_that_works(routes, probes.passages[0])
        for passage in probes.passages:
            if route := _first_that_works(routes, passage) if passage.has_picture else for_text:
                _read_passage(passage, route, transcript)
    return transcript


def sentence_outputs(server: Server, probes: Probes) -> Iterator[Outputs]:
    """Yields a server's embeddings or scores, once for each way in which clients get them."""
    for answers in (_vectors if probes.endpoint == EMBEDDINGS else _scores)(server, probes):
        rows = enumerate(map(sentence_numbers, answers))
        yield {(probes.texts_key, number): Output(dict(enumerate(row))) for number, row in rows}


def _vectors(server: Server, probes: Probes) -> Iterator[Sequence[Sequence[float] | float]]:
    """Yields the vectors of the plain texts, and then of the texts within a chat template."""
    yield server.embed([probes.prompt + text for text in probes.texts])
    system = [{"role": "system", "content": probes.prompt}] if probes.prompt else []
    chats = [[*system, {"role": "user", "content": text}] for text in probes.texts]
    with contextlib.suppress(Refused):
        for options in ({}, {"add_generation_prompt": True}):
            yield [server.embed_chat({"messages": chat, **options}) for chat in chats]


def _scores(server: Server, probes: Probes) -> Iterator[Sequence[Sequence[float] | float]]:
    """Yields the scores as they are, and then after the sigmoid that llama-server leaves out."""
    yield (scores := server.rerank(probes.query, probes.texts))
    yield [1 / (1 + math.exp(min(-score, 700))) for score in scores]


def _chat(server: Server, request: Request, length: int, transcript: Transcript) -> Reply | None:
    """Sends one chat, and notes the reply or the refusal. The first chat's refusal is raised."""
    reply: Reply | Refused
    try:
        reply = server.chat(request.body, length)
    except Refused as refusal:
        if not transcript.chats:
            raise
        reply = refusal
    transcript.chats.append((request, reply))
    return reply if isinstance(reply, Reply) else None


def _routes(server: Server, probes: Probes) -> Iterator[Route]:
    """Yields the ways to have a server go on from a cut, the most telling first."""

    def raw(send: Callable[..., Reply], form: Callable[..., str | list[int]]) -> Route:
        """Returns the route that sends the passage up to a cut as a raw prompt."""

        def go_on(passage: Passage, cut: tuple[int, int], length: int) -> Reply:
            """Sends the prompt, unless it has a picture."""
            if passage.has_picture:
                raise Refused("A raw prompt has no place for a picture.")
            return send(form(passage, *cut), length)

        return go_on

    def begun(options: Mapping[str, object]) -> Route:
        """Returns the route that sends the passage's chat with the reply up to a cut."""

        def go_on(passage: Passage, cut: tuple[int, int], length: int) -> Reply:
            """Sends the chat, unless its prompt would have today's date."""
            if passage.request is None or probes.is_dated:
                raise Refused("The passage is not what a chat's prompt is today.")
            # What the template writes between the prompt and a reply, such as a space, is left out
            # by a server that only appends the reply to the prompt.
            start = passage.reply_start
            start = start if options else min(start, passage.cut_lengths()[0][1])
            body, reply = passage.request.body, passage.text[start : cut[1]]
            messages = [*body["messages"], {"role": "assistant", "content": reply}]
            return server.chat({**body, "messages": messages, **options} if reply else body, length)

        return go_on

    # A server may put a BOS token before a raw prompt itself.
    forms = [
        lambda passage, _, end: passage.text[:end],
        lambda passage, _, end: passage.text[:end].removeprefix(probes.first_token),
    ][: 2 if probes.first_token else 1]
    whole = functools.partial(server.complete, prompt_logprobs=TOP_TOKENS, **_WITH_IDS)
    for send in (whole, server.complete, server.complete_in_mlx, server.complete_in_ollama):
        yield from (raw(send, form) for form in forms)
    yield raw(whole, lambda passage, tokens, _: passage.token_ids()[:tokens])
    yield from (begun(options) for options in ({}, {**_CONTINUE, **_WITH_IDS}, _CONTINUE))


def _first_that_works(routes: Sequence[Route], passage: Passage) -> Route | None:
    """Returns the first route by which the server reads a passage and lists tokens, if any does."""
    for route in routes:
        replies = (_go_on(route, passage, cut, 1) for cut in passage.cut_lengths()[-_CUTS_TO_TRY:])
        if any(reply and reply.first for reply in replies):
            return route
    return None


def _read_passage(passage: Passage, route: Route, transcript: Transcript) -> None:
    """Notes the server's likeliest tokens at each cut of a passage, and how it goes on."""
    *cuts, end = passage.cut_lengths()
    replies = {}
    if ending := _go_on(route, passage, end, _TOKENS_PAST_THE_END):
        transcript.endings[passage.key, len(cuts)] = replies[len(cuts)] = ending
    # Forwards, so that a server's cache holds the start. In two sweeps, so that it seldom holds the
    # whole prompt, as it would after predicting the passage's own token.
    scored = ending
    for asked, (number, cut) in enumerate(sorted(enumerate(cuts), key=lambda each: each[0] % 2), 1):
        if scored and scored.in_prompt and asked % _CUTS_PER_REQUEST == 0:
            scored = _go_on(route, passage, end, 1)
        if scored and len(scored.in_prompt) == end[0] and len(scored.in_prompt[cut[0]]) > 1:
            transcript.at_cuts[passage.key, number] = scored.in_prompt[cut[0]]
        elif reply := _go_on(route, passage, cut, 1):
            replies[number] = reply
    for number, reply in replies.items():
        if reply.first:
            transcript.at_cuts[passage.key, number] = reply.first


def _go_on(route: Route, passage: Passage, cut: tuple[int, int], length: int) -> Reply | None:
    """Returns the server's continuation from a cut, or None if it refuses or reads other tokens."""
    with contextlib.suppress(Refused):
        reply = route(passage, cut, length)
        return reply if reply.prompt_tokens == cut[0] else None
    return None
