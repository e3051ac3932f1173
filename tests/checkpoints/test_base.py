"""An adapter is merged into the base that it was trained on."""

import shutil
from pathlib import Path

import fsspec
import peft
import pytest
import tiny
import torch
import transformers

import weightship
from weightship.storage.files import LocalFile
from weightship.tasks import load_checkpoint


def name_base(adapter, base, **more):
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base), **more)


@pytest.fixture
def latest(base, tmp_path):
    """A link to a first release."""
    release(base, tmp_path)
    return tmp_path / "releases/latest"


def release(checkpoint, root, **recipe):
    link = root / "releases/latest"
    return tiny.release(checkpoint, root / "releases/{id}", latest=link, **recipe)


def train(link, folder, steps, after_save, seed=1, logging_steps=1, name=None):
    """Trains an adapter on the link, and hands each checkpoint over with the live logits."""
    model = tiny.adapt(tiny.load(link), seed=seed)
    if name:
        model = peft.get_peft_model(tiny.load(link), model.peft_config["default"], name)

    class AfterSave(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            after_save(folder / f"checkpoint-{state.global_step}", model.eval())

    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=1, logging_steps=logging_steps, learning_rate=0.01,
        save_total_limit=2, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[AfterSave()]).train()


@pytest.mark.parametrize("named_by", ["adapter", "recipe"])
def test_adapter_trained_on_latest_is_merged_once(named_by, latest, tmp_path, monkeypatch):
    first = latest.resolve()
    live = tiny.save_adapter(tmp_path / "run", latest)
    recipe = {"keep": 1} | ({"base": latest} if named_by == "recipe" else {})
    runs = [release(tmp_path / "run", tmp_path, **recipe) for _ in range(2)]
    # Neither a lost cache nor a copy of the adapter changes that.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "x/copy", copy_function=shutil.copy)
    runs.append(release(copy, tmp_path, **recipe))
    assert [run.status for run in runs] == ["published", "up to date", "up to date"]
    tiny.assert_same_logits(latest, live)
    assert first.exists()


@pytest.mark.parametrize("logging_steps", [1, 500])
def test_each_step_of_two_trainings_in_one_folder_gets_its_own_base(
    logging_steps, latest, tmp_path
):
    bases = []

    def after_save(checkpoint, live):
        made = release(checkpoint, tmp_path, keep=1)
        tiny.assert_same_logits(made.path, live)
        bases.append(made.manifest.base.release)
        assert (tmp_path / "releases" / bases[-1]).exists()

    first = latest.resolve().name
    train(latest, tmp_path / "run", 4, after_save, logging_steps=logging_steps)
    second = latest.resolve().name
    shutil.rmtree(tmp_path / "run")
    train(latest, tmp_path / "run", 1, after_save, seed=2, logging_steps=logging_steps)
    assert bases == [first] * 4 + [second]


def test_longer_training_in_a_used_folder_needs_a_witness_or_a_base(latest, tmp_path):
    train(latest, tmp_path / "run", 1, lambda checkpoint, _: release(checkpoint, tmp_path))
    models, last = [], tmp_path / "run/checkpoint-4"
    train(latest, tmp_path / "run", 4, lambda _, live: models.append(live), seed=2)
    with pytest.raises(weightship.InputError, match=r"(?s)on which this training began.*Set base"):
        release(last, tmp_path)
    weightship.record_witness(models[-1], None, last)
    tiny.assert_same_logits(release(last, tmp_path).path, models[-1])


def test_a_witness_that_will_not_be_checked_confirms_no_base(latest, tmp_path):
    train(latest, tmp_path / "run", 1, lambda checkpoint, _: release(checkpoint, tmp_path))

    def record(checkpoint, live):
        weightship.record_witness(live, None, checkpoint)

    train(latest, tmp_path / "run", 4, record, seed=2)
    last, in_doubt = tmp_path / "run/checkpoint-4", r"(?s)on which this training began.*Set base"
    for recipe in [
        {"verify": {"witness": "off"}},
        {"verify": {"behaviour": False}},
        {"verify": {"witness": tmp_path / "run/checkpoint-3"}},
        {"files": {"ignore": ["witness.*"]}},
    ]:
        with pytest.raises(weightship.InputError, match=in_doubt):
            tiny.release(last, tmp_path / "out", **recipe)
    with pytest.raises(weightship.InputError, match=in_doubt):
        load_checkpoint(last)  # Nothing says that the caller will go on to check a witness.
    for recipe in [
        {"verify": {"witness": last}},
        {"average": 2},
        {"verify": {"witness": "off"}, "base": latest.resolve()},
    ]:
        recipe |= {"checkpoint": last, "output": tmp_path / "out"}
        assert weightship.run(recipe, dry_run=True).manifest.origin.step == 4


def test_steps_in_a_store_with_no_log_keep_their_base(latest, tmp_path):
    first = latest.resolve()

    def upload(step):
        tiny.save_adapter(tmp_path / f"checkpoint-{step}", first, seed=step)
        name_base(tmp_path / f"checkpoint-{step}", latest)
        url = f"memory://{tmp_path.name}/run/checkpoint-{step}"
        fsspec.filesystem("memory").put(f"{tmp_path}/checkpoint-{step}/", url, recursive=True)
        return url

    earlier, later = upload(1), upload(2)
    weightship.promote(release(earlier, tmp_path))
    assert release(later, tmp_path).manifest.base.release == first.name


@pytest.mark.parametrize("how", ["named adapter", "copied elsewhere"])
def test_later_step_is_known_wherever_it_lies(how, latest, tmp_path):
    def after_save(checkpoint, live):
        elsewhere = tmp_path / f"copy-of-{checkpoint.name}" / checkpoint.name
        found = checkpoint / "sft" if name else shutil.copytree(checkpoint, elsewhere)
        tiny.assert_same_logits(release(found, tmp_path).path, live)

    name = "sft" if how == "named adapter" else None
    train(latest, tmp_path / "run", 3, after_save, name=name)


def test_final_save_with_no_log_is_refused_after_a_step_went_live(latest, tmp_path):
    def after_save(checkpoint, live):
        if checkpoint.name == "checkpoint-1":
            release(checkpoint, tmp_path)
        live.save_pretrained(tmp_path / "models/chat")

    train(latest, tmp_path / "run", 2, after_save)
    with pytest.raises(weightship.InputError, match="Set base"):
        release(tmp_path / "models/chat", tmp_path)


def test_merge_that_was_saved_over_the_base_is_not_merged_again(base, tmp_path, refused):
    tiny.save_adapter(tmp_path / "run", base).merge_and_unload().save_pretrained(base)
    refused(tmp_path / "run", "in them already")


def test_latest_that_another_training_has_moved_since(latest, tmp_path):
    live = tiny.save_adapter(tmp_path / "ours", latest)
    tiny.save_adapter(tmp_path / "theirs", latest, seed=2)
    release(tmp_path / "theirs", tmp_path)
    tiny.assert_same_logits(release(tmp_path / "ours", tmp_path).path, live)


def test_latest_that_was_rolled_back_since(latest, tmp_path):
    first = latest.resolve()
    release(tuned(tmp_path / "tuned"), tmp_path)
    live = tiny.save_adapter(tmp_path / "run", latest)
    weightship.promote(first, latest=latest)
    tiny.assert_same_logits(release(tmp_path / "run", tmp_path).path, live)


@pytest.mark.parametrize("moved_after", [1, 3])
def test_latest_that_moves_during_training(moved_after, latest, tmp_path):
    first, models = latest.resolve(), []

    def after_save(checkpoint, live):
        models.append(live)
        if len(models) == moved_after:
            release(tiny.save_base(tmp_path / "other", tiny.llama(seed=5)), tmp_path)

    train(latest, tmp_path / "run", 4, after_save)
    last, recipe = tmp_path / "run/checkpoint-4", {}
    if moved_after == 1:  # The saves from before the move are rotated away.
        with pytest.raises(weightship.InputError, match=f"(?s){first.name}.*Set base"):
            release(last, tmp_path)
        recipe = {"base": first}
    tiny.assert_same_logits(release(last, tmp_path, **recipe).path, models[-1])


def test_later_step_with_no_log_is_refused_until_the_base_is_named(latest, tmp_path):
    first = latest.resolve()
    tiny.save_adapter(tmp_path / "run/checkpoint-1", latest)
    release(tmp_path / "run/checkpoint-1", tmp_path)
    live = tiny.save_adapter(tmp_path / "run/checkpoint-2", first, seed=2)
    name_base(tmp_path / "run/checkpoint-2", latest)
    with pytest.raises(weightship.InputError, match=f"(?s)on {first.name}.*Set base"):
        release(tmp_path / "run/checkpoint-2", tmp_path)
    tiny.assert_same_logits(release(tmp_path / "run/checkpoint-2", tmp_path, base=first).path, live)


def test_base_that_is_gone_or_has_the_adapter_in_it(latest, tmp_path):
    first = latest.resolve()
    tiny.save_adapter(tmp_path / "run", latest)
    merged = release(tmp_path / "run", tmp_path).path
    shutil.rmtree(first)
    with pytest.raises(weightship.InputError, match=f"{first.name}, which is no longer"):
        release(tmp_path / "run", tmp_path)
    with pytest.raises(weightship.InputError, match="merged already"):
        release(tmp_path / "run", tmp_path, base=merged)


def test_keep_spares_the_base_of_another_recipes_release(latest, tmp_path):
    first = latest.resolve()
    tiny.save_adapter(tmp_path / "run", first)
    tiny.release(tmp_path / "run", tmp_path / "releases/{id}", name="other")
    models = [tiny.save_base(tmp_path / f"m{seed}", tiny.llama(seed=seed)) for seed in (1, 2, 3)]
    made = [release(model, tmp_path, keep=1) for model in models]
    assert first.exists()
    assert not made[0].path.exists()


def test_release_of_format_1_is_a_base_and_a_place_to_roll_back_to(tmp_path):
    old = shutil.copytree(
        Path(__file__).parents[1] / "release/format-1", tmp_path / "releases/28ba646c4e86f540"
    )
    link = tmp_path / "releases/latest"
    assert tiny.cli("promote", old, "--latest", link).returncode == 0
    live = tiny.save_adapter(tmp_path / "run", link)
    runs = [release(tmp_path / "run", tmp_path, keep=1, serving={"dtype": "float32"}) for _ in "ab"]
    assert [(run.status, run.promoted) for run in runs] == [
        ("published", True),
        ("up to date", False),
    ]
    tiny.assert_same_logits(link, live)
    assert tiny.cli("promote", old, "--latest", link).returncode == 0
    assert not release(tmp_path / "run", tmp_path, serving={"dtype": "float32"}).promoted
    assert link.resolve() == old


@pytest.mark.parametrize("folder", ["checkpoint-10", "final"])
@pytest.mark.parametrize("base_is", ["on the Hub", "further up", "nowhere"])
def test_output_folder_named_after_the_base(folder, base_is, hub, base, tmp_path, out, refused):
    parent = tiny.save_base(tmp_path / "out/acme/tiny", tiny.llama(seed=7))
    (parent / "training_args.bin").touch()
    live = tiny.save_adapter(parent / folder, base)
    name_base(parent / folder, "acme/tiny")
    if base_is == "nowhere":
        return refused(parent / folder, "acme/tiny", "set base")
    if base_is == "on the Hub":
        hub.add("acme/tiny", base)
    else:
        shutil.copytree(base, tmp_path / "acme/tiny")
    tiny.release(parent / folder, out)
    return tiny.assert_same_logits(out, live)


def test_adapter_saved_into_its_bases_folder(hub, tmp_path, out):
    base = tiny.save_base(tmp_path / "models/llama")
    live = tiny.save_adapter(base / "lora", base)
    name_base(base / "lora", "models/llama")
    tiny.release(base / "lora", out)
    tiny.assert_same_logits(out, live)


def tuned(folder):
    """The base with one layer's query moved by a thousandth, as a light tuning would."""
    model = tiny.llama()
    model.model.layers[1].self_attn.q_proj.weight.data += 1e-3
    return tiny.save_base(folder, model)


@pytest.mark.parametrize("given_on", ["disk", "hub"])
@pytest.mark.parametrize("trained_on", ["disk", "hub"])
def test_other_base_is_refused_unless_allowed(
    trained_on, given_on, hub, adapter, base, tmp_path, out, refused
):
    other = tuned(tmp_path / "elsewhere/base")
    if trained_on == "hub":
        hub.add("acme/tiny", base)
        name_base(adapter, "acme/tiny")
    if given_on == "hub":
        hub.add("mirror/tiny", other)
        other = "mirror/tiny"
    refused(adapter, "layers.1.self_attn.q_proj", "allow_other_base", base=other)
    refused(adapter, "allow_other_base", base=other, lora={"merge": False})
    refused(other, "allow_other_base", lora={"adapters": [{"path": adapter}]})
    changes = tiny.release(adapter, out, base=other, allow_other_base=True).manifest.changes
    assert "differs from" in " ".join(changes)
    assert "acme/tiny/model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("copy", ["resharded", "rounded", "original gone"])
def test_copy_of_the_base_is_fine(copy, hub, adapter, base, live, tmp_path, out):
    model = tiny.llama(torch.bfloat16 if copy == "rounded" else torch.float32)
    moved = tiny.save_base(tmp_path / "moved", model, max_shard_size="20KB")
    if copy == "original gone":
        shutil.rmtree(base)
    tiny.release(adapter, out, base=moved)
    tiny.assert_same_logits(out, live, tolerance=0.2 if copy == "rounded" else 2e-4)


def test_revisions_are_compared(hub, adapter, base, live, tmp_path, out, refused):
    commit = hub.add("acme/tiny", base, revision="v1")
    hub.add("acme/tiny", tuned(tmp_path / "v2"))
    (base / "README.md").write_text("Only the card has changed.")
    hub.add("acme/tiny", base, revision="v1.1")
    name_base(adapter, f"/gone/hub/models--acme--tiny/snapshots/{commit}")
    refused(adapter, "allow_other_base", base="acme/tiny")
    name_base(adapter, "acme/tiny", revision="v1")
    refused(adapter, "acme/tiny@v1", "allow_other_base", base="acme/tiny")
    tiny.release(adapter, out, base="acme/tiny@v1.1")
    tiny.assert_same_logits(out, live)


def test_hub_base_with_no_revision_that_changed_since_training(hub, base, tmp_path, out, refused):
    hub.add("acme/tiny", tuned(tmp_path / "v0"))
    commit = hub.add("acme/tiny", base)
    live = tiny.save_adapter(adapter := tmp_path / "run", base)
    name_base(adapter, "acme/tiny")
    (base / "README.md").write_text("Only the card has changed.")
    hub.add("acme/tiny", base)
    tiny.release(adapter, tmp_path / "same")
    hub.add("acme/tiny", tuned(tmp_path / "v2"))
    refused(adapter, f"acme/tiny@{commit}", "Set base")
    tiny.release(adapter, out, base=f"acme/tiny@{commit}")
    tiny.assert_same_logits(out, live)


def test_base_that_was_saved_over_since_training(base, tmp_path, out, refused):
    live = tiny.save_adapter(adapter := tmp_path / "run", base)
    copy = shutil.copytree(base, tmp_path / "copy", copy_function=shutil.copy)
    tuned(base)
    if LocalFile(base / "config.json").created_at is None:
        pytest.skip("this disk keeps no birth times")
    refused(adapter, "saved over", "allow_other_base")
    tiny.release(adapter, out, base=copy)
    tiny.assert_same_logits(out, live)
    shutil.rmtree(base)
    copy.rename(base)  # Its files are younger than the adapter's too.
    tiny.release(adapter, tmp_path / "again")


def test_a_witness_that_will_not_be_checked_excuses_no_base_that_was_saved_over(
    base, tmp_path, refused
):
    live = tiny.save_adapter(adapter := tmp_path / "run", base)
    weightship.record_witness(live, None, adapter)
    tuned(base)
    if LocalFile(base / "config.json").created_at is None:
        pytest.skip("this disk keeps no birth times")
    refused(adapter, "saved over", verify={"behaviour": False})


def test_sixteen_bit_original_of_a_four_bit_base(hub, tmp_path, out, refused):
    base = tiny.save_base(tmp_path / "base", tiny.llama(hidden_size=64, intermediate_size=64))
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    small = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=settings)
    hub.add("unsloth/tiny-bnb-4bit", tiny.save_base(tmp_path / "small", small))
    live = tiny.save_adapter(tmp_path / "adapter", base)
    name_base(tmp_path / "adapter", "unsloth/tiny-bnb-4bit")
    other = tiny.llama(seed=2, hidden_size=64, intermediate_size=64)
    refused(tmp_path / "adapter", "allow_other_base", base=tiny.save_base(tmp_path / "o", other))
    tiny.release(tmp_path / "adapter", out, base=base)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize(
    ("named", "given", "is_other"),
    [
        ("acme/Tiny-1B-Instruct", "Tiny-1B", True),
        ("/gone/tiny-1b", "tiny-1b-it", True),
        ("acme/Tiny-1B-Instruct", "hub:acme/Small-1B", True),
        ("unsloth/Tiny-1B-Instruct-bnb-4bit", "hub:acme/Tiny-1B", True),
        ("unsloth/tiny-1b-instruct-unsloth-bnb-4bit", "hub:acme/Meta-Tiny-1B-Instruct", False),
        ("acme/Tiny-1B-Instruct", "our-copy", False),
    ],
)
def test_names_decide_where_the_trained_base_cannot_be_read(
    named, given, is_other, hub, adapter, base, tmp_path, out, refused
):
    name_base(adapter, named)
    if given.startswith("hub:"):
        hub.add(given := given.removeprefix("hub:"), base)
    else:
        given = base.rename(tmp_path / given)
    if is_other:
        refused(adapter, named, "allow_other_base", base=given)
    else:
        assert "not at hand" in " ".join(tiny.release(adapter, out, base=given).manifest.changes)


def test_adapter_trained_on_a_release_of_the_first_stacks_on_it(adapter, tmp_path, out):
    first = tiny.release(adapter, tmp_path / "first").path
    live = tiny.save_adapter(tmp_path / "second", first, seed=2)
    tiny.release(adapter, out, lora={"adapters": [{"path": tmp_path / "second"}]})
    tiny.assert_same_logits(out, live)
