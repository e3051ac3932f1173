"""A model's output at one position, in a form in which records and servers can be compared.

For a text generator that is the log-probabilities of the likeliest next tokens. They are compared
as logarithms, so the runners-up to a certain token, such as `<think>`, count as much as any other.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from weightship.release.evidence import Probes, Recorded, unpack

# The key of a passage or of the texts, and the number of a cut or of a text.
Position = tuple[str, int]
# The digest of any token whose text servers spell in different ways.
UNSPELT = 0

# Of an embedding. Noise and fine-tuning move all dimensions, so these tell as much as the rest.
_DIMENSIONS = 64
_SPECIAL_TOKEN = re.compile(r"[<\[].+[>\]]")


@dataclass(frozen=True)
class Output:
    """What a model gave at one position.

    Attributes:
        values: Log-probabilities by token, or the components of a vector by their number.
        floor: What is known of any value that is not listed: it is no higher.
    """

    values: Mapping[int, float]
    floor: float = -math.inf


Outputs = Mapping[Position, Output]


def text_digest(text: str) -> int:
    """Returns the number that stands for a token, where a server gives its text and not its id.

    Servers differ on the space before a token, so that is left out. They also differ on special
    tokens and on bytes that are half a character, which are `UNSPELT`.
    """
    text = text.strip()
    if not text or "\ufffd" in text or _SPECIAL_TOKEN.fullmatch(text):
        return UNSPELT
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:3], "big")


def by_id(tokens: Iterable[tuple[int, float]]) -> Output:
    """Returns the output that lists these ids with their log-probabilities."""
    values = dict(tokens)
    return Output(values, min(values.values()))


def by_text(tokens: Iterable[tuple[int, float]]) -> Output:
    """Returns the output that lists these digests. Of two equal ones, the likelier counts."""
    rising = sorted(tokens, key=lambda token: token[1])
    return Output({digest: value for digest, value in rising if digest != UNSPELT}, rising[0][1])


def sentence_numbers(answer: Iterable[float] | float) -> list[float]:
    """Returns the numbers that are kept of an embedding or of a reranker's score.

    A vector is normalised, as servers do. A score is put on a logarithmic scale, on which the noise
    of a probability near 0 is as large as any other's.
    """
    if not isinstance(answer, Iterable):
        return [math.asinh(1e6 * answer)]
    vector = [float(value) for value in answer]
    length = math.hypot(*vector) or 1
    return [value / length for value in vector[:_DIMENSIONS]]


def recorded_outputs(recorded: Recorded, probes: Probes, *, with_ids: bool) -> Outputs:
    """Returns a model's recorded output at each position of `probes` that it has answered.

    Tokens are named by their ids, or without `with_ids` by the digests of their texts.
    """
    found: dict[Position, Output] = {}
    for number, row in enumerate(_rows(recorded, probes.texts_key, len(probes.texts))):
        found[probes.texts_key, number] = Output(dict(enumerate(row)))
    for passage in probes.passages:
        for number, row in enumerate(_rows(recorded, passage.key, len(passage.cut_lengths()))):
            names = map(int, row[0::3] if with_ids else row[1::3])
            tokens = zip(names, row[2::3], strict=False)
            found[passage.key, number] = by_id(tokens) if with_ids else by_text(tokens)
    return found


def distance(one: Output, other: Output) -> float:
    """Returns the root mean square of the differences between two outputs."""
    first, second = _aligned(one, other)
    return math.dist(first, second) / math.sqrt(len(first) or 1)


def share_of_the_way(found: Output, start: Output, old: Output, new: Output) -> float | None:
    """Returns how far `found` has moved from `start`, as a share of the move from `old` to `new`.

    Only the part of the move that lies in that direction counts, which leaves out most noise. The
    result is None if `old` and `new` do not differ.
    """
    columns = _aligned(found, start, old, new)
    moves = [(f - s, n - o) for f, s, o, n in zip(*columns, strict=True)]
    length = sum(step * step for _, step in moves)
    return sum(moved * step for moved, step in moves) / length if length else None


def _aligned(*outputs: Output) -> Sequence[Sequence[float]]:
    """Returns each output's values for the same tokens.

    Below the highest floor, some value is not known. So all values are raised to that floor, and
    two lists that end at different tokens still agree.
    """
    floor = max(each.floor for each in outputs)
    absent = floor if floor > -math.inf else 0  # A vector that is shorter than the others.
    names = sorted({n for each in outputs for n, value in each.values.items() if value > floor})
    return [[max(each.values.get(name, absent), floor) for name in names] for each in outputs]


def _rows(recorded: Recorded, key: str, count: int) -> list[list[float]]:
    """Returns the `count` rows of a model's table, or none if it has no such table."""
    numbers = unpack(recorded.tables.get(key, ""))
    width = len(numbers) // count if count else 0
    return [numbers[row * width : (row + 1) * width] for row in range(count)] if width else []
