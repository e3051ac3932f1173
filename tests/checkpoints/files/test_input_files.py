"""Every input file is used, carried, left for a known reason, or the cause of a refusal."""

import json
import os
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file

from weightship.checkpoints.files.known_names import is_tokenizer_file
from weightship.reports.runs import run_as_markdown

NORMS = ("model.norm.weight", "model.layers.0.input_layernorm.weight")


def write(folder, names, content="private"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def files_of(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def trained_beside(base, folder, names=NORMS):
    """A live model with layers trained in full, and those tensors as PEFT names them."""
    live = tiny.save_adapter(folder, base)
    state = {}
    for name, parameter in live.named_parameters():
        if name.removeprefix("base_model.model.") in names:
            parameter.data = state[name] = parameter.data + 0.3 * torch.randn_like(parameter)
    assert len(state) == len(names)
    return live, state


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "extra/norms.safetensors", "weights"])
def test_layers_trained_beside_an_adapter_go_in(name, merge, base, tmp_path, out):
    names = (*NORMS, "model.layers.1.mlp.up_proj.base_layer.weight")
    live, state = trained_beside(base, tmp_path / "run", names)
    (tmp_path / "run/extra").mkdir()
    (save_file if name.endswith("safetensors") else torch.save)(state, tmp_path / "run" / name)
    release = tiny.release(tmp_path / "run", out, lora={"merge": merge})
    if merge:
        tiny.assert_same_logits(out, live)
    else:
        import peft

        served = peft.PeftModel.from_pretrained(tiny.load(base), out)
        torch.testing.assert_close(tiny.logits(served), tiny.logits(live))
    assert name in run_as_markdown(release)


@pytest.mark.parametrize("above", ["checkpoint-40", "output"])
def test_layers_beside_a_named_adapter_go_in_from_the_folder_above(above, base, tmp_path, out):
    step = tmp_path / above
    live, state = trained_beside(base, step / "policy")
    torch.save(state, step / "non_lora_state_dict.bin")
    write(step, ["trainer_state.json", "optimizer.pt"], "{}")
    tiny.release(step / "policy", out)
    tiny.assert_same_logits(out, live)


def test_changed_loose_weights_are_not_up_to_date(base, tmp_path):
    live, state = trained_beside(base, tmp_path / "run")
    tiny.release(tmp_path / "run", tmp_path / "out/{id}")
    torch.save(state, tmp_path / "run/projector.bin")
    tiny.assert_same_logits(tiny.release(tmp_path / "run", tmp_path / "out/{id}").path, live)


@pytest.mark.parametrize("role", ["adapter", "base", "model"])
@pytest.mark.parametrize("name", ["critic.bin", "heads/value.safetensors", "value_head.pth.tar"])
def test_weights_with_no_place_are_refused_until_named(
    role, name, adapter, base, live, tmp_path, out, refused
):
    folder, checkpoint = (
        adapter if role == "adapter" else base,
        base if role == "model" else adapter,
    )
    (folder / name).parent.mkdir(exist_ok=True)
    (save_file if "safe" in name else torch.save)(
        {"v_head.weight": torch.ones(1, 32)}, folder / name
    )
    refused(checkpoint, name, "files.ignore")
    release = tiny.release(checkpoint, out, files={"ignore": name})
    tiny.assert_same_logits(out, tiny.llama() if role == "model" else live)
    assert f"`{name}` (files.ignore)" in " ".join(release.manifest.changes)
    carried = tiny.release(checkpoint, tmp_path / "carried", files={"include": name}).path
    assert (carried / name).read_bytes() == (folder / name).read_bytes()


def test_weights_that_could_mean_another_model_are_refused(adapter, base, live, refused):
    import copy

    merged = copy.deepcopy(live).merge_and_unload().state_dict()
    torch.save(merged, adapter / "merged.pt")
    refused(adapter, "merged.pt", "may have the adapter merged in")
    (adapter / "merged.pt").write_bytes((adapter / "merged.pt").read_bytes()[:-99])
    refused(adapter, "merged.pt", "truncated")
    for name in ("ema.pt", "pytorch_model.bin"):
        torch.save(merged, base / name)
        refused(base, name, "differs")
        (base / name).unlink()


def test_state_copies_and_other_checkpoints_are_left_and_named(adapter, base, live, out):
    from safetensors.torch import load_file

    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    torch.save(tiny.llama().state_dict(), base / "pytorch_model.bin")
    torch.save({"learning_rate": 0.1}, adapter / "settings.pt")
    for name in ("ref", "checkpoint-5", "best"):
        tiny.save_adapter(adapter / name, base, seed=2)
    tiny.save_base(adapter / "merged", tiny.llama(seed=3))
    write(adapter, ["optimizer.pt", "rng_state_3.pth", "scheduler.pt", "global_step5/mp.pt"])
    write(base, ["original/consolidated.00.pth", "tf_model.h5", "onnx/model.onnx", "a.gguf"])
    for dry_run in (True, False):
        recipe = {"checkpoint": adapter, "output": out}
        report = run_as_markdown(tiny.weightship.run(recipe, dry_run=dry_run))
        for name in "adapter_model.bin ref/ checkpoint-5/ merged/ optimizer.pt tf_model.h5".split():
            assert f"`{name}`" in report
        verb = "Would take" if dry_run else "Took"
        assert f"{verb} from the base: `model.safetensors`" in report
    tiny.assert_same_logits(out, live)


def test_second_copy_of_a_tied_model_is_left(tmp_path, out):
    model = tiny.llama(tie_word_embeddings=True)
    base = tiny.save_base(tmp_path / "base", model)
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    tiny.release(base, out)
    tiny.assert_same_logits(out, model)


@pytest.mark.parametrize("name", ["style", "final", "step2"])
def test_second_adapter_is_refused_until_listed(name, adapter, base, refused, out):
    tiny.save_adapter(adapter / name, base, seed=2, r=2)
    refused(adapter, f"{name}/", "lora.adapters")
    release = tiny.release(adapter, out, lora={"adapters": [{"path": adapter / name}]})
    assert [record.role for record in release.manifest.inputs][-1] == "adapter 1"


@pytest.mark.parametrize(
    ("subfolder", "named"),
    [
        ("lora_adapter", None),
        ("lora", "base"),
        ("dialogs", "model"),
        ("step2", "base"),
        ("checkpoint-9", "model"),
    ],
)
def test_adapter_in_a_subfolder_of_its_base_is_merged(subfolder, named, base, tmp_path, out):
    model = shutil.copytree(base, tmp_path / "model")
    live = tiny.save_adapter(model / subfolder, base)
    named = named and str(tmp_path / named)
    (model / subfolder / "trainer_state.json").write_text("{}")
    tiny.edit_json(model / subfolder / "adapter_config.json", base_model_name_or_path=named)
    tiny.release(model, out)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("subfolder", ["lora_adapter", "adapter"])
def test_adapter_beside_its_merged_model_is_never_applied_twice(
    subfolder, base, tmp_path, out, refused
):
    model = tmp_path / "model"
    merged = tiny.save_adapter(model / subfolder, base).merge_and_unload()
    tiny.save_base(model, merged)
    config = model / subfolder / "adapter_config.json"
    for named in (None, str(model)):
        tiny.edit_json(config, base_model_name_or_path=named)
        refused(model, subfolder, "Set base: to the model that the adapter was trained on")
    refused(model / subfolder, "in them already")
    tiny.edit_json(config, base_model_name_or_path=str(base))
    tiny.release(model, out)
    tiny.assert_same_logits(out, merged)


def test_model_of_another_kind_in_a_subfolder_is_not_dropped(base, out, refused):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8)
    transformers.GPT2Model(config).save_pretrained(base / "speech_codec")
    refused(base, "speech_codec/model.safetensors", "files.include")
    tiny.release(base, out, files={"include": "speech_codec"})
    assert transformers.AutoModel.from_pretrained(out / "speech_codec").config.n_embd == 8


LOADER_FILES = [
    "spk_dict.pt", "alphabet.json", "language_model/5gram.bin", "language_model/unigrams.txt",
    "language_model/attrs.json", "adapter.deu.safetensors", "qformer_tokenizer/vocab.txt",
    "1_Pooling/config.json", "2_Dense/pytorch_model.bin", "sentence_bert_config.json",
    "LICENSE", "NOTICE.md", "USE_POLICY.md", "LICENSES/MIT.txt", "THIRD_PARTY_NOTICES.txt",
]  # fmt: skip
PRIVATE_FILES = [
    "secrets.env", "train.jsonl", "slurm-12.out", "args.json", "train.py", "data/customers.csv",
    "drivers_license.pdf", "churn.model", "termination_notice.md",
    "license_key.txt", "notice_to_acme.csv", "language_model/corpus.txt", "1_Pooling/notes.txt",
    "wandb/config.json", "training_config.json", "additional_chat_templates/prompts.txt",
]  # fmt: skip


@pytest.mark.parametrize("role", ["adapter", "base"])
def test_only_what_a_loader_reads_is_published(role, adapter, base, tmp_path, out):
    plain = files_of(tiny.release(adapter, tmp_path / "plain").path)
    folder = adapter if role == "adapter" else base
    write(folder, LOADER_FILES, "{}")
    write(folder, PRIVATE_FILES, '{"hub_token": "hf_private"}')
    (folder / "modules.json").write_text('[{"path": "1_Pooling"}, {"path": "2_Dense"}]')
    write(tmp_path, ["customer/contract.txt"], "hf_private")
    (folder / "contract.txt").symlink_to(tmp_path / "customer/contract.txt")
    (folder / "customer").symlink_to(tmp_path / "customer")
    release = tiny.release(adapter, out)
    assert files_of(out) - plain == {*LOADER_FILES, "modules.json"}
    for path in files_of(out):
        assert not any(word in (out / path).read_bytes() for word in (b"hf_private", b"secrets"))
    assert all(name in run_as_markdown(release) for name in ("secrets.env", "data/", "customer/"))


def test_every_vocabulary_file_that_transformers_names_is_carried():
    import re
    from pathlib import Path

    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.findall(r"(?s)VOCAB_FILES_NAMES = \{(.*?)\}", s.read_text()) for s in sources)
    names = {n for found in tables for table in found for n in re.findall(r': "([^"/]+)"', table)}
    assert len(names) > 15
    assert not [name for name in names if not is_tokenizer_file(name)]


def test_custom_code_takes_its_imports_and_data_along(base, out):
    tiny.edit_json(base / "config.json", auto_map={"AutoModel": "own.Model"})
    (base / "own.py").write_text("from .layers import Block\nfrom . import rope\nV = 'voices.pt'")
    write(base, ["layers.py", "rope.py", "voices.pt", "train.py"], "")
    tiny.release(base, out)
    assert {path for path in files_of(out) if path.endswith((".py", ".pt"))} == {
        "own.py", "layers.py", "rope.py", "voices.pt",
    }  # fmt: skip


@pytest.mark.parametrize("name", ["NOTICE", "preprocessor_config.json", "language_model/lm.arpa"])
def test_link_that_gives_a_listed_name_to_another_file(name, adapter, tmp_path, out, refused):
    write(tmp_path, ["customer/data.json"], "{}")
    (adapter / name).parent.mkdir(exist_ok=True)
    (adapter / name).symlink_to(tmp_path / "customer/data.json")
    refused(adapter, name, "customer/data.json", "files.include")
    assert name not in tiny.release(adapter, out, files={"ignore": name}).manifest.files
    meant = tiny.release(adapter, tmp_path / "meant", files={"include": name})
    assert name in meant.manifest.files


def test_snapshot_in_the_hubs_cache_is_read_through_its_links(hub, adapter, base, live, out):
    from huggingface_hub import snapshot_download

    write(base, ["LICENSE"])
    hub.add("acme/tiny", base)
    tiny.release(adapter, out, base=snapshot_download("acme/tiny"))
    tiny.assert_same_logits(out, live)
    assert (out / "LICENSE").read_text() == "private"


def test_include_takes_names_patterns_and_folders(adapter, base, tmp_path, out, refused):
    write(adapter, ["notes/NOTICE", "docs/a.md", "docs/.env", "x.txt", "deep/y.txt"])
    write(adapter, ["README.md"], "Our own card.")
    write(tmp_path, ["customer.md"])
    (adapter / "docs/b.md").symlink_to(tmp_path / "customer.md")
    for wrong in ("notes/NOTICES", "../customer.md", "adapter_model.safetensors"):
        refused(adapter, wrong, "files.include", files={"include": wrong})
    plain = files_of(tiny.release(adapter, tmp_path / "plain").path)
    tiny.release(adapter, out, files={"include": ["notes/NOTICE", "docs", "*.txt", "README.md"]})
    assert files_of(out) - plain == {"notes/NOTICE", "docs/a.md", "x.txt"}
    assert (out / "README.md").read_text() == "Our own card."


def test_links_in_a_circle_and_odd_names_are_left(adapter, live, out):
    (adapter / "self").symlink_to(".")
    (adapter / "broken").symlink_to("nowhere")
    write(adapter, ["caf\udce9.txt", "`a` <b>.txt"])
    release = tiny.release(adapter, out)
    tiny.assert_same_logits(out, live)
    assert json.loads(release.model_dump_json())["notes"]


def test_way_out_for_layers_beside_a_whole_model(base, out, refused):
    model = tiny.llama()
    model.model.norm.weight.data.fill_(2)
    torch.save({"model.norm.weight": model.model.norm.weight}, base / "projector.bin")
    refused(base, "projector.bin", "fill_missing_from_base")
    tiny.release(base / "projector.bin", out, base=base, fill_missing_from_base=True)
    tiny.assert_same_logits(out, model)


def test_trained_module_of_a_sentence_transformer_replaces_the_bases_whole(adapter, base, out):
    for folder, weights in ((base, "model.safetensors"), (adapter, "pytorch_model.bin")):
        write(folder, [f"2_Dense/{weights}", "2_Dense/config.json"], "{}")
        (folder / "modules.json").write_text('[{"path": "2_Dense"}]')
    tiny.release(adapter, out)
    assert files_of(out / "2_Dense") == {"config.json", "pytorch_model.bin"}


def test_file_added_to_an_older_step_does_not_make_the_newest_look_half_removed(
    base, tmp_path, out
):
    for step in (2, 4):
        live = tiny.save_adapter(tmp_path / f"run/checkpoint-{step}", base, seed=step)
        write(tmp_path, [f"run/checkpoint-{step}/trainer_state.json"], "{}")
        os.utime(tmp_path / f"run/checkpoint-{step}/trainer_state.json", (step, step))
    shutil.copy(base / "config.json", tmp_path / "run/checkpoint-2")
    tiny.release(tmp_path / "run/checkpoint-4", out)
    tiny.assert_same_logits(out, live)
