"""What a rollout does to `latest`, its history, the registries and `keep`."""

import contextlib
import http.server
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightship
from stress.kills.registries import LIVE, mock_hub
from tests.rollout.kit import IMPATIENT, ROLLOUT
from weightship.checks.server.client import API_KEY, KeyRefused
from weightship.errors import InputError, TransientError
from weightship.release.registries.hub import HubRepository


def fails(site, step, match=None):
    with pytest.raises(weightship.CheckFailed, match=match) as failure:
        site.run(step)
    return str(failure.value)


def test_each_move_is_rolled_out_once(site):
    first = site.run(1)
    assert (first.rollout.outcome, site.live()) == ("proven", (1, 1))
    site.run(2, 2)
    assert (site.calls(), site.live()) == ([1, 2], (2, 2))
    assert weightship.rollback(site.recipe).rollout.outcome == "proven"
    assert site.live() == (1, 1)
    promoted = json.loads(site.cli("promote", "checkpoint-2", "--json"))
    assert (promoted["rollout"]["outcome"], site.live()) == ("proven", (2, 2))
    assert site.calls() == [1, 2, 1, 2]


def test_a_server_that_is_down_then_loading_then_old_is_awaited(site):
    site.run(1)
    site.answers += [TransientError("refused"), InputError("503"), "failed", "cannot tell"]
    assert site.run(2).rollout.outcome == "proven" and not site.answers


def test_a_server_that_never_answers_does_not_outlast_the_timeout(site, monkeypatch):
    monkeypatch.setattr("weightship.rollout.server.SECONDS_FOR_A_CHECK", 0.2)
    site.run(1)
    site.settings["rollout"], answered = IMPATIENT, threading.Event()
    site.answers += [lambda: answered.wait(60) and "passed"]
    fails(site, 2, "One check of the server took over")
    answered.set()
    assert site.live() == (1, 1)


def test_a_bad_api_key_is_named_as_the_cause(site, monkeypatch):
    site.settings["rollout"] = IMPATIENT
    site.answers += [KeyRefused("Set the key.")] * 1000
    assert "timeout" not in fails(site, 1, "refused the check's API key.\nSet the key")
    monkeypatch.setenv(API_KEY, "Bearer sesame")
    with pytest.raises(InputError, match="holds a space"):
        site.run(2)
    assert site.live()[0] == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("refuse-2", "ended with status 3.\n  no room"), ("ignore-2", "still ran another model")],
)
def test_a_failure_goes_back_and_no_run_tries_again(site, fault, words):
    site.settings["rollout"] = IMPATIENT
    first = site.run(1)
    site.set(fault)
    message = fails(site, 2, words)
    assert f"went back to release {first.id}" in message and "weightship promote" in message
    assert site.moves() == [("first", "proven"), ("newer", "failed"), ("reverted", "proven")]
    assert site.listed() == {1: ("live", "proven"), 2: ("reverted", "failed")}

    again = site.run(2)
    assert (again.state, again.rollout.outcome) == ("reverted", "failed")
    assert (site.calls(), site.live()) == ([1, 2, 1], (1, 1))
    assert "Its server ran it once it was live: failed" in site.cli("show", "checkpoint-2")
    site.cli("show", "checkpoint-2", "--html", "page.html")
    assert "Its rollout failed" in (site.folder / "page.html").read_text()

    site.unset(fault)
    weightship.promote(again.path)
    assert site.listed() == {1: ("replaced", "proven"), 2: ("live", "proven")}


def test_the_way_back_is_not_another_recipes_release_with_the_same_id(site):
    site.settings["output"] = "releases/{name}/{id}"
    first = site.run(1)
    for name in ("a", "z"):
        twin = weightship.run(
            {"name": name, "checkpoint": first.checkpoint, "output": site.settings["output"]}
        )
        assert twin.id == first.id
    site.set("refuse-2")
    fails(site, 2)
    assert (site.folder / site.link).resolve() == first.path


def test_a_changed_recipe_may_release_the_checkpoint_whose_rollout_failed(site):
    site.run(1)
    site.set("refuse-2")
    fails(site, 2)
    site.unset("refuse-2")
    site.settings["serving"] = {"dtype": "bfloat16"}
    assert "whose rollout failed" in site.run(2, dry_run=True).link_note
    assert site.run(2).promoted and site.live() == (2, 2)


def test_no_rollback_leads_to_a_release_whose_rollout_failed(site):
    site.run(1, 2)
    site.set("refuse-3")
    fails(site, 3)
    site.run(4)
    for step in (2, 1):
        weightship.rollback(site.recipe)
        assert site.live() == (step, step)


def test_a_rollback_that_fails_is_taken_back_and_can_be_repeated(site):
    site.run(1, 2)
    site.set("refuse-1")
    with pytest.raises(weightship.CheckFailed, match="went back"):
        weightship.rollback(site.recipe)
    assert site.live() == (2, 2)
    site.unset("refuse-1")
    weightship.rollback(site.recipe)
    assert site.live() == (1, 1)


def test_a_first_release_stays_and_the_next_run_rolls_it_out(site):
    site.set("refuse-1")
    fails(site, 1, "no release to go back to")
    assert site.listed() == {1: ("live", "failed")}
    site.unset("refuse-1")
    assert site.run(1).rollout.outcome == "proven" and site.live() == (1, 1)


def test_when_going_back_fails_too_latest_goes_no_further(site):
    site.run(1, 2)
    site.set("refuse-2", "refuse-3")
    assert fails(site, 3, "stays at release").count("ended with status 3") == 2
    assert site.listed() == {
        1: ("replaced", "proven"),
        2: ("live", "failed"),
        3: ("reverted", "failed"),
    }
    site.unset("refuse-2", "refuse-3")
    site.run(3)
    assert (site.calls(), site.live()) == ([1, 2, 3, 2, 2], (2, 2))


@pytest.mark.parametrize("harm", ["removed", "damaged"])
def test_latest_does_not_go_back_to_a_lost_release(site, harm):
    first = site.run(1)
    shutil.rmtree(first.path) if harm == "removed" else (first.path / "config.json").unlink()
    site.set("refuse-2")
    fails(site, 2, "cannot go back")
    assert site.listed()[2] == ("live", "failed")


def test_a_new_rollout_takes_up_the_live_release_and_never_moves_it_back(site):
    site.settings.clear()
    before = site.run(1, 2)
    site.settings["rollout"] = ROLLOUT
    site.set("refuse-2")
    fails(site, 2, f"stays at release {before.id}")
    site.unset("refuse-2")
    release = site.run(2)
    assert (release.status, release.id, site.live()) == ("up to date", before.id, (2, 2))


def test_rollout_does_not_change_the_id(site, tmp_path):
    with_rollout = site.run(1)
    site.settings, site.link = {}, str(tmp_path / "others/latest")
    assert site.run(1).id == with_rollout.id


def test_cannot_tell_stays_live_and_is_not_called_proven(site):
    with http.server.HTTPServer(("127.0.0.1", 0), _Quiet) as server:
        site.settings["rollout"] = ROLLOUT | {"server": f"http://127.0.0.1:{server.server_port}"}
        site.run(1)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            site.answers += ["cannot tell"] * 2
            printed = site.cli("run", site.write(2), "--direct")
        finally:
            server.shutdown()
    assert "cannot tell" in printed and site.listed()[2] == ("live", "cannot tell")
    assert "once it was live: cannot tell" in site.cli("show", site.recipe)

    # The check says the same of a release with no recorded answers, and asks no server.
    site.settings["rollout"] |= {"timeout": 0.5}
    site.answers += ["cannot tell"] * 1000
    fails(site, 3, "still gave no usable answer")


class _Quiet(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


def test_a_command_alone_is_reported_as_unchecked(site):
    site.settings["rollout"] = {"command": ROLLOUT["command"]}
    printed = json.loads(site.cli("run", site.write(1), "--direct", "--json"))
    assert printed["rollout"]["outcome"] == "unchecked" and site.live() == (1, 1)
    assert "unchecked" in site.cli("list", site.recipe)


def test_a_server_alone_is_awaited_under_its_models_name(site):
    site.settings["rollout"] = {"server": ROLLOUT["server"], "model": "m-{step}", "timeout": 0.2}
    site.answers += ["failed", "passed"]
    assert site.run(1).rollout.outcome == "proven"
    fails(site, 2, "m-2 was asked")
    assert (site.calls(), site.live()[0]) == ([], 1)


def test_promoting_the_live_release_restores_a_server_that_lost_it(site):
    release = site.run(1, 2)
    weightship.promote(release)
    assert site.calls() == [1, 2]
    site.unset("served")
    weightship.promote(release)
    assert site.live() == (2, 2)


def test_keep_spares_the_way_back_and_counts_failures_apart(site):
    site.settings["keep"] = 1
    site.run(1, 2)
    site.set("refuse-3")
    fails(site, 3)
    site.run(3)
    assert site.listed().keys() == {1, 2, 3} and site.live() == (2, 2)
    site.run(4)
    assert site.listed().keys() == {2, 3, 4}


def test_the_way_back_leads_past_a_release_that_was_never_rolled_out(site):
    site.settings["keep"] = 1
    site.run(1)
    weightship.promote(site.run(2, promote=False), rollout=False)
    site.set("refuse-3")
    fails(site, 3)
    assert (site.calls(), site.live()) == ([1, 3, 1], (1, 1))


@pytest.fixture
def hub(site):
    with mock_hub() as registry:
        site.settings["push"] = registry.renew()
        yield lambda: json.loads(registry.read().releases[LIVE]["release.json"])["origin"]["step"]


def test_a_registry_moves_before_the_server_and_goes_back_with_it(site, hub):
    site.run(1)
    seen = []
    site.answers += [lambda: seen.append(hub()) or "passed"]
    site.run(2)
    site.set("refuse-3")
    fails(site, 3)
    assert (seen, hub(), site.live()) == ([2], 2, (2, 2))


def test_a_failed_push_holds_up_a_new_release_but_no_rollback(site, hub, monkeypatch):
    def refuse(self, release_id):
        raise TransientError("The Hub is down.")

    site.run(1)
    with monkeypatch.context() as patch:
        patch.setattr(HubRepository, "serve", refuse)
        with pytest.raises(TransientError, match="The rollout waits"):
            site.run(2)
        assert site.live() == (2, 1)
    site.run(2)
    assert (hub(), site.live()) == (2, (2, 2))
    monkeypatch.setattr(HubRepository, "serve", refuse)
    with pytest.raises(TransientError, match="proven"):
        weightship.rollback(site.recipe)
    assert site.live() == (1, 1)


def test_a_rollback_during_a_rollout_ends_the_wait(site):
    site.run(1)
    site.answers += [lambda: weightship.rollback(site.recipe, rollout=False) and "failed"]
    release = site.run(2)
    assert (release.state, site.calls(), site.live()) == ("rolled back", [1, 2, 1], (1, 1))


@pytest.mark.parametrize("fault", ["none", "refuse-3"])
def test_two_runs_at_once_leave_server_and_latest_agreed(site, fault):
    site.run(1)
    second, third = (site.run(step, promote=False) for step in (2, 3))
    site.set(fault)
    with ThreadPoolExecutor(1) as pool:

        def promote_meanwhile():
            others.append(pool.submit(weightship.promote, third))
            while site.live()[0] != 3 and not others[0].done():
                threading.Event().wait(0.01)
            return "passed"

        others = []
        site.answers += [promote_meanwhile]
        with contextlib.suppress(weightship.CheckFailed):
            weightship.promote(second)
    if fault == "none":
        assert others[0].result().rollout.outcome == "proven"
        assert (site.calls(), site.live()) == ([1, 2, 3], (3, 3))
    else:
        assert "went back" in str(others[0].exception())
        assert site.live() == (2, 2)
