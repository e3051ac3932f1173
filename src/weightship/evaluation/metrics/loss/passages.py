"""A record as a language model sees it, and which of its tokens are the responses'."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.datasets.conversations import Conversation
from weightship.datasets.layouts import common_length
from weightship.datasets.messages import RESPONSE, Message, counted_text
from weightship.evaluation.metrics.loss.hidden_text import hidden_text

# Stands for a response's text, to show what a template puts around it. One character of Unicode's
# private use area, which survives a template that trims, cuts or changes case.
_PLACEHOLDER = "\ue000"


@dataclass(frozen=True)
class Response:
    """Where a response lies among a passage's tokens.

    Attributes:
        closing: The first token after its text, where the template starts to close the turn.
    """

    text: str
    start: int
    closing: int
    end: int


@dataclass(frozen=True)
class Passage:
    """Token ids, and for each whether it is scored.

    Attributes:
        responses: Empty for plain text, which has no place where a model should stop.
        offset: Of a window, where it starts in the passage that it was cut from.
    """

    ids: list[int]
    is_scored: list[bool]
    responses: tuple[Response, ...] = ()
    offset: int = 0

    def windows(self, length: int) -> Iterator["Passage"]:
        """Each token is scored once, with at least half a window before it.

        Cutting a record short would score other text under each vocabulary.
        """
        done = 1  # Nothing predicts the first token.
        while done < len(self.ids):
            stop = length if done == 1 else done + length // 2
            start = stop - length
            is_scored = [False] * (done - start) + self.is_scored[done:stop]
            if any(is_scored):
                yield Passage(self.ids[start:stop], is_scored, offset=start)
            done = stop


@dataclass(frozen=True)
class Rendering:
    """A record's passages. There are none if the chat template rejects the record.

    Attributes:
        size: The bytes of the responses that the passages hold.
        lost: Those of them that the tokenizer does not give back, such as capitals.
        hidden: A checksum of where the template leaves out text. Zero if it leaves out none.
        restored: If it leaves out any, the record with those responses put back word for word.
    """

    passages: Sequence[Passage] = ()
    size: int = 0
    lost: int = 0
    hidden: int = 0
    restored: "Rendering | None" = None


@dataclass(frozen=True)
class _Turn:
    """A conversation up to the end of a response, and that response's place in its characters."""

    conversation: str
    response: Response


def rendering_of(example: Conversation | str, tokenizer: Any) -> Rendering:
    if isinstance(example, str):
        ids = tokenizer(example)["input_ids"]
        size = _size(example) - _size(tokenizer.decode(ids[:1], skip_special_tokens=True))
        lost = lost_bytes(example, example, ids, tokenizer)
        return Rendering([Passage(ids, [True] * len(ids))], size, lost)
    if example.is_plain or not tokenizer.chat_template:
        return _plain(spoken(example), tokenizer, "" if example.is_plain else "\n")
    try:
        return _templated(example, tokenizer)
    except ChatRejected:
        return Rendering()


def lost_bytes(text: str, rendered: str, ids: list[int], tokenizer: Any) -> int:
    """Counts the bytes of `text` that are in `rendered`, but do not come back from its tokens."""
    back = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    # Templates and tokenizers trim, at no loss of meaning.
    given = Counter(text.strip().encode()) & Counter(rendered.encode(errors="replace"))
    return (given - Counter(back.encode())).total()


def spoken(example: Conversation) -> list[tuple[str, str]]:
    """Roles and texts. Of a preference pair, the chosen answer."""
    turns = [
        (turn["role"], text) for turn, text in zip(example.messages, example.texts, strict=True)
    ]
    return example.sequences(turns)[0]


def _plain(spoken_turns: list[tuple[str, str]], tokenizer: Any, separator: str) -> Rendering:
    text, turns = "", []
    for role, said in spoken_turns:
        if role == RESPONSE:
            turns.append(_verbatim(text, said, tokenizer.eos_token or "", len(text)))
        text = turns[-1].conversation if role == RESPONSE else text + said + separator
    bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
    return _tokenized(turns, tokenizer, bos)


def _templated(example: Conversation, tokenizer: Any) -> Rendering:
    """A response is what follows the generation prompt, to the end of its turn."""
    messages = example.sequences(example.messages)[0]

    def render(conversation: list[Message], **options: bool) -> str:
        return render_chat(tokenizer, conversation, tools=example.tools, **options)

    shown, restored, omissions = [], [], []
    for number, message in enumerate(messages):
        if message["role"] != RESPONSE:
            continue
        before, said = messages[:number], counted_text(message)
        prompt = render(before, add_generation_prompt=True) if before else ""
        whole = render([*before, message])
        opening, closing = _frame(render, before, prompt, tokenizer.eos_token or "")
        start = common_length(prompt, whole)
        # A tool call may be closed in another way, and then by one token at least.
        closed = common_length(closing[::-1], whole[start:][::-1]) or bool(closing)
        shown.append(_Turn(whole, Response(said, start, len(whole) - closed, len(whole))))
        omissions.append(hidden_text(message, whole[start:], prompt))
        verbatim = _verbatim(opening, said, closing, common_length(prompt, opening))
        restored.append(verbatim if omissions[-1].places else shown[-1])
    rendering = _tokenized(shown, tokenizer)
    if restored == shown or not any(any(each.is_scored) for each in rendering.passages):
        return rendering
    # Even if both templates show nothing of a record, their frames alone must not decide.
    if all(each.is_everything for each in omissions):
        return _tokenized(restored, tokenizer)
    return replace(
        rendering,
        size=rendering.size - sum(each.size for each in omissions),
        hidden=zlib.crc32(str([each.places for each in omissions]).encode()) + 1,
        restored=_tokenized(restored, tokenizer),
    )


def _frame(
    render: Callable[[list[Message]], str], before: list[Message], prompt: str, eos: str
) -> tuple[str, str]:
    """Returns what a template puts before and after the text of a response to these messages."""
    # If the template shows no text, that of an empty response would stand before its EOS.
    for content, mark in ((_PLACEHOLDER, _PLACEHOLDER), ("", eos)):
        with contextlib.suppress(ChatRejected):
            frame = render([*before, {"role": RESPONSE, "content": content}])
            if mark and (place := frame.rfind(mark)) >= common_length(prompt, frame):
                return frame[:place], frame[place + len(content) :]
    return prompt, eos


def _verbatim(opening: str, said: str, closing: str, start: int) -> _Turn:
    text = opening + said + closing
    return _Turn(text, Response(said, start, len(text) - len(closing), len(text)))


def _tokenized(turns: list[_Turn], tokenizer: Any, bos: Sequence[int] = ()) -> Rendering:
    # Some templates rewrite earlier turns, to drop their reasoning for one.
    groups: list[list[_Turn]] = []
    for turn in turns:
        if not (groups and turn.conversation.startswith(groups[-1][-1].conversation)):
            groups.append([])
        groups[-1].append(turn)
    passages, lost = [_passage(group, tokenizer, bos) for group in groups], 0
    for group, passage in zip(groups, passages, strict=True):
        for turn, response in zip(group, passage.responses, strict=True):
            rendered = turn.conversation[turn.response.start :]
            ids = passage.ids[response.start : response.end]
            lost += lost_bytes(response.text, rendered, ids, tokenizer)
    return Rendering(passages, sum(_size(turn.response.text) for turn in turns), lost)


def _passage(turns: list[_Turn], tokenizer: Any, bos: Sequence[int]) -> Passage:
    text = turns[-1].conversation

    def encoded(end: int) -> list[int]:
        return [*bos, *tokenizer(text[:end], add_special_tokens=False)["input_ids"]]

    ids = encoded(len(text))
    is_scored, responses = [False] * len(ids), []
    for in_text in (turn.response for turn in turns):
        # A token that reaches from the prompt into the response is the response's.
        places = (in_text.start, in_text.closing, in_text.end)
        start, closing, end = (common_length(encoded(place), ids) for place in places)
        is_scored[start:end] = [True] * (end - start)
        responses.append(Response(in_text.text, start, min(max(closing, start), end), end))
    return Passage(ids, is_scored, tuple(responses))


def _size(text: str) -> int:
    return len(text.encode())
