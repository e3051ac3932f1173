"""Turns chats of every layout into one kind of conversation, and notes what is odd in each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from weightship.datasets.layouts import read_turns
from weightship.datasets.messages import (
    ASSISTANT,
    PROMPT_ROLES,
    SYSTEM,
    Message,
    RecordNotes,
    UnusableRecord,
    counted_text,
    excerpt,
)
from weightship.datasets.records import UnparsedRecord
from weightship.datasets.tools import add_call_ids, take_tools

T = TypeVar("T")


@dataclass(frozen=True)
class Conversation:
    """A record whose tokens can be counted.

    Attributes:
        number: The record's number in its file, from 1.
        messages: The turns, as a chat template takes them. Each is there once, so a pair has its
            prompt, then its chosen answer, then its rejected one.
        texts: What is counted for each message: its reasoning, its text and its tool calls as JSON.
        tools: The definitions of the tools on offer, in OpenAI's form, for the chat template.
        oddities: Each kind of thing that is suspect in the record, with an example or "".
        uncounted: The names of the fields that hold text which is not counted.
        answers_at: In a preference pair, the indices in `messages` at which the chosen and the
            rejected answer start.
        is_plain: Whether the record is text that a trainer takes as it is, with no chat template.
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
        """Splits `per_turn`, one value for each message, into the sequences that are trained on.

        A preference pair gives two: the prompt with the chosen answer, and the prompt with the
        rejected one. Any other record gives one.
        """
        if self.answers_at is None:
            return [per_turn]
        chosen, rejected = self.answers_at
        return [per_turn[:rejected], per_turn[:chosen] + per_turn[rejected:]]


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be counted.

    Attributes:
        number: The record's number in its file, from 1.
        kind: The sort of fault, under which such records are counted together.
        detail: What exactly is wrong, or "".
    """

    number: int
    kind: str
    detail: str


def to_conversation(number: int, record: Any) -> Conversation | BadRecord:
    """Converts one dataset record into a conversation, or a `BadRecord` that says what is wrong.

    `number` is its position in its file. A record that is a list is taken as a list of turns. A
    dict loses the fields that are used, so pass a copy if it is needed again.
    """
    notes = RecordNotes()
    try:
        if isinstance(record, UnparsedRecord):
            raise UnusableRecord(record.kind, record.why)
        if isinstance(record, list) and record:
            record = {"messages": record}
        if not isinstance(record, dict):
            raise UnusableRecord("not an object", excerpt(record))
        turns = read_turns(record, notes)
        messages = turns.shared + turns.chosen + turns.rejected
        texts = [counted_text(message) for message in messages]
        "".join(texts).encode()  # Raises on a lone surrogate, which a tokenizer would refuse.
        add_call_ids(messages)
        tools = take_tools(record)
        notes.note_uncounted(record, used=())
    except UnusableRecord as error:
        return BadRecord(number, *error.args)
    except UnicodeEncodeError as error:
        near = excerpt(error.object[max(error.start - 20, 0) : error.start + 20])
        return BadRecord(number, "text that is not UTF-8, or a lone surrogate", near)
    except RecursionError:
        return BadRecord(number, "not valid JSON", "nested too deeply")
    for answer in (turns.chosen, turns.rejected) if turns.chosen else ([],):
        roles = [message["role"] for message in turns.shared + answer]
        notes.oddities |= dict.fromkeys(_order_oddities(roles), "")
    if not all(text and not text.isspace() for text in texts):
        notes.oddities["empty turn"] = ""
    answers_at = len(turns.shared), len(turns.shared) + len(turns.chosen)
    return Conversation(
        number,
        messages,
        texts,
        tools,
        notes.oddities,
        notes.uncounted,
        answers_at if turns.chosen else None,
        turns.is_plain,
    )


def _order_oddities(roles: list[str]) -> Iterator[str]:
    """Yields a phrase for each way in which a chat's `roles` are in an unusual order.

    Examples are "starts with a response" and "same role twice in a row".
    """
    spoken = [role for role in roles if role in PROMPT_ROLES or role == ASSISTANT]
    if SYSTEM in roles[1:]:
        yield "system turn after the start"
    if not spoken:
        yield "no prompt or response"
        return
    if spoken[0] == ASSISTANT:
        yield "starts with a response"
    if spoken[-1] != ASSISTANT:
        yield "ends without a response"
    # Parallel calls are answered by several tool turns.
    if any(one == other != "tool" for one, other in itertools.pairwise(spoken)):
        yield "same role twice in a row"
