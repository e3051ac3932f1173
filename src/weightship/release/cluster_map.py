"""The interface through which a step runs its shards on a cluster, without importing Dask."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class ClusterMap(Protocol):
    """Calls `unit` on a cluster once for each job, and returns the results by job, in order.

    `jobs` maps a job's name to its arguments. A job may run more than once. The first job that
    fails for good raises.
    """

    def __call__(
        self, unit: Callable[..., Result], jobs: Mapping[str, tuple[Any, ...]], /
    ) -> dict[str, Result]:
        """Calls `unit` on a cluster with each job's arguments, and returns results by job name."""
