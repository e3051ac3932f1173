import importlib
import logging
import os
import time

import psutil
import pytest

from weightship.errors import Error, InputError
from weightship.processes.isolated import run_isolated
from weightship.storage.locate import locate


def test_an_expected_error_comes_back_as_itself(tmp_path):
    with pytest.raises(InputError, match="absent does not exist"):
        run_isolated(locate, str(tmp_path / "absent"))


def test_a_process_that_dies_is_an_error_with_its_status():
    with pytest.raises(Error, match="ended early, with status 9"):
        run_isolated(os._exit, 9)


def test_a_hidden_library_cannot_be_imported():
    with pytest.raises(Error, match="import of torch halted"):
        run_isolated(importlib.import_module, "torch", without=["torch"])


@pytest.mark.parametrize("greeting", ["[site] ready", "Loaded site config"])
def test_what_python_prints_as_it_starts_does_no_harm(greeting, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"print({greeting!r}, flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_isolated(bytes, 1 << 20) == bytes(1 << 20)


def test_printing_is_swallowed_and_progress_is_passed_on(capfd, caplog):
    caplog.set_level(logging.INFO)
    run_isolated(print, "noise")
    assert capfd.readouterr() == ("", "")
    run_isolated(logging.getLogger("weightship.targets.coreml").info, "50%% of %s", "it")
    assert "50% of it" in caplog.messages


def test_progress_arrives_while_the_caller_works_on(caplog):
    caplog.set_level(logging.INFO)
    log = logging.getLogger("weightship.worker")

    def wait_for_the_line():
        deadline = time.monotonic() + 60
        while "halfway" not in caplog.messages:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    run_isolated(log.info, "halfway", meanwhile=wait_for_the_line)


def test_a_failure_of_the_callers_own_work_ends_the_process():
    before = psutil.Process().children()
    with pytest.raises(ZeroDivisionError):
        run_isolated(time.sleep, 3600, meanwhile=lambda: 1 / 0)
    assert psutil.Process().children() == before
