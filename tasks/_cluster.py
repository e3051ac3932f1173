"""Spreads the shards of a task over a Dask cluster, with Prefect's task runner.

Dask does all the scheduling. This module submits the jobs, waits for them, and explains failures.
"""

import contextlib
import functools
import logging
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

from weightship import __version__
from weightship.errors import InputError, TransientError, first_line, require_extra
from weightship.opaque import Opaque
from weightship.recipe.loading import from_arguments
from weightship.recipe.settings import Cluster
from weightship.release.cluster_map import ClusterMap, Result
from weightship.tasks._step import as_task, is_in_a_flow

if TYPE_CHECKING:
    from prefect_dask import DaskTaskRunner

CONNECT_SECONDS = 30
WORKERLESS_SECONDS = 600  # An autoscaler may have to start a machine first.
_POLL_SECONDS = 2

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_cluster(cluster: Cluster | Mapping[str, Any] | None) -> Iterator[ClusterMap | None]:
    """Connects to a Dask cluster, and yields a function that runs jobs on its workers.

    Yields None where the work stays on this machine: with no `cluster`, or outside a Prefect flow.

    Raises:
        InputError: The `cluster` extra is not installed, or the scheduler cannot be reached.
    """
    cluster = None if cluster is None else from_arguments(Cluster, cluster, "The cluster")
    if cluster is None or not is_in_a_flow():
        if cluster:
            _log.info("Running on this machine alone: only a Prefect flow uses %s", cluster.address)
        yield None
        return
    require_extra("cluster", "prefect_dask", "cluster:")
    from prefect_dask import DaskTaskRunner

    runner = DaskTaskRunner(address=cluster.address, client_kwargs={"timeout": CONNECT_SECONDS})
    with runner:
        try:
            workers = len(runner.client.nthreads())
        except (OSError, TypeError) as error:  # TypeError: a tls:// address, and no certificate.
            raise InputError(
                f"The Dask scheduler at {cluster.address} cannot be reached: {first_line(error)}\n"
                "Start it, or run on this machine alone with --direct."
            ) from error
        _log.info("The cluster at %s has %d workers", cluster.address, workers)
        yield functools.partial(_run_jobs, runner)


class Payload(Opaque):
    """A job on its way to a worker, or its result on the way back.

    It is `Opaque`, so that Prefect does not walk through the content.
    """

    content: Any


def engine_versions() -> str:
    """Returns the versions of weightship and torch as text. Workers must have the same ones.

    Together they decide a shard's bytes. A build's suffix, such as +cpu, changes no byte and is
    left out.
    """
    return f"weightship {__version__} and torch {metadata.version('torch').partition('+')[0]}"


def run_shard_job(job: Payload, versions: str) -> Payload:
    """Runs one job on a worker, such as writing a shard or reading it back, and returns its result.

    Args:
        job: The pickled function and its arguments.
        versions: What `engine_versions` returned on the machine that runs the flow.

    Raises:
        InputError: The worker has other versions, or cannot open one of the job's files.
    """
    if versions != engine_versions():
        raise InputError(
            f"A worker has {engine_versions()}, where the run has {versions}.\n"
            "Install the same versions on every machine."
        )
    # Unpickled here, because that opens files, which Dask's scheduler need not be able to see.
    try:
        function, arguments = pickle.loads(job.content)
    except InputError as error:
        raise InputError(f"{error}\nEvery worker must see this file at the same path.") from error
    return Payload(content=function(*arguments))


def _run_jobs(
    runner: "DaskTaskRunner", function: Callable[..., Result], jobs: Mapping[str, tuple[Any, ...]]
) -> dict[str, Result]:
    """Calls `function` on the workers once for each job, and returns the results by job name.

    `jobs` maps a name, which the UI shows, to the arguments of one call. The first failure is
    raised, and the jobs that are still pending are cancelled.
    """
    pending, results, versions = {}, {}, engine_versions()
    try:
        with _picklable_run_context():
            for name, arguments in jobs.items():
                task = as_task(
                    run_shard_job, "shard", _escape_braces(f"{function.__name__} {name}")
                )
                job = Payload(content=pickle.dumps((function, arguments)))
                pending[name] = runner.submit(task, {"job": job, "versions": versions})
        while pending:
            for name in _wait_for_some(runner, pending):
                results[name] = _result(name, pending.pop(name))
                _log.info("%s is done (%d of %d)", name, len(results), len(jobs))
    finally:
        with contextlib.suppress(Exception):  # The scheduler may be what failed.
            runner.client.cancel([future.wrapped_future for future in pending.values()])
    return {name: results[name] for name in jobs}


def _wait_for_some(runner: "DaskTaskRunner", pending: Mapping[str, Any]) -> list[str]:
    """Waits until at least one pending job has ended, and returns the names of those that have.

    Raises InputError once the cluster has had no worker for WORKERLESS_SECONDS.
    """
    from distributed import wait

    futures = {name: future.wrapped_future for name, future in pending.items()}
    last_had_workers = time.monotonic()
    while not (done := [name for name, future in futures.items() if future.done()]):
        with contextlib.suppress(Exception):  # A time-out, or a failure that `_result` reports.
            wait(futures.values(), timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
        if runner.client.status == "running" and runner.client.scheduler_info()["workers"]:
            last_had_workers = time.monotonic()
        elif time.monotonic() - last_had_workers > WORKERLESS_SECONDS:
            raise InputError(
                f"The cluster at {runner.address} has had no worker for {WORKERLESS_SECONDS} "
                "seconds.\nStart some, or run on this machine alone with --direct."
            )
    return done


def _result(name: str, future: Any) -> Any:
    """Returns the result of the finished Dask job `name`, or raises its error.

    A dead worker, a lost scheduler or a missing module is raised as a weightship error that says
    what to do.
    """
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    try:
        return future.result().content
    except KilledWorker:
        raise InputError(
            f"Every worker that took {name} died.\nSee their logs; they may need more memory."
        ) from None
    except CancelledError:
        raise TransientError(
            f"The cluster's scheduler was lost during {name}.\nRun again."
        ) from None
    except ModuleNotFoundError as error:
        raise InputError(f"A worker lacks {error.name}.\nInstall weightship[cluster].") from error
    finally:
        # Else Dask would redo a finished shard when the worker that holds its result dies.
        future.wrapped_future.release()


@contextlib.contextmanager
def _picklable_run_context() -> Iterator[None]:
    """Replaces Prefect's run contexts with ones that can be sent to a worker, within this block.

    Prefect sends the running flow, the calling task and their arguments along with each task. Here
    those hold locks, connections and the whole plan, and a worker needs only the runs' ids.
    """
    from prefect import Flow
    from prefect.context import FlowRunContext, TaskRunContext

    flow, task = FlowRunContext.get(), TaskRunContext.get()
    assert flow and flow.flow and task, "only a step's task spreads its shards"
    stand_in = Flow(run_shard_job, name=flow.flow.name, persist_result=False)
    with (
        flow.model_copy(update={"flow": stand_in, "parameters": {}}),
        task.model_copy(
            update={"task": as_task(run_shard_job, task.task.name, None), "parameters": {}}
        ),
    ):
        yield


def _escape_braces(name: str) -> str:
    """Escapes the braces in a task run's name, because Prefect formats the name as a template."""
    return name.replace("{", "{{").replace("}", "}}")
