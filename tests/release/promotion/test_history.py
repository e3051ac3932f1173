"""The rules go by the kind of a move, whatever its reason says and whichever version stored it."""

import json
import random
from pathlib import Path

import pytest

from tests.compatibility import stored_home
from tests.release.promotion.test_rules import Shop
from weightship.errors import InputError
from weightship.release.destinations.lookup import open_latest
from weightship.release.promotion.catalogue import entries_of_recipe
from weightship.release.promotion.history import (
    history_as_json,
    manual_move_kind,
    new_move,
    parse_history,
    rollback_target,
)

MISLEADING = ["reworded", "a newer checkpoint", "the best checkpoint", "rolled back", None]


def edit_moves(link, edit):
    file = link.with_name(".latest.history.json")
    file.write_text(json.dumps([edit(move) for move in json.loads(file.read_text())]))


def promote(shop, release, reason=None):
    with open_latest(str(shop.link)) as latest:
        kind = manual_move_kind(release.id, latest.history)
        latest.move_to(str(release.path), latest.history, new_move(release.manifest, kind, reason))


def states(shop):
    return {entry.manifest.id: entry.state for entry in entries_of_recipe(shop.recipe)}


@pytest.mark.parametrize(
    "edit",
    [
        *(lambda move, why=why: move | {"why": why} for why in MISLEADING),
        lambda move: {key: move[key] for key in move if key != "kind"},
        lambda move: move["id"],
    ],
    ids=[*map(str, MISLEADING), "version 0.2.0", "version 0.1"],
)
def test_a_rollback_holds_however_the_history_is_worded(edit, tmp_path):
    shop = Shop(tmp_path)
    _, good, bad = (shop.release(step) for step in (1, 2, 3))
    promote(shop, good, reason="a newer checkpoint")
    edit_moves(shop.link, edit)
    assert states(shop) == {"run1": "replaced", "run2": "live", "run3": "rolled back"}
    assert "moved away from this release" in shop.again(bad).notes[-1]
    assert shop.release(4).promoted
    assert states(shop)["run3"] == "rolled back"


@pytest.mark.parametrize("why", MISLEADING)
def test_rewording_changes_no_rollback_of_a_stored_home(why, tmp_path, monkeypatch):
    stored_home.unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    stored_home.cli("rollback", "chat.yaml")  # Saves the kinds of the earlier moves too.
    before = stored_home.listed("chat.yaml")
    edit_moves(Path("releases/chat/latest"), lambda move: move | {"why": why})
    assert stored_home.listed("chat.yaml") == before


@pytest.mark.parametrize(
    ("why", "kind"),
    [
        ("the first release", "first"),
        ("a newer checkpoint", "newer"),
        ("the best checkpoint", "best"),
        ("a changed recipe", "changed"),
        ("replaced under overwrite", "overwrite"),
        ("rolled back: the best checkpoint", "rollback"),
        ("promoted by hand: rolled back", "by hand"),
        ("somebody's own words", "by hand"),
    ],
)
def test_a_reason_of_version_0_2_gives_its_kind_and_is_kept(why, kind):
    stored = [{"id": "a", "why": why}]
    assert history_as_json(parse_history(stored, "history")) == [stored[0] | {"kind": kind}]


@pytest.mark.parametrize("seed", range(20))
def test_with_bare_ids_a_return_to_an_earlier_release_is_a_rollback(seed):
    ids, stack = random.Random(seed).choices("abcde", k=12), []
    for each in ids:
        stack = stack[: stack.index(each) + 1] if each in stack else [*stack, each]
    history = parse_history(ids, "history")
    assert rollback_target(history) == (stack[-2] if stack[1:] else None)
    assert all(move.is_by_a_person for move in history)
    assert parse_history(history_as_json(history), "history") == history


@pytest.mark.parametrize(
    "stored",
    [{}, [1], [None], [{}], [{"id": []}], [{"id": "a", "why": 1}], [{"id": "a", "kind": "?"}]],
)
def test_a_damaged_history_is_refused(stored):
    with pytest.raises(InputError, match="should hold a list of moves"):
        parse_history(stored, "history")


def test_fingerprints_are_read_from_and_written_to_their_stored_key():
    file = Path(__file__).parents[2] / "evaluation/drifted/releases/.latest.history.json"
    stored = json.loads(file.read_text())
    history = parse_history(stored, "history")
    assert [list(move.fingerprints) for move in history] == [move["marks"] for move in stored]
    kinds = [{"kind": move.kind} for move in history]
    assert history_as_json(history) == [a | b for a, b in zip(stored, kinds, strict=True)]
