"""Has a chat model answer the held-out turns that call tools, and counts how it does."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.datasets.conversations import Conversation
from weightship.datasets.layouts import common_length
from weightship.datasets.messages import ASSISTANT, THINKING_END, Message
from weightship.inference.chat import encode
from weightship.metrics.loss.stopping import stop_ids, stop_strings
from weightship.metrics.tool_calls.call_form import (
    CallForm,
    find_call_form,
    split_at_response,
    takes_tools,
)
from weightship.metrics.tool_calls.comparison import RIGHT_CALLS, TOOL_CALL_SCORES, VALID_CALLS
from weightship.metrics.tool_calls.judging import Call, are_same_calls, are_valid
from weightship.metrics.tool_calls.replies import Reply, Request, greedy_replies
from weightship.release.scores import Score

MAX_TURNS = 200
# A reply may be twice as long as the record's, and this many tokens more, for words before a call.
SPARE_TOKENS = 64

_UNSCORED = "Tool calls are not scored"


@dataclass(frozen=True)
class CallScores:
    """What a model's tool calls add to its `Scorecard`, under the names of that record's fields."""

    scores: dict[str, Score] = field(default_factory=dict)
    details: dict[str, Score] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Turn:
    """A held-out response that calls tools.

    Attributes:
        record: The index of its record among the held-out examples.
        before: The messages that it answers.
    """

    record: int
    before: list[Message]
    response: Message
    tools: list[Any]

    @property
    def calls(self) -> list[Call]:
        """The calls that the record makes in this turn."""
        return [call["function"] for call in self.response["tool_calls"]]


def score_tool_calls(
    module: Any, tokenizer: Any, records: Sequence[Conversation | str], length: int
) -> CallScores:
    """Measures in what share of the turns with tool calls a decoder's calls are valid, and right.

    The model replies greedily to the messages before each turn. The result has no scores if no
    record calls a tool that it defines, or if the model's calls cannot be read; a note says why.

    Args:
        length: The most tokens that the model may read. Longer turns are left out.
    """
    every_turn = _calling_turns(records)
    if not (defined := [turn for turn in every_turn if turn.tools]):
        why = f"{_UNSCORED}: no record that makes one has `tools`."
        return CallScores(notes=(why,) if every_turn else ())
    turns = _sample(defined)
    form = find_call_form(tokenizer, _stop_texts(module, tokenizer))
    if form is None and not takes_tools(tokenizer):
        nothing = _share(turns, [False] * len(turns), len(records))
        why = "Its chat template takes no tools, so it makes no calls."
        return CallScores(details=dict.fromkeys(TOOL_CALL_SCORES, nothing), notes=(why,))
    if form is None:
        return CallScores(notes=(f"{_UNSCORED}: its chat template shows no known form of call.",))
    requests = [(turn, _request(turn, tokenizer, form, length)) for turn in turns]
    if not (asked := [(turn, request) for turn, request in requests if request]):
        why = "each turn is too long, or its chat template cannot write the calls"
        return CallScores(notes=(f"{_UNSCORED}: {why}.",))
    scored = [turn for turn, _ in asked]
    replies = greedy_replies(module, tokenizer, [request for _, request in asked], length)
    valid, right = zip(*map(_judge, scored, replies, [form] * len(scored)), strict=True)
    left_out, cut_off = len(turns) - len(scored), sum(not each.has_stopped for each in replies)
    undefined, unsampled = len(every_turn) - len(defined), len(defined) - len(turns)
    notes = {
        f"{_UNSCORED} in {undefined:,} turns, whose records have no `tools`.": undefined,
        f"Tool calls are scored on a fixed sample of {len(turns):,} of {len(defined):,} "
        "turns.": unsampled,
        f"{_UNSCORED} in {left_out:,} turns, which are too long or which its template cannot "
        "write.": left_out,
        f"In {cut_off:,} turns it does not stop within about twice the record's length, which "
        "counts as no valid call.": cut_off,
    }
    scores = {
        VALID_CALLS: _share(scored, valid, len(records)),
        RIGHT_CALLS: _share(scored, right, len(records)),
    }
    return CallScores(scores, notes=tuple(note for note, applies in notes.items() if applies))


def _calling_turns(records: Sequence[Conversation | str]) -> list[_Turn]:
    """Returns each response in `records` that calls tools. A rejected side does not count."""
    return [
        _Turn(index, messages[:number], message, record.tools or [])
        for index, record in enumerate(records)
        if isinstance(record, Conversation)
        for messages in record.sequences(record.messages)[:1]
        for number, message in enumerate(messages)
        if number and message["role"] == ASSISTANT and message.get("tool_calls")
    ]


def _sample(turns: list[_Turn]) -> list[_Turn]:
    """Returns at most `MAX_TURNS` of `turns`. The same data gives every model the same ones."""
    # Of Python's generator, only `random` is promised to give the same numbers in each version.
    draw = random.Random(0)
    return sorted(turns, key=lambda _: draw.random())[:MAX_TURNS]


def _stop_texts(module: Any, tokenizer: Any) -> list[str]:
    """Returns the model's stop strings, and the text of each of its stop tokens."""
    tokens = [tokenizer.decode([each]) for each in stop_ids(module) if 0 <= each < len(tokenizer)]
    return [text for text in (*tokens, *stop_strings(module)) if text]


def _request(turn: _Turn, tokenizer: Any, form: CallForm, length: int) -> Request | None:
    """Returns the prompt for a turn and the expected reply, or None if the turn cannot be scored.

    It cannot if it needs over `length` tokens, or if the record's own calls do not come back from
    the template as they went in. So a model that replies as the record does is always right.
    """
    try:
        prompt = render_chat(tokenizer, turn.before, tools=turn.tools, add_generation_prompt=True)
        frame, written = split_at_response(tokenizer, turn.before, turn.response, turn.tools)
    except ChatRejected:
        return None
    if frame.rstrip().endswith(THINKING_END):
        # A model that thinks where the record does not would be cut off, so it gets the template's
        # empty thinking block, as in training.
        prompt = frame
    elif (frame + written).startswith(prompt):
        written = (frame + written).removeprefix(prompt)
    ids, whole_ids = encode(tokenizer, prompt), encode(tokenizer, prompt + written)
    expected = whole_ids[common_length(ids, whole_ids) :]
    request = Request(ids, expected, 2 * len(expected) + SPARE_TOKENS)
    if len(ids) + request.max_tokens > length:
        return None
    return request if are_same_calls(form.read(written, turn.tools), turn.calls) else None


def _judge(turn: _Turn, reply: Reply, form: CallForm) -> tuple[bool, bool]:
    """Tells whether the calls in a model's reply are valid, and whether they are the record's.

    The record's own calls are valid even if its schema says otherwise.
    """
    calls = form.read(reply.text, turn.tools) if reply.has_stopped else []
    is_right = are_same_calls(calls, turn.calls)
    return is_right or are_valid(calls, turn.tools), is_right


def _share(turns: Sequence[_Turn], passed: Sequence[bool], records: int) -> Score:
    """Returns the share of `turns` that `passed`, with a total and a count for each record."""
    counts = Counter(turn.record for turn in turns)
    totals = Counter(turn.record for turn, is_in in zip(turns, passed, strict=True) if is_in)
    return Score(
        better="higher",
        totals=tuple(totals[number] for number in range(records)),
        counts=tuple(counts[number] for number in range(records)),
    )
