"""Names that users' servers hold, in deployments and automations, and that so may never change."""

import pkgutil
import re
from pathlib import Path

import pytest
from prefect import Flow

from weightship.client import names

MANUAL = Path(__file__).parents[2] / "docs/service.md"
ENTRY_POINTS = {
    "release": "weightship.flows.release.release",
    "promote": "weightship.flows.promote.promote",
    "inspect": "weightship.flows.look_inside.inspect",
    "diff": "weightship.flows.look_inside.diff",
    "stats": "weightship.flows.look_inside.stats",
}


@pytest.mark.parametrize(("name", "entry_point"), ENTRY_POINTS.items())
def test_a_stored_entry_point_leads_to_its_flow(name, entry_point):
    flow = pkgutil.resolve_name(entry_point)
    assert isinstance(flow, Flow) and flow.name == name


def test_events_have_the_names_that_the_manual_gives():
    documented = re.findall(r"^\| `(weightship\.[\w.]+)` \|", MANUAL.read_text(), re.MULTILINE)
    assert documented == [
        names.PUBLISHED,
        names.PROMOTED,
        names.RELEASE_HELD,
        names.FAILED,
        names.CHECKPOINT_SAVED,
    ]
