"""A head start changes when the shards are written, and nothing else."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import tiny
import torch

import weightship
from weightship.flows.pipeline import run_pipeline
from weightship.recipe.loading import load_recipe
from weightship.release.destination import open_destination
from weightship.serving import guess, head_start, shards
from weightship.steps import begin_serving

QUICK = {"verify": {"behaviour": False}}


@pytest.fixture
def ahead(monkeypatch):
    """Acts as a process that has not loaded transformers. Lists whether each start was used."""
    used, finish = [], head_start.HeadStart.finish

    def spy(*arguments):
        written = finish(*arguments)
        used.append(written is not None)
        return written

    monkeypatch.setattr(begin_serving, "are_libraries_loaded", lambda: False)
    monkeypatch.setattr(head_start.HeadStart, "finish", spy)
    return used


def assert_as_without(release, checkpoint, **recipe):
    assert [path.name for path in release.path.parent.iterdir()] == [release.path.name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(begin_serving, "are_libraries_loaded", lambda: True)
        plain = tiny.release(checkpoint, release.path.with_name("plain"), **recipe | QUICK)
    assert (release.id, release.manifest.files) == (plain.id, plain.manifest.files)


def helpers_of(process):
    return [child for child in process.children() if "weightship.worker" in child.cmdline()]


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"serving": {"max_shard_size": "40KB"}},
        {"serving": {"dtype": "float32"}},
        {"vocab": {"add_tokens": ["<a>", "</s>"], "add_special_tokens": ["<b>"]}},
        {"vocab": {"add_tokens": ["<a>"], "pad_to_multiple": 64}},
    ],
    ids=["plain", "sharded", "widened", "tokens", "padded"],
)
def test_usual_merges_get_one(recipe, ahead, tmp_path, out):
    model = tiny.llama(torch.bfloat16, hidden_size=256, intermediate_size=1536)
    base = tiny.save_base(tmp_path / "base", model, max_shard_size="2MB")
    tiny.save_adapter(tmp_path / "lora", base, size=0.02, rank_pattern={"up_proj": 2})
    release = tiny.release(tmp_path / "lora", out, **recipe)
    assert ahead == [True]
    assert_as_without(release, tmp_path / "lora", **recipe)


def test_its_merge_answers_like_the_live_model(ahead, adapter, live, out):
    tiny.release(adapter, out, **QUICK)
    assert ahead == [True]
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("kind", ["whole model", "trainer file", "trainer file with LoRA"])
def test_whole_checkpoints_get_one(kind, ahead, tmp_path, out):
    live = tiny.llama(tie_word_embeddings=True)
    checkpoint, lora = tiny.save_base(tmp_path / "base", live), None
    if "LoRA" in kind:
        live, lora = tiny.adapt(live), {"r": 4, "lora_alpha": 8}
    if "trainer" in kind:
        checkpoint = tiny.save_trainer_file(tmp_path / "run", live, checkpoint, lora=lora)
    release = tiny.release(checkpoint, out, **QUICK)
    assert ahead == [True]
    tiny.assert_same_logits(out, live)
    assert_as_without(release, checkpoint)


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ({"use_dora": True}, {}),
        ({"modules_to_save": ["lm_head"]}, {}),
        ({"target_modules": ["embed_tokens"]}, {}),
        ({}, {"serving": {"dtype": "float16"}}),
        ({}, {"lora": {"merge": False}}),
    ],
    ids=["DoRA", "saved head", "embedding", "float16", "unmerged"],
)
def test_other_releases_are_made_without(settings, recipe, ahead, base, tmp_path, out):
    tiny.save_adapter(tmp_path / "lora", base, **settings)
    release = tiny.release(tmp_path / "lora", out, **recipe)
    assert ahead == []
    assert_as_without(release, tmp_path / "lora", **recipe)


@pytest.mark.parametrize("fault", ["scale", "factors", "order"])
def test_a_wrong_guess_is_never_released(fault, ahead, adapter, live, out, monkeypatch):
    plus_product, sharded = guess.plus_product, guess.sharded

    def wrong_sum(weight, up, down, scale):
        if fault == "factors":
            return plus_product(weight, replace(up, offset=up.offset - 4), down, scale)
        return plus_product(weight, up, down, scale * 1.0001)

    def wrong_order(*arguments):
        return {name: dict(reversed(shard.items())) for name, shard in sharded(*arguments).items()}

    planted = ("sharded", wrong_order) if fault == "order" else ("plus_product", wrong_sum)
    monkeypatch.setattr(guess, *planted)
    release = tiny.release(adapter, out, **QUICK)
    assert ahead == [False]
    tiny.assert_same_logits(out, live)
    assert_as_without(release, adapter)


@pytest.mark.parametrize("mishap", ["killed", "input deleted"])
def test_the_save_takes_over_from_a_helper_that_ends(mishap, ahead, adapter, live, out):
    def call(step, *arguments):
        if (mishap, step.__name__) == ("killed", "load_checkpoint"):
            (helper,) = helpers_of(psutil.Process())
            helper.kill()
        result = step(*arguments)
        if (mishap, step.__name__) == ("input deleted", "open_inputs"):
            shutil.rmtree(adapter)
        return result

    run_pipeline(load_recipe({"checkpoint": adapter, "output": out, **QUICK}), call)
    assert ahead == [False]
    tiny.assert_same_logits(out, live)


def test_what_the_helper_finds_is_reported(ahead, adapter, base, refused, monkeypatch):
    tiny.edit_tensors(
        base / "model.safetensors", lambda t: t["model.norm.weight"][-1].fill_(torch.nan) is None
    )
    monkeypatch.setattr(shards, "write_shard", None)  # In this process, that is.
    refused(adapter, "model.norm.weight", "NaN")


@pytest.mark.parametrize("fault", ["no config", "other layers", "alpha as text"])
def test_bad_input_gets_the_same_error(fault, adapter, base, out, monkeypatch):
    if fault == "no config":
        (base / "config.json").unlink()
    elif fault == "other layers":
        tiny.edit_json(base / "config.json", num_hidden_layers=3)
    else:
        tiny.edit_json(adapter / "adapter_config.json", lora_alpha="eight")
    messages = set()
    for is_loaded in (True, False):
        monkeypatch.setattr(begin_serving, "are_libraries_loaded", lambda x=is_loaded: x)
        with pytest.raises(weightship.InputError) as caught:
            tiny.release(adapter, out, vocab={"add_tokens": ["<a>"]})
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert not out.parent.exists()
    assert not helpers_of(psutil.Process())


def test_one_begun_before_the_flow_is_used(ahead, adapter, live, out):
    recipe = load_recipe({"checkpoint": adapter, "output": out, **QUICK})
    with begin_serving.begin_before_the_flow(recipe) as begun:
        run_pipeline(recipe, begun=begun)
    assert begun and ahead == [True]
    tiny.assert_same_logits(out, live)
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    with begin_serving.begin_before_the_flow(recipe) as begun:
        assert begun is None  # It is up to date.


@pytest.mark.parametrize("keeps_time", [False, True], ids=["saved again", "as by cp -p"])
def test_one_begun_on_an_older_input_is_not(keeps_time, ahead, adapter, base, out, tmp_path):
    live = tiny.save_adapter(tmp_path / "newer", base, seed=2)
    weights = adapter / "adapter_model.safetensors"
    before = weights.stat()
    recipe = load_recipe({"checkpoint": adapter, "output": out, **QUICK})
    with begin_serving.begin_before_the_flow(recipe) as begun:
        written = begun.wait()
        weights.write_bytes((tmp_path / "newer" / weights.name).read_bytes())
        if keeps_time:
            os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        run_pipeline(recipe, begun=replace(begun, wait=lambda: written))
    assert ahead == [False]
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("base_name", ["some/model", "memory://bucket/model", "/absent"])
def test_before_the_flow_nothing_is_fetched_or_raised(base_name, ahead, adapter, out, monkeypatch):
    fetched = []
    monkeypatch.setattr("weightship.storage.hub.open_repository", fetched.append)
    monkeypatch.setattr("weightship.storage.objects.locate_in_store", fetched.append)
    recipe = load_recipe({"checkpoint": adapter, "output": out, "base": base_name})
    with begin_serving.begin_before_the_flow(recipe) as begun:
        assert (begun, fetched, out.parent.exists()) == (None, [], False)


def test_none_is_begun_beside_another_run(ahead, adapter, out):
    recipe = load_recipe({"checkpoint": adapter, "output": out})
    with open_destination(str(out)), begin_serving.begin_before_the_flow(recipe) as begun:
        assert begun is None


def test_a_helper_that_cannot_start_is_done_without(ahead, adapter, live, out, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/absent/python")
    tiny.release(adapter, out, **QUICK)
    assert ahead == []
    tiny.assert_same_logits(out, live)


def test_errors_of_the_flow_pass_through_unchanged(ahead, adapter, out):
    recipe = load_recipe({"checkpoint": adapter, "output": out})
    with pytest.raises(ConnectionError), begin_serving.begin_before_the_flow(recipe):
        raise ConnectionError
    assert not out.parent.exists()


WITH_AN_ENDLESS_HELPER = """
import sys, time, weightship
from weightship.serving import head_start
started = head_start.started
head_start.started = lambda *_, **options: started(time.sleep, 600, **options)
weightship.run({"checkpoint": sys.argv[1], "output": sys.argv[2]})
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda s: s.name)
def test_the_helper_ends_with_its_run(ending, adapter, out):
    run = psutil.Popen([sys.executable, "-c", WITH_AN_ENDLESS_HELPER, adapter, out])
    while not (helpers := helpers_of(run)):
        assert run.poll() is None
        time.sleep(0.05)
    time.sleep(1)
    os.kill(run.pid, ending)
    try:
        run.wait(60)  # Far less than the helper sleeps, so only the signal can have ended it.
    except psutil.TimeoutExpired:
        run.kill()
        raise
    _, left = psutil.wait_procs(helpers, timeout=20)
    assert all(helper.status() == psutil.STATUS_ZOMBIE for helper in left)
    assert not out.exists()
    tiny.release(adapter, out)
    assert [path.name for path in out.parent.iterdir()] == ["out"]


WITHOUT_THE_PLAIN_SAVE = """
from weightship.cli import main
from weightship.serving import shards
shards.write_shard = None
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--direct"], []], ids=["direct", "with Prefect"])
def test_the_command_gets_one(flags, adapter, live, out, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    (tmp_path / "r.yaml").write_text(f"checkpoint: {adapter}\noutput: {out}\n")
    arguments = ["run", tmp_path / "r.yaml", *flags]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PLAIN_SAVE, *arguments], check=True)
    tiny.assert_same_logits(out, live)
