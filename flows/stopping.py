"""Sees to it that a cancelled flow run stops, or else says that the cancel came too late.

Prefect resists a late finish twice. Its server lets a Cancelling run become only Cancelled, so the
last state is forced. Its runner forces Cancelled over any state, unless the process has reported
its outcome, so that report is sent at the commit point. The runner then no longer watches the run;
if it is killed after that point, the heartbeat automation marks it Crashed.

This uses private names of Prefect's. test_interrupts.py and test_late_cancel.py guard them.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect.client.schemas.objects import State
from prefect.client.schemas.responses import SetStateStatus
from prefect.context import FlowRunContext
from prefect.utilities import engine

from weightship.interrupts import (
    before_commit_point,
    has_late_signal,
    interruptible,
    is_past_commit_point,
)

_HANDLER = "_prefect_sigterm_handler"
_SIGNAL_SECONDS = 20
_TOO_LATE = "The cancel came too late to stop this run."


@contextlib.contextmanager
def stoppable(run_id: UUID) -> Iterator[None]:
    """Lets a cancel stop the flow's work in this block, unless a release is already going live.

    From that moment on, the run ignores a cancel, and the signal handlers stay in place until
    Prefect has recorded its final state. It is for use inside a flow, where Prefect handles
    SIGTERM.
    """
    until_last_state = contextlib.ExitStack()
    _force_final_state(run_id, until_last_state)
    with contextlib.ExitStack() as stack:
        stack.enter_context(interruptible(signal.SIGINT, drop_late=True))
        handler = getattr(engine, _HANDLER, None)
        if handler and threading.current_thread() is threading.main_thread():
            stack.callback(setattr, engine, _HANDLER, handler)
            stand_in = stack.enter_context(interruptible(signal.SIGTERM, handler, drop_late=True))
            # Prefect acknowledges a cancellation only if the present handler goes by this name.
            setattr(engine, _HANDLER, stand_in)
        try:
            with before_commit_point(lambda: _dismiss_runner(run_id)):
                yield
        finally:
            if is_past_commit_point():  # Prefect records the state after the body has returned.
                until_last_state.push(stack.pop_all())


def _is_started_for(run_id: UUID) -> bool:
    """Tells whether a Prefect runner or worker started this process for the flow run `run_id`."""
    started_for = os.environ.get("PREFECT__FLOW_RUN_ID")
    return bool(started_for) and UUID(started_for) == run_id


def _force_final_state(run_id: UUID, afterwards: contextlib.ExitStack) -> None:
    """Patches Prefect's client so that a run's final state is recorded even after a late cancel.

    The server lets a Cancelling run become only Cancelled. So if it rejects the final state for
    that reason, the state is sent again with `force`, and says that the cancel came too late. A
    cancel may arrive at any moment, so only that rejection shows whether one came. `afterwards` is
    closed once the state is recorded.
    """
    context = FlowRunContext.get()
    assert context, "only a flow has a state"
    client = context.client
    propose: Any = client.set_flow_run_state

    def set_state(flow_run_id: UUID, state: State[Any], force: bool = False) -> Any:
        if flow_run_id != run_id or not state.is_final():
            return propose(flow_run_id, state, force=force)
        vars(client)["set_flow_run_state"] = propose
        too_late = "\n".join(filter(None, (state.message, _TOO_LATE)))
        with afterwards:
            if has_late_signal():
                state.message = too_late
            answer = propose(run_id, state, force=force)
            if answer.status == SetStateStatus.REJECT and answer.state.is_cancelling():
                state.message = too_late
                answer = propose(run_id, state, force=True)
            return answer

    vars(client)["set_flow_run_state"] = set_state


def _dismiss_runner(run_id: UUID) -> None:
    """Tells the Prefect runner or worker that started this process not to act on a later cancel.

    Otherwise a cancel makes it kill the process and force the state Cancelled, even while a release
    goes live. If its notice of a cancel has arrived first, this waits for the SIGTERM that follows.
    It does nothing in a process that was not started for `run_id`.
    """
    if not _is_started_for(run_id):
        return
    with contextlib.suppress(ImportError):  # Private to Prefect, so it must not fail a release.
        from prefect._internal.attempt_control import EngineOutcomeReceipt
        from prefect._internal.control_listener import get_intent, report_engine_outcome

        if not get_intent():
            report_engine_outcome(EngineOutcomeReceipt.orchestration_aborted())
        if get_intent():
            time.sleep(_SIGNAL_SECONDS)  # The runner's SIGTERM is on its way, and ends this.
