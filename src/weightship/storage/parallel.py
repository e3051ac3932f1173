"""Works on several files, or parts of one, at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Calls a function on each item in a pool of threads, and returns the results in order.

    Once a failure or Ctrl-C reaches the caller, no more calls are started, and those under way are
    not waited for.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_ahead(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 32
) -> Iterator[Result]:
    """Yields `work` of each item in order. Unlike `pool.map`, it runs only `ahead` items ahead."""
    started: deque[Future[Result]] = deque()
    for item in items:
        started.append(pool.submit(work, item))
        if len(started) > ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
