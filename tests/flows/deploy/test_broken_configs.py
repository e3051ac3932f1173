"""A config that breaks disables the deployment that was registered from it, and no other."""

import pytest

from weightship.flows.deploy.deployments import register, usable_specs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]


def registered(api, folder):
    return register(api, *usable_specs(sorted(folder.glob("*.yaml")), runs_here=True))


def reword(api, deployment_id):
    api.request("PATCH", f"/deployments/{deployment_id}", {"description": "Ask Ada."})


def as_version_0_2_0_left_it(api, deployment_id):
    stored = api.get(f"/deployments/{deployment_id}")
    body = {key: stored[key] for key in ("name", "flow_id", "description", "tags", "parameters")}
    made = api.post("/deployments/", body | {"labels": {"weightship.schedule": "null"}})
    assert made["id"] == deployment_id and "weightship.config" not in made["labels"]


@pytest.mark.parametrize("change", [reword, as_version_0_2_0_left_it])
def test_a_broken_config_finds_its_deployment(change, prefect_server, tmp_path):
    api, name = prefect_server.api, change.__name__
    recipes = {f"{name}-{n}": tmp_path / f"{n}.yaml" for n in range(3)}
    for own_name, file in recipes.items():
        file.write_text(f"name: {own_name}\ncheckpoint: a.pt\noutput: out\n")
    broken, removed, kept = registered(api, tmp_path).deployments
    for each in (broken, removed, kept):
        change(api, each.id)

    recipes[broken.name].write_text("[")
    recipes[removed.name].unlink()
    assert registered(api, tmp_path).unusable == [broken]
    assert "unusable" in api.get(f"/deployments/{broken.id}")["parameters"]["config_text"]
    assert api.get(f"/deployments/{kept.id}")["labels"]["weightship.config"] == kept.config
