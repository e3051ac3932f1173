import json
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.checkpoints.formats.checkpoint_samples import assert_same, read, small_llama
from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import InputError
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import bytes_of

INDEX = "model.safetensors.index.json"
ONE = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}


@pytest.fixture
def sharded(tmp_path):
    small_llama().save_pretrained(tmp_path, max_shard_size="4KB")
    return tmp_path


def edit_index(folder, changes):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"] | changes
    kept = {name: shard for name, shard in weight_map.items() if shard}
    (folder / INDEX).write_text(json.dumps({"weight_map": kept}), encoding="utf-16")


def test_safetensors_round_trips_with_the_library(tmp_path):
    state = {name: torch.ones(2, 3).to(getattr(torch, name)) for name in DTYPES}
    state |= {"scalar é": torch.tensor(1.5), "empty": torch.ones(0, 2)}
    save_file(state, tmp_path / "any name.bin")
    tensors = read(tmp_path / "any name.bin").tensors
    assert_same(tensors, state)

    data = b"".join(bytes_of(tile) for tensor in tensors.values() for tile in tensor.tiles())
    (tmp_path / "ours").write_bytes(encode_header(tensors) + data)
    assert_same(tensors, load_file(tmp_path / "ours"))
    with safe_open(tmp_path / "ours", "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-1], "is truncated: it has 95 bytes, and its header needs 96"),
        (lambda content: content + b"\0", "has surplus bytes: it has 97 bytes"),
        (lambda content: content[:20], "is truncated"),
        (lambda content: b"", "is neither"),
        (lambda content: struct.pack("<Q", 1 << 60) + content[8:], "the limit is"),
        (lambda content: content.replace(b":", b";"), "not valid JSON"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_spoilt_safetensors_file_is_named(tmp_path, spoil, message):
    save_file({"a": torch.ones(2, 3)}, path := tmp_path / "model.safetensors")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=f"(?s)model.safetensors.*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": ONE, "b": ONE}, "overlaps"),
        ({"a": ONE | {"data_offsets": [4, 8]}}, "leaves a gap"),
        ({"a": ONE | {"shape": [2]}}, "makes no sense"),
        ({"a": ONE | {"shape": [-1, -1]}}, "makes no sense"),
        ({"a": ONE | {"dtype": "F4"}}, "unsupported dtype 'F4'"),
        ({"a": []}, "makes no sense"),
    ],
)
def test_a_header_that_contradicts_itself_is_refused(tmp_path, header, message):
    encoded = json.dumps(header).encode()
    content = struct.pack("<Q", len(encoded)) + encoded + bytes(4)
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_shards_are_joined_and_unlisted_files_ignored(sharded):
    save_file({"lm_head.weight": torch.ones(1)}, sharded / "consolidated.safetensors")
    weights = read(sharded)
    assert_same(weights.tensors, small_llama().state_dict())
    assert len(weights.files) > 3
    assert not weights.faults


def test_sharded_bin_files_are_joined(tmp_path):
    state = small_llama().state_dict()
    weight_map = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(weight_map.values()):
        torch.save({n: state[n] for n in state if weight_map[n] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(read(tmp_path).tensors, state)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"lm_head.weight": "gone.safetensors"}, "gone.safetensors is named by"),
        ({"model.norm.weight": None}, f"but {INDEX} does not say so"),
        ({"extra": "model-00001-of-00004.safetensors"}, f"extra is in {INDEX}, but not in"),
    ],
)
def test_an_index_that_disagrees_with_its_shards_is_a_fault(sharded, changes, fault):
    edit_index(sharded, changes)
    assert fault in "\n".join(read(sharded).faults)


def test_an_index_may_not_point_outside_its_folder(sharded):
    edit_index(sharded, {"lm_head.weight": "../model.safetensors"})
    with pytest.raises(InputError, match="outside its folder"):
        read(sharded)


def test_weights_left_from_an_earlier_save_are_refused(sharded):
    save_file({"a": torch.ones(1)}, sharded / "model.safetensors")
    with pytest.raises(InputError, match="left from an earlier save"):
        read(sharded)


def test_a_folder_with_no_model_lists_what_is_there(tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    with pytest.raises(InputError, match=r"(?s)holds no model.*checkpoint-5/"):
        read(tmp_path)
