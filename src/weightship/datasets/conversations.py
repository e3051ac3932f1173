"""Records of every layout as one kind of conversation, with what is odd about it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from weightship.datasets.layouts import read_turns
from weightship.datasets.messages import (
    PROMPTS,
    RESPONSE,
    SYSTEM,
    Message,
    Notes,
    Unusable,
    counted_text,
    parsed,
    sample,
)
from weightship.datasets.records import read_records
from weightship.datasets.tables import Unparsed
from weightship.errors import InputError, listed
from weightship.storage.files import File

MAX_BAD_RECORDS_FIRST = 10_000  # A file that starts with more is taken to be no dataset.

T = TypeVar("T")


@dataclass(frozen=True)
class Conversation:
    """A record that can be counted.

    Attributes:
        messages: The turns, as a chat template takes them. Each is there once, so a pair has its
            prompt, then its chosen answer, then its rejected one.
        texts: What is counted for each turn: its text, and its tool calls as JSON.
        oddities: Each kind of oddity, with an example where that says more.
        uncounted: The fields that hold text which is not counted.
        answers_at: In a preference pair, where the chosen and the rejected answer start.
        is_plain: It is text that a trainer takes as it is, with no chat template.
    """

    number: int
    messages: list[Message]
    texts: list[str]
    tools: list[Any] | None
    oddities: dict[str, str]
    uncounted: set[str]
    answers_at: tuple[int, int] | None
    is_plain: bool

    def sequences(self, per_turn: list[T]) -> list[list[T]]:
        """Groups a value for each message by the sequences that are trained on: one, or two."""
        if self.answers_at is None:
            return [per_turn]
        chosen, rejected = self.answers_at
        return [per_turn[:rejected], per_turn[:chosen] + per_turn[rejected:]]


@dataclass(frozen=True)
class BadRecord:
    number: int
    kind: str
    detail: str


def read_conversations(file: File) -> Iterator[Conversation | BadRecord]:
    """Every record, in order. A file with no usable one is refused before any is yielded."""
    records = itertools.starmap(to_conversation, read_records(file))
    bad: list[BadRecord] = []
    for record in itertools.islice(records, MAX_BAD_RECORDS_FIRST):
        if isinstance(record, Conversation):
            return itertools.chain(bad, [record], records)
        bad.append(record)
    reasons = [f"record {one.number}: {one.kind}; {one.detail}".rstrip("; ") for one in bad[:3]]
    where = f" among its first {len(bad):,}" if len(bad) == MAX_BAD_RECORDS_FIRST else ""
    raise InputError(
        f"{file.label} has no usable record{where}.{listed(reasons)}\n"
        "It should hold ShareGPT, OpenAI, Alpaca or TRL records."
    )


def to_conversation(number: int, record: Any) -> Conversation | BadRecord:
    notes = Notes()
    try:
        if isinstance(record, Unparsed):
            raise Unusable(record.kind, record.why)
        if isinstance(record, list) and record:
            record = {"messages": record}
        if not isinstance(record, dict):
            raise Unusable("not an object", sample(record))
        turns = read_turns(record, notes)
        messages = turns.shared + turns.chosen + turns.rejected
        texts = [counted_text(message) for message in messages]
        "".join(texts).encode()
        tools = parsed(record.get("tools"))
        tools = tools if isinstance(tools, list) else None
        notes.leave_out(record, used=() if tools is None else ["tools"])
    except Unusable as error:
        return BadRecord(number, *error.args)
    except UnicodeEncodeError as error:
        near = sample(error.object[max(error.start - 20, 0) : error.start + 20])
        return BadRecord(number, "text that is not UTF-8, or a lone surrogate", near)
    except RecursionError:
        return BadRecord(number, "not valid JSON", "nested too deeply")
    for answer in (turns.chosen, turns.rejected) if turns.chosen else ([],):
        roles = [message["role"] for message in turns.shared + answer]
        notes.oddities |= dict.fromkeys(_odd_order(roles), "")
    if not all(text and not text.isspace() for text in texts):
        notes.oddities["empty turn"] = ""
    answers_at = len(turns.shared), len(turns.shared) + len(turns.chosen)
    return Conversation(
        number,
        messages,
        texts,
        tools or None,
        notes.oddities,
        notes.uncounted,
        answers_at if turns.chosen else None,
        turns.is_plain,
    )


def _odd_order(roles: list[str]) -> Iterator[str]:
    spoken = [role for role in roles if role in PROMPTS or role == RESPONSE]
    if SYSTEM in roles[1:]:
        yield "system turn after the start"
    if not spoken:
        yield "no prompt or response"
        return
    if spoken[0] == RESPONSE:
        yield "starts with a response"
    if spoken[-1] != RESPONSE:
        yield "ends without a response"
    # Parallel calls are answered by several tool turns.
    if any(one == other != "tool" for one, other in itertools.pairwise(spoken)):
        yield "same role twice in a row"
