"""A large matrix is multiplied on several threads, with the same result as on one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.errors import InputError
from weightship.inference import on_disk, tiles
from weightship.inference.tiles import for_each_tile
from weightship.storage.files import LocalFile

THREADS = 3
STARTS = range(0, 700, 7)


@pytest.fixture(autouse=True)
def several_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(before)


def threads_of_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def test_tiles_are_read_in_order_one_at_a_time_and_worked_on_side_by_side():
    events, worked = [], {}
    together = threading.Barrier(THREADS, timeout=30)

    def read(start):
        events.append(start)
        time.sleep(0.001)
        events.append(start)
        return torch.tensor(start)

    def work(start, tile):
        if start in STARTS[:THREADS]:
            together.wait()
        worked[start] = int(tile), torch.get_num_threads()

    for_each_tile(STARTS, read, work)
    assert events == sorted([*STARTS, *STARTS])
    assert worked == {start: (start, 1) for start in STARTS}
    assert torch.get_num_threads() == threads_of_a_new_thread() == THREADS


@pytest.mark.parametrize("error", [InputError, KeyboardInterrupt])
@pytest.mark.parametrize("on_caller", [True, False])
def test_an_error_on_any_thread_reaches_the_caller_and_ends_the_reading(error, on_caller):
    caller, reads, has_failed = threading.current_thread(), [], threading.Event()

    def read(start):
        reads.append(start)
        return torch.tensor(start)

    def work(start, tile):
        if (threading.current_thread() is caller) == on_caller:
            has_failed.set()
            raise error("planted")
        has_failed.wait(30)
        time.sleep(0.05)

    with pytest.raises(error, match="planted"):
        for_each_tile(STARTS, read, work)
    assert len(reads) < len(STARTS)
    assert torch.get_num_threads() == threads_of_a_new_thread() == THREADS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("seed", range(4))
def test_a_matrix_of_many_tiles_gives_the_whole_product(seed, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_LINEAR_TILE_ELEMENTS", 200)
    torch.manual_seed(seed)
    height, width = int(torch.randint(400, 800, ())), int(torch.randint(20, 70, ()))
    matrix, places = torch.randn(height, width).to(dtype), torch.randint(width, (8,))
    save_file({"weight": matrix}, tmp_path / "w.safetensors")
    stored = read_header(LocalFile(tmp_path / "w.safetensors"))[0]["weight"]
    weight = on_disk.on_disk(stored, on_disk.WeightSession())
    on_disk.keep_columns(weight, places)

    # The one-hot inputs are answered from the columns that the first product kept.
    for inputs in (torch.randn(2, 5, width), torch.eye(width)[places]):
        found = torch.nn.functional.linear(inputs, weight)
        torch.testing.assert_close(found, inputs @ matrix.float().T)
