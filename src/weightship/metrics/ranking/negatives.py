"""Finds wrong documents for a reranker to rank: those that a keyword search would hand it.

Random ones would be so easy that every model scored 1, and the whole corpus would cost a forward
pass for each query and document. The search is BM25, which needs no model, so a release and its
baseline rank the same documents.
"""

import collections
import math
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

NEGATIVES = 10

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_K1, _B = 1.2, 0.75  # BM25's usual constants.
_DECIMALS = 6  # So that no machine's rounding decides between two documents.


def keyword_search(corpus: Sequence[str]) -> Callable[[str, Collection[int]], list[int]]:
    """Indexes a corpus, and returns a search for a query's `NEGATIVES` nearest wrong documents.

    The search takes a query and the places of its right documents, and returns places too.
    """
    postings: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
    lengths = np.zeros(len(corpus))
    for place, document in enumerate(corpus):
        words = _WORD.findall(document.casefold())
        lengths[place] = len(words)
        for word, count in collections.Counter(words).items():
            postings[word].append((place, count))
    damping = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))
    index = {}
    for word, found in postings.items():
        places, counts = np.array(found).T
        rarity = math.log(1 + (len(corpus) - len(found) + 0.5) / (len(found) + 0.5))
        index[word] = places, rarity * counts / (counts + damping[places])

    def search(query: str, right: Collection[int]) -> list[int]:
        """Returns the places of the documents that best match a query, other than `right`."""
        scores = np.zeros(len(corpus))
        for word in sorted(index.keys() & set(_WORD.findall(query.casefold()))):
            places, weights = index[word]
            scores[places] += weights
        nearest = np.argsort(-scores.round(_DECIMALS), kind="stable")[: NEGATIVES + len(right)]
        return [place for place in nearest.tolist() if place not in right][:NEGATIVES]

    return search
