"""Inputs that were left half-written are refused or skipped, and those that only look so pass."""

import itertools
import os
import random
import shutil
import time

import pytest
import tiny
import torch
import transformers
import yaml

import weightship
from weightship.recipe.loading import parse_recipe
from weightship.tasks.opening import open_inputs, pick_checkpoint

QUICK = {"verify": {"behaviour": False}}
SHARDED = {"max_shard_size": "50KB"}
TRAINED_CHAT = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
DAY = 86_400


def opened(checkpoint, **recipe):
    """The quick steps alone."""
    settings = {
        "checkpoint": str(checkpoint),
        "output": str(checkpoint.parent.parent / "out"),
        **recipe,
    }
    recipe = parse_recipe(settings, checkpoint.parent, "r", label="r")
    return open_inputs(recipe, pick_checkpoint(recipe), ())


def way_through(checkpoint, words, **recipe):
    """The line that the refusal says to add to the recipe."""
    with pytest.raises(weightship.InputError, match=words) as caught:
        opened(checkpoint, **recipe)
    return yaml.safe_load(str(caught.value).splitlines()[-1])


def age(folder, seconds):
    for path in filter(os.path.isfile, folder.rglob("*")):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def save_until_killed(model, folder, shards, monkeypatch):
    write, count = transformers.modeling_utils.safe_save_file, itertools.count()

    def write_or_die(*arguments, **options):
        if next(count) == shards:
            raise SystemExit
        write(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(transformers.modeling_utils, "safe_save_file", write_or_die)
        model.save_pretrained(folder, **SHARDED)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("since", [0, DAY], ids=["at once", "a day later"])
def test_a_save_killed_over_another_is_refused(since, shards, tmp_path, monkeypatch, refused):
    folder = tiny.save_base(tmp_path / "model", **SHARDED)
    if since:
        age(folder, since)
    save_until_killed(tiny.llama(seed=1), folder, shards, monkeypatch)
    refused(folder, "two saves", "model-00001-of")
    refused(shutil.copytree(folder, tmp_path / "copy with its times"), "two saves")
    opened(folder, **way_through(folder, "two saves"))

    tiny.llama(seed=1).save_pretrained(folder, **SHARDED)
    opened(folder)


def test_mixed_shards_are_refused_in_a_base(adapter, tmp_path, monkeypatch, refused):
    base = tiny.save_base(tmp_path / "sharded" / "base", **SHARDED)
    save_until_killed(tiny.llama(seed=1), base, 1, monkeypatch)
    refused(adapter, base, "two saves", base=base)


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_copies_of_one_save_pass_in_any_order(copy, tmp_path):
    source = tiny.save_base(tmp_path / "model", max_shard_size="80KB")
    names = [path.name for path in source.iterdir() if "token" not in path.name]
    first, last = sorted(source.glob("model-*"))
    # The very order of times that a killed save leaves.
    worst = [last.name, "model.safetensors.index.json", "config.json", "generation_config.json"]
    orders = [[*worst, first.name], *(random.Random(n).sample(names, len(names)) for n in range(9))]
    for number, order in enumerate(orders):
        (folder := tmp_path / f"copy {number}").mkdir()
        for name in order:
            copy(source / name, folder)
            time.sleep(0.005)  # A tick of the file system's clock.
        opened(folder)


def test_a_snapshot_in_the_hubs_cache_passes_whenever_its_shards_came(tmp_path):
    folder = tiny.save_base(tmp_path / "snapshots" / ("a1" * 20), **SHARDED)
    age(folder, DAY)
    min(folder.glob("model-*")).touch()
    opened(folder)


def train(base, folder, steps, **options):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TRAINED_CHAT
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS]
    options = {"train_dataset": rows, "processing_class": tokenizer} | options
    transformers.Trainer(tiny.adapt(tiny.load(base)), arguments, **options).train()


@pytest.fixture(scope="module")
def _run(_trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(_trained[0] / "base", folder, steps=3)
    age(folder, 60)
    return folder


@pytest.fixture
def run(_run, tmp_path):
    """checkpoint-1 to checkpoint-3, as a Trainer saved them."""
    return shutil.copytree(_run, tmp_path / "run")


def remove(folder, *patterns):
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        path.unlink()


@pytest.mark.parametrize("seed", range(8))
def test_at_no_point_of_its_removal_does_a_checkpoint_open_without_its_own_files(run, seed):
    folder = run / f"checkpoint-{1 + seed % 3}"
    paths = sorted(folder.iterdir())
    needed = [path for path in paths if path.name.startswith(("adapter", "token", "chat"))]
    others = [path for path in paths if not path.name.startswith("adapter")]
    for path in random.Random(seed).sample(others, len(others)):
        path.unlink()
        if all(map(os.path.exists, needed)):
            opened(folder)
        else:
            way_through(folder, "half removed")


@pytest.mark.parametrize("lost", ["chat_template.jinja", "token*", "tokenizer.json"])
def test_a_pattern_skips_a_half_removed_checkpoint(run, lost, out):
    remove(run / "checkpoint-3", lost)
    release = tiny.release(run / "checkpoint-*", out, **QUICK)
    assert release.manifest.origin.name == "checkpoint-2"
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TRAINED_CHAT
    assert "checkpoint-3 is half removed" in release.notes[0]
    vouched = way_through(run / "checkpoint-3", "which checkpoint-2 beside it has")
    assert opened(run / "checkpoint-*", **vouched).origin.name == "checkpoint-3"


def test_a_half_removed_further_adapter_or_link_is_refused(run, adapter, tmp_path, refused):
    remove(run / "checkpoint-1", "chat*")
    refused(adapter, "half removed", lora={"adapters": [{"path": str(run / "checkpoint-1")}]})
    (tmp_path / "best").symlink_to(run / "checkpoint-1")
    refused(tmp_path / "best", "half removed")


def test_a_named_adapter_is_judged_by_the_folder_above(run):
    for folder in run.iterdir():
        (folder / "policy").mkdir()
        for path in folder.glob("adapter_*"):
            path.rename(folder / "policy" / path.name)
    policy = run / "checkpoint-1" / "policy"
    opened(policy)
    remove(policy.parent, "chat*")
    opened(policy, **way_through(policy, "lacks chat_template.jinja"))


@pytest.mark.parametrize(
    "lost", [["tokenizer.json"], ["tokenizer_config.json"], ["chat*", "trainer_state.json"]]
)
def test_with_no_neighbour_what_is_left_tells(run, lost, tmp_path, refused):
    alone = shutil.copytree(run / "checkpoint-1", tmp_path / "alone" / "checkpoint-1")
    remove(alone, *lost)
    refused(alone, "half removed")


def test_removal_that_begins_after_the_listing_is_refused(run, monkeypatch, refused):
    real_open = os.open

    def remove_and_open(path, *arguments, **options):
        if str(path).endswith("adapter_model.safetensors"):
            remove(run / "checkpoint-1", "chat*")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", remove_and_open)
    refused(run / "checkpoint-1", "chat_template.jinja")


def test_checkpoints_slimmed_on_purpose_pass(run, tmp_path):
    remove(run / "checkpoint-1", "*.pt", "*.pth", "train*", "README.md")
    opened(run / "checkpoint-1")
    copy = shutil.copytree(run / "checkpoint-1", tmp_path / "kept" / "checkpoint-1")
    remove(copy, "token*", "chat*")
    opened(copy)
    remove(run, "*/tokenizer.json")
    opened(run / "checkpoint-2")


def test_a_later_run_into_the_same_folder_may_save_no_tokenizer(run, base):
    shutil.rmtree(run / "checkpoint-1")
    train(base, run, steps=1, processing_class=None)
    opened(run / "checkpoint-1")


def stall(path, share):
    """As a downloader leaves a file that it gave its full size, and filled this far."""
    size = path.stat().st_size
    os.truncate(path, int(size * share) // 4096 * 4096 or size // 2)
    os.truncate(path, size)


@pytest.mark.parametrize("share", [0.3, 0.7, 0.99])
def test_zeros_at_the_end_of_any_file_are_refused(share, adapter, tmp_path):
    source = tiny.save_base(tmp_path / "sharded", max_shard_size="35KB")
    for shard in source.glob("model-*"):
        copy = shutil.copytree(source, tmp_path / shard.stem / "base")
        stall(copy / shard.name, share)
        (copy / "model.safetensors.index.json").touch()
        way_through(adapter, f"{shard.name} ends in .* zeros", base=str(copy))
        opened(copy, **way_through(copy, "bytes of zeros"))
    stall(adapter / "adapter_model.safetensors", share)
    way_through(adapter, "adapter_model.safetensors ends in .* zeros")


@pytest.mark.parametrize("is_zip", [True, False])
def test_zeros_at_the_end_of_a_torch_file_are_refused(is_zip, base, tmp_path, refused):
    path = tmp_path / "model.bin"
    state = tiny.llama().state_dict()
    state = {name: state[name] for name in state if "norm" not in name}
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    words = "truncated or damaged" if is_zip else "bytes of zeros"
    refused(path, words, base=base, fill_missing_from_base=True)


def test_a_zero_norm_at_the_end_is_refused_unless_vouched_for(tmp_path, out):
    model = tiny.llama()
    torch.nn.init.zeros_(model.model.norm.weight)
    folder = tiny.save_base(tmp_path / "[a] model", model)
    tiny.release(folder, out, **way_through(folder, "model.norm.weight"), **QUICK)
    tiny.assert_same_logits(out, model)


def test_a_pattern_skips_a_checkpoint_that_ends_in_zeros(run):
    stall(run / "checkpoint-3" / "adapter_model.safetensors", 0.8)
    age(run, 60)
    assert opened(run / "checkpoint-*").origin.name == "checkpoint-2"


OWN_ZEROS = {
    "a zero matrix": lambda weight: weight.zero_(),
    "padding rows": lambda weight: weight[-len(weight) // 4 :].zero_(),
    "padding columns": lambda weight: weight[:, -20:].zero_(),
    "sparse": lambda weight: weight.mul_(torch.rand_like(weight) > 0.9)[-1, -12:].zero_(),
}


@pytest.mark.parametrize("kind", OWN_ZEROS)
def test_a_models_own_zeros_pass(kind, tmp_path, out):
    model = tiny.llama(attention_bias=True)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_by_token = "lm_head" in name or "embed" in name
            if weight.dim() == 2 and ".0." not in name and is_by_token == (kind == "padding rows"):
                OWN_ZEROS[kind](weight)
    # So small that nearly every tensor ends a file.
    tiny.release(tiny.save_base(tmp_path / "model", model, max_shard_size=100), out, **QUICK)
    tiny.assert_same_logits(out, model)


def test_norms_that_start_at_zero_pass(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 1}
    model = transformers.GemmaForCausalLM(transformers.GemmaConfig(vocab_size=260, **sizes))
    assert not model.model.norm.weight.any()
    opened(tiny.save_base(tmp_path / "gemma", model))


def test_a_table_of_sines_after_a_zero_bias_is_whole(tmp_path, out):
    sizes = {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}
    config = transformers.PegasusConfig(vocab_size=tiny.VOCABULARY, d_model=64, **sizes)
    transformers.PegasusForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    assert tiny.release(tmp_path / "model", out).status == "published"
