"""The tasks that follow a move of `latest`: they bring the registries and the server into line.

A move is recorded together with an unfinished rollout. So the work is always the same, whoever made
the move and whatever was killed since: roll out the live release, unless that has ended well.
"""

import contextlib
import logging
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, Error
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import history_at
from weightship.release.manifest import Manifest
from weightship.release.output import latest_link
from weightship.release.promotion import reverting
from weightship.release.promotion.history import History, Move, reverted_ids
from weightship.release.promotion.reverting import LiveMove, live_move, record_rollout
from weightship.release.registries.pushing import followers_of
from weightship.release.rollout import RolloutRecord
from weightship.rollout.attempt import RolloutFailed, try_rollout
from weightship.rollout.server import look_at_server
from weightship.rollout.watching import RolloutStopped
from weightship.storage.cache_folder import cache_folder
from weightship.storage.paths import local_path, resolve_links
from weightship.storage.workspace import workspace
from weightship.tasks._step import step
from weightship.tasks.publishing import push_everywhere

# Is told the location and manifest of the release to which `latest` has gone back.
OnRevert = Callable[[str, Manifest], None]

_log = logging.getLogger(__name__)

roll_out = step("roll-out")(try_rollout)
revert_latest = step("revert-latest")(reverting.revert)


@dataclass(frozen=True)
class Push:
    """A release that a run or a promotion pushes, with the arguments of `push_everywhere`."""

    location: str
    destinations: tuple[str, ...]
    link: str | None
    inputs: Inputs | None = None


@dataclass
class _Account:
    """What has been done since a move, for the notes or the error with which the caller ends.

    Attributes:
        lines: What happened, in order.
        error: The class of the error to end with, once something has failed.
        way_on: What a person can do about a failed rollout.
    """

    lines: list[str] = field(default_factory=list)
    error: type[Error] | None = None
    way_on: list[str] = field(default_factory=list)

    def push(self, push: Push) -> bool:
        """Makes a push, notes how it went, and tells whether it succeeded."""
        try:
            self.lines += push_everywhere(push.location, push.destinations, push.link, push.inputs)
        except Error as error:
            self.fail(str(error), type(error))
            return False
        return True

    def fail(self, message: str, error: type[Error] = CheckFailed) -> None:
        """Notes a failure. The first one opens the error's message, and gives its class."""
        if self.error is None:
            self.lines, self.error = [], error
        self.lines.append(message)

    def notes(self) -> tuple[str, ...]:
        """Returns the lines, or raises them as one error if anything has failed."""
        if self.error:
            raise self.error("\n".join([*self.lines, *self.way_on]))
        return tuple(self.lines)


def push_and_roll_out(
    push: Push, recipe: Publishing | None, *, moved_to: str | None, on_revert: OnRevert
) -> tuple[str, ...]:
    """Pushes a release, and then rolls out the live one if that is due. Returns notes on both.

    Args:
        recipe: The recipe whose `rollout` is to be used. With None, or if it has none, a rollout
            that is due is only reported.
        moved_to: The id of the release to which the caller has moved `latest`, if it has.

    Raises:
        CheckFailed: A rollout failed. `latest` has then gone back, if it could.
        Error: A push failed, or a signal stopped the rollout.
    """
    account = _Account()
    is_pushed = account.push(push)
    if push.link and recipe and recipe.rollout:
        if _is_due(history_at(push.link)[-1]):
            with _one_rollout_at_a_time(push.link):
                _roll_out_live(recipe, push, is_pushed, account, on_revert)
        if moved_to and account.error is None:
            _report_failure_elsewhere(history_at(push.link), moved_to, push.location, account)
    elif push.link and moved_to and history_at(push.link)[-1].rollout:
        account.lines.append(
            f"It was not rolled out. The next run of the recipe that rolls out `{push.link}` "
            "does that."
        )
    return account.notes()


def reopen_if_not_served(recipe: Publishing, link: str) -> None:
    """Makes the live release's rollout due again, if the recipe's server does not run it.

    A server that was restarted may have lost what a finished rollout gave it.
    """
    live = live_move(link)
    if live and recipe.rollout and recipe.rollout.server and not _is_due(live.move):
        seen = look_at_server(recipe, live)
        if seen.kind not in ("this release", "cannot tell"):
            _log.info("Rolling it out again. %s", seen.message)
            record_rollout(live, RolloutRecord(outcome="unfinished"))


@contextlib.contextmanager
def finishing_rollout_on_failure(recipe: Publishing, on_revert: OnRevert) -> Iterator[None]:
    """Finishes a killed run's rollout even if the block, which makes this run's release, fails.

    The block's error stays the run's, so the rollout's outcome is only logged.
    """
    try:
        yield
    except Error:
        link = latest_link(recipe)
        try:
            live = live_move(link) if link and recipe.may_roll_out else None
            if live and live.move.rollout and live.move.rollout.outcome == "unfinished":
                push = Push(live.location, recipe.push, link)
                notes = push_and_roll_out(push, recipe, moved_to=None, on_revert=on_revert)
                _log.info("%s", "\n".join(notes))
        except Error as error:
            _log.warning("%s", error)
        raise


def _is_due(move: Move) -> bool:
    """Tells whether the live release, to which `move` led, has yet to be rolled out well."""
    return bool(move.id) and not (move.rollout and move.rollout.is_settled)


def _one_rollout_at_a_time(link: str) -> contextlib.AbstractContextManager[Path]:
    """Returns a context that waits for the link's other rollouts: in a store, for this host's."""
    if path := local_path(link):
        return workspace(path.parent, f"rollout {path.name}")
    return workspace(cache_folder() / "staging", f"rollout {link}")


def _roll_out_live(
    recipe: Publishing, push: Push, is_pushed: bool, account: _Account, on_revert: OnRevert
) -> None:
    """Rolls out the live release if that is still due, and then each one that goes live meanwhile.

    Those include the release before, after a failure. A later move is rolled out even if another
    host has done so, since this host's command may have finished last.

    Args:
        push: The push that the caller has made. `is_pushed` says whether it succeeded.
    """
    assert push.link
    destinations = tuple(dict.fromkeys((*push.destinations, *followers_of(push.link))))
    live = live_move(push.link)
    if live is None or not _is_due(live.move):
        return
    if live.move.kind == "reverted" and live.move.rollout == RolloutRecord(outcome="unfinished"):
        _report_failure_elsewhere(live.history, live.history[-2].id, None, account)
    if live.location != resolve_links(push.location):
        is_pushed = account.push(Push(live.location, destinations, live.link))
    while True:
        # The command may take the release from a registry. One that was live is there already.
        if not (is_pushed or live.move.kind in ("rollback", "reverted")):
            account.lines.append("The rollout waits for that push. The next run does both.")
            return
        _roll_out_once(recipe, live, account, on_revert)
        if (now := live_move(live.link)) is None or live.is_last_in(now.history):
            return
        live, is_pushed = now, account.push(Push(now.location, destinations, now.link))


def _roll_out_once(
    recipe: Publishing, live: LiveMove, account: _Account, on_revert: OnRevert
) -> None:
    """Rolls out one move and records how that ended. After a failure, it moves `latest` back."""
    release_id = live.manifest.id
    try:
        record = roll_out(recipe, live)
    except RolloutStopped as stopped:
        failures = account.lines if account.error else []
        raise RolloutStopped("\n".join([*failures, str(stopped)])) from None
    except RolloutFailed as failure:
        account.fail(str(failure))
        record_rollout(live, failure.record)
        _go_back(recipe, live, account, on_revert)
        return
    if record is None:
        account.lines.append(f"`latest` moved on while release {release_id} was rolled out.")
        return
    record_rollout(live, record)
    account.lines.append(f"Rollout of release {release_id}, {record.describe()}.")
    if record.outcome == "cannot tell":
        command = shlex.join(["weightship", "verify", live.location, "--server", "URL"])
        account.lines.append(f"`{command}` says why.")


def _go_back(recipe: Publishing, live: LiveMove, account: _Account, on_revert: OnRevert) -> None:
    """Points `latest` at the release before the failed move `live`, or notes why it stays."""
    stays = (
        f"`{live.link}` stays at release {live.manifest.id}, which the server may not run. Once "
        "the cause is mended, the recipe's next run rolls it out."
    )
    if live.way_back is None:
        if len(live.history) == 1:
            account.lines.append("There is no release to go back to.")
        account.way_on.insert(0, stays)
        return
    try:
        back = revert_latest(recipe, live)
    except Error as error:
        account.lines.append(f"`latest` cannot go back. {error}")
        account.way_on.insert(0, stays)
        return
    if back:
        on_revert(back.location, back.manifest)
        account.lines.append(f"`{live.link}` went back to release {back.manifest.id}.")
        account.way_on.append(_how_to_try_again(live.manifest.id, live.location))


def _report_failure_elsewhere(
    history: History, release_id: str, location: str | None, account: _Account
) -> None:
    """Notes as a failure that another run took back the move to `release_id`, if one did."""
    if release_id in reverted_ids(history):
        failed = next(move for move in reversed(history) if move.id == release_id)
        how = failed.rollout.describe() if failed.rollout else "failed"
        account.fail(f"The rollout of release {release_id} {how}. `latest` went back.")
        account.way_on.append(_how_to_try_again(release_id, location or release_id))


def _how_to_try_again(release_id: str, reference: str) -> str:
    """Returns the sentences that say how to promote a release whose rollout has failed."""
    command = shlex.join(["weightship", "promote", reference])
    return (
        f"No run promotes release {release_id} again. Once the cause is mended, run `{command}` in "
        "the recipe's folder."
    )
