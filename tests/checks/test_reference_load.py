"""With no witness, faults in our own loading are stopped by transformers' and PEFT's reading."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import tiny
import torch
import transformers
from architectures import tiny_model
from click.testing import CliRunner
from safetensors.torch import load_file

import weightship
from weightship.checkpoints import keys
from weightship.checkpoints.formats import single_file
from weightship.cli import commands
from weightship.inference import on_disk
from weightship.model import assembly, load
from weightship.reports.runs import run_as_markdown
from weightship.tensors import compare
from weightship.tensors.views import transposed

THEIRS, OURS = "as transformers and PEFT read it", "as weightship reads it"
UNPROVEN = "was not proven"
LAYER = "model.layers.1.self_attn."


def check_named(release, name):
    return next(check for check in release.checks if check.name == name)


def after(monkeypatch, module, name, spoil):
    """Has a function of ours return something else than it should."""
    honest = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: spoil(honest(*a, **k)))


def swapped(tensors, one=f"{LAYER}k_proj.weight", other=f"{LAYER}v_proj.weight"):
    return tensors | {one: tensors[other], other: tensors[one]} if one in tensors else tensors


def on_weights(monkeypatch, spoil):
    def edit(step):
        model, changes = step
        return replace(model, tensors=spoil(model.tensors)), changes

    after(monkeypatch, assembly, "_in_plain_floats", edit)


def swap_k_and_v(monkeypatch):
    on_weights(monkeypatch, swapped)


def swap_k_and_v_in_the_file_reader(monkeypatch):
    """Read back by the same reader, the release would look right again."""
    after(monkeypatch, single_file, "read_header", lambda read: (swapped(read[0]), read[1]))


def transpose_a_square_matrix(monkeypatch):
    name = f"{LAYER}o_proj.weight"
    on_weights(monkeypatch, lambda tensors: tensors | {name: transposed(tensors[name])})


def swap_two_norms(monkeypatch):
    names = ("model.norm.weight", "model.layers.0.input_layernorm.weight")
    on_weights(monkeypatch, lambda tensors: swapped(tensors, *names))


def set_in_config(**settings):
    def edit(model):
        return model.patched("config.json", lambda config: config.update(settings))

    return lambda monkeypatch: after(monkeypatch, load, "_files_alone", edit)


def read_as_rslora(monkeypatch):
    def edit(adapter):
        return replace(adapter, config=adapter.config | {"use_rslora": True})

    after(monkeypatch, load, "own_adapter", edit)


def swap_two_factors(monkeypatch):
    names = (f"{LAYER}k_proj.lora_B.weight", f"{LAYER}v_proj.lora_B.weight")
    after(monkeypatch, keys, "as_saved_by_peft", lambda tensors: swapped(tensors, *names))


IN_ANY_MODEL = {
    "k and v": (swap_k_and_v, f"{LAYER}k_proj."),
    "k and v in the reader": (swap_k_and_v_in_the_file_reader, f"{LAYER}v_proj."),
    "transposed": (transpose_a_square_matrix, f"{LAYER}o_proj."),
    "norms": (swap_two_norms, "model.norm.weight"),
    "activation": (
        set_in_config(hidden_act="gelu"),
        "'silu' in the checkpoint, but read as 'gelu'",
    ),
    "epsilon": (set_in_config(rms_norm_eps=1e-5), "config.rms_norm_eps"),
}
IN_AN_ADAPTER = {
    "rsLoRA": (read_as_rslora, "adapter_config.use_rslora: False"),
    "factors": (swap_two_factors, f"{LAYER}k_proj."),
}
KINDS = {
    "model": ("base", {}),
    "merged": ("adapter", {}),
    "merged to bfloat16": ("adapter", {"serving": {"dtype": "bfloat16"}}),
    "unmerged": ("adapter", {"lora": {"merge": False}}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The adapter leaves o_proj alone, and the norms differ from each other, as trained ones do."""
    folder, model = tmp_path_factory.mktemp("saved"), tiny.llama()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * (parameter.ndim == 1)
    base = tiny.save_base(folder / "base", model)
    tiny.save_adapter(folder / "adapter", base, target_modules=["k_proj", "v_proj"])
    return folder


@pytest.mark.parametrize(
    ("kind", "fault"),
    [(kind, fault) for kind in KINDS for fault in IN_ANY_MODEL]
    + [(kind, fault) for kind in KINDS for fault in IN_AN_ADAPTER if kind != "model"],
)
def test_fault_in_our_loading_is_stopped_and_named(kind, fault, saved, out, monkeypatch):
    (folder, recipe), (plant, words) = KINDS[kind], (IN_ANY_MODEL | IN_AN_ADAPTER)[fault]
    plant(monkeypatch)
    with pytest.raises(weightship.CheckFailed) as caught:
        tiny.release(saved / folder, out, **recipe)
    assert words in str(caught.value)
    assert not out.parent.exists()


@pytest.mark.parametrize("kind", KINDS)
def test_without_the_fault_it_is_released_against_their_reading(kind, saved, out):
    folder, recipe = KINDS[kind]
    release = tiny.release(saved / folder, out, **recipe)
    assert check_named(release, "checkpoint reading").status == "passed"
    assert THEIRS in check_named(release, "behaviour end to end").detail


def test_two_experts_swapped_in_loading_are_stopped(tmp_path, out, monkeypatch):
    tiny_model("mixtral").save_pretrained(tmp_path / "base")
    names = [name for name in load_file(tmp_path / "base/model.safetensors") if ".w2." in name]
    on_weights(monkeypatch, lambda tensors: swapped(tensors, *names[:2]))
    with pytest.raises(weightship.CheckFailed, match=r"experts\.down_proj: other values"):
        tiny.release(tmp_path / "base", out)


def with_config(adapter, base):
    return {"config": {"hidden_act": "gelu"}}, "the recipe's `config`"


def with_alpha(adapter, base):
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=0)
    return {"lora": {"alpha": 8}}, "`lora.alpha`"


def with_pattern_order(adapter, base):
    patterns = {"layers.0.*": 2, "q_proj": 16}
    tiny.edit_json(adapter / "adapter_config.json", alpha_pattern=patterns, peft_version="0.17.0")
    return {"lora": {"alpha_pattern": dict(reversed(patterns.items()))}}, "order of `alpha_pattern`"


def with_trainer_rope(adapter, base):
    (adapter / "args.json").write_text('{"rope_scaling": {"type": "linear", "factor": 4.0}}')
    return {}, "the trainer's arguments"


def with_loose_norm(adapter, base):
    torch.save({"model.norm.weight": torch.rand(32)}, adapter / "non_lora_trainables.bin")
    return {}, "`non_lora_trainables.bin`"


def with_further_adapter(adapter, base):
    tiny.save_adapter(base.parent / "further", base, seed=2)
    return {"lora": {"adapters": [{"path": base.parent / "further", "weight": 0.5}]}}, "weights"


def with_grown_vocabulary(adapter, base):
    model, tokenizer = tiny.load(base), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tiny.adapt(model).save_pretrained(adapter, save_embedding_layers=True)
    return {}, "the trained `vocab_size`"


def with_new_head(adapter, base):
    model = transformers.LlamaForSequenceClassification.from_pretrained(base, num_labels=3)
    tiny.adapt(model, task_type="SEQ_CLS").save_pretrained(adapter)
    return {}, "the trained `id2label`"


@pytest.mark.parametrize(
    "change",
    [
        with_config,
        with_alpha,
        with_pattern_order,
        with_trainer_rope,
        with_loose_norm,
        with_further_adapter,
        with_grown_vocabulary,
        with_new_head,
    ],
)
def test_deliberate_change_goes_on_top_and_hides_no_fault(change, adapter, base, out, monkeypatch):
    recipe, words = change(adapter, base)
    reading = check_named(tiny.release(adapter, out, **recipe), "checkpoint reading")
    assert reading.status == "passed"
    assert words in reading.detail
    swap_k_and_v(monkeypatch)
    with pytest.raises(weightship.CheckFailed, match="k_proj"):
        tiny.release(adapter, out.with_name("spoilt"), **recipe)


def as_state_dict(adapter, base):
    return tiny.save_trainer_file(base.parent / "run", tiny.load(base), base), "`model`"


def as_compiled_model(adapter, base):
    path = base / "model.safetensors"
    tiny.edit_tensors(path, lambda tensors: {f"_orig_mod.{n}": t for n, t in tensors.items()})
    return base, "transformers does not find"


def as_live_adapter(adapter, base):
    def as_in_memory(tensors):
        return {name.replace(".weight", ".default.weight"): t for name, t in tensors.items()}

    tiny.edit_tensors(adapter / "adapter_model.safetensors", as_in_memory)
    return adapter, "PEFT cannot load"


@pytest.mark.parametrize("save", [as_state_dict, as_compiled_model, as_live_adapter])
def test_what_they_cannot_read_is_checked_against_our_reading(save, adapter, base, out):
    checkpoint, why = save(adapter, base)
    release = tiny.release(checkpoint, out)
    reading = check_named(release, "checkpoint reading")
    assert reading.status == "not run"
    assert why in reading.detail
    assert OURS in check_named(release, "behaviour end to end").detail


@pytest.mark.parametrize("claim", [THEIRS, OURS, UNPROVEN])
def test_report_card_and_verify_claim_only_what_was_proven(claim, adapter, base, out):
    checkpoint = as_state_dict(adapter, base)[0] if claim == OURS else adapter
    release = tiny.release(checkpoint, out, verify={"behaviour": claim != UNPROVEN})
    plain, as_json = (
        CliRunner().invoke(commands, ["verify", str(out), *flag]).output
        for flag in ([], ["--json"])
    )
    card = (out / "README.md").read_text()
    for text in (run_as_markdown(release), card, plain, json.loads(as_json)["proof"]):
        assert {each for each in (THEIRS, OURS, UNPROVEN) if each in text} == {claim}
        assert "by its witness" not in text


@pytest.mark.parametrize("kind", ["head stored although tied", "grown vocabulary", "experts"])
@pytest.mark.usefixtures("no_recorded_answers")
def test_their_reading_holds_no_matrix_whole_and_takes_no_further_pass(
    kind, adapter, base, out, monkeypatch
):
    checkpoint = adapter
    if kind == "grown vocabulary":
        with_grown_vocabulary(adapter, base)
    elif kind == "experts":
        tiny_model("mixtral").save_pretrained(checkpoint := base.parent / "moe")
    else:
        tiny.edit_json(base / "config.json", tie_word_embeddings=True)
        head = {
            "lm_head.weight": load_file(base / "model.safetensors")["model.embed_tokens.weight"]
        }
        tiny.edit_tensors(base / "model.safetensors", lambda tensors: tensors | head)
    read, wholes = on_disk.OnDisk.read, []
    monkeypatch.setattr(on_disk.OnDisk, "read", lambda w: wholes.append(w.shape) or read(w))
    monkeypatch.setattr(on_disk, "_embedding_rows", lookups := Mock(wraps=on_disk._embedding_rows))
    assert check_named(tiny.release(checkpoint, out), "checkpoint reading").status == "passed"
    rows = tiny.read_json(out / "config.json")["vocab_size"]
    assert not [shape for shape in wholes if shape[0] == rows]
    assert lookups.call_count == 2


def test_a_trained_head_that_we_take_for_a_tied_copy_is_stopped(base, out, monkeypatch):
    """The fault reaches every importer of the function, so the reference must be none of them."""
    tiny.edit_json(base / "config.json", tie_word_embeddings=True)
    monkeypatch.setattr(compare.same_values, "__code__", (lambda *_, **__: True).__code__)
    with pytest.raises(weightship.CheckFailed, match=r"lm_head\.weight: other values"):
        tiny.release(base, out)
