"""shard: one shard's part of save-serving or verify-hashes, on a worker of a cluster."""

import pickle
from importlib import metadata

from weightship import __version__
from weightship.errors import InputError
from weightship.tasks.step_task import step_task


def engine_versions() -> str:
    """What decides a shard's bytes. A build's suffix, such as +cpu, does not."""
    return f"weightship {__version__} and torch {metadata.version('torch').partition('+')[0]}"


def shard(job: bytes, versions: str) -> object:
    """Writes or reads back one shard."""
    if versions != engine_versions():
        raise InputError(
            f"A worker has {engine_versions()}, where the run has {versions}.\n"
            "Install the same versions on every machine."
        )
    # Unpickled here, because that opens files, which Dask's scheduler need not be able to see.
    try:
        unit, arguments = pickle.loads(job)
    except InputError as error:
        raise InputError(f"{error}\nEvery worker must see this file at the same path.") from error
    return unit(*arguments)


TASK = step_task(shard, "shard")
