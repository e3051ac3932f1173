"""Finds the turns in a record, in the layouts of ShareGPT, OpenAI, Alpaca and TRL.

- ShareGPT and OpenAI keep a list of turns, under `conversations` or `messages`.
- Alpaca has `instruction`, `input` and `output`, and perhaps `system` and `history`.
- TRL has `prompt` and `completion`, each of which is a text or a list of turns.

In any of them, a preference pair has two answers, such as `chosen` and `rejected`, or
LLaMA-Factory's `chosen_messages` and `rejected_messages`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightship.datasets.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Message,
    RecordNotes,
    UnusableRecord,
    excerpt,
    parse_if_json,
    to_messages,
    to_text,
)
from weightship.datasets.tools import TOOL_KEYS

TURN_LIST_KEYS = ("conversations", "messages", "conversation")
_PROMPT_KEYS = ("prompt", "question", "input")
_RESPONSE_KEYS = ("output", "response", "completion", "answer")
_CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
_REJECTED_KEYS = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
# A record with one of these is meant for a chat template, though it has no list of turns.
_CHAT_KEYS = ("instruction", "question", "input", "system", "history")
# A record with one of these is usable without a prompt.
_ANSWER_KEYS = (*_CHOSEN_KEYS, "completion", "response", "answer")

# Any one of these marks an object as a record.
RECORD_KEYS = (*TURN_LIST_KEYS, "instruction", *_ANSWER_KEYS)
# Every key that any layout uses.
READ_KEYS = (
    *RECORD_KEYS,
    *_PROMPT_KEYS,
    *_RESPONSE_KEYS,
    *_REJECTED_KEYS,
    "history",
    "system",
    *TOOL_KEYS,
)
# Each holds a text or turns, which a table keeps as JSON text.
_TEXT_OR_TURNS_KEYS = ("prompt", "completion", *_CHOSEN_KEYS, *_REJECTED_KEYS)


@dataclass(frozen=True)
class Turns:
    """The messages of one record.

    Attributes:
        shared: All the messages or, in a preference pair, those that come before both answers.
        chosen: The messages of a pair's preferred answer. Empty if the record is no pair.
        rejected: The messages of a pair's other answer.
        is_plain: Whether the record is text that a trainer takes as it is, with no chat template.
    """

    shared: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    is_plain: bool


def read_turns(record: dict[str, Any], notes: RecordNotes) -> Turns:
    """Returns the messages of a dataset record in ShareGPT's, OpenAI's, Alpaca's or TRL's layout.

    Each field is removed from `record` as it is used, so the caller can report those that are left.
    Anything suspect is added to `notes`. Raises UnusableRecord if the record fits no layout, or if
    a turn is malformed.
    """
    if not any(key in record for key in RECORD_KEYS):
        raise UnusableRecord(
            f"none of the keys {', '.join(RECORD_KEYS)}", f"has {excerpt([*record])}"
        )
    for key in record.keys() & _TEXT_OR_TURNS_KEYS:
        if isinstance(text := record[key], str) and text.startswith(("[", "{")):
            record[key] = _as_turns(parse_if_json(text)) or text
    has_turn_list = any(record.get(key) is not None for key in TURN_LIST_KEYS)
    has_roles = any(record.get(key) for key in _CHAT_KEYS) or _as_turns(record.get("prompt"))
    is_plain = not (has_turn_list or has_roles)
    system = []
    if record.get("system"):
        notes.oddities["system text in a field of its own"] = ""
        system = [_text_message(SYSTEM, record.pop("system"), notes)]
    prompt = _take_prompt(record, notes)
    answers = _take_answers(record, has_turn_list=has_turn_list)
    is_plain = is_plain and all(isinstance(answer, str) for answer in answers)

    if len(answers) < 2:
        response = _to_messages(ASSISTANT, answers[0], notes) if answers else []
        return Turns(system + prompt + response, [], [], is_plain)
    if is_plain and not prompt:
        start, *answers = _split_common_start(*answers)
        prompt = [_text_message(USER, start, notes)] if start else []
    shared, chosen, rejected = _split_pair(prompt, answers[0], answers[1], notes)
    if chosen == rejected:
        notes.oddities["chosen and rejected are the same"] = ""
    return Turns(([] if shared[:1] == system else system) + shared, chosen, rejected, is_plain)


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the longest prefix that two sequences share."""
    unlike = (position for position, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(unlike, min(len(one), len(other)))


def _take_prompt(record: dict[str, Any], notes: RecordNotes) -> list[Message]:
    """Removes the prompt's fields from a dataset record, and returns them as messages.

    A list of turns, such as `messages`, is returned whole, with any answer that ends it. Otherwise
    the messages are those of `history`, and then `instruction` with its `input`, or a field such as
    `prompt`. Raises UnusableRecord if one of them is malformed.
    """
    for key in TURN_LIST_KEYS:
        if record.get(key) is not None:
            turns = parse_if_json(record.pop(key))
            if not isinstance(turns, list):
                raise UnusableRecord("turns that are not a list", f"{key}: {excerpt(turns)}")
            return to_messages(turns, notes)
    history = parse_if_json(record.pop("history", None)) or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise UnusableRecord("history that is not a list of pairs", excerpt(history))
    earlier = [
        _text_message(role, text, notes)
        for pair in history
        for role, text in zip((USER, ASSISTANT), pair, strict=True)
    ]
    if (asked := record.get("instruction")) is not None:
        del record["instruction"]
        parts = [to_text(asked, notes), to_text(record.pop("input", None) or "", notes)]
        return [*earlier, _text_message(USER, "\n".join(filter(None, parts)), notes)]
    for key in _PROMPT_KEYS:
        if record.get(key):
            asked = record.pop(key)
            if isinstance(asked, dict) and "messages" in asked:  # OpenAI's preference records.
                record["tools"] = record.get("tools") or asked.get("tools")
                asked = asked["messages"]
            return earlier + _to_messages(USER, asked, notes)
    if not any(record.get(key) for key in _ANSWER_KEYS):
        raise UnusableRecord("missing or null text", "")
    return earlier


def _take_answers(record: dict[str, Any], *, has_turn_list: bool) -> list[Any]:
    """Removes the answer's fields, such as `output` or `chosen`, from a record, and returns them.

    Raises UnusableRecord if the record has a chosen answer but no rejected one.

    Args:
        has_turn_list: Whether the record has a list of turns, such as `messages`.

    Returns:
        The unconverted values, with None for one that is not found: `[chosen, rejected]` for a
        preference pair, else `[]` if the record has a list of turns, else `[answer]`.
    """
    chosen, rejected = _take_first(record, _CHOSEN_KEYS), _take_first(record, _REJECTED_KEYS)
    if rejected or (chosen and rejected is not None):
        return [
            _take_first(record, _RESPONSE_KEYS) if chosen is None and not has_turn_list else chosen,
            rejected,
        ]
    if chosen:
        raise UnusableRecord("chosen with no rejected", "")
    if has_turn_list:
        return []
    response = _take_first(record, _RESPONSE_KEYS)
    if response is None:
        response = next((record[key] for key in _RESPONSE_KEYS if key in record), None)
    # LLaMA-Factory's older preference records.
    is_pair = isinstance(response, list) and [*map(type, response)] == [str, str]
    return response if is_pair else [response]


def _take_first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes and returns the first field among `keys` whose value is a string, list or dict.

    Returns None if there is none. A flag or a score, as a field called `rejected` may be, is left
    alone.
    """
    return next((record.pop(k) for k in keys if isinstance(record.get(k), str | list | dict)), None)


def _split_pair(
    prompt: list[Message], chosen_answer: Any, rejected_answer: Any, notes: RecordNotes
) -> tuple[list[Message], list[Message], list[Message]]:
    """Splits a preference pair into its shared messages, its chosen ones and its rejected ones.

    The shared messages are the prompt and any further turns that both answers start with. The other
    two lists each have at least one message. Each answer is given as the record has it: text, one
    turn or a list of turns. If `prompt` itself ends with an answer, that is taken off it, and
    stands in for a `chosen_answer` of None. Anything suspect is added to `notes`.
    """
    rejected = _to_messages(ASSISTANT, rejected_answer, notes)
    # Without a field of its own, as in ms-swift, the chosen answer ends the list of turns.
    if chosen_answer is None and prompt and prompt[-1]["role"] == ASSISTANT:
        chosen = prompt[-1:]
    else:
        chosen = _to_messages(ASSISTANT, chosen_answer, notes)
    if prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    elif len(prompt) > 1 and prompt[:-1] == chosen[:-1]:
        if prompt != rejected:
            notes.uncounted.add("a third answer, which ends the list of turns")
        prompt = prompt[:-1]
    sequences = [_whole_sequence(prompt, answer) for answer in (chosen, rejected)]
    common = common_length(sequences[0][:-1], sequences[1][:-1])
    return sequences[0][:common], sequences[0][common:], sequences[1][common:]


def _whole_sequence(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Returns `prompt + answer`, or just `answer` if that repeats the prompt.

    It does if each message of the prompt is among its own, not counting its last.
    """
    is_repeated = all(message in answer[:-1] for message in prompt)
    return answer if is_repeated else prompt + answer


def _split_common_start(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Splits a preference pair's two texts into their common prefix, and the rest of each.

    The prefix ends before a space, so that no word is cut.
    """
    common = chosen[: common_length(chosen, rejected)]
    prompt = common[: max(common.rfind(" "), 0)].rstrip()
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _to_messages(role: str, value: Any, notes: RecordNotes) -> list[Message]:
    """Converts a record's field, which holds one turn, a list of turns or a text, into messages.

    A text becomes one message from `role`. Warnings, such as an unknown role, are added to `notes`.
    """
    turns = _as_turns(value)
    return to_messages(turns, notes) if turns else [_text_message(role, value, notes)]


def _as_turns(value: Any) -> list[Any]:
    """Returns `value` as a list of chat turns, or `[]` if it holds none, as a plain text does.

    A turn is a dict with a `role` or `from`. A single turn is wrapped in a list, and a list with
    any turn in it is returned whole.
    """
    turns = value if isinstance(value, list) else [value]
    has_roles = any(isinstance(t, dict) and (t.get("role") or t.get("from")) for t in turns)
    return turns if has_roles else []


def _text_message(role: str, content: Any, notes: RecordNotes) -> Message:
    """Returns `{"role": role, "content": ...}`, with `content` converted to one string."""
    return {"role": role, "content": to_text(content, notes)}
