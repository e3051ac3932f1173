"""Ctrl-C and SIGTERM stop a run, even where Python would drop them, until it is too late."""

import contextlib
import importlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

from weightship.flows import pipeline
from weightship.interrupts import interruptible, pass_commit_point, stop_if_interrupted
from weightship.release.promotion.promote import promote_by_hand

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def in_a_finalizer():
    type("Doomed", (), {"__del__": interrupt})()


def under_a_bare_except():
    with contextlib.suppress(BaseException):
        interrupt()


def as_another_error():
    try:
        interrupt()
    except KeyboardInterrupt as error:
        raise ImportError from error


def as_an_optional_import():
    with contextlib.suppress(ImportError):
        as_another_error()


LOSSES = [in_a_finalizer, under_a_bare_except, as_another_error, as_an_optional_import]


@pytest.fixture
def run_as_import(tmp_path, monkeypatch):
    """Calls a function from the body of a module that is being imported."""
    (tmp_path / "planted.py").write_text("import sys\nsys.planted_body()\n")
    monkeypatch.syspath_prepend(tmp_path)

    def run(body):
        monkeypatch.setattr(sys, "planted_body", body, raising=False)
        importlib.import_module("planted")

    yield run
    sys.modules.pop("planted", None)


@pytest.mark.parametrize("lose", LOSSES)
def test_a_lost_interrupt_stops_the_release(lose, adapter, out, monkeypatch):
    verify = pipeline.verify_behaviour

    def last_before_publish(*arguments):
        staged = verify(*arguments)
        lose()
        return staged

    monkeypatch.setattr(pipeline, "verify_behaviour", last_before_publish)
    with pytest.raises(KeyboardInterrupt):
        tiny.release(adapter, out)
    assert not out.parent.exists()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_lost_interrupt_stops_a_promotion(adapter, out):
    link = out.with_name("latest")
    tiny.release(adapter, out)
    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        under_a_bare_except()
        promote_by_hand(str(out), str(link))
    assert not link.is_symlink()


@pytest.mark.parametrize("lose", LOSSES)
def test_one_lost_at_the_very_end_is_raised(lose):
    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        lose()


def test_one_held_back_at_the_very_end_is_raised_once(run_as_import):
    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        run_as_import(interrupt)
    try:
        time.sleep(0.2)
    except KeyboardInterrupt:
        pytest.fail("It came again, after the block")


def test_one_held_back_does_not_break_off_the_clean_up(run_as_import):
    done = []
    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        try:
            run_as_import(interrupt)
            stop_if_interrupted()
        finally:
            time.sleep(0.2)
            done.append("clean-up")
    assert done == ["clean-up"]


@pytest.mark.parametrize(("presses", "expected"), [(1, ["import"]), (2, [])])
def test_only_a_second_interrupt_breaks_an_import(presses, expected, run_as_import):
    done = []

    def body():
        for _ in range(presses):
            interrupt()
        time.sleep(0.2)
        done.append("import")

    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        run_as_import(body)
        time.sleep(20)  # The signal that was held back ends it.
        done.append("the rest")
    assert done == expected


def test_the_import_of_the_caller_is_not_waited_for(run_as_import):
    done = []

    def body():
        with interruptible(signal.SIGINT):
            interrupt()
            done.append("the rest")

    with pytest.raises(KeyboardInterrupt):
        run_as_import(body)
    assert done == []


@pytest.mark.parametrize("own", [signal.SIG_IGN, print], ids=["ignored", "handled"])
def test_a_callers_own_handler_is_left_alone(own):
    before = signal.signal(signal.SIGINT, own)
    try:
        with interruptible(signal.SIGINT):
            assert signal.getsignal(signal.SIGINT) is own
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_release_runs_in_any_thread(adapter, out):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(tiny.release, adapter, out).result().status == "published"


@pytest.fixture
def after_publish(monkeypatch):
    """Has a function called once the release is in place, before `latest` moves."""
    publish = pipeline.publish

    def plant(function):
        monkeypatch.setattr(
            pipeline,
            "publish",
            lambda *given, **options: (publish(*given, **options), function())[0],
        )

    return plant


@pytest.mark.parametrize(("presses", "is_promoted"), [(1, True), (2, False)])
def test_only_a_second_interrupt_parts_a_release_from_its_promotion(
    presses, is_promoted, adapter, out, after_publish
):
    link = out.with_name("latest")
    after_publish(lambda: [interrupt() for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        tiny.release(adapter, out, latest=str(link))
    assert out.is_dir() and link.is_dir() == is_promoted
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("lose", [in_a_finalizer, under_a_bare_except])
def test_one_lost_just_before_the_last_step_stops_it(lose):
    done = []
    with pytest.raises(KeyboardInterrupt), interruptible(signal.SIGINT):
        lose()
        pass_commit_point()
        done.append("the last step")
    assert done == []


def test_a_run_that_is_over_or_in_another_thread_holds_back_no_interrupt():
    with interruptible(signal.SIGINT):
        pass_commit_point()
    done = []
    with (
        pytest.raises(KeyboardInterrupt),
        interruptible(signal.SIGINT),
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(pass_commit_point).result()
        interrupt()
        done.append("the rest")
    assert done == []


WITH_A_LATE_SIGNAL = """
import atexit, signal, sys
from weightship import interrupts
from weightship.cli import main

def pass_commit_point(real=interrupts.pass_commit_point):
    real()
    interrupts.has_late_signal() or signal.raise_signal(number)

number = int(sys.argv.pop())
interrupts.pass_commit_point = pass_commit_point
atexit.register(signal.raise_signal, number)
main()
"""


@pytest.mark.slow
def test_a_command_that_is_signalled_too_late_succeeds(adapter, out, tmp_path):
    links = [out.with_name("latest"), out.with_name("by-hand")]
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\nlatest: {links[0]}\n")
    for arguments, summary in [
        (["run", tmp_path / "r.yaml", "--direct", str(signal.SIGTERM.value)], "Published: "),
        (["promote", out, "--latest", links[1], str(signal.SIGINT.value)], "now points at"),
    ]:
        command = [sys.executable, "-c", WITH_A_LATE_SIGNAL, *arguments]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert summary in run.stdout and run.stderr.endswith("too late to stop this.\n")
    assert [link.resolve() for link in links] == [out, out]


WITH_A_LOST_SIGNAL = """
import contextlib, signal, sys
from weightship.cli import main
from weightship.flows import pipeline

def check_recipe(*_):
    if "--direct" not in sys.argv:
        from prefect.utilities.engine import can_ack_control_intent
        assert can_ack_control_intent(), "A runner's cancellation would go unanswered"
    with contextlib.suppress(BaseException):
        signal.raise_signal(number)

number = int(sys.argv.pop())
assert pipeline.check_recipe
pipeline.check_recipe = check_recipe
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--direct"], []], ids=["direct", "with Prefect"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name)
def test_a_lost_signal_stops_the_command(number, flags, adapter, out, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\n")
    arguments = ["run", tmp_path / "r.yaml", *flags, str(number.value)]
    run = subprocess.run(
        [sys.executable, "-c", WITH_A_LOST_SIGNAL, *arguments], capture_output=True, text=True
    )
    assert run.returncode == 130, run.stderr
    assert run.stderr.endswith("Interrupted.\n") and "Traceback" not in run.stderr
    assert not out.parent.exists()
