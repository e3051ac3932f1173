"""The whole behaviour check: of a finished folder, or just behind the writer of its shards."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from weightship.checkpoints.witness_choice import chosen_witness
from weightship.checks import tokenization
from weightship.checks.comparison import start_comparison
from weightship.checks.reference_files import read_back, read_back_growing
from weightship.checks.server.recording import start_answers
from weightship.checks.witness.proof import Proof
from weightship.errors import CalledOff, Error
from weightship.inference.passes import Pending, can_run_side_by_side, running
from weightship.model.plan import Adapted, Plan
from weightship.recipe.model import Verify
from weightship.release.staged import Behaviour
from weightship.writer.growing import GrowingShards

_log = logging.getLogger(__name__)


def check_behaviour(plan: Plan, folder: Path, verify: Verify, *, with_answers: bool) -> Behaviour:
    """Raises CheckFailed."""
    pending = _start(plan, read_back(plan, folder), folder, verify, with_answers)
    with running(pending.passes if can_run_side_by_side(plan) else ()):
        pass
    return pending.result()


class Follower:
    """Checks each layer as soon as it is written, while it and its source are still cached.

    It reports no failure. `found` is then None, and the check of the finished folder, which comes
    after that of the hashes, names the fault.
    """

    def __init__(self, plan: Plan, verify: Verify) -> None:
        self._plan, self._verify = plan, verify
        self.found: Behaviour | None = None

    @contextlib.contextmanager
    def following(self, shards: GrowingShards) -> Iterator[None]:
        """The block writes the shards."""
        pending = None
        if not self._plan.release.adapters and can_run_side_by_side(self._plan):
            with _left_for_later():
                release = read_back_growing(self._plan, shards.folder, shards.files)
                pending = _start(self._plan, release, shards.folder, self._verify, True)
        if pending is None:
            yield
            return
        with running(pending.passes, shards):
            yield
        if shards.are_as_foretold():
            with _left_for_later():
                self.found = pending.result()


@contextlib.contextmanager
def _left_for_later() -> Iterator[None]:
    try:
        yield
    except (Error, CalledOff):
        _log.info("The behaviour check will run on the finished files")


def _start(
    plan: Plan, release: Adapted, folder: Path, verify: Verify, with_answers: bool
) -> Pending[Behaviour]:
    witness = chosen_witness(plan.inputs, verify)
    text = tokenization.check(plan, release.model, folder, verify.prompts)
    proof = Proof(witness, plan, folder, text.source, verify) if witness else None
    models = start_comparison(plan, release, text, proof)
    answers = start_answers(plan, release, text.release if with_answers else None)
    first = text.check  # Not `text`, whose tokenizers are large.
    return Pending(
        [*models.passes, *answers.passes],
        lambda: Behaviour(verify, witness, (first, *models.result()), answers.result()),
    )
