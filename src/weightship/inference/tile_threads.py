"""Gives each thread whole tiles to work on, so that one reads while the others multiply.

Left to torch, all threads share each small product, and all wait while the next tile is read.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from weightship.tensors.threads import one_torch_thread

# Tiles are read one at a time, which cannot keep more threads busy.
_MAX_THREADS = 8
# torch's own threads spin for a moment after their last work, which spoils a shorter turn.
_MIN_TILES_PER_THREAD = 5


def for_each_tile(
    starts: range, read: Callable[[int], torch.Tensor], work: Callable[[int, torch.Tensor], None]
) -> None:
    """Calls `read` in order and never twice at once; `work` gets each start and what was read."""
    threads = min(torch.get_num_threads(), len(starts) // _MIN_TILES_PER_THREAD, _MAX_THREADS)
    if threads < 2:
        for start in starts:
            work(start, read(start))
        return
    waiting, reading = deque(starts), threading.Lock()

    def next_tile() -> tuple[int, torch.Tensor] | None:
        with reading:
            return (start := waiting.popleft(), read(start)) if waiting else None

    def take_turns() -> None:
        try:
            torch.set_num_threads(1)  # Each thread has a count of its own.
            while tile := next_tile():
                work(*tile)
        finally:
            with reading:
                waiting.clear()  # After an error or an interrupt, the other threads stop too.

    with one_torch_thread(), ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(take_turns) for _ in range(threads - 1)]
        take_turns()
    for other in others:
        other.result()
