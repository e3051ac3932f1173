"""The one way by which a dataset's text gets into a finding or an error.

Training data may be private, while releases, registries and Prefect's pages are shared. So text is
withheld, unless the report goes straight to the person who asked for it.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

WITHHELD = "(withheld)"

_may_quote: ContextVar[bool] = ContextVar("may_quote", default=False)


@contextlib.contextmanager
def allow_quoting(is_allowed: bool) -> Iterator[None]:
    """Sets whether reports and errors may quote a dataset's text, within the block."""
    token = _may_quote.set(is_allowed)
    try:
        yield
    finally:
        _may_quote.reset(token)


def quote_or_withhold(text: str) -> str:
    """Returns `text` inside an `allow_quoting(True)` block, and otherwise "(withheld)".

    Datasets may be private, while reports are shared. So use this for any text that comes from a
    dataset, or may hold some, such as a library's error. Empty text stays empty.
    """
    return text if _may_quote.get() or not text else WITHHELD
