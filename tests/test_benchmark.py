"""The release benchmark counts no skipped work as speed, and marks results of separate calls."""

import sys

import pytest

from benchmarks.release import routes
from benchmarks.release.contenders import CONTENDERS, F16
from benchmarks.release.measuring import measure
from benchmarks.release.releases import skipped_work
from benchmarks.release.report import as_markdown
from benchmarks.release.workspace import Workspace

WRITE_AND_REMOVE = """
import os, sys, time
held = os.urandom(50_000_000)
with open(sys.argv[1], "wb") as file:
    file.write(held)
    os.fsync(file.fileno())
time.sleep(1)
os.remove(sys.argv[1])
"""


def figures(seconds, megabytes=1):
    peaks = ("anonymous", "resident", "disk", "read")
    return {"seconds": seconds, "cpu_seconds": 1} | {f"{n}_megabytes": megabytes for n in peaks}


def call(**rows):
    sizes = {"8B": {name: [result] for name, result in rows.items()}}
    return {"started": "then", "machine": "this", "versions": [], "sizes": sizes}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"checks": [{"name": "fp8 in transformers", "status": "not run"}]}, "not every check"),
        ({"state": "held"}, "not live"),
        ({"status": "up to date"}, "up to date"),
    ],
)
def test_a_release_that_skipped_work_is_an_error(change, said):
    outcome = {"status": "published", "state": "live", "checks": [{"status": "passed"}]}
    assert skipped_work(CONTENDERS["together"], outcome) is None
    assert said in skipped_work(CONTENDERS["together"], outcome | change)


def test_routes_share_the_merge_and_one_failure_loses_no_other(tmp_path, monkeypatch):
    ran = []

    def run_stage(stage, *_):
        ran.append(stage.name)
        if stage == F16:
            sys.exit("out of memory")
        return figures(3, 100) if stage.source else figures(10, 500)

    monkeypatch.setattr(routes, "_run_stage", run_stage)
    chosen = {name: CONTENDERS[name] for name in ("peft-q4", "peft-fp8", "peft-mlx")}
    results = dict(routes.run_routes(chosen, Workspace(tmp_path, "tiny")))
    assert ran == ["load_merge_save", F16.name, "llm_compressor FP8_DYNAMIC", "mlx_convert"]
    assert results.pop("peft-q4") == "out of memory"
    keys = ("seconds", "resident_megabytes", "disk_megabytes")
    assert [[each[key] for key in keys] for each in results.values()] == [[13, 500, 600]] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["tmp"]


def test_a_ratio_between_two_calls_is_marked():
    ours, theirs = {"plain": figures(10), "fp8": "a check failed"}, {"peft": figures(25)}
    assert "| 10.0 | 2.50 |" in as_markdown([call(**ours, **theirs)])
    mixed = as_markdown([call(**ours), call(**theirs)])
    assert "| 10.0 | 2.50\\* |" in mixed and "| weightship, FP8 | failed |" in mixed


def test_peaks_count_what_is_gone_by_the_end(tmp_path):
    (tmp_path / "earlier").write_bytes(b"x" * 20_000_000)
    found, _ = measure([sys.executable, "-c", WRITE_AND_REMOVE, tmp_path / "file"], [tmp_path])
    assert found["disk_megabytes"] == pytest.approx(50, abs=2)
    assert 50 < found["anonymous_megabytes"] <= found["resident_megabytes"]
