"""What the exports of one release share: the reference pass, held-out text, and the machine."""

import json
import os
import signal
import threading
import time

import psutil
import pytest
import tiny

import weightship
from weightship.errors import Cancelled
from weightship.inference.chat import _PROBE_TURNS
from weightship.processes.isolated import run_isolated
from weightship.targets import target
from weightship.targets.compressed.target import CompressedTarget

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

BOTH = {"name": "chat", "compressed": {"schemes": ["fp8", "int8"]}}
ON_HELD_OUT = "The exports are compared with the model on a sample of the held-out data."


@pytest.fixture
def sequences(monkeypatch):
    """The token ids of each pass of the float32 reference."""
    seen, run = [], target.decoder_logits
    monkeypatch.setattr(target, "decoder_logits", lambda *call: seen.extend(call[1]) or run(*call))
    return seen


def held_out(path, answer, count, system="Be brief."):
    turns = {"system": system, "user": _PROBE_TURNS[0], "assistant": answer}
    chat = {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
    path.write_text(f"{json.dumps(chat)}\n" * count)
    return {"dataset": str(path)}


def text_of(ids, release):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(release.path).decode(ids)


def test_the_reference_runs_once_and_no_export_is_read_again(decoder, out, sequences, caplog):
    caplog.set_level("INFO", "weightship")
    release = tiny.release(decoder, out, **BOTH)
    (ids,) = sequences
    assert "Why does bread rise" in text_of(ids, release)
    assert ON_HELD_OUT not in release.manifest.changes
    (line,) = (each for each in caplog.messages if each.startswith("Reading back"))
    assert line.endswith(" kB")  # Only the saved model's small files are left.


def test_quality_is_measured_on_held_out_replies(decoder, tmp_path, out, sequences):
    evaluate = held_out(tmp_path / "chats.jsonl", "Quince jam.", 30, system="Be brief. " * 80)
    release = tiny.release(decoder, out, evaluate=evaluate, **BOTH)
    (ids,) = sequences
    assert text_of(ids, release).count("Quince jam.") > 3
    assert release.manifest.changes.count(ON_HELD_OUT) == 1
    assert "Quince" not in (out / "release.json").read_text()


def test_too_little_held_out_text_leaves_the_built_in_chat(decoder, tmp_path, out, sequences):
    evaluate = held_out(tmp_path / "chats.jsonl", "Quince.", 1)
    release = tiny.release(decoder, out, evaluate=evaluate, compressed=True)
    assert "Quince" not in text_of(sequences[0], release)
    assert ON_HELD_OUT not in release.manifest.changes


@pytest.fixture
def large_machine(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=64 << 30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    # A fork would copy the locks that the other export's thread holds.
    monkeypatch.setattr("weightship.targets.compressed.outputs_check.run_isolated", run_isolated)


def test_exports_run_side_by_side_where_there_are_cores(decoder, tmp_path, request, monkeypatch):
    alone = tiny.release(decoder, tmp_path / "alone", **BOTH)
    request.getfixturevalue("large_machine")
    both_are_here, check = threading.Barrier(2, timeout=120), CompressedTarget.check
    monkeypatch.setattr(
        CompressedTarget, "check", lambda *call: (both_are_here.wait(), check(*call))[1]
    )
    together = tiny.release(decoder, tmp_path / "together", **BOTH)
    assert together.id == alone.id
    assert [each.name for each in together.checks] == [each.name for each in alone.checks]


@pytest.mark.usefixtures("large_machine")
def test_one_failure_stops_a_release_whose_exports_run_side_by_side(decoder, tmp_path):
    limits = {"schemes": ["fp8", "int8"], "max_kl": {"int8": 1e-9}}
    with pytest.raises(weightship.CheckFailed, match="int8/ has lost too much"):
        tiny.release(decoder, tmp_path / "releases/out", compressed=limits)
    assert not (tmp_path / "releases").exists()


@pytest.mark.usefixtures("large_machine")
@pytest.mark.parametrize("error", [weightship.CheckFailed, KeyboardInterrupt])
def test_a_failure_or_a_signal_ends_the_other_exports_worker(error, decoder, tmp_path, monkeypatch):
    is_at_work, endings = threading.Event(), []

    def write(self, model, folder):
        if self.name == "int8":
            assert is_at_work.wait(120)
            if error is weightship.CheckFailed:
                raise error("planted")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            run_isolated(time.sleep, 120, meanwhile=is_at_work.set)
        except BaseException as ending:
            endings.append(type(ending))
            raise

    monkeypatch.setattr(CompressedTarget, "write", write)
    with pytest.raises(error):
        tiny.release(decoder, tmp_path / "releases/out", **BOTH)
    assert {*endings} == {Cancelled} and not (tmp_path / "releases").exists()
