"""`@step` makes a function a Prefect task inside a flow, and leaves it plain outside one.

Either way the step is timed for the release's manifest, and logs a heartbeat while it is silent.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

from weightship.errors import TransientError
from weightship.interrupts import stop_if_interrupted
from weightship.release.staged import Staged
from weightship.release.stopwatch import Stopwatch
from weightship.tasks._heartbeat import heartbeat

if TYPE_CHECKING:
    from prefect import Task

RETRY_DELAYS = [1.0, 4.0, 15.0]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_stopwatch: contextvars.ContextVar[Stopwatch] = contextvars.ContextVar("stopwatch")
_is_in_a_step = contextvars.ContextVar("is_in_a_step", default=False)


class Step(Generic[Arguments, Result]):
    """A function that runs as a Prefect task when it is called inside a flow.

    Prefect is not imported until the task is needed. Each call first raises any Ctrl-C or SIGTERM
    that is pending.

    Attributes:
        fn: The plain function. Call it to do this step's work as a part of another task.
        name: The task's name in Prefect.
        task_runs: How many task runs the calls of all steps have started in this process. An
            embedded server is kept alive until it has recorded that many.
    """

    task_runs: ClassVar[int] = 0

    def __init__(self, fn: Callable[Arguments, Result], name: str, run_name: str | None) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.name, self._run_name = fn, name, run_name
        self._watched_fn = _watched(fn, run_name or name)

    @functools.cached_property
    def task(self) -> "Task[..., Result]":
        """Returns this step as a Prefect task, on which to call `submit` or `with_options`."""
        return as_task(self._watched_fn, self.name, self._run_name)

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        """Calls the function: as a Prefect task inside a flow, and directly outside one."""
        stop_if_interrupted()
        if not is_in_a_flow():
            return self._watched_fn(*arguments, **keywords)
        Step.task_runs += 1
        return self.task(*arguments, **keywords)


def step(
    name: str, run_name: str | None = None
) -> Callable[[Callable[Arguments, Result]], Step[Arguments, Result]]:
    """Returns a decorator that makes a function a Prefect task when it is called inside a flow.

    Outside a flow, it stays a plain call.

    Args:
        name: The task's name in Prefect.
        run_name: The name of each run, as a template over the function's parameters, such as "push
            {destination}". By default it is `name`.
    """
    return lambda fn: Step(fn, name, run_name)


@contextlib.contextmanager
def timing_steps() -> Iterator[Stopwatch]:
    """Yields a new stopwatch, which times the steps that are called in this block."""
    token = _stopwatch.set(stopwatch := Stopwatch())
    try:
        yield stopwatch
    finally:
        _stopwatch.reset(token)


def current_stopwatch() -> Stopwatch:
    """Returns the stopwatch of the enclosing `timing_steps` block, or a new one outside any."""
    return _stopwatch.get(None) or Stopwatch()


def _watched(fn: Callable[Arguments, Result], run_name: str) -> Callable[Arguments, Result]:
    """Wraps a step's function so that each call is timed, and has a heartbeat.

    `run_name` is a template over the function's parameters. A step that another one calls is a part
    of that one, and gets neither.
    """

    @functools.wraps(fn)
    def watched(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        """Calls the step's function."""
        if _is_in_a_step.get():
            return fn(*arguments, **keywords)
        given = inspect.signature(fn).bind(*arguments, **keywords).arguments
        name, token = run_name.format_map(given), _is_in_a_step.set(True)
        try:
            with _stopwatch_for(given.values()).timing(name), heartbeat(name):
                return fn(*arguments, **keywords)
        finally:
            _is_in_a_step.reset(token)

    return watched


def _stopwatch_for(arguments: Iterable[object]) -> Stopwatch:
    """Returns the stopwatch of the staged release among a step's arguments, or the current one.

    The release's own comes first, since a caller's thread has no context, and a caller may build
    two releases at once.
    """
    staged = next((each for each in arguments if isinstance(each, Staged)), None)
    return staged.stopwatch if staged else current_stopwatch()


def is_in_a_flow() -> bool:
    """Tells whether the caller is running inside a Prefect flow, without importing Prefect."""
    # Importing Prefect takes seconds, and no flow can be running before it is imported.
    context = getattr(sys.modules.get("prefect.context"), "FlowRunContext", None)
    return context is not None and context.get() is not None


def as_task(fn: Callable[..., Any], name: str, run_name: str | None) -> "Task[..., Any]":
    """Wraps a function in a Prefect task that is never cached, and retries only TransientError."""
    from prefect import Task
    from prefect.cache_policies import NO_CACHE

    return Task(
        fn,
        name=name,
        task_run_name=run_name or name,
        # Arguments hold open files. Whether work can be reused is decided by find-up-to-date.
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=lambda task, run, state: isinstance(state.data, TransientError),
    )
