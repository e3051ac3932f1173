"""The gate's records keep their stored keys, whatever their fields are called in the code."""

import json
from pathlib import Path

import pytest

from weightship.release.manifest import Manifest
from weightship.release.scores import Sample, Summary, Verdict

RELEASES = Path(__file__).parent / "drifted" / "releases"


def is_within(old, new):
    """Whether `new` has all that `old` has. It may have further keys."""
    if isinstance(old, dict):
        return all(key in new and is_within(old[key], new[key]) for key in old)
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize(("name", "kind"), [("verdict", Verdict), ("summary", Summary)])
def test_a_stored_record_is_written_back_with_its_keys(name, kind):
    stored = [json.loads(path.read_text()) for path in RELEASES.glob(f".scores/*/{name}.json")]
    assert len(stored) == 3
    for content in stored:
        assert is_within(content, kind.model_validate(content).model_dump(mode="json"))


def test_a_manifest_writes_its_evaluation_back_with_its_keys():
    content = json.loads((RELEASES / "128acab0b117e858" / "release.json").read_text())
    manifest, stored = Manifest.model_validate(content), content["evaluation"]
    assert manifest.evaluation.eval_set_digest == stored["exam"]
    assert manifest.evaluation.baseline_name == stored["rival"] is not None
    assert manifest.evaluation.comparisons[0].baseline == stored["comparisons"][0]["rival"]
    assert is_within(stored, json.loads(manifest.model_dump_json())["evaluation"])


def test_a_sample_keeps_the_key_of_the_baselines_answer():
    stored = {"prompt": "Why?", "answer": "Because.", "rivals_answer": "Why not?"}
    sample = Sample(prompt="Why?", answer="Because.", baseline_answer="Why not?")
    assert sample.model_dump() == stored and Sample.model_validate(stored) == sample
