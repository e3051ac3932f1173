import dataclasses
import itertools
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

from tests.checkpoints.formats.checkpoint_samples import assert_same, read
from weightship.checkpoints.formats.distributed import _is_exact_cover
from weightship.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def save(fsdp_saves, tmp_path):
    return shutil.copytree(fsdp_saves / "flat", tmp_path / "save")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "state_key", "live"),
    [
        ("nested", None, "live"),
        ("nested/.metadata", None, "live"),
        ("nested/__1_0.distcp", None, "live"),
        ("flat", None, "live"),
        ("checkpoint-1", None, "live"),
        ("checkpoint-1/pytorch_model_fsdp_0", None, "live"),
        ("with-ema", "model", "live"),
        ("with-ema", "ema", "live-ema"),
        ("lora", None, "live-lora"),
        ("layouts", None, "live-layouts"),
        ("fabric.ckpt", None, "live-fabric"),
    ],
)
def test_two_ranks_give_the_live_weights(fsdp_saves, named, state_key, live):
    weights = read(fsdp_saves / named, state_key)
    assert_same(weights.tensors, load_file(fsdp_saves / f"{live}.safetensors"))
    assert {"__0_0.distcp", "__1_0.distcp"} <= {file.name for file in weights.files}


@pytest.mark.slow
def test_several_sets_are_listed(fsdp_saves):
    with pytest.raises(InputError, match=r"(?s)state_key(?=.*model: 12 t)(?=.*ema: 12 t)"):
        read(fsdp_saves / "with-ema")


@pytest.mark.slow
def test_one_ranks_own_state_dict_is_refused(fsdp_saves):
    with pytest.raises(InputError, match=r"lm_head.weight is .*one rank's DTensor"):
        read(fsdp_saves / "one-rank-0.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("__1_0.distcp", "__1_0.distcp is named"), (".metadata", "no .metadata")]
)
def test_a_missing_file_is_named(save, name, message):
    (save / name).unlink()
    with pytest.raises(InputError, match=message):
        read(save)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata"])
def test_a_truncated_file_is_named(save, name):
    (save / name).write_bytes((save / name).read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{name} is .*truncated"):
        read(save)


@pytest.mark.slow
def test_a_copy_of_another_ranks_file_is_refused(save):
    shutil.copy(save / "__0_0.distcp", save / "__1_0.distcp")
    with pytest.raises(InputError, match=r"__1_0\.distcp"):
        read(save)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda first, second: [first], "leave a gap. They hold 256 of 496"),
        (lambda first, second: [first, first, second], "overlap"),
        (lambda a, b: [a, dataclasses.replace(b, offsets=torch.Size([15, 0]))], "overlap"),
        (lambda a, b: [a, dataclasses.replace(b, offsets=torch.Size([16, 1]))], "lie outside"),
    ],
)
def test_chunks_must_cover_the_tensor_once(save, spoil, message):
    metadata = pickle.loads((save / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["lm_head.weight"]
    entry.chunks = spoil(*entry.chunks)
    (save / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=f"lm_head.weight has the shape.*{message}"):
        read(save)


def test_one_process_can_write_it_too(tmp_path):
    state = {"a.weight": torch.randn(3, 4).t(), "empty": torch.ones(0, 2), "on": torch.tensor(True)}
    dcp.save({"app": {"model": state, "note": "text"}}, checkpoint_id=tmp_path)
    weights = read(tmp_path)
    assert_same(weights.tensors, state)
    assert weights.state_key == "app.model"


def test_chunks_in_another_layout_are_refused(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"a.weight": torch.randn(3, 4)}, storage_writer=writer)
    with pytest.raises(InputError, match="as safetensors"):
        read(tmp_path)


def test_metadata_of_something_else_is_refused(tmp_path):
    (tmp_path / "__0_0.distcp").touch()
    (tmp_path / ".metadata").write_bytes(pickle.dumps([1, 2]))
    with pytest.raises(InputError, match="not the metadata of a distributed checkpoint"):
        read(tmp_path)


def test_a_changed_byte_of_metadata_never_gives_a_traceback(tmp_path):
    dcp.save({"model": {"a.weight": torch.ones(3, 4), "b": torch.ones(2)}}, checkpoint_id=tmp_path)
    content, chance, refused = (tmp_path / ".metadata").read_bytes(), random.Random(0), 0
    for _ in range(600):
        changed = bytearray(content)
        changed[chance.randrange(len(content))] = chance.randrange(256)
        (tmp_path / ".metadata").write_bytes(changed)
        try:
            assert all(tensor.load().eq(1).all() for tensor in read(tmp_path).tensors.values())
        except InputError:
            refused += 1
    assert refused > 100


@st.composite
def cut_up(draw, corner, size):
    axis = draw(st.integers(0, len(size) - 1))
    at = draw(st.integers(0, size[axis] - 1))
    if at == 0:
        return [(corner, size)]

    def changed(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    return draw(cut_up(corner, changed(size, at))) + draw(
        cut_up(changed(corner, corner[axis] + at), changed(size, size[axis] - at))
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_the_cover_check_agrees_with_counting_cells(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    boxes = data.draw(cut_up((0,) * len(shape), shape))
    if data.draw(st.booleans()):
        index = data.draw(st.integers(0, len(boxes) - 1))
        moved = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
        boxes[index : index + data.draw(st.integers(0, 1))] = [(moved, boxes[index][1])]
    cells = [
        cell
        for corner, size in boxes
        for cell in itertools.product(*(range(c, c + s) for c, s in zip(corner, size, strict=True)))
    ]
    exact = sorted(cells) == list(itertools.product(*map(range, shape)))
    assert _is_exact_cover(shape, boxes) == exact
