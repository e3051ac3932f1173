"""`pick`, on the checkpoints of real trainers, and what it means for `latest`."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from click.testing import CliRunner
from overfitting import STEPS, overfit

import weightship
from tests.checkpoints.training.shipping import live_step, ship
from weightship.checkpoints.training.picking import pick
from weightship.cli import commands
from weightship.recipe.loading import load_recipe
from weightship.tasks import load_checkpoint

LAST = STEPS[-1]
BY_LOSS = {"metric": "eval_loss"}
OTHER_SHARDS = {"max_shard_size": "60KB"}


def picked(checkpoint, rule, **settings):
    recipe = load_recipe({"checkpoint": checkpoint, "pick": rule, "output": "/out", **settings})
    return pick(recipe).checkpoint.rpartition("/")[2]


def callback_that_ships(monkeypatch, folder, when, **settings):
    """The real callback, with a server that runs the recipe at once."""
    from weightship.client import trainer_callback

    def trigger(name, checkpoint, **_):
        ship(folder, checkpoint, **settings)
        return SimpleNamespace(url="", live=live_step(folder))

    monkeypatch.setattr(trainer_callback, "trigger", trigger)
    return trainer_callback.ReleaseCallback("chat", when=when)


def test_the_best_stays_live_through_callback_schedule_and_new_recipe(base, tmp_path, monkeypatch):
    callback = callback_that_ships(monkeypatch, tmp_path, "save", pick="best")
    losses = overfit(base, tmp_path / "run", callback, save_total_limit=2)
    best = min(losses, key=losses.get)
    assert losses[LAST] > losses[best] + 0.05
    assert [run.live for run in callback.runs] == [
        min(STEPS[:n], key=losses.get) for n in range(1, 7)
    ]

    assert ship(tmp_path, pick="best").status == "up to date"
    changed = ship(tmp_path, pick="best", vocab={"add_tokens": ["<laugh>"]}, verify={})
    assert changed.promoted and live_step(tmp_path) == best
    trained = peft.PeftModel.from_pretrained(tiny.load(base), tmp_path / f"run/checkpoint-{best}")
    tiny.assert_same_logits(tmp_path / "latest", trained)


def test_with_no_pick_the_schedule_leaves_the_best_that_was_sent(base, tmp_path, monkeypatch):
    import transformers

    class Schedule(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step < LAST:
                assert ship(tmp_path).promoted

    callback = callback_that_ships(monkeypatch, tmp_path, "final")
    losses = overfit(base, tmp_path / "run", callback, Schedule(), load_best_model_at_end=True)
    best = min(losses, key=losses.get)
    assert [run.live for run in callback.runs] == [best]
    nightly = ship(tmp_path)
    assert (nightly.manifest.origin.step, live_step(tmp_path)) == (LAST, best)
    assert "pick: newest" in nightly.notes[-1]
    assert ship(tmp_path, pick="newest").promoted


def test_a_best_that_is_older_goes_live_and_the_newest_can_return(run, best, tmp_path):
    for step in (best, LAST):
        assert ship(tmp_path, run / f"checkpoint-{step}").promoted
    moved = run.rename(tmp_path / "elsewhere")
    assert ship(tmp_path, moved / f"checkpoint-{LAST}", pick="best").promoted
    assert live_step(tmp_path) == best
    assert tiny.read_json(tmp_path / ".latest.history.json")[-1]["why"] == "the best checkpoint"
    moved.rename(run)
    assert ship(tmp_path).promoted and live_step(tmp_path) == LAST


@pytest.mark.parametrize("step", [STEPS[0], LAST])
def test_a_rollback_from_the_best_holds(step, run, tmp_path):
    other = ship(tmp_path, run / f"checkpoint-{step}")
    assert ship(tmp_path, pick="best").promoted
    weightship.promote(other)
    for sent, serving in [(None, {}), (run / f"checkpoint-{LAST}", {}), (None, OTHER_SHARDS)]:
        assert not ship(tmp_path, sent, pick="best", serving=serving).promoted
    assert live_step(tmp_path) == step


def test_an_older_best_does_not_undo_a_rollback_among_others(run, tmp_path):
    wanted = ship(tmp_path, run / f"checkpoint-{STEPS[-2]}")
    ship(tmp_path)
    weightship.promote(wanted)
    assert "a person put" in ship(tmp_path, pick="best").notes[-1]
    assert live_step(tmp_path) == STEPS[-2]


def test_a_best_that_was_rotated_away_stays_live(run, losses, best, tmp_path):
    ship(tmp_path, pick=BY_LOSS)
    shutil.rmtree(run / f"checkpoint-{best}")
    second = ship(tmp_path, pick=BY_LOSS)
    assert (second.manifest.origin.step, live_step(tmp_path)) == (list(losses)[1], best)
    with pytest.raises(weightship.InputError, match=f"recorded checkpoint-{best} as its best"):
        ship(tmp_path, pick="best")


def test_a_slow_run_does_not_replace_a_best_that_it_never_saw(run, best, tmp_path):
    ship(tmp_path, pick="best")
    for step in STEPS[1:]:
        shutil.rmtree(run / f"checkpoint-{step}")
    assert ship(tmp_path, pick="best").manifest.origin.step == STEPS[0]
    assert live_step(tmp_path) == best


@pytest.mark.parametrize("steps", [STEPS[0], LAST])
def test_a_new_training_in_the_same_folder_wins_with_a_lower_step(steps, base, run, tmp_path):
    ship(tmp_path, run / f"checkpoint-{STEPS[-2]}")
    losses = overfit(base, run, seed=1, max_steps=steps)
    assert ship(tmp_path, pick=BY_LOSS).promoted
    assert live_step(tmp_path) == min(losses, key=losses.get) < STEPS[-2]


def test_overwrite_takes_the_best_and_then_keeps_it(run, best, tmp_path):
    fixed = {"output": "served", "overwrite": True, "latest": None}
    ship(tmp_path, **fixed)
    ship(tmp_path, pick="best", **fixed)
    assert live_step(tmp_path, "served") == best
    shutil.rmtree(run / f"checkpoint-{best}")
    with pytest.raises(weightship.InputError, match="of a better checkpoint"):
        ship(tmp_path, pick=BY_LOSS, **fixed)


def test_every_way_to_name_the_training_picks_alike(run, losses, best):
    for checkpoint in (run, run / "checkpoint-*", run / f"checkpoint-{LAST}"):
        for rule in ("best", BY_LOSS, {"metric": "loss"}):
            assert picked(checkpoint, rule) == f"checkpoint-{best}"
    assert picked(run, BY_LOSS | {"direction": "max"}) == f"checkpoint-{list(losses)[-1]}"
    assert load_checkpoint(run, pick="best").inputs.origin.step == best
    for arguments in run.glob("*/training_args.bin"):
        arguments.unlink()
    assert picked(run, "best") == f"checkpoint-{best}"


def test_scores_that_are_no_numbers_or_come_after_training_do_not_count(run, losses, best):
    state = tiny.read_json(run / f"checkpoint-{LAST}/trainer_state.json")
    state["log_history"] += [{"step": LAST, "eval_loss": 0.1}, "text", {"step": [], "eval_loss": 0}]
    (run / "trainer_state.json").write_text(json.dumps(state))
    assert picked(run, BY_LOSS) == f"checkpoint-{best}"
    for path in run.glob("*/trainer_state.json"):
        path.write_text(path.read_text().replace(repr(losses[best]), "NaN"))
    assert picked(run, BY_LOSS) == f"checkpoint-{list(losses)[1]}"


def test_nothing_recorded_fails_clearly(run, base):
    tiny.edit_json(run / f"checkpoint-{LAST}/trainer_state.json", best_model_checkpoint=None)
    for checkpoint, rule, words in [
        (run, "best", r"(?s)records no best.*eval_loss"),
        (run, {"metric": "f1", "direction": "max"}, r"(?s)has no f1.*eval_loss"),
        (run, {"metric": "f1"}, "pick: say whether f1 is best"),
        (run, {"metrik": "f1"}, "did you mean pick.metric"),
        (run, "good", "pick: should be newest, best"),
        (run / "checkpoint-11", "best", "does not exist"),
        ("some-org/some-model", "best", "on a disk"),
        (base / "model.safetensors", "best", "records no score"),
    ]:
        with pytest.raises(weightship.InputError, match=words):
            picked(checkpoint, rule)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_init_on_a_trainers_output_folder(is_recorded, run, best, tmp_path):
    if not is_recorded:
        tiny.edit_json(run / f"checkpoint-{LAST}/trainer_state.json", best_model_checkpoint=None)
    (run / "checkpoint-35").mkdir()  # A save that is under way.
    recipe = tmp_path / "release.yaml"
    assert CliRunner().invoke(commands, ["init", str(run), "--out", str(recipe)]).exit_code == 0
    assert "checkpoint: run/checkpoint-*\n" in recipe.read_text()
    origin = weightship.run(recipe, dry_run=True).manifest.origin
    assert origin.step == (best if is_recorded else LAST)


@pytest.mark.slow
def test_lightnings_best_score(base, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny.llama().train()

        def training_step(self, ids):
            self.log("score", [0.5, 0.9, 0.7, 0.1][self.current_epoch], on_epoch=True)
            return self.model(input_ids=ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    saver = ModelCheckpoint(
        tmp_path / "old", monitor="score", mode="max", save_top_k=4, save_last=True
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[saver], **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(tiny.IDS))
    run = (tmp_path / "old").rename(tmp_path / "run")
    best = saver.best_model_path.rpartition("/")[2]
    assert picked(run / "*.ckpt", "best") == picked(run / "last.ckpt", "best") == best
    assert picked(run / "*", {"metric": "score", "direction": "min"}).startswith("epoch=3")

    recipe = {"checkpoint": "run/*.ckpt", "base": str(base)}
    ship(tmp_path, **recipe)
    assert ship(tmp_path, pick="best", **recipe).promoted and live_step(tmp_path) == 4
