"""The Prefect UI, as a newcomer meets it: failures, states, forms, schedules and reports."""

import contextlib

import pytest
import tiny
from browser import OVERLAPS
from prefect_server import eventually

from tests.flows.service_kit import Served, released_steps, save_checkpoint, serving, step_in
from weightship.client import names
from weightship.client.trigger import trigger
from weightship.flows import api as direct
from weightship.release.destinations.disk import STORE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("prefect"),
    pytest.mark.usefixtures("same_user"),
]

RECIPE = """\
checkpoint: ../runs/checkpoint-*
output: ../releases/{name}/{id}
latest: ../releases/{name}/latest
verify: {behaviour: false}
"""
YEARLY = 'schedule: "0 3 1 1 *"\n'
# The page draws its Markdown last, over a blank placeholder, and may draw it anew. So one call
# looks, reads and measures. `heading` replaces the text of the first column's heading.
ONCE_THE_REPORT_SHOWS = f"""heading => {{
    const report = document.querySelector('[data-testid=markdown-display]');
    if (!report?.innerText.trim()) return null;
    if (heading) report.querySelector('th').textContent = heading;
    return [[...document.querySelectorAll('main')].at(-1).innerText, ({OVERLAPS})()];
}}"""


class Person:
    """Someone at a browser."""

    def __init__(self, served, page):
        self.served, self.page, self.api = served, page, served.server.api
        page.set_default_timeout(60_000)

    def open(self, name, view=""):
        self.page.goto(f"{self.api.ui_url}/deployments/deployment/{self.served.id_of(name)}{view}")

    def run(self, name, fields=(), switch=None):
        self.open(name, "/run")
        for label, value in dict(fields).items():
            self.page.get_by_label(label).first.fill(value)
        if switch:
            self.page.get_by_role("switch", name=switch).click()
        return self.submit()

    def submit(self):
        with self.page.expect_response("**/create_flow_run") as answer:
            self.page.locator("button[type=submit]").click()
        assert answer.value.ok, answer.value.text()
        return self.served.server.finished(answer.value.json()["id"])

    def log_of(self, run):
        """The text of the run's page, once its last line has come."""
        self.served.wait_for_log(run["id"], "Finished in state")
        self.page.goto(self.api.run_url(run["id"]))
        self.page.get_by_text("Finished in state").wait_for()
        return self._text()

    def report_of(self, run):
        (report,) = self.served.server.of_run("artifacts", run["id"])
        self.page.goto(f"{self.api.ui_url}/artifacts/artifact/{report['id']}")
        self.page.get_by_text("Created", exact=True).first.wait_for()
        text, overlaps = self.page.wait_for_function(ONCE_THE_REPORT_SHOWS).json_value()
        assert overlaps == []
        return text

    def _text(self):
        return self.page.locator("main").last.inner_text()


@pytest.fixture(scope="module")
def root(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("team")
    (root / "configs").mkdir()
    for step in (100, 200):
        save_checkpoint(model, root / "runs", step)
    return root


@contextlib.contextmanager
def serve(prefect_server, configs):
    env = prefect_server.env | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with serving(configs, env) as (process, announced):
        yield Served(prefect_server, configs.parent, announced, process)


@pytest.fixture(scope="class")
def served(prefect_server, model, root):
    for seed in (1, 2):
        tiny.save_adapter(root / f"lora-{seed}", model, seed=seed)
    (root / "chats.csv").write_text("prompt,response\nHi,Ho\n")
    configs = {
        "chat": RECIPE,
        "approved": RECIPE + "require_approval: true\n",
        "tensors": "flow: inspect\nmodel: ../lora-1\nvalues: true\nout: ../tensors.csv\n",
        "changes": "flow: diff\na: ../lora-1\nb: ../lora-2\nvalues: true\n",
        "lengths": f"flow: stats\ndataset: ../chats.csv\ntokenizer: {model}\n",
    }
    for name, text in configs.items():
        (root / "configs" / f"{name}.yaml").write_text(text)
    with serve(prefect_server, root / "configs") as served:
        yield served


@pytest.fixture
def person(served, page):
    served.server.sign_in(page)
    return Person(served, page)


class TestServed:
    def test_a_mistyped_checkpoint_fails_with_the_cause_first(self, person, served, root):
        run = person.run("chat", {"Checkpoint": "../runs/checkpoint-20"})
        assert (run["state_name"], run["name"]) == ("Failed", "chat: runs/checkpoint-20")
        eventually(lambda: served.events("chat", names.FAILED))
        for text in (person.log_of(run), person.report_of(run)):
            assert "checkpoint-20 does not exist" in text and f"{root}/runs/checkpoint-200" in text
            assert f"start at the recipe's folder, {root}/configs" in text
            assert "\\n" not in text and "exception" not in text
        assert served.server.logs(run["id"])[0] == run["state"]["message"]

    def test_a_checkpoint_that_its_sender_saw_is_superseded(self, served, model, root):
        early = save_checkpoint(model, root / "runs", 50)
        with STORE.open_destination(
            f"{root}/releases/chat/{{id}}", None
        ):  # Keeps the queue waiting.
            blocker = served.start("chat")
            served.wait_for_log(blocker, "Waiting for another run")
            sent = trigger("chat", early, api_url=served.server.api.url)
            early.rename(root / "rotated")
            cancel = {"state": {"type": "CANCELLING"}}
            served.server.api.post(f"/flow_runs/{blocker}/set_state", cancel)
            assert served.server.finished(sent.id)["state_name"] == names.SUPERSEDED

    def test_commas_between_tokens_are_refused_and_the_run_is_named_after_its_recipe(self, person):
        run = person.run("chat", {"More tokens": "<cough>, <yawn>", "Run Name": "my-coughs"})
        assert (run["state_name"], run["name"]) == ("Failed", "chat")
        assert 'such as ["<cough>", "<yawn>"]' in person.log_of(run)

    def test_a_dry_run_says_what_would_happen(self, person, model):
        fields = {"Checkpoint": "../lora-1", "More tokens": '["a, `b`"]'}
        run = person.run("chat", fields, switch="Dry run")
        assert run["state_name"] == names.DRY_RUN
        report = person.report_of(run)
        for words in ("Would merge", "1 token: a, `b`.", str(model), "would not move", "a trial"):
            assert words in report
        assert "Merged" not in report

    def test_a_waiting_release_leads_to_its_promotion(self, person, served, root):
        older = direct.run(
            {"name": "approved", **_keys(root), "checkpoint": root / "runs/checkpoint-100"}
        )
        run = person.run("approved")
        assert run["state_name"] == names.WAITING and "To promote it" in person.log_of(run)
        assert f"{older.id[:8]}\tlive\tcheckpoint-100\t{older.manifest.created[:10]}" in (
            person.report_of(run)
        )
        person.page.goto(person.page.locator("table a").first.get_attribute("href"))
        person.page.get_by_label("Reason").fill("Sounds good")
        assert person.submit()["state_name"] == "Completed"
        assert step_in(root / "releases/approved/latest") == 200

        again = person.run("promote-approved", {"Release": run["name"]})
        assert again["state_name"] == names.UNCHANGED and "Nothing changed" in person.log_of(again)
        listed = person.run("promote-approved")
        assert "replaced\tcheckpoint-100" in person.report_of(listed)
        refused = person.run("promote-approved", {"Release": "checkpoint-7"})
        assert "ERROR" in person.log_of(refused).upper().partition("NO RELEASE CALLED")[0]
        assert "live\tcheckpoint-200" in person.report_of(refused)

    def test_the_tables_of_inspect_diff_and_stats_fit_the_page(self, person, root):
        run = person.run("tensors")
        assert run["name"] == "tensors: lora-1"
        assert f"Wrote {root}/tensors.csv" in person.report_of(run)
        assert (root / "tensors.csv").read_text().startswith("name,")
        run = person.run("changes")
        assert (run["name"], run["state_name"]) == ("changes: lora-1 and lora-2", "Different")
        assert "cosine" in person.report_of(run)
        assert "Histogram" in person.report_of(person.run("lengths"))
        # The judge itself sees a table that is too wide. The heading has many lines, since one
        # alone may pass between two lines of the side panel.
        too_wide = " ".join(["W" * 140] * 12)
        assert person.page.wait_for_function(ONCE_THE_REPORT_SHOWS, arg=too_wide).json_value()[1]

    def test_a_fault_in_a_field_is_the_forms(self, person):
        run = person.run("changes", {"Tolerance": "tiny"})
        assert run["state"]["message"].startswith("This run's form is not valid:\n  tolerance")


def _keys(root):
    folder = root / "releases" / "approved"
    return {"output": folder / "{id}", "latest": folder / "latest", "verify": {"behaviour": False}}


def test_a_restart_keeps_what_people_set_and_old_runs_can_be_copied(
    prefect_server, root, page, tmp_path
):
    configs, api = root / "restarted", prefect_server.api
    configs.mkdir()
    for name in ("kept", "moved", "spoilt"):
        (configs / f"{name}.yaml").write_text(RECIPE + YEARLY)
    prefect_server.sign_in(page)
    with serve(prefect_server, configs) as served:
        person = Person(served, page)
        first = person.run("kept", {"Checkpoint": "../runs/none"})
        person.open("kept")
        page.get_by_role("button", name="Schedule", exact=True).click()
        page.get_by_role("button", name="Save").click()
        eventually(lambda: api.get(f"/deployments/{served.id_of('kept')}/schedules")[1:], 30)
        for name in ("kept", "moved"):
            path = f"/deployments/{served.id_of(name)}/schedules"
            (own,) = [each for each in api.get(path) if each["slug"] == "recipe"]
            edit = {"schedule": {"cron": "0 4 2 2 *"}, "parameters": {"dry_run": True}}
            api.request("PATCH", f"{path}/{own['id']}", edit)
        api.post(f"/deployments/{served.id_of('kept')}/pause_deployment", None)
        spoilt = served.id_of("spoilt")

    (configs / "kept.yaml").write_text(RECIPE + YEARLY + "keep: 3\n")
    (configs / "moved.yaml").write_text(RECIPE + YEARLY.replace("3", "5"))
    (configs / "spoilt.yaml").write_text(RECIPE + "base_model: x\n")
    with serve(prefect_server, configs) as served:
        kept, moved = (
            api.get(f"/deployments/{served.id_of(n)}/schedules") for n in ("kept", "moved")
        )
        own = [each for each in (*kept, *moved) if each["slug"] == "recipe"]
        assert len(kept) == 2 and all(each["parameters"]["dry_run"] for each in own)
        assert [each["schedule"]["cron"] for each in own] == ["0 4 2 2 *", "0 5 1 1 *"]

        person = Person(served, page)
        page.goto(api.run_url(first["id"]))
        page.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name="Copy to new run").click()
        page.get_by_label("Checkpoint").first.wait_for()
        assert "runs/none does not exist" in person.submit()["state"]["message"]

        run = prefect_server.finished(api.post(f"/deployments/{spoilt}/create_flow_run", {})["id"])
        assert "base_model: unknown key; did you mean base?" in person.log_of(run)
    assert not (root / "releases/spoilt").exists()


def test_a_served_recipe_takes_a_hub_id(prefect_server, hub, model, tmp_path):
    hub.add("acme/tiny", save_checkpoint(model, tmp_path, 3))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/hub.yaml").write_text(RECIPE.replace("../runs/checkpoint-*", "acme/tiny"))
    with serve(prefect_server, tmp_path / "configs") as served:
        run = prefect_server.finished(served.start("hub"))
        wrong = prefect_server.finished(served.start("hub", parameters={"checkpoint": "acme/tint"}))
    assert (run["state_name"], run["name"]) == ("Completed", "hub: acme/tiny")
    tiny.assert_same_logits(tmp_path / "releases/hub/latest", tiny.load(tmp_path / "checkpoint-3"))
    assert released_steps(tmp_path / "releases/hub") == [None]
    assert "the Hub does not serve it" in wrong["state"]["message"]
