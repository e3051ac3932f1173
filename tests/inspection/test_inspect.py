import json
import os
import pty

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.formats.hct_files import lossless, write_folder
from tests.inspection.looking import as_json, invoke, program, save_model
from weightship.errors import InputError
from weightship.inspection import jobs
from weightship.reports.sections import Section, as_markdown, as_text, fold_layers
from weightship.tensors.lazy import TILE_ELEMENTS

TENSORS = {
    "model.embed_tokens.weight": torch.ones(8, 4, dtype=torch.bfloat16),
    **{f"model.layers.{n}.mlp.weight": torch.full((4, 4), float(n)) for n in range(12)},
}


@pytest.fixture
def model(tmp_path):
    return save_model(
        tmp_path / "mý model", TENSORS, config={"architectures": ["LlamaForCausalLM"]}
    )


def test_lists_tensors_totals_and_what_the_model_is(model, tmp_path):
    found = as_json("inspect", model, "--out", tmp_path / "new/rows.parquet")
    assert [(t["name"], t["shape"], t["dtype"], t["file"]) for t in found["tensors"]] == [
        (name, list(t.shape), str(t.dtype).removeprefix("torch."), "model.safetensors")
        for name, t in TENSORS.items()
    ]
    assert (found["totals"]["parameters"], found["totals"]["bytes"]) == (224, 832)
    assert (found["architecture"], found["tied_embeddings"]) == ("LlamaForCausalLM", True)
    assert pq.read_table(tmp_path / "new/rows.parquet").to_pylist() == found["tensors"]


def test_an_argument_outranks_the_environment(model):
    for arguments, variable in [
        (["-m", model], "/no"),
        (["--model-path", model], "/no"),
        ([], model),
    ]:
        result = invoke("inspect", *arguments, env={"MODEL_PATH": str(variable)})
        assert "model.layers.11.mlp.weight" in result.stdout
    assert invoke("inspect", env={"MODEL_PATH": None}).exit_code == 2


def test_layers_fold_on_a_terminal_only(model):
    def on_terminal(*arguments):
        ours, theirs = pty.openpty()
        with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb"):
            program("inspect", model, *arguments, stdout=theirs)
            return screen.read(1 << 16).decode()

    assert "model.layers.{0-11}.mlp.weight" in on_terminal()
    assert "model.layers.7.mlp.weight" in on_terminal("--all")
    assert "{" not in invoke("inspect", model).stdout


def test_folding_keeps_apart_what_differs():
    rows = [(f"h.{n}.e.{e}.w1", "big" if n == 3 else "small") for n in range(6) for e in (0, 1)]
    assert [(name, len(group)) for name, group in fold_layers(rows)] == [
        ("h.{0-2,4-5}.e.{0-1}.w1", 10),
        ("h.3.e.{0-1}.w1", 2),
    ]


def test_imports_nothing_heavy(model):
    result = program("inspect", model, python_options=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"torch", "numpy", "transformers", "prefect", "pyarrow"}


def test_names_what_an_index_and_its_shards_disagree_on(tmp_path):
    save_file({"kept": torch.ones(1), "unlisted": torch.ones(1)}, tmp_path / "a.safetensors")
    index = {
        "weight_map": {"kept": "a.safetensors", "ghost": "a.safetensors", "x": "b.safetensors"}
    }
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = as_json("inspect", tmp_path, status=1)
    assert {f.split()[0] for f in found["faults"]} == {"b.safetensors", "ghost", "x", "unlisted"}
    assert "ghost is in" in invoke("inspect", tmp_path).stdout


def test_lists_the_files_where_there_is_no_model(tmp_path):
    (tmp_path / "notes.txt").touch()
    result = program("inspect", tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "notes.txt" in result.stderr
    assert "Traceback" not in result.stderr


def test_shared_storage_is_tied_and_counted_once(tmp_path):
    rows = torch.ones(8, 4)
    tied = {"wte.weight": rows, "lm_head.weight": rows}
    torch.save({"model": tied, "ema": {"w": torch.ones(2, 2)}}, tmp_path / "a.pt")
    found = as_json("inspect", tmp_path / "a.pt", "--state-key", "model")
    assert (found["tied_embeddings"], found["totals"]["parameters"]) == (True, 32)


def test_adapter_settings_come_from_the_config_or_else_the_tensors(tmp_path):
    tensors = {"m.q.lora_A.weight": torch.ones(2, 4), "m.q.lora_B.weight": torch.ones(4, 2)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    expected = {"peft_type": "LORA", "r": 2, "target_modules": ["q"]}
    assert as_json("inspect", tmp_path)["adapter"] == expected
    (tmp_path / "adapter_config.json").write_text(json.dumps(expected | {"lora_alpha": 16}))
    assert "lora_alpha=16" in invoke("inspect", tmp_path).stdout


def test_hct_files_keep_their_stems_until_a_base_names_them(model, tmp_path):
    folder = write_folder(tmp_path / "hct", {"model.embed_tokens.weight": lossless(torch.ones(3))})
    assert as_json("inspect", folder)["tensors"][0]["name"] == "model_embed_tokens_weight"
    named = as_json("inspect", folder, "--base", model)["tensors"][0]
    assert named["name"] == "model.embed_tokens.weight"


def test_streamed_values_equal_those_of_the_whole_tensor(tmp_path):
    noise = torch.randn(5, TILE_ELEMENTS // 2, generator=torch.Generator().manual_seed(0))
    offset = noise.double() + torch.arange(5)[:, None] + 1e9
    offset[0, :3], offset[4, 0] = torch.nan, -torch.inf
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool)
    tensors = {"offset": offset, **{str(d): (noise[0] * 9).to(d) for d in dtypes}}
    undefined = {"empty": torch.ones(0, 2), "all_nan": torch.full((2,), torch.nan)}
    found = as_json("inspect", save_model(tmp_path, tensors | undefined), "--values")
    rows = {row["name"]: row for row in found["tensors"]}
    for name, tensor in tensors.items():
        finite = tensor.double()[tensor.double().isfinite()]
        expected = [finite.min(), finite.max(), finite.mean(), finite.std(correction=0)]
        figures = [rows[name][key] for key in ("min", "max", "mean", "std")]
        assert figures == pytest.approx([float(value) for value in expected], rel=1e-6)
    assert (rows["offset"]["nan"], rows["offset"]["inf"]) == (3, 1)
    assert (rows["all_nan"]["nan"], rows["all_nan"]["mean"], rows["empty"]["min"]) == (
        2,
        None,
        None,
    )


def test_a_folded_line_pools_the_values_of_its_layers(model):
    row = jobs.inspect(str(model), values=True).sections[0].rows[1]
    assert row[5:9] == ("0", "11", "5.5", f"{torch.arange(12.0).std(correction=0):.4g}")


def test_out_never_replaces_an_input_or_leaves_a_partial_file(model):
    before = {path: path.read_bytes() for path in model.iterdir()}
    for target, why in [
        (model / "model.safetensors", "one of the inputs"),
        (model, "not a regular file"),
        (os.devnull, "not a regular file"),
        (model / "config.json/rows.parquet", "Cannot write"),
    ]:
        with pytest.raises(InputError, match=why):
            invoke("inspect", model, "--out", target)
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_text_from_files_stays_text():
    section = Section("<b>", ["\x1b[2J <laugh>"], ("token",), [("<a|b>\n",)])
    assert "\x1b" not in as_text([section])
    assert as_markdown([section]).splitlines()[::2] == [
        r"## \<b\>",
        r"- \\x1b\[2J \<laugh\>",
        "| token |",
        r"| `<a\|b>\n` |",
    ]
