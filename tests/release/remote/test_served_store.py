"""A served recipe whose releases and `latest` are in a bucket."""

import json

import pytest

from tests.flows.service_kit import Served, serving

pytestmark = pytest.mark.slow


def test_a_served_recipe_is_promoted_in_a_store(prefect_server, model, s3, root, tmp_path):
    recipe = {
        "checkpoint": str(model),
        "verify": {"behaviour": False},
        "output": f"{root}/{{id}}",
        "latest": f"{root}/latest",
        "require_approval": True,
    }
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/bucket.yaml").write_text(json.dumps(recipe))
    env = prefect_server.env | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with serving(tmp_path / "configs", env) as (process, announced):
        served = Served(prefect_server, tmp_path, announced, process)
        assert prefect_server.finished(served.start("bucket"))["state_name"] == "Waiting"
        assert not s3.exists(f"{root}/latest")
        (record,) = s3.glob(f"{root}/*/release.json")
        release_id = json.loads(s3.cat(record))["id"]
        approval = served.start("promote-bucket", parameters={"release": release_id})
        assert prefect_server.finished(approval)["state_name"] == "Completed"
    assert json.loads(s3.cat(f"{root}/latest"))["points_to"] == release_id
