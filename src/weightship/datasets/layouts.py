"""Where a record keeps its turns: the layouts of ShareGPT, OpenAI, Alpaca and TRL."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weightship.datasets.messages import (
    RESPONSE,
    SYSTEM,
    USER,
    Message,
    Notes,
    Unusable,
    parsed,
    sample,
    to_message,
    to_text,
)

TURN_LISTS = ("conversations", "messages", "conversation")
_PROMPTS = ("prompt", "question", "input")
_RESPONSES = ("output", "response", "completion", "answer")
_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "non_preferred_output")
_CHAT_KEYS = ("instruction", "question", "input", "system", "history")
_ANSWER_KEYS = (*_CHOSEN, "completion", "response", "answer")

# Any one of these marks an object as a record.
RECORD_KEYS = (*TURN_LISTS, "instruction", *_ANSWER_KEYS)
READ_KEYS = (*RECORD_KEYS, *_PROMPTS, *_RESPONSES, *_REJECTED, "history", "system", "tools")


@dataclass(frozen=True)
class Turns:
    """A record's messages.

    Attributes:
        shared: All of them or, in a preference pair, those that come before both answers.
        is_plain: It is text that a trainer takes as it is, with no chat template.
    """

    shared: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    is_plain: bool


def read_turns(record: dict[str, Any], notes: Notes) -> Turns:
    """Each field is taken out of `record` as it is used, so what is left was not counted."""
    if not any(key in record for key in RECORD_KEYS):
        raise Unusable(f"none of the keys {', '.join(RECORD_KEYS)}", f"has {sample([*record])}")
    for key in ("prompt", "completion", "chosen", "rejected"):  # Tables keep turns as JSON text.
        if isinstance(text := record.get(key), str) and text.startswith(("[", "{")):
            record[key] = _as_turns(parsed(text)) or text
    has_turn_list = any(record.get(key) is not None for key in TURN_LISTS)
    has_roles = any(record.get(key) for key in _CHAT_KEYS) or _as_turns(record.get("prompt"))
    is_plain = not (has_turn_list or has_roles)
    system = []
    if record.get("system"):
        notes.oddities["system text in a field of its own"] = ""
        system = [_said(SYSTEM, record.pop("system"), notes)]
    prompt = _prompt(record, notes)
    answers = _answers(record, is_whole=has_turn_list)
    is_plain = is_plain and all(isinstance(answer, str) for answer in answers)

    if len(answers) < 2:
        response = _messages(RESPONSE, answers[0], notes) if answers else []
        return Turns(system + prompt + response, [], [], is_plain)
    if is_plain and not prompt:
        start, *answers = _split_common_start(*answers)
        prompt = [_said(USER, start, notes)] if start else []
    shared, chosen, rejected = _pair(prompt, answers[0], answers[1], notes)
    if chosen == rejected:
        notes.oddities["chosen and rejected are the same"] = ""
    return Turns(([] if shared[:1] == system else system) + shared, chosen, rejected, is_plain)


def _prompt(record: dict[str, Any], notes: Notes) -> list[Message]:
    for key in TURN_LISTS:
        if record.get(key) is not None:
            turns = parsed(record.pop(key))
            if not isinstance(turns, list):
                raise Unusable("turns that are not a list", f"{key}: {sample(turns)}")
            return [to_message(turn, notes) for turn in turns]
    history = parsed(record.pop("history", None)) or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise Unusable("history that is not a list of pairs", sample(history))
    earlier = [
        _said(role, text, notes)
        for pair in history
        for role, text in zip((USER, RESPONSE), pair, strict=True)
    ]
    if (asked := record.get("instruction")) is not None:
        del record["instruction"]
        parts = [to_text(asked, notes), to_text(record.pop("input", None) or "", notes)]
        return [*earlier, _said(USER, "\n".join(filter(None, parts)), notes)]
    for key in _PROMPTS:
        if record.get(key):
            asked = record.pop(key)
            if isinstance(asked, dict) and "messages" in asked:  # OpenAI's preference records.
                record["tools"] = record.get("tools") or asked.get("tools")
                asked = asked["messages"]
            return earlier + _messages(USER, asked, notes)
    if not any(record.get(key) for key in _ANSWER_KEYS):
        raise Unusable("missing or null text", "")
    return earlier


def _answers(record: dict[str, Any], *, is_whole: bool) -> list[Any]:
    """A chosen and a rejected answer, one answer, or none after a list of turns that has it."""
    chosen, rejected = _take(record, _CHOSEN), _take(record, _REJECTED)
    if rejected or (chosen and rejected is not None):
        return [_take(record, _RESPONSES) if chosen is None and not is_whole else chosen, rejected]
    if chosen:
        raise Unusable("chosen with no rejected", "")
    if is_whole:
        return []
    response = _take(record, _RESPONSES)
    if response is None:
        response = next((record[key] for key in _RESPONSES if key in record), None)
    # LLaMA-Factory's older preference records.
    is_pair = isinstance(response, list) and [*map(type, response)] == [str, str]
    return response if is_pair else [response]


def _take(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these that may hold text. A `rejected` that is a flag or a score does not."""
    return next((record.pop(k) for k in keys if isinstance(record.get(k), str | list | dict)), None)


def _pair(
    prompt: list[Message], better: Any, worse: Any, notes: Notes
) -> tuple[list[Message], list[Message], list[Message]]:
    """The turns that both sequences start with, and the rest of each."""
    rejected = _messages(RESPONSE, worse, notes)
    # Without a field of its own, as in ms-swift, the chosen answer ends the list of turns.
    if better is None and prompt and prompt[-1]["role"] == RESPONSE:
        chosen = prompt[-1:]
    else:
        chosen = _messages(RESPONSE, better, notes)
    if prompt[-len(chosen) :] == chosen:
        prompt = prompt[: -len(chosen)]
    elif len(prompt) > 1 and prompt[:-1] == chosen[:-1]:
        if prompt != rejected:
            notes.uncounted.add("a third answer, which ends the list of turns")
        prompt = prompt[:-1]
    sequences = [_after(prompt, answer) for answer in (chosen, rejected)]
    common = common_length(sequences[0][:-1], sequences[1][:-1])
    return sequences[0][:common], sequences[0][common:], sequences[1][common:]


def _after(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The whole sequence. An answer may be a whole conversation, which repeats the prompt."""
    is_repeated = all(message in answer[:-1] for message in prompt)
    return answer if is_repeated else prompt + answer


def _split_common_start(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt, which ends before a space so that no word is cut, and the two answers."""
    common = chosen[: common_length(chosen, rejected)]
    prompt = common[: max(common.rfind(" "), 0)].rstrip()
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    unlike = (place for place, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(unlike, min(len(one), len(other)))


def _messages(role: str, value: Any, notes: Notes) -> list[Message]:
    """From one turn, a list of turns, or what `role` says."""
    turns = _as_turns(value)
    return [to_message(turn, notes) for turn in turns] if turns else [_said(role, value, notes)]


def _as_turns(value: Any) -> list[Any]:
    """Empty where the value is text, or parts of a text."""
    turns = value if isinstance(value, list) else [value]
    has_roles = any(isinstance(t, dict) and (t.get("role") or t.get("from")) for t in turns)
    return turns if has_roles else []


def _said(role: str, content: Any, notes: Notes) -> Message:
    return {"role": role, "content": to_text(content, notes)}
