"""The writer puts every byte in the file, in order, and notices when it did not."""

import errno
import hashlib
import os
import random
from unittest.mock import Mock

import pytest

from weightship.storage.file_writer import FileWriter, WrittenFile


@pytest.mark.parametrize("damaged", [None, 0, 3, 7])
def test_read_back_compares_every_batch(tmp_path, monkeypatch, damaged):
    pieces = [memoryview(random.Random(seed).randbytes(2 << 20)) for seed in range(8)]
    write = FileWriter._write

    def write_badly(writer, batch):
        if batch and damaged is not None and batch[0].obj is pieces[damaged].obj:
            content = bytearray(pieces[damaged])
            content[-1] ^= 1
            batch = [memoryview(content)]
        write(writer, batch)

    monkeypatch.setattr(FileWriter, "_write", write_badly)
    with (tmp_path / "shard").open("wb") as file, FileWriter(file, keep_cached=False) as writer:
        for piece in pieces:
            writer.write(piece)
        sent = writer.finish()
    assert ((tmp_path / "shard").read_bytes() == b"".join(pieces)) == (damaged is None)
    assert sent.is_read_back == (damaged is None)
    assert sent.sha256 == hashlib.sha256(b"".join(pieces)).hexdigest()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("most_per_write", [None, 70_001], ids=["whole writes", "short writes"])
def test_pieces_of_any_size_arrive_whole(tmp_path, monkeypatch, seed, most_per_write):
    chance, writev = random.Random(seed), os.writev
    sizes = [
        chance.choice([0, 2, 4096, 1 << 18, chance.randrange(0, 3 << 20, 2)]) for _ in range(20)
    ]
    sizes[10:10] = [2] * 3000  # More than one system call takes.
    pieces = [chance.randbytes(size) for size in sizes]
    if most_per_write:
        monkeypatch.setattr(
            os, "writev", lambda fd, some: writev(fd, [b"".join(some)[:most_per_write]])
        )
    with (tmp_path / "shard").open("wb") as file, FileWriter(file, keep_cached=False) as writer:
        for piece in pieces:
            writer.write(memoryview(piece).cast("H") if piece else memoryview(piece))
        sent = writer.finish()
    whole = b"".join(pieces)
    assert (tmp_path / "shard").read_bytes() == whole
    assert sent == WrittenFile(len(whole), hashlib.sha256(whole).hexdigest(), is_read_back=True)


def write_megabytes(path, count):
    with path.open("wb") as file, FileWriter(file, keep_cached=False) as writer:
        for _ in range(count):
            writer.write(memoryview(bytes(1 << 20)))
        return writer.finish()


def test_the_whole_file_is_made_durable(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    write_megabytes(tmp_path / "shard", 21)
    assert sizes[-1:] == [21 << 20]


@pytest.mark.parametrize("megabytes", [5, 60], ids=["the last", "an early one"])
def test_a_write_back_that_fails_once_fails_the_file(tmp_path, monkeypatch, megabytes):
    outcomes = [OSError(errno.EIO, "the disk failed"), *[None] * megabytes]
    monkeypatch.setattr("weightship.storage.file_writer.write_back", Mock(side_effect=outcomes))
    with pytest.raises(OSError, match="the disk failed"):
        write_megabytes(tmp_path / "shard", megabytes)
