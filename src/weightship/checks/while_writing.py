"""Saves a model and checks its behaviour at the same time.

A large model does not stay in the page cache, so a check that came afterwards would read the
release and its source from the disk again. Here the check's forward passes run on threads, and read
each layer just after the writer. Three rules make that safe:

- It is the same `BehaviourCheck` that a finished folder gets.
- Passes wait for the writer, and the writer never waits for a pass, so nothing can deadlock. A read
  of bytes that will not come raises `Cancelled`.
- Only a success counts, and only if the finished files hold all that the check read. In any other
  case verify-behaviour checks the finished files, after their hashes, and names the fault.
"""

import contextlib
import logging
import time
from collections.abc import Iterator

from weightship.checks.behaviour import BehaviourCheck
from weightship.checks.independent_reader import read_growing_release
from weightship.errors import Cancelled, Error
from weightship.inference.passes import can_run_side_by_side, pass_threads
from weightship.model.plan import Plan
from weightship.recipe.settings import Verify
from weightship.release.staged import CheckedWhileWriting, Staged
from weightship.writer.contents import contents_of
from weightship.writer.growing import GrowingShards
from weightship.writer.saving import record_saved, write_auxiliary_files
from weightship.writer.shards import write_shards

_log = logging.getLogger(__name__)


def can_check_while_writing(plan: Plan) -> bool:
    """Tells whether the behaviour check can run while the release's shards are being written.

    The release must be a whole model, not an adapter, and its forward passes must be able to run on
    several threads at once.
    """
    return not plan.release.adapters and can_run_side_by_side(plan)


def save_and_check(plan: Plan, staged: Staged, max_shard_size: int, verify: Verify) -> Staged:
    """Writes the plan into the staging folder, and runs the behaviour check at the same time.

    Returns `staged` with the files recorded, and with `checked_while_writing` set only if the check
    passed. A check that fails raises nothing here: the verify-behaviour task repeats it on the
    finished files.
    """
    folder, contents = staged.folder, contents_of(plan, max_shard_size)
    auxiliary = write_auxiliary_files(folder, contents)

    # Load the models, on shards that do not exist yet.
    started = time.monotonic()
    growing, check = GrowingShards(folder, contents.shards), None
    with _failure_left_to_verify_behaviour():
        release = read_growing_release(plan, folder, growing.files)
        check = BehaviourCheck(plan, release, folder, verify)
    if check is None:
        shards = write_shards(folder, contents.shards, contents.record.masks)
        return record_saved(plan, staged, contents, auxiliary, shards)

    # Write the shards, with the passes behind. `being_written` is the inner block, so that it has
    # woken every waiting pass before `pass_threads` waits for the threads.
    with pass_threads(check.passes, growing.wait_for_weight) as start, growing.being_written():
        start()
        writing_started = time.monotonic()
        shards = write_shards(folder, contents.shards, contents.record.masks, growing)
        writing_seconds = time.monotonic() - writing_started
    staged = record_saved(plan, staged, contents, auxiliary, shards)

    # Judge the passes' outputs.
    if growing.have_precomputed_bytes():
        with _failure_left_to_verify_behaviour():
            checked = CheckedWhileWriting(
                result=check.result(),
                verify=verify,
                files=staged.manifest.files,
                seconds=time.monotonic() - started,
                seconds_beside_writer=writing_seconds,
            )
            return staged.replace(checked_while_writing=checked)
    return staged


@contextlib.contextmanager
def _failure_left_to_verify_behaviour() -> Iterator[None]:
    """Suppresses weightship's errors in the behaviour check that runs during writing.

    It only logs that the check will run again, as the verify-behaviour task does on the finished
    files.
    """
    try:
        yield
    except (Error, Cancelled):
        _log.info("The behaviour check will run on the finished files")
