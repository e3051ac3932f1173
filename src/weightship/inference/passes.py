"""Runs forward passes side by side, so that a weight is still cached when the next one needs it.

Loading a model changes global state in torch, so only the passes themselves may run on threads.
Work with models therefore has three phases (`PreparedWork`): load the models, run their passes,
and judge the outputs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, Protocol, TypeVar

import torch

from weightship.errors import Cancelled
from weightship.inference.on_disk import before_reading
from weightship.model.architecture import architecture_of
from weightship.model.libraries import isolated, quietly
from weightship.model.plan import Plan
from weightship.tensors.arithmetic import repeatable_arithmetic
from weightship.tensors.lazy import Tensor

_MAX_WHOLE_ELEMENTS = 1 << 25
# Their attention seeds a generator that all threads share, and then draws from it.
_SEEDING_FAMILIES = ("big_bird", "bigbird_pegasus", "reformer")

Result = TypeVar("Result", covariant=True)


class ForwardPass(Generic[Result]):
    """A deferred call that reads a model's weights from first to last, and keeps its result.

    A pass that has not run on a thread, or that failed there, runs when it is asked for its result.
    Running passes ahead of time thus changes only the speed, and hides no error.
    """

    def __init__(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> None:
        self._call = functools.cache(functools.partial(function, *args, **kwargs))

    def result(self) -> Result:
        """Runs the forward pass and returns its result, which is cached once it has succeeded."""
        return self._call()


class PreparedWork(Protocol[Result]):
    """Work, such as a check, whose models are loaded but whose forward passes have not run."""

    @property
    def passes(self) -> Sequence[ForwardPass[object]]:
        """Lists the forward passes that may run on threads at once. No two share a loaded model."""

    def result(self) -> Result:
        """Runs any forward pass that has not run yet, and returns the outcome, such as a check's.

        All of that happens on the calling thread.
        """


def passes_of(*work: PreparedWork[object] | None) -> list[ForwardPass[object]]:
    """Returns the forward passes of all items of `work` as one list, skipping any that is None."""
    return [forward_pass for each in work if each for forward_pass in each.passes]


def can_run_side_by_side(plan: Plan) -> bool:
    """Tells whether several forward passes of the plan's model may run on threads at once.

    They may not if each would hold in memory a layer merged by TIES or DARE, or a tensor with three
    or more axes and over 2**25 elements, such as stacked experts. Nor may they if they would seed
    the shared random generator, as DARE, BigBird and Reformer do.
    """
    architecture = architecture_of(plan.source.model)
    if plan.source.combine or architecture.config.model_type in _SEEDING_FAMILIES:
        return False
    stacks = (torch.Size(shape).numel() for shape in architecture.shapes.values() if len(shape) > 2)
    return max(stacks, default=0) <= _MAX_WHOLE_ELEMENTS


@contextlib.contextmanager
def pass_threads(
    passes: Sequence[ForwardPass[object]],
    wait_for_weight: Callable[[Tensor], None] = lambda weight: None,
) -> Iterator[Callable[[], None]]:
    """Yields a function that starts each of the forward `passes` on a thread of its own.

    Leaving the `with` block waits for them all. If the block raises, each pass stops at its next
    weight. A pass's own error is not raised here, but by its `result`.

    Args:
        wait_for_weight: Is called on a pass's thread before the pass reads a weight, and may hold
            the pass back. It must let every pass go, or raise, once the block's body is over.
    """
    cancelled, threads = threading.Event(), max(torch.get_num_threads() // 2, 1)
    started: list[Future[None]] = []

    def before_each_weight(weight: Tensor) -> None:
        """Waits until a pass may read `weight`, then raises Cancelled if the passes are to stop."""
        wait_for_weight(weight)
        if cancelled.is_set():
            raise Cancelled

    def run(forward_pass: ForwardPass[object]) -> None:
        """Runs one pass on this thread, without gradients, on half of torch's threads."""
        torch.set_num_threads(threads)  # Each thread has a count of its own.
        before_reading.set(before_each_weight)
        with torch.no_grad():
            forward_pass.result()

    # These change the whole process, so they are set once, around all threads.
    with (
        quietly(),
        isolated(),
        repeatable_arithmetic(),
        ThreadPoolExecutor(max(len(passes), 1)) as pool,
    ):
        try:
            yield lambda: started.extend(pool.submit(run, each) for each in passes)
            wait(started)
        finally:
            cancelled.set()
