"""The example configs, served on a real server."""

import shutil

import pyarrow.parquet as pq
import pytest
import torch

from tests.flows.service_kit import Served, serving
from tests.inspection.looking import ROOT, chat, save_model, save_word_tokenizer, write_lines
from weightship.errors import InputError
from weightship.inspection.jobs import read_options

CONFIGS = ("inspect-checkpoint", "diff-from-base", "dataset-stats")


@pytest.mark.parametrize(
    ("written", "why"),
    [
        ({"flow": "inpsect"}, "flow: should be one of inspect, diff, stats"),
        ({"flow": ["diff"]}, "flow: should be one of"),
        ({"flow": "inspect", "modle": "a"}, "did you mean model"),
        ({"flow": "diff", "a": "x", "b": "y", "tolerance": "-1"}, "tolerance: should be greater"),
        ({"flow": "stats", "dataset": "a"}, "tokenizer: is required"),
    ],
)
def test_a_faulty_config_is_explained(tmp_path, written, why):
    with pytest.raises(InputError, match=why):
        read_options(written, tmp_path, "look.yaml")


@pytest.mark.slow
@pytest.mark.xdist_group("prefect")
def test_served_configs_leave_reports_and_files(prefect_server, tmp_path):
    runs, configs = tmp_path / "runs", tmp_path / "configs"
    configs.mkdir()
    for name in CONFIGS:
        shutil.copy(ROOT / "configs" / f"{name}.yaml", configs)
    base = save_model(runs / "base", {"layers.0.w": torch.ones(2)})
    save_word_tokenizer(base)
    trained = save_model(runs / "checkpoint", {"layers.0.w": torch.full((2,), 1.25)})
    save_word_tokenizer(trained, added=["<laugh>"])
    write_lines(runs / "data/train.jsonl", [chat(("human", 3), ("gpt", 5))])

    with serving(configs, prefect_server.env) as (_, announced):
        served = Served(prefect_server, tmp_path, announced)
        expected = [
            ("inspect-checkpoint", {}, "Completed", "| `layers.0.w` | 1 | `[2]` | `float32` |"),
            ("diff-from-base", {}, "Different", r"1 added: '\<laugh\>' 3"),
            ("dataset-stats", {"max_length": "6"}, "Completed", "cut off at 6: 1 sequences"),
            ("diff-from-base", {"tolerance": "0.1"}, "Failed", "| `layers.0.w` | 0.25 |"),
        ]
        for wave in (expected[:3], expected[3:]):  # A deployment has one run at a time.
            started = [served.start(name, parameters=form) for name, form, _, _ in wave]
            for run, (_, _, state, words) in zip(started, wave, strict=True):
                assert prefect_server.finished(run)["state_name"] == state
                (artifact,) = prefect_server.of_run("artifacts", run)
                assert words in artifact["data"]
        refused = served.start("inspect-checkpoint", parameters={"model": "./${HOME}"})
        message = prefect_server.finished(refused)["state"]["message"]
        assert message == f"{configs}/${{HOME}} does not exist."

    assert pq.read_table(runs / "reports/tensors.parquet")["max"].to_pylist() == [1.25]
    assert pq.read_table(runs / "reports/changes.parquet")["max_error"].to_pylist() == [0.25]
    assert pq.read_table(runs / "reports/lengths.parquet")["tokens"].to_pylist() == [8]
    assert {path.name for path in runs.glob("reports/*.png")} == {"changes.png", "lengths.png"}
