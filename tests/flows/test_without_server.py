"""Patterns, promotion and the reading of a configs folder need no server."""

import json

import pytest

import weightship as product
from tests.flows.service_kit import (
    released_steps,
    save_checkpoint,
    step_in,
    weightship,
    without_prefect_settings,
)
from weightship.errors import InputError
from weightship.flows.deploy.commands import config_files
from weightship.reports.runs import run_as_markdown

pytestmark = pytest.mark.slow


def test_a_rollback_is_verified_and_then_holds(model, tmp_path):
    releases = tmp_path / "releases"
    recipe = {
        "checkpoint": tmp_path / "runs" / "checkpoint-*",
        "output": releases / "{id}",
        "latest": releases / "latest",
        "keep": 1,
        "verify": {"behaviour": False},
    }
    made = []
    for step in (1, 2, 3):
        save_checkpoint(model, tmp_path / "runs", step)
        made.append(product.run(recipe))
    assert released_steps(releases) == [2, 3]
    assert f"Removed the old release `{made[0].path}`" in run_as_markdown(made[2])

    env = without_prefect_settings() | {"PREFECT_HOME": str(tmp_path / "home")}
    config = made[1].path / "config.json"
    intact = config.read_bytes()
    config.write_bytes(intact + b" ")
    refused = weightship("promote", made[1].path, env=env)
    assert refused.returncode == 1 and "config.json" in refused.stderr
    assert step_in(releases / "latest") == 3

    config.write_bytes(intact)
    rollback = weightship("promote", made[1].path.name, "--json", env=env, cwd=releases)
    assert json.loads(rollback.stdout)["previous"] == str(made[2].path)
    again = product.run(recipe)
    assert (again.status, again.promoted) == ("up to date", False)
    assert step_in(releases / "latest") == 2


def test_each_broken_config_is_named_and_spares_the_others(tmp_path):
    from weightship.flows.deploy.specs import read_specs

    plain = "checkpoint: a.pt\noutput: out\n"
    on_workers = "checkpoint: ${UNSET}/a.pt\noutput: out\nserving:\n  dtype: ${UNSET}\n"
    (tmp_path / "a.yaml").write_bytes(plain.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "on workers.YML").write_text(on_workers)
    (tmp_path / "twin.yaml").write_text(plain + "name: a\n")
    (tmp_path / "r&d.yaml").write_text(plain)
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "look.yaml").write_text("flow: stare\n")
    (tmp_path / "huge.yaml").write_text(plain + "#" * 300_000)
    (tmp_path / ".hidden.yaml").write_text("[")
    files = config_files(str(tmp_path))

    specs, broken = read_specs(files, runs_here=False)
    assert {spec.name: spec.text for spec in specs}["on workers"] == on_workers
    assert [spec.name for spec in specs] == ["a", "on workers"]
    assert {path.stem for path in broken} == {"twin", "r&d", "empty", "look", "huge"}
    assert all(path.name in fault for path, fault in broken.items())
    assert "UNSET" in read_specs(files, runs_here=True)[1][tmp_path / "on workers.YML"]


def test_a_folder_without_configs_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.yaml file"):
        config_files(str(tmp_path))
    with pytest.raises(InputError, match="Cannot list"):
        config_files(str(tmp_path / "absent"))


def test_a_parameter_cannot_read_the_environment(tmp_path, monkeypatch):
    from weightship.flows.form import escape_variables
    from weightship.recipe.loading import parse_recipe

    monkeypatch.setenv("SECRET", "hunter2")
    for typed in ("/runs/${SECRET}", "/runs/$${SECRET}"):
        written = {"checkpoint": escape_variables(typed), "output": "out"}
        assert parse_recipe(written, tmp_path, "r", label="r").checkpoint == (typed,)
