import io
import os
import pickle
import socket
from dataclasses import replace

import pytest

from stress import fuzz
from stress.parsers import PARSERS
from weightship.checkpoints.formats import safetensors_file
from weightship.checkpoints.formats.pickles import read_pickle
from weightship.errors import InputError

pytestmark = pytest.mark.slow

INPUTS = {"model-folder": 40, "zero": 60}


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_files_are_read_or_refused(name, tmp_path):
    tally = fuzz.fuzz(PARSERS[name], tmp_path, seed=0, inputs=INPUTS.get(name, 150))
    assert not tally.faults, str(tally)
    assert tally.outcomes[fuzz.READ] and tally.outcomes[fuzz.REFUSED]


def test_a_check_removed_from_a_parser_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "is_shape", lambda _: True)
    tally = fuzz.fuzz(PARSERS["safetensors"], tmp_path, seed=0, inputs=300)
    assert any(kind.startswith("TypeError") for kind in tally.faults), str(tally)


def spin():
    while True:
        pass


def spin_in_c():
    sum(range(10**15))


def allocate_and_refuse():
    try:
        bytes(2 * fuzz.MAX_BYTES)
    except MemoryError as error:
        raise InputError("damaged") from error


def look_up_a_host():
    socket.getaddrinfo("127.0.0.1", 0)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (spin, "_TooSlow"),
        (spin_in_c, "died"),
        (os.abort, "died"),
        (look_up_a_host, "AssertionError"),
        pytest.param(
            allocate_and_refuse,
            "MemoryError",
            marks=pytest.mark.skipif("sys.platform != 'linux'", reason="only Linux caps memory"),
        ),
    ],
)
def test_each_way_to_fail_is_reported_and_fuzzing_goes_on(fault, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(fuzz, "MAX_CPU_SECONDS", 0.2)
    parser = replace(
        PARSERS["safetensors"],
        damage=lambda sample, chance: {"damaged": b""},
        read=lambda folder: (folder / "damaged").exists() and fault(),
    )
    tally = fuzz.fuzz(parser, tmp_path, seed=0, inputs=2)
    assert [found.startswith(kind) for found in tally.outcomes.elements()] == [True, True]


def test_a_tuple_that_could_never_be_hashed_is_refused():
    doubling = pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 60 + pickle.STOP
    with pytest.raises(InputError, match="10,000,000 items"):
        read_pickle(io.BytesIO(doubling), "bomb")
