"""The tiny families are as published, and the sweep that releases them sees what goes wrong."""

import os
import time

import families
import pytest
import tiny
from safetensors.torch import load_file

import weightship
from benchmarks.sweep import bases, judging, results, table
from benchmarks.sweep.results import Case, Outcome, Result
from tests.support import forks
from weightship.flows import pipeline


@pytest.fixture(scope="module")
def try_case(tmp_path_factory):
    """Returns a function that takes a fine-tune of a vision-language model to a folder."""
    base = tmp_path_factory.mktemp("sweep") / "base"
    inputs = bases.save_base("qwen3_vl", base)
    return lambda tuning="full": judging.try_case(
        Case("qwen3_vl", tuning, "folder"), base, inputs, tmp_path_factory.mktemp("case")
    )


def spoil_releases(monkeypatch, spoil):
    """Makes `spoil` change each release's folder, after all of weightship's checks."""
    run = weightship.run

    def run_and_spoil(recipe):
        release = run(recipe)
        for file in release.path.iterdir():
            file.chmod(0o644)
        spoil(release.path)
        return release

    monkeypatch.setattr(weightship, "run", run_and_spoil)


def another_rotary_base(folder):
    text = tiny.read_json(folder / "config.json")["text_config"]
    tiny.edit_json(folder / "config.json", text_config=text | {"rope_theta": 5e5})


def another_tower(folder):
    name = "model.visual.blocks.1.attn.proj.weight"
    tiny.edit_tensors(folder / "model.safetensors", lambda old: old | {name: 1.01 * old[name]})


def no_weights(folder):
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("tuning", results.TUNINGS)
def test_a_right_release_is_called_right(try_case, tuning):
    assert try_case(tuning).outcome == Outcome.RIGHT


@pytest.mark.parametrize(
    ("name", "tuning"),
    [
        ("granite_speech5_ctc", "full"),  # It takes several frames at a time.
        ("kimi_k25", "lora"),  # transformers cuts its tower's attention, and reorders the rows.
        ("inkling2_text", "lora"),  # Its experts are stored interleaved.
    ],
)
def test_an_unusual_type_is_right(name, tuning, tmp_path):
    inputs = bases.save_base(name, tmp_path / "base")
    result = judging.try_case(Case(name, tuning, "folder"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail


@pytest.mark.parametrize("spoil", [another_rotary_base, another_tower, no_weights])
def test_a_planted_wrong_release_is_called_wrong(try_case, spoil, monkeypatch):
    spoil_releases(monkeypatch, spoil)
    assert try_case().outcome == Outcome.WRONG


@pytest.mark.parametrize(
    ("step", "error", "outcome"),
    [
        ("check_plan", weightship.InputError, Outcome.REFUSED),
        ("verify_hashes", weightship.InputError, Outcome.REFUSED_LATE),
        ("check_plan", AssertionError, Outcome.CRASHED),
    ],
)
def test_a_stop_is_judged_by_its_kind_and_its_time(try_case, step, error, outcome, monkeypatch):
    def stop(*_, **__):
        raise error("Planted.")

    monkeypatch.setattr(pipeline, step, stop)
    result = try_case()
    assert result.outcome == outcome
    assert "Planted." in result.detail


@pytest.mark.parametrize(
    ("call", "words"), [((os._exit, 7), "status 7"), ((time.sleep, 600), "more than 0 seconds")]
)
def test_a_fork_that_dies_or_hangs_is_reported(call, words):
    with pytest.raises(forks.Died, match=words):
        forks.forked(*call, seconds=0 if call[0] is time.sleep else 600)


def test_the_table_states_only_the_latest_result_of_what_was_run(tmp_path):
    for tuning, format_, outcome in [
        ("lora", "folder", Outcome.CRASHED),
        ("lora", "folder", Outcome.RIGHT),
        ("full", "folder", Outcome.RIGHT),
        ("lora", "fp8", Outcome.WRONG),
    ]:
        results.store_result(tmp_path, Case("opt", tuning, format_), Result(outcome, ""))
    row = table.render(results.read_results(tmp_path)).splitlines()[-1]
    assert row == "| opt | right |  | LoRA: **wrong** |  |  |  |"


def test_the_manual_has_the_stored_results(request):
    root = request.config.rootpath
    stored = results.read_results(root / "benchmarks/sweep/results")
    assert (root / "docs/families.md").read_text().endswith(table.render(stored))


def test_a_full_fine_tune_loses_the_draft_layer_that_its_config_counts(tmp_path):
    base, tuned = families.save_base(tmp_path / "base", "qwen3_5"), tmp_path / "tuned"
    families.save_full(tuned, base)
    before, after = (load_file(each / "model.safetensors").keys() for each in (base, tuned))
    assert [name.partition(".")[0] for name in before - after] == ["mtp"] * 15
    assert tiny.read_json(tuned / "config.json")["text_config"]["mtp_num_hidden_layers"] == 1
