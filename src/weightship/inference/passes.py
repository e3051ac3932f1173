"""Runs forward passes side by side, so that a weight is still cached when the next one needs it.

A check names its passes first and asks for their results later. Each pass keeps its result; one
that was not run here, or that failed, runs when it is asked.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from weightship.errors import CalledOff
from weightship.inference.on_disk import before_reading
from weightship.model.architecture import architecture_of
from weightship.model.isolation import isolated
from weightship.model.libraries import quietly
from weightship.model.plan import Plan
from weightship.tensors.lazy import Tensor
from weightship.tensors.threads import repeatable_arithmetic
from weightship.writer.growing import GrowingShards

_MAX_WHOLE_ELEMENTS = 1 << 25
# Their attention seeds a generator that all threads share, and then draws from it.
_SEEDING_FAMILIES = ("big_bird", "bigbird_pegasus", "reformer")

Result = TypeVar("Result")
# Wrapped in `functools.cache`. No two use the same running model.
ForwardPass = Callable[[], object]


@dataclass(frozen=True)
class Pending(Generic[Result]):
    """Work that is set up, and has read no matrix yet."""

    passes: Sequence[ForwardPass]
    result: Callable[[], Result]


def can_run_side_by_side(plan: Plan) -> bool:
    """A pass holds a stack of experts or a combined layer whole, and DARE seeds all threads."""
    architecture = architecture_of(plan.source.model)
    if plan.source.combine or architecture.config.model_type in _SEEDING_FAMILIES:
        return False
    stacks = (torch.Size(shape).numel() for shape in architecture.shapes.values() if len(shape) > 2)
    return max(stacks, default=0) <= _MAX_WHOLE_ELEMENTS


@contextlib.contextmanager
def running(passes: Sequence[ForwardPass], shards: GrowingShards | None = None) -> Iterator[None]:
    """The passes run during the block, which ends with the last. The block writes `shards`."""
    called_off, threads = threading.Event(), max(torch.get_num_threads() // 2, 1)

    def take_turn(weight: Tensor) -> None:
        if shards:
            shards.follow(weight)
        if called_off.is_set():
            raise CalledOff

    def run(forward_pass: ForwardPass) -> None:
        torch.set_num_threads(threads)  # Each thread has a count of its own.
        before_reading.set(take_turn)
        with torch.no_grad():
            forward_pass()

    # These change the whole process, so they are set once, around all threads.
    with (
        quietly(),
        isolated(),
        repeatable_arithmetic(),
        ThreadPoolExecutor(max(len(passes), 1)) as pool,
    ):
        try:
            with shards.being_written() if shards else contextlib.nullcontext():
                started = [pool.submit(run, each) for each in passes]
                yield
            wait(started)
        finally:
            called_off.set()
