import argparse
import collections
import os
import pickle
import random
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checkpoints.formats.checkpoint_samples import assert_same, read
from weightship.errors import InputError
from weightship.tensors.dtypes import DTYPES


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def write(saved, **options):
        path = tmp_path / "mödel one.pt"
        torch.save(saved, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return write


def weights(seed=0):
    torch.manual_seed(seed)
    return {"layer.weight": torch.randn(3, 4), "layer.bias": torch.randn(3)}


class Tagged(torch.Tensor):
    pass


class Bag(dict):
    pass


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_every_dtype_is_read_bit_for_bit(save):
    torch.manual_seed(0)
    state = {
        name: torch.randint(2 if name == "bool" else 256, (3, 16), dtype=torch.uint8).view(
            getattr(torch, name)
        )
        for name in DTYPES
    }
    assert_same(read(save(state)).tensors, state)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_and_parameters_are_read(save, protocol):
    whole = torch.randn(6, 8)
    noted = torch.nn.Parameter(torch.randn(2, 2))
    noted.note = "an attribute"
    state = {
        "whole": whole,
        "rows": whole[2:4],
        "columns": whole[:, 1:7:2],
        "column": whole[:, 3],
        "one": whole[4:5, 3],
        "transposed": whole.t(),
        "diagonal": whole.diagonal(),
        "expanded": whole[1].expand(3, 8),
        "repeated": whole[1, 1].expand(5),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "scalar": whole[5, 5],
        "empty": torch.ones(0, 3),
        "parameter": torch.nn.Parameter(whole[1:]),
        "noted": noted,
        "subclass": torch.randn(2, 2).as_subclass(Tagged),
    }
    assert_same(read(save(state, pickle_protocol=protocol)).tensors, state)


def test_tied_weights_are_one_tensor(save):
    matrix = torch.randn(3, 4)
    tensors = read(save({"a.weight": matrix, "b.weight": matrix.detach()})).tensors
    assert tensors["a.weight"] == tensors["b.weight"]


@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_beside_the_weights_are_neither_imported_nor_run(save, tmp_path, protocol):
    module = sys.modules["training_code"] = types.ModuleType("training_code")
    module.Settings = type("Settings", (), {"__module__": "training_code"})
    saved = {
        "state_dict": weights(),
        "trap": MakesAFolder(tmp_path / "ran"),
        "settings": module.Settings(),
        "args": argparse.Namespace(path=Path("data"), kinds={1, 2}, dtype=torch.bfloat16),
        "loss": torch.nn.CrossEntropyLoss(weight=torch.ones(3)),
        "rng": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "odd": [collections.deque([1]), bytearray(b"x"), np.float32(1), range(3), "a".upper],
        "counts": collections.defaultdict(list, {(1, 2): [3]}),
        "sparse": torch.eye(2).to_sparse(),
    }
    path = save(saved, pickle_protocol=protocol)
    del sys.modules["training_code"]
    assert_same(read(path).tensors, weights())
    assert not (tmp_path / "ran").exists()
    assert "training_code" not in sys.modules


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, 2, device="meta"), "on the meta device"),
        (lambda: torch.nn.Parameter(torch.empty(2, 2, device="meta")), "on the meta device"),
        (lambda: torch.ones(2, 2, dtype=torch.complex64).conj(), "a lazily negated or conj"),
        (lambda: torch.ones(2, 2).to(torch.float8_e4m3fnuz), "of the unsupported type .*fnuz"),
        (lambda: torch.ones(1).expand(1 << 20, 1 << 20), "expanded far beyond"),
    ],
)
def test_a_weight_that_cannot_be_read_is_never_left_out(save, make, reason):
    with pytest.raises(InputError, match=f"odd.weight is {reason}"):
        read(save(weights() | {"odd.weight": make()}))


def test_a_pickled_model_is_refused_with_the_way_out(save):
    with pytest.raises(InputError, match=r"Save `model.state_dict\(\)`"):
        read(save(torch.nn.Linear(2, 2)))


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda w: w, None),
        (lambda w: {"model": w, "loss": torch.tensor(1.0), "batch": torch.ones(2, 2)}, "model"),
        (lambda w: Bag(net=Bag(w)), "net"),
        (lambda w: ({"step": 1}, w), "1"),
        (lambda w: {"models": [w], "again": w}, "again"),
        (lambda w: {"state": {"model": w, "optimizer": {"state": weights(1)}}}, "state.model"),
        (lambda w: {"optimized_model": w, "opt_state": weights(1)}, "optimized_model"),
        (lambda w: {"net": w, "adam": {"layer.weight": {"exp_avg": torch.ones(2, 2)}}}, "net"),
    ],
)
def test_the_only_model_is_found_among_the_rest(save, wrap, key):
    found = read(save(wrap(weights())))
    assert_same(found.tensors, weights())
    assert found.state_key == key


@pytest.mark.parametrize(
    ("other", "key"),
    [
        (lambda w: {"ema": w}, "ema"),
        (lambda w: {"optimal": w}, "optimal"),
        (lambda w: {"callbacks": {"EMA": {"average": w}}}, "callbacks.EMA.average"),
    ],
)
def test_several_models_need_a_state_key(save, other, key):
    path = save({"model": weights(0)} | other(weights(1)))
    for wrong in (None, "absent"):
        with pytest.raises(InputError, match=rf"(?s)state_key.*model: 2 tensors.*{key}: 2 t"):
            read(path, wrong)
    assert_same(read(path, "model").tensors, weights(0))
    assert_same(read(path, key).tensors, weights(1))


def test_a_state_key_that_is_absent_is_not_ignored(save):
    with pytest.raises(InputError, match="no weights under state_key 'ema'"):
        read(save({"model": weights()}), "ema")


def test_a_file_cut_anywhere_is_refused_by_name(save):
    path = save(weights())
    content = path.read_bytes()
    for size in [*range(0, len(content), 13), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=path.name):
            read(path)


def test_a_changed_byte_never_gives_a_traceback(save):
    path = save({"model": weights() | {"view": torch.randn(4, 4)[:, 1]}})
    content, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(600):
        changed = bytearray(content)
        changed[chance.randrange(len(content))] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            for tensor in read(path).tensors.values():
                tensor.load()
        except InputError:
            refused += 1
    assert refused > 100


def test_a_changed_name_fails_the_checksum(tmp_path):
    torch.save(weights(), path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes().replace(b"layer.bias", b"layer.bibs"))
    with pytest.raises(InputError, match="checksum"):
        read(path)


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (pickle.BINBYTES8 + (1 << 50).to_bytes(8, "little"), "more than the limit"),
        (pickle.BYTEARRAY8 + (1 << 50).to_bytes(8, "little"), "more than the limit"),
        (pickle.NONE + pickle.TUPLE1 * 500 + pickle.STOP, "nest more than 100 deep"),
    ],
    ids=["bytes", "bytearray", "tuples"],
)
def test_the_limits_of_a_pickle_hold(tmp_path, pickled, message):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickled)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("member", "message"), [("model/data.pkl", "recompressed"), ("a.txt", "not one that torch")]
)
def test_other_archives_are_refused(tmp_path, member, message):
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, pickle.dumps({}))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "model.pt")
