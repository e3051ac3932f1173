"""Damage that shows only in a file's values is caught while the release is written."""

import tarfile
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import load_file
from torch.utils.serialization import config

import weightship
from weightship import tasks
from weightship.checkpoints.formats import read_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.storage.files import LocalFile
from weightship.storage.locate import locate
from weightship.tensors.lazy import stored_parts
from weightship.writer.saving import save

QUICK = {"verify": {"behaviour": False}}


def flip_a_bit(path, values):
    """The lowest of the first value, where these lie in the file."""
    content = bytearray(path.read_bytes())
    content[content.index(values.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.fixture
def damaged(base, tmp_path):
    model = tiny.llama(seed=1)
    path = tiny.save_trainer_file(tmp_path / "run", model, base)
    flip_a_bit(path, model.lm_head.weight[100])
    return path


@pytest.mark.parametrize("recipe", [{}, QUICK])
def test_a_failed_checksum_is_refused(recipe, damaged, refused):
    refused(damaged, damaged, "CRC-32", **recipe)


def test_the_refusal_gives_a_way_through(damaged, out):
    with pytest.raises(weightship.InputError) as caught:
        tiny.release(damaged, out, **QUICK)
    tiny.release(damaged, out, **yaml.safe_load(str(caught.value).splitlines()[-1]), **QUICK)
    tiny.assert_same_logits(out, tiny.llama(seed=1))


def test_an_adapter_is_checked_too(adapter, refused):
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save(tensors, adapter / "adapter_model.bin")
    flip_a_bit(adapter / "adapter_model.bin", tensors[max(tensors)])
    (adapter / "adapter_model.safetensors").unlink()
    refused(adapter, "adapter_model.bin", "CRC-32", **QUICK)


def test_one_storage_is_checked_in_one_pass_across_workers(base, tmp_path, out, monkeypatch):
    model, path = tiny.llama(seed=1), tmp_path / "flat.pt"
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    torch.save({"model": model.state_dict(), "optimizer": {"exp_avg": flat + 1}}, path)
    flip_a_bit(path, flat + 1)
    read_into, sizes = LocalFile.read_into, []

    def counting(file, offset, buffer):
        sizes.append(buffer.nbytes * (file.name == path.name))
        read_into(file, offset, buffer)

    def spread(unit, jobs):
        return {name: unit(*arguments) for name, arguments in jobs.items()}

    def run():
        with tasks.staging(out) as staged:
            save(tasks.load_checkpoint(path, base=base), staged, 30_000, spread)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    run()
    assert sum(sizes) < 2 * flat.nbytes
    flip_a_bit(path, flat[9000:9100])
    with pytest.raises(weightship.InputError, match="CRC-32"):
        run()


def test_a_file_saved_without_checksums_passes(base, tmp_path, out):
    model = tiny.llama(seed=1)
    with config.patch("save.compute_crc32", False):
        path = tiny.save_trainer_file(tmp_path / "run", model, base)
    tiny.release(path, out, **QUICK)
    tiny.assert_same_logits(out, model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_is_checked(base, tmp_path, refused):
    model = tiny.llama(seed=1)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "save")
    flip_a_bit(tmp_path / "save" / "__0_0.distcp", model.lm_head.weight)
    refused(tmp_path / "save", "__0_0.distcp", "CRC-32", base=base, **QUICK)


@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_a_zero_rank_is_checked(case, tmp_path, refused):
    with tarfile.open(
        Path(__file__).parents[1] / "checkpoints/formats/zero_checkpoints.tar.xz"
    ) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / case / "checkpoint"
    tensors = read_weights(locate(str(folder)), Hints()).tensors
    part = [part for part in stored_parts(*tensors.values()) if "optim" in part.file.name][-1]
    flip_a_bit(Path(part.file.label), part.load())
    refused(folder, part.file.name, "CRC-32", base=folder.with_name("base"), **QUICK)


@pytest.mark.parametrize("start", [8192, 45_056, 102_400])
def test_zeros_within_a_file_are_refused(start, adapter, base, refused):
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    refused(adapter, "model.safetensors has 4,", "zeros", **QUICK)
