"""A witness with no sketches proves what it always did, and its verdict claims no more."""

import shutil
from pathlib import Path

import pytest
import tiny

from benchmarks.witness import faults
from tests.checks.witness.witnessing import proven, refusal
from weightship.release.proof import describe_proof


@pytest.fixture
def older(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("older"), tmp_path / "older")
    tiny.tokenizer().save_pretrained(root / "base")
    return root


def test_it_proves_a_release_as_far_as_its_samples_go(older):
    release = tiny.release(older / "chat", older / "release", verify={"witness": "required"})
    claim = describe_proof(release.manifest)
    assert "the model in the trainer's memory, as far as an older witness shows" in claim
    assert "only samples of each tensor" in claim
    detail = proven(older / "chat")[0]
    assert "where sampled" in detail
    assert "the same config;" in detail


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.alpha_10_percent_off, "another scale"),
        (faults.k_and_v_swapped, "is unrelated"),
        (faults.another_chat_template, "the chat template: rendered"),
        (faults.shorter_context, "config.max_position_embeddings"),
    ],
    ids=["alpha", "swapped", "template", "config"],
)
def test_it_stops_a_fault_in_what_it_holds(fault, cause, older):
    fault(older / "base", older / "chat")
    assert cause in refusal(older / "chat")


def test_its_labels_are_released(older):
    release = proven(older / "classifier")[1]
    assert tiny.load(release).config.id2label == {0: "ham", 1: "spam", 2: "phish"}
