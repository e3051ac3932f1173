"""What all tasks share: sealed values, no cache, and retries for passing faults alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from weightship.errors import PassingFault

RETRY_DELAYS = [1.0, 4.0, 15.0]


class Sealed:
    """A value that Prefect does not look into.

    It walks every dataclass and dict that a task takes or returns, which for a plan costs
    seconds. A plain object it only knows by identity, and that is enough to draw the graph.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class StepTask:
    """A step, and the task that calls it with sealed arguments and seals its result."""

    step: Callable[..., Any]
    task: Task[..., Sealed]


def step_task(step: Callable[..., Any], name: str) -> StepTask:
    def run(arguments: Sealed) -> Sealed:
        return Sealed(step(*arguments.value))

    run.__name__ = run.__qualname__ = step.__name__  # Prefect tells tasks apart by this.
    task = Task(
        run,
        name=name,
        task_run_name=name,
        description=step.__doc__,
        # Arguments hold open files; whether work can be reused is decided by content, later.
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_is_passing,
    )
    return StepTask(step, task)


def _is_passing(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, PassingFault)
