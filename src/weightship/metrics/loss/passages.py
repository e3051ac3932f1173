"""Turns a held-out record into the tokens that a language model sees, and marks those to score.

Start at `render_example`. Only the responses of a chat are scored, under the model's own template.
A template may leave out part of a response, such as its reasoning. `find_hidden_text` notices that,
and the record is then also rendered with the text put back, so that two models with different
templates can be compared on the same text.
"""

import contextlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.chat_templates import ChatRejected, render_chat
from weightship.datasets.conversations import Conversation
from weightship.datasets.layouts import common_length
from weightship.datasets.messages import ASSISTANT, Message, counted_text

# Stands for a response's text, to show what a template puts around it. One character of Unicode's
# private use area, which survives a template that trims, cuts or changes case.
_PLACEHOLDER = "\ue000"

# Templates take inline reasoning apart at these tags, and put their own whitespace around it.
_REASONING_TAGS = re.compile(r"(</?think>)")
_WORDS = re.compile(r"\w+")


@dataclass(frozen=True)
class ResponseSpan:
    """A response, and where it lies among a passage's tokens (in a `_Turn`, its characters).

    Attributes:
        text: What the response says, including any reasoning and tool calls.
        start: The first position after the prompt.
        closing: The first position after the text, where the template starts to close the turn.
        end: The first position after the turn.
    """

    text: str
    start: int
    closing: int
    end: int


@dataclass(frozen=True)
class Passage:
    """A sequence of token ids that the model reads, with a mark on each token that is scored.

    Attributes:
        responses: The responses in it. Empty for plain text, which has no point where a model
            should stop.
        offset: For a window, where it starts in the passage that it was cut from.
    """

    ids: list[int]
    is_scored: list[bool]
    responses: tuple[ResponseSpan, ...] = ()
    offset: int = 0

    def windows(self, length: int) -> Iterator["Passage"]:
        """Cuts the passage into overlapping windows of at most `length` tokens.

        No token is scored twice, and the very first never is. After the first window, a scored
        token has at least half a window before it. Windows with nothing to score are left out.
        Truncating the record instead would score different text under each vocabulary.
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
    """One record, as a model's chat template and tokenizer present it.

    Attributes:
        passages: Usually one. There are several if the template rewrites earlier turns, and none if
            it rejects the record.
        size: How many bytes of the responses the passages hold.
        lost: How many of those bytes the tokenizer does not give back, such as capitals.
        hidden: A checksum of where the template leaves out text. Zero if it leaves out none.
        restored: If the template leaves out text, the record with those responses put back word for
            word.
    """

    passages: Sequence[Passage] = ()
    size: int = 0
    lost: int = 0
    hidden: int = 0
    restored: "Rendering | None" = None


@dataclass(frozen=True)
class _Turn:
    """A conversation's text up to the end of a response, and that response's span in characters."""

    conversation: str
    response: ResponseSpan


@dataclass(frozen=True)
class HiddenText:
    """What a chat template left out of one response. Equal values mean the same missing text.

    Attributes:
        size: How many bytes are missing.
        positions: For each piece of the response that is not there as written, the piece's index
            and then the indices of its missing words. Empty if the response is whole.
        is_everything: Whether not a word of the response is there.
    """

    size: int
    positions: tuple[tuple[int, ...], ...]
    is_everything: bool


def render_example(example: Conversation | str, tokenizer: Any) -> Rendering:
    """Tokenizes a held-out example, and marks the tokens to score.

    All of a plain text is scored, but only the responses of a conversation. The result has no
    passages if the chat template rejects the conversation.
    """
    if isinstance(example, str):
        ids = tokenizer(example)["input_ids"]
        size = _utf8_size(example) - _utf8_size(tokenizer.decode(ids[:1], skip_special_tokens=True))
        lost = count_lost_bytes(example, example, ids, tokenizer)
        return Rendering([Passage(ids, [True] * len(ids))], size, lost)
    if example.is_plain or not tokenizer.chat_template:
        return _render_without_template(
            roles_and_texts(example), tokenizer, "" if example.is_plain else "\n"
        )
    try:
        return _render_with_template(example, tokenizer)
    except ChatRejected:
        return Rendering()


def count_lost_bytes(text: str, rendered: str, ids: list[int], tokenizer: Any) -> int:
    """Counts the bytes of `text` that the tokenizer loses, such as capitals that it lowercases.

    `rendered` is the text as the chat template shows it, and `ids` are its tokens. A byte is lost
    if it is in both `text` and `rendered`, but decoding `ids` does not give it back. Whitespace
    around `text` does not count.
    """
    back = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    # Surrounding space does not count: templates and tokenizers trim it, at no loss of meaning.
    given = Counter(text.strip().encode()) & Counter(rendered.encode(errors="replace"))
    return (given - Counter(back.encode())).total()


def roles_and_texts(example: Conversation) -> list[tuple[str, str]]:
    """Returns each turn's role and text, with only the chosen answer of a preference pair."""
    turns = [
        (turn["role"], text) for turn, text in zip(example.messages, example.texts, strict=True)
    ]
    return example.sequences(turns)[0]


def find_hidden_text(response: Message, rendered: str, prompt: str) -> HiddenText:
    """Finds the text of a response that a chat template leaves out or changes.

    Args:
        response: The assistant's message, with any reasoning and tool calls.
        rendered: What the template puts after `prompt` for this message.
        prompt: The rendered generation prompt, which may already hold the opening `<think>`.
    """
    pieces = list(_response_pieces(response))
    missing = []
    # The longest first, and each use is struck out, so that no piece is found inside another.
    for number, spellings in sorted(enumerate(pieces), key=lambda each: -len(each[1][0])):
        is_prefilled = spellings == ("<think>",) and prompt.rstrip().endswith("<think>")
        if found := next((spelling for spelling in spellings if spelling in rendered), None):
            rendered = rendered.replace(found, "\0", 1)
        elif not is_prefilled:
            missing.append(number)
    left = Counter(_WORDS.findall(rendered))
    size, positions, is_everything = 0, [], len(missing) == len(pieces)
    for number in missing:
        piece, absent = pieces[number][0], []
        size += len(piece.encode())
        for position, word in enumerate(_WORDS.findall(piece)):
            if left[word]:
                left[word] -= 1
                size -= len(word.encode())
                is_everything = False
            else:
                absent.append(position)
        positions.append((number, *absent))
    return HiddenText(size, tuple(positions), is_everything)


def _render_without_template(
    spoken_turns: list[tuple[str, str]], tokenizer: Any, separator: str
) -> Rendering:
    """Joins (role, text) turns with no chat template, and tokenizes them to score the responses.

    EOS follows each of the assistant's turns, and `separator` each other turn.
    """
    text, turns = "", []
    for role, said in spoken_turns:
        if role == ASSISTANT:
            turns.append(_verbatim_turn(text, said, tokenizer.eos_token or "", len(text)))
        text = turns[-1].conversation if role == ASSISTANT else text + said + separator
    bos = [i for i in tokenizer("")["input_ids"][:1] if i == tokenizer.bos_token_id]
    return _tokenize_turns(turns, tokenizer, bos)


def _render_with_template(example: Conversation, tokenizer: Any) -> Rendering:
    """Renders a conversation with its chat template, and tokenizes it to score the responses.

    A response is what follows the generation prompt, to the end of its turn. If the template leaves
    out some of that text, such as reasoning, the result's `restored` is a second rendering with the
    text put back. A response that it leaves out whole is put back in both. Raises ChatRejected if
    the template rejects the conversation.
    """
    messages = example.sequences(example.messages)[0]

    def render(conversation: list[Message], **options: bool) -> str:
        """Returns `conversation` as text under the chat template, with the example's tools."""
        return render_chat(tokenizer, conversation, tools=example.tools, **options)

    shown, restored, omissions = [], [], []
    for number, message in enumerate(messages):
        if message["role"] != ASSISTANT:
            continue
        before, said = messages[:number], counted_text(message)
        prompt = render(before, add_generation_prompt=True) if before else ""
        whole = render([*before, message])
        opening, closing = _text_around_response(render, before, prompt, tokenizer.eos_token or "")
        start = common_length(prompt, whole)
        # A tool call may not end with the usual closing. Its last token then counts as the closing.
        closed = common_length(closing[::-1], whole[start:][::-1]) or bool(closing)
        shown.append(_Turn(whole, ResponseSpan(said, start, len(whole) - closed, len(whole))))
        omissions.append(find_hidden_text(message, whole[start:], prompt))
        verbatim = _verbatim_turn(opening, said, closing, common_length(prompt, opening))
        restored.append(verbatim if omissions[-1].positions else shown[-1])
    rendering = _tokenize_turns(shown, tokenizer)
    if restored == shown or not any(any(each.is_scored) for each in rendering.passages):
        return rendering
    # If both models' templates hid a whole response, only the tokens around it would be compared.
    if whole_ones := [number for number, each in enumerate(omissions) if each.is_everything]:
        for number in whole_ones:
            shown[number], omissions[number] = restored[number], HiddenText(0, (), False)
        rendering = _tokenize_turns(shown, tokenizer)
    if restored == shown:
        return rendering
    return replace(
        rendering,
        size=rendering.size - sum(each.size for each in omissions),
        hidden=zlib.crc32(str([each.positions for each in omissions]).encode()) + 1,
        restored=_tokenize_turns(restored, tokenizer),
    )


def _text_around_response(
    render: Callable[[list[Message]], str], before: list[Message], prompt: str, eos: str
) -> tuple[str, str]:
    """Returns the text that a chat template puts before and after the assistant's next response.

    `before` is the conversation so far, and the first part includes it. Both parts are found by
    calling `render` with a placeholder as the response. If the template drops both that and `eos`,
    or rejects the chat, the result is (`prompt`, `eos`), where `prompt` is the rendered generation
    prompt.
    """
    # A template may drop the placeholder. The text then belongs before an empty response's EOS.
    for content, mark in ((_PLACEHOLDER, _PLACEHOLDER), ("", eos)):
        with contextlib.suppress(ChatRejected):
            frame = render([*before, {"role": ASSISTANT, "content": content}])
            if mark and (position := frame.rfind(mark)) >= common_length(prompt, frame):
                return frame[:position], frame[position + len(content) :]
    return prompt, eos


def _verbatim_turn(opening: str, said: str, closing: str, start: int) -> _Turn:
    """Builds a chat's text as `opening + said + closing`, with the response `said` unchanged.

    `opening` is all that comes before the response, and `closing` ends its turn. The text to score
    runs from character `start` to the end.
    """
    text = opening + said + closing
    return _Turn(text, ResponseSpan(said, start, len(text) - len(closing), len(text)))


def _tokenize_turns(turns: list[_Turn], tokenizer: Any, bos: Sequence[int] = ()) -> Rendering:
    """Tokenizes a record's turns into sequences for the model, with the responses marked.

    Each of `turns` holds the conversation up to one response. They share one sequence as long as
    each one's text continues that of the turn before. `bos` goes before each sequence. The result
    also counts the responses' bytes, and those of them that decoding does not give back.
    """
    # Some templates rewrite earlier turns, for example to drop their reasoning.
    groups: list[list[_Turn]] = []
    for turn in turns:
        if not (groups and turn.conversation.startswith(groups[-1][-1].conversation)):
            groups.append([])
        groups[-1].append(turn)
    passages, lost = [_build_passage(group, tokenizer, bos) for group in groups], 0
    for group, passage in zip(groups, passages, strict=True):
        for turn, response in zip(group, passage.responses, strict=True):
            rendered = turn.conversation[turn.response.start :]
            ids = passage.ids[response.start : response.end]
            lost += count_lost_bytes(response.text, rendered, ids, tokenizer)
    return Rendering(passages, sum(_utf8_size(turn.response.text) for turn in turns), lost)


def _build_passage(turns: list[_Turn], tokenizer: Any, bos: Sequence[int]) -> Passage:
    """Tokenizes a conversation as one sequence after `bos`, and marks the responses' tokens.

    Each of `turns` holds the conversation up to one response, so the last has the whole text. Each
    response's span is converted from characters to tokens.
    """
    text = turns[-1].conversation

    def encoded(end: int) -> list[int]:
        """Returns the token ids of the conversation's first `end` characters, after `bos`."""
        return [*bos, *tokenizer(text[:end], add_special_tokens=False)["input_ids"]]

    ids = encoded(len(text))
    is_scored, responses = [False] * len(ids), []
    for in_text in (turn.response for turn in turns):
        # A token that reaches from the prompt into the response is the response's.
        positions = (in_text.start, in_text.closing, in_text.end)
        start, closing, end = (common_length(encoded(position), ids) for position in positions)
        is_scored[start:end] = [True] * (end - start)
        responses.append(ResponseSpan(in_text.text, start, min(max(closing, start), end), end))
    return Passage(ids, is_scored, tuple(responses))


def _utf8_size(text: str) -> int:
    return len(text.encode())


def _response_pieces(response: Message) -> Iterator[tuple[str, ...]]:
    """Yields the pieces of an assistant's message to look for in a chat template's output.

    The pieces are the reasoning, the text, and the names, keys and values of tool calls. Each comes
    as a tuple of the ways in which it may be written, such as plain and JSON-escaped.
    """
    text_alone = response | {"tool_calls": ()}
    for text in (counted_text(text_alone | {"content": ""}), response["content"]):
        yield from ((piece,) for piece in map(str.strip, _REASONING_TAGS.split(text)) if piece)
    for call in response.get("tool_calls", ()):
        for value in _keys_and_values([call["function"]["name"], call["function"]["arguments"]]):
            if spellings := _spellings(value):
                yield spellings


def _keys_and_values(value: Any) -> Iterator[Any]:
    """Yields the keys and the scalar values in a tool call's JSON, at any depth, except nulls.

    They are what to look for in a rendered chat, since each template has its own syntax around
    them.
    """
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list):
            pending += value
        elif value is not None:  # Parquet fills in a null for each key that another record has.
            yield value


def _spellings(value: Any) -> tuple[str, ...]:
    """Returns the ways in which a chat template may write one key or value of a tool call.

    They are the plain text, and its escaped forms in JSON and in Python. Blank text gives an empty
    tuple.
    """
    if not isinstance(value, str):
        return str(value), json.dumps(value, default=str)
    if not (text := value.strip()):
        return ()
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return text, *(each[1:-1] for each in quoted)
