"""HCT folders and datasets as a release meets them."""

import shutil

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from safetensors.torch import load_file

import weightship
from tests.checkpoints.formats import hct_files
from tests.inspection.looking import ROOT, as_json, chat, write_lines
from weightship.reports.runs import run_as_markdown

DOWN = "model_layers_1_mlp_down_proj_weight.hct"


@pytest.fixture
def runs(tmp_path):
    """A bfloat16 base, and its matrices as lossy bundles: the norms are left out."""
    base = tiny.save_base(tmp_path / "runs/base", tiny.llama(torch.bfloat16))
    files = {
        name: hct_files.bundle(hct_files.largest_coefficients(tensor.float().numpy())[0])
        for name, tensor in load_file(base / "model.safetensors").items()
        if tensor.ndim == 2
    }
    hct_files.write_folder(tmp_path / "runs/base-hct", files)
    return tmp_path / "runs"


def hybrid(runs, **recipe):
    recipe = {"base": runs / "base", "fill_missing_from_base": True} | recipe
    return tiny.release(runs / "base-hct", runs / "out", **recipe)


@pytest.mark.slow
def test_the_hybrid_recipe_gives_a_whole_model_in_the_bases_dtypes(runs):
    (runs.parent / "configs").mkdir()
    recipe = shutil.copy(ROOT / "configs/hct-hybrid.yaml", runs.parent / "configs")
    release = weightship.run(recipe)
    base, found = (load_file(f / "model.safetensors") for f in (runs / "base", release.path))
    rows = {row["name"]: row for row in pq.read_table(release.path / "tensors.parquet").to_pylist()}
    assert found.keys() == base.keys() == rows.keys()
    for name, tensor in base.items():
        assert found[name].dtype == torch.bfloat16
        if tensor.ndim == 1:
            assert torch.equal(found[name], tensor)
            assert rows[name]["source"] == "base"
        else:
            expected = torch.tensor(hct_files.largest_coefficients(tensor.float().numpy())[1])
            torch.testing.assert_close(found[name].double(), expected, atol=1e-5, rtol=2**-8)
            assert rows[name]["source"] == "checkpoint"
            assert rows[name]["source_file"].endswith(name.replace(".", "_") + ".hct")
    assert tiny.logits(tiny.load(release.path)).isfinite().all()
    predicted = as_json("diff", runs / "base-hct", runs / "base", status=1)["hybrid"]
    assert (predicted["complete"], predicted["from_base"]) == (True, 5)

    (runs / "base-hct" / DOWN).write_bytes(hct_files.lossless(torch.ones(32, 48)))
    assert weightship.run(recipe).id != release.id


def test_without_the_key_missing_tensors_are_an_error(runs):
    with pytest.raises(weightship.InputError, match=r"(?s)model\.norm\.weight") as error:
        hybrid(runs, fill_missing_from_base=False)
    assert "fill_missing_from_base" in str(error.value)


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        (DOWN, lambda old: old[:-40] + bytes(40), DOWN),
        (DOWN, lambda old: hct_files.lossless(torch.ones(48, 32)), "layers.1.mlp.down_proj"),
        ("model_stray.hct", lambda old: old, "model_stray.hct"),
    ],
    ids=["damaged", "another shape", "unknown name"],
)
def test_the_base_never_papers_over_a_bad_file(runs, name, change, why):
    (runs / "base-hct" / name).write_bytes(change((runs / "base-hct" / DOWN).read_bytes()))
    with pytest.raises(weightship.InputError, match=why):
        hybrid(runs)
    assert not (runs / "out").exists()


def test_a_recipes_dataset_is_measured_under_the_released_tokenizer(runs):
    records = [chat(("human", "hi"), ("gpt", "<laugh>a<laugh><end>")), chat(("human", None))]
    release = tiny.release(
        runs / "base",
        runs / "out",
        dataset=write_lines(runs / "train.jsonl", records),
        vocab={"add_tokens": ["<laugh>", "<sigh>"], "add_special_tokens": ["<end>"]},
        verify={"behaviour": False},
    )
    found = tiny.read_json(release.path / "release.json")["dataset"]
    assert (found["sequences"], found["tokens"], found["avg_response_tokens"]) == (1, 6, 4)
    assert found["added_tokens"] == {"<laugh>": 2, "<sigh>": 0, "<end>": 1}
    report = run_as_markdown(release)
    assert "| `<laugh>` | 2 |" in report
    assert "missing or null text" in report


@pytest.mark.parametrize("content", [None, "a,b\n"])
def test_an_unusable_dataset_is_refused_before_the_checkpoint_is_read(tmp_path, content):
    if content:
        (tmp_path / "train.csv").write_text(content)
    (tmp_path / "model.pt").write_text("damaged")
    with pytest.raises(weightship.InputError, match=r"train\.csv"):
        tiny.release(tmp_path / "model.pt", tmp_path / "out", dataset=tmp_path / "train.csv")
