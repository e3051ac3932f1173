"""Each check fails on a planted fault, and on nothing else."""

import json
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import pytest
import tiny
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import weightship
from weightship import tasks
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.inference import on_disk, tiles
from weightship.release.manifest import FileRecord
from weightship.release.verify import verify_release
from weightship.storage.file_writer import FileWriter
from weightship.storage.files import LocalFile


def save_and_check(plan, out, plant=lambda staged: staged, verify=None, **serving):
    with tasks.staging(out) as staged:
        # As a recipe does, so that a check that passed before the fault must not count.
        staged = tasks.save_serving(plan, staged, verify=verify or {}, **serving)
        staged = tasks.verify_hashes(plant(staged))
        return tasks.publish(tasks.verify_behaviour(plan, staged, verify))


def run_with_fault(
    checkpoint, out, plant, *, rehash=True, vocab=None, verify=None, serving=(), **loading
):
    """Plants a fault in the staged files, as a bug in an earlier step would."""

    def spoil(staged):
        plant(staged.folder)
        files = {path.name: LocalFile(path) for path in staged.folder.iterdir()}
        records = {n: FileRecord(size=f.size, sha256=f.sha256()) for n, f in files.items()}
        return staged.with_manifest_fields(files=records) if rehash else staged

    plan = tasks.extend_vocab(tasks.load_checkpoint(checkpoint, **loading), vocab or {})
    with pytest.raises(weightship.CheckFailed) as caught:
        save_and_check(plan, out, spoil, verify, **dict(serving))
    assert not out.parent.exists()
    return str(caught.value)


def faulty_merge(plan, fault):
    def change(adapter):
        if fault == "dropped layer":
            kept = {n: t for n, t in adapter.tensors.items() if "1.mlp.down_proj" not in n}
            config = {**adapter.config, "exclude_modules": ["layers.1.mlp.down_proj"]}
            return replace(adapter, tensors=kept, config=config)
        return replace(adapter, weight={"no-op": 0.0, "doubled": 2.0}[fault])

    wrong = replace(plan.source, adapters=tuple(map(change, plan.source.adapters)))
    return tasks.merge_lora(plan.replace(source=wrong)).replace(source=plan.source)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("share", [0.001, 0.01, 0.1])
def test_per_module_check_catches_every_wrong_merge(share, dtype, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(dtype))
    live = tiny.adapt(tiny.load(base))
    for layer in live.modules():
        if hasattr(layer, "lora_B"):
            size = layer.get_delta_weight("default").norm() / layer.base_layer.weight.norm()
            layer.lora_B["default"].weight.data *= share / size.item()
    live.save_pretrained(tmp_path / "adapter")
    lora = {"allow_erased_update": True}
    plan = tasks.load_checkpoint(tmp_path / "adapter", lora=lora)
    for fault in ("no-op", "doubled", "dropped layer"):
        with pytest.raises(weightship.CheckFailed, match="not what PEFT computes") as caught:
            save_and_check(faulty_merge(plan, fault), out)
        assert not out.exists()
    assert str(caught.value).count("off by") == 1
    assert "layers.1.mlp.down_proj.weight" in str(caught.value)
    assert save_and_check(plan, out).status == "published"


def edit_weights(edit):
    return lambda folder: tiny.edit_tensors(folder / "model.safetensors", edit)


def edit_file(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)


def swap_two_tokens(folder):
    content = tiny.read_json(folder / "tokenizer.json")
    ids = content["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    (folder / "tokenizer.json").write_text(json.dumps(content))


def post_process(single, pair):
    def plant(folder):
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=single, pair=pair, special_tokens=[("<s>", 1), ("</s>", 2)]
        )
        backend.save(str(folder / "tokenizer.json"))

    return plant


def drop_metadata(folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (edit_file("config.json", hidden_act="tanh"), "does not answer like"),
        (edit_file("config.json", rms_norm_eps=0.5), "does not answer like"),
        (edit_weights(lambda t: t | {"lm_head.weight": t["lm_head.weight"].flip(0)}), "KL"),
        (edit_weights(lambda t: t.pop("model.norm.weight") is None), "missing: model.norm"),
        (swap_two_tokens, "does not tokenize like"),
        (post_process("<s> $A", "$A $B:1"), "with special tokens was"),
        (post_process("$A </s>", "$A $B:1"), "with special tokens was"),
        (post_process("$A", "$A </s> $B:1"), "as a pair was"),
        (edit_file("tokenizer.json", decoder=None), "decoded was"),
        (edit_file("tokenizer_config.json", eos_token="<s>"), "eos_token is '<s>'"),
        (edit_file("tokenizer_config.json", padding_side="left"), "padding_side is 'left'"),
        (edit_file("tokenizer_config.json", padding_side="up"), "cannot load the release's"),
        (edit_file("config.json", model_type="qwen2"), "does not tokenize like"),
        (lambda f: (f / "chat_template.jinja").write_text("{{ messages }}"), "chat template"),
        (edit_weights(lambda t: t["lm_head.weight"].fill_(torch.nan) is None), "holds a NaN"),
        (edit_file("config.json", vocab_size=300), "260 rows, but config.json says"),
        (edit_file("config.json", dtype="float16"), "no tensor has that dtype"),
        (lambda f: (f / "added_tokens.json").write_text('{"<x>": 260}'), "'<x>' lies past"),
        (edit_file("generation_config.json", eos_token_id=999), "stops only at [999]"),
        (drop_metadata, "format: pt"),
    ],
)
def test_planted_fault_stops_the_release(plant, words, adapter, out):
    assert words in run_with_fault(adapter, out, plant)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index: index["weight_map"].pop("lm_head.weight"), "lm_head.weight is in model-"),
        (lambda index: index["metadata"].update(total_size=21), "total_size"),
    ],
)
def test_wrong_index_stops_the_release(change, words, adapter, out):
    def plant(folder):
        index = tiny.read_json(folder / "model.safetensors.index.json")
        change(index)
        tiny.edit_json(folder / "model.safetensors.index.json", **index)

    assert words in run_with_fault(adapter, out, plant, serving={"max_shard_size": "80KB"})


def flip_last_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def flipped_at(offset):
    def damage(content):
        content[offset] ^= 1

    return damage


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (flipped_at(-2), "changed tensor: model.norm.weight"),
        (flipped_at(20), "changed: model.safetensors"),
        (lambda content: content.append(0), "changed: model.safetensors"),
        (lambda content: content.pop(), "changed: model.safetensors"),
    ],
    ids=["tensor", "header", "too long", "too short"],
)
def test_bad_write_is_found_by_the_read_back_that_follows_it(
    adapter, out, monkeypatch, damage, named
):
    write = FileWriter._write

    def write_badly(writer, batch):
        content = bytearray().join(batch)
        damage(content)
        write(writer, [memoryview(content)])

    monkeypatch.setattr(FileWriter, "_write", write_badly)
    assert named in run_with_fault(adapter, out, lambda folder: None, rehash=False)


def test_shard_that_changes_after_its_read_back_is_read_again(adapter, out):
    message = run_with_fault(
        adapter, out, lambda folder: flip_last_bit(folder / "model.safetensors"), rehash=False
    )
    assert "changed tensor: model.norm.weight" in message


def test_verify_names_every_difference(adapter, out, tmp_path):
    tiny.release(adapter, out)
    moved = out.rename(tmp_path / "elsewhere")
    assert json.loads(tiny.cli("verify", moved, "--json").stdout)["ok"] is True
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=moved, check=True)

    flip_last_bit(moved / "model.safetensors")
    (moved / "tokenizer.json").unlink()
    (moved / "adapter_config.json").write_text("{}")
    result = tiny.cli("verify", moved, "--json")
    assert result.returncode == 1
    assert set(json.loads(result.stdout)["faults"]) == {
        "changed: model.safetensors",
        "changed tensor: model.norm.weight",
        "missing: tokenizer.json",
        "extra: adapter_config.json",
    }
    assert tiny.cli("verify", adapter).returncode == 2


@pytest.mark.parametrize("name", ["release.json", "SHA256SUMS", "tensors.parquet"])
def test_verify_covers_its_own_records(name, adapter, out):
    tiny.release(adapter, out, verify={"behaviour": False})
    flip_last_bit(out / name)
    with pytest.raises(weightship.CheckFailed, match=f"changed: .*{name}"):
        verify_release(str(out))


def test_verify_survives_a_file_name_that_cannot_exist(adapter, out):
    tiny.release(adapter, out, verify={"behaviour": False})
    tiny.edit_json(out / "release.json", files={"\ud800": {"size": 1, "sha256": "0"}})
    with pytest.raises(weightship.CheckFailed, match="missing"):
        verify_release(str(out))


def test_model_that_cannot_stream_is_loaded_whole_or_explained(adapter, out, monkeypatch, refused):
    def unsupported(*_):
        raise NotImplementedError("an odd use of weights")

    monkeypatch.setattr(on_disk, "_linear", unsupported)
    with monkeypatch.context() as small:
        small.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1000}))
        refused(adapter, "an odd use of weights", "of memory", "verify.behaviour")
    assert any("loaded whole" in check.detail for check in tiny.release(adapter, out).checks)


def test_streamed_reference_equals_stock_peft(adapter, live):
    from weightship.inference.building import instantiate

    streamed = instantiate(tasks.load_checkpoint(adapter).source, streamed=True)
    assert isinstance(streamed.lm_head.weight, on_disk.OnDisk)
    torch.testing.assert_close(tiny.logits(streamed), tiny.logits(live))


@pytest.mark.parametrize("onednn", [False, tiles._HAS_ONEDNN])
@pytest.mark.parametrize("seed", range(5))
def test_kept_columns_give_the_whole_product_or_are_not_used(seed, onednn, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_HAS_ONEDNN", onednn)
    torch.manual_seed(seed)
    monkeypatch.setattr(tiles, "_LINEAR_TILE_ELEMENTS", 100)
    matrix, bias, places = torch.randn(37, 20).bfloat16(), torch.randn(37), torch.randint(20, (8,))
    save_file({"weight": matrix}, tmp_path / "w.safetensors")
    stored = read_header(LocalFile(tmp_path / "w.safetensors"))[0]["weight"]
    weight = on_disk.on_disk(stored, on_disk.WeightSession())
    on_disk.keep_columns(weight, places)
    reads = Mock(wraps=stored.file.read_into)
    monkeypatch.setattr(stored.file, "read_into", reads)

    one_hots, dense = torch.eye(20)[places], torch.randn(2, 3, 20)
    for inputs, needs_disk in ((one_hots, True), (one_hots, False), (dense, True)):
        reads.reset_mock()
        found = torch.nn.functional.linear(inputs, weight, bias)
        torch.testing.assert_close(found, inputs @ matrix.float().T + bias)
        assert reads.called == needs_disk


@pytest.mark.usefixtures("no_recorded_answers")
def test_per_module_check_reads_no_linear_layer_again(adapter, out, monkeypatch):
    products = Mock(wraps=on_disk.tiled_product)
    monkeypatch.setattr(on_disk, "tiled_product", products)
    checks = tiny.release(adapter, out).checks
    assert "behaviour per module" in [check.name for check in checks]
    weights = [call.args[1] for call in products.call_args_list]
    assert len(set(weights)) == len(weights) > 0
