"""A run whose overrides check less than its recipe is a trial."""

import pytest
import tiny

import weightship
from tests.release.promotion.test_in_service import Project
from weightship.recipe.loading import load_recipe, parse_assignments


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "a", verify={})


@pytest.mark.parametrize("weaker", ["verify.behaviour=false", "verify.witness=off"])
def test_what_the_recipe_refuses_does_not_go_live_with_a_check_turned_off(weaker, project):
    live = project.release(1, 9)
    trained = project.save(2, 8)
    trained.model.layers[0].mlp.up_proj.weight.data *= 2  # Trained, and not saved.
    weightship.record_witness(trained, tiny.tokenizer(), project.folder / "run/checkpoint-2")
    with pytest.raises(weightship.CheckFailed):
        project.run()
    tried = project.run("--set", weaker)
    assert (tried["state"], project.link.resolve()) == ("waiting", live)
    assert "overrides the recipe's verify" in tried["notes"][-1]
    with pytest.raises(weightship.CheckFailed):
        project.run()


def test_an_unchecked_trial_does_not_stand_in_the_way_of_the_real_run(project):
    project.save(1, 9)
    tried, real = project.run("--set", "verify.behaviour=false"), project.run()
    assert (real["id"], real["promoted"], real["trial"]) == (tried["id"], True, False)
    assert "behaviour" in tiny.read_json(project.link / "release.json")["assurances"]


@pytest.mark.parametrize(
    ("recipe", "assignment", "is_trial"),
    [
        ({}, "verify.prompts=a", True),
        ({"verify": {"prompts": ["a", "b"]}}, "verify.prompts=a", True),
        ({"verify": {"witness": "required"}}, "verify=", True),
        ({"require_approval": True}, "require_approval=false", True),
        ({"sign": {"private_key": "key.pem"}}, "sign=", True),
        ({"sign": {"private_key": "${A_KEY_THAT_IS_NOT_SET}"}}, "sign=", True),
        ({"evaluate": {"dataset": "a.jsonl"}}, "evaluate.max_regression=0.5", True),
        ({"push": "hf://org/chat"}, "latest=", True),
        ({}, "verify.witness=required", False),
        ({}, "verify.witness=runs/witness.safetensors", False),
        ({"verify": {"behaviour": False}}, "verify.behaviour=true", False),
        ({"verify": {"prompts": "a"}}, "verify.prompts=[a, b]", False),
        ({}, "sign.private_key=key.pem", False),
        ({}, "evaluate.dataset=a.jsonl", False),
    ],
)
def test_only_an_override_that_adds_to_the_checks_is_no_trial(recipe, assignment, is_trial):
    written = {"checkpoint": "run", "output": "out/{id}", "latest": "latest"} | recipe
    assert load_recipe(written, parse_assignments([assignment])).is_trial == is_trial


def test_a_key_set_in_a_section_in_short_form_keeps_what_that_form_says():
    written = {"checkpoint": "a", "output": "out", "schedule": "0 3 * * *", "mlx": True}
    recipe = load_recipe(written, parse_assignments(["schedule.timezone=UTC", "mlx.bits=4"]))
    assert (recipe.schedule.cron, recipe.schedule.timezone) == ("0 3 * * *", "UTC")
    assert recipe.mlx.bits == 4
