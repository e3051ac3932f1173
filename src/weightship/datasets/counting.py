"""Counts the tokens in texts, with no special tokens added and no truncation or padding.

Most byte-level tokenizers never join characters across a *cut*: the position before a space that
follows a visible character. For those, a text is split at its cuts into *words*, and each word's
count is remembered, which is exact and far quicker than encoding. Other tokenizers encode it all.
"""

import functools
import itertools
import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MAX_REMEMBERED_WORDS = 300_000
STRETCH_CHARACTERS = 1 << 17
_OVERLAP_CHARACTERS = 1 << 11
_LONGEST_REMEMBERED_WORD = 40
_SPACE_AFTER_WHITESPACE = re.compile(r" (?<=\s )")
_FIRST_TO_LAST_CUT = re.compile(r"\S .*\S ", re.DOTALL)
# While texts are cut into words, these stand for a space that is no cut, and for a text's start.
_KEPT_SPACE, _START = "\0", "\1"

# The alternatives in pre-tokenizers' regexes that allow counting by word. No match of one runs from
# a visible character into a space, or looks behind itself.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_WORDWISE_ALTERNATIVES = {
    *(_CONTRACTION, r"[^\r\n\p{L}\p{N}]?\p{L}+", r"\p{N}", r"\p{N}{1,3}"),
    *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"),
    *(r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    *(_CASED % kind + end for kind in (("*", "+"), ("+", "*")) for end in ("", _CONTRACTION + "?")),
}

_Count = Callable[[list[str]], list[int]]


class TokenCounter:
    """Counts the tokens in texts, and on request the uses of each token. Threads may share it.

    Making one switches off the tokenizer's own truncation and padding.

    Attributes:
        uses: How often `count_with_uses` has met each token id.
    """

    def __init__(self, tokenizer: Any) -> None:
        """Wraps a transformers tokenizer, and switches off its truncation and padding."""
        self.uses: Counter[int] = Counter()
        self._uses_lock = threading.Lock()
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._by_word = False
        self._remembered: dict[str, int] = {}
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._by_word = can_count_by_word(self._backend)

    def count(self, texts: list[str]) -> list[int]:
        """Returns the number of tokens in each text, with no special tokens added."""
        return self._count_in_stretches(texts, self._count, self._count)

    def count_overlapping(self, texts: list[tuple[str, Sequence[str]]]) -> list[int]:
        """Returns the number of tokens in each text, faster where the texts share long passages.

        Args:
            texts: Pairs of a text and the passages that it may contain, such as a templated chat
                and its turns. A passage that several texts share is tokenized once, if the
                tokenizer allows. The passages do not change the result.
        """
        if not self._by_word:
            return self.count([text for text, _ in texts])
        pieces = [_split_out_parts(text, parts) for text, parts in texts]
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(pieces)))
        counts = dict(zip(distinct, self.count(distinct), strict=True))
        return [sum(counts[piece] for piece in own) for own in pieces]

    def count_with_uses(self, texts: list[str]) -> list[int]:
        """Returns the number of tokens in each text, and tallies each token id in `uses`."""
        add, take_back = (functools.partial(self._count_uses, sign) for sign in (1, -1))
        return self._count_in_stretches(texts, add, take_back)

    def _count_in_stretches(
        self, texts: list[str], count: _Count, count_overlap: _Count
    ) -> list[int]:
        """Returns the number of tokens in each text, counting a long text in pieces to save memory.

        Each piece is counted together with the end of the one before, and the count of that overlap
        alone is subtracted.

        Args:
            count: Returns the token counts of a list of pieces.
            count_overlap: Does the same for overlaps, and undoes any side effect that `count` had.
        """
        totals = count([text[:STRETCH_CHARACTERS] for text in texts]) if texts else []
        for index, text in enumerate(texts):
            for start in range(STRETCH_CHARACTERS, len(text), STRETCH_CHARACTERS):
                joined = text[start - _OVERLAP_CHARACTERS : start + STRETCH_CHARACTERS]
                totals[index] += count([joined])[0]
                totals[index] -= count_overlap([joined[:_OVERLAP_CHARACTERS]])[0]
        return totals

    def _count(self, texts: list[str]) -> list[int]:
        """Returns the number of tokens in each text.

        It adds up remembered counts of words if that is exact for this tokenizer and these texts,
        and otherwise encodes the texts.
        """
        if self._by_word and not any(_KEPT_SPACE in text or _START in text for text in texts):
            return self._count_by_word(texts)
        return [len(encoding) for encoding in self._encode(texts)]

    def _count_uses(self, sign: int, texts: list[str]) -> list[int]:
        """Returns each text's token count, and tallies each token id in `uses`.

        With a `sign` of -1 the ids are subtracted from the tally, and with 1 they are added.
        """
        ids = [getattr(encoding, "ids", encoding) for encoding in self._encode(texts)]
        with self._uses_lock:
            change = self.uses.update if sign > 0 else self.uses.subtract
            change(itertools.chain.from_iterable(ids))
        return [len(row) for row in ids]

    def _encode(self, texts: list[str]) -> Sequence[Any]:
        """Tokenizes each text, with no special tokens added.

        Each result is a `tokenizers.Encoding`, or a list of ids for a slow, Python tokenizer.
        """
        if self._backend is not None:
            return self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [self._tokenizer.encode(t, add_special_tokens=False, verbose=False) for t in texts]

    def _count_by_word(self, texts: list[str]) -> list[int]:
        """Returns each text's token count as the sum of its words' counts, encoding only new words.

        A word runs up to a space that follows a visible character: "a b" has "a" and " b". The
        counts of short words are remembered between calls, since most recur.
        """
        words: list[str] = []
        starts = []
        for text in texts:
            starts.append(len(words))
            words += (_START + _SPACE_AFTER_WHITESPACE.sub(_KEPT_SPACE, text)).split(" ")
        lookups = map(self._remembered.get, words, itertools.repeat(-1))
        counts = np.fromiter(lookups, np.int64, len(words))
        positions = np.flatnonzero(counts < 0)
        missing = [words[position] for position in positions.tolist()]
        new = list(dict.fromkeys(missing))
        spelled = [(w[1:] if w[:1] == _START else f" {w}").replace(_KEPT_SPACE, " ") for w in new]
        learned = dict(zip(new, map(len, self._encode(spelled)), strict=True))
        counts[positions] = [learned[word] for word in missing]
        if len(self._remembered) > MAX_REMEMBERED_WORDS:
            self._remembered.clear()
        self._remembered |= {w: n for w, n in learned.items() if len(w) <= _LONGEST_REMEMBERED_WORD}
        return np.add.reduceat(counts, starts).tolist()


def can_count_by_word(backend: Any) -> bool:
    """Tells whether a tokenizer is known to give the same tokens if it is fed word by word.

    A text is split before each space that follows a visible character: "a b" gives "a" and " b".
    Only certain byte-level pipelines are known to allow that. `backend` is a
    `tokenizers.Tokenizer`.
    """
    if getattr(backend.model, "dropout", None):
        return False
    for token in backend.get_added_tokens_decoder().values():
        if token.rstrip or token.single_word or re.search(r"\S ", token.content):
            return False
    if any(step["type"] != "NFC" for step in _component_steps(backend.normalizer, "normalizers")):
        return False
    match _component_steps(backend.pre_tokenizer, "pretokenizers"):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            alternatives = set(re.split(r"\|(?!')", regex))
            return alternatives <= _WORDWISE_ALTERNATIVES and r"\s+" in alternatives
    return False


def _split_out_parts(text: str, parts: Sequence[str]) -> list[str]:
    """Splits `text` between words, so that the passages `parts` in it can be counted separately.

    Each part that is found, in order, gives a piece without its first and last word: "a b c d"
    gives " b c". A part with too few spaces gives none. The last piece is all the rest of `text`,
    joined. For a tokenizer that never merges across words, the pieces' token counts add up to the
    text's own.
    """
    inner, rest, position = [], [], 0
    for part in parts:
        found = _FIRST_TO_LAST_CUT.search(part)
        if found and (start := text.find(found[0], position)) >= 0:
            inner.append(found[0][1:-1])
            rest.append(text[position : start + 1])
            position = start + len(found[0]) - 1
    return [*inner, "".join([*rest, text[position:]])]


def _component_steps(component: Any, key: str) -> list[dict[str, Any]]:
    """Returns the settings of each step of a normalizer or pre-tokenizer, as JSON objects.

    If `component` is a `Sequence`, `key` is the name under which it lists its steps, such as
    "normalizers". Any other component is one step, and None has none.
    """
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get(key, [state])
