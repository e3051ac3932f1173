"""The behaviour check follows the writer, and judges only what is in the finished files."""

import errno
import logging
import re
import threading
import time
from concurrent.futures import wait
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import weightship
from tests.checks.witness.witnessing import rewrite
from weightship import tasks
from weightship.checkpoints.witness import read_witness
from weightship.inference import on_disk, passes, tiles
from weightship.model.lora.arithmetic import ScaledSum
from weightship.storage.files import LocalFile
from weightship.tensors.lazy import source_file_label
from weightship.writer import shards

SHARDED = {"serving": {"max_shard_size": "20KB"}}


@pytest.fixture
def products(monkeypatch):
    """The folder of each matrix that is multiplied, the matrix, and the number of inputs."""
    seen, product = [], on_disk.tiled_product

    def note(flat, weight, *rest):
        result = product(flat, weight, *rest)
        seen.append((Path(source_file_label(weight)).parent.name, weight, len(flat)))
        return result

    monkeypatch.setattr(on_disk, "tiled_product", note)
    return seen


@pytest.fixture
def witnessed(adapter, live):
    weightship.record_witness(live, tiny.tokenizer(), adapter)
    return adapter


def before_writing(monkeypatch, name, act):
    """`act` gets the tensor, and returns the one to write."""
    tiles = shards._tiles

    def changed(own, tensor, *rest):
        return tiles(own, act(tensor) if own == name else tensor, *rest)

    monkeypatch.setattr(shards, "_tiles", changed)


def writing_other_values(monkeypatch, name, edit):
    """The release's hashes are those of the edited tensor."""
    tiles = shards._tiles

    def changed(own, tensor, *rest):
        honest = list(tiles(own, tensor, *rest))
        if own != name:
            return honest
        edit(values := tensor.load().clone())
        return [values.view(-1).view(torch.uint8).numpy().data]

    monkeypatch.setattr(shards, "_tiles", changed)


@pytest.mark.parametrize("checkpoint", ["adapter", "witnessed"])
def test_a_layer_is_checked_before_the_next_is_written(
    checkpoint, out, products, monkeypatch, request
):
    def in_the_second_layer(tensor):
        for _ in range(600):
            time.sleep(0.05)
            if len(places("release")) == len(places("base")) == 7:
                break
        time.sleep(0.2)  # For a pass to run ahead, if it could.
        counts.extend(len(places(folder)) for folder in ("base", "release"))
        return tensor

    def places(folder):
        return {weight for own, weight, _ in list(products) if own == folder}

    counts, checkpoint = [], request.getfixturevalue(checkpoint)
    before_writing(monkeypatch, "model.layers.1.mlp.down_proj.weight", in_the_second_layer)
    tiny.release(checkpoint, out, serving={"max_shard_size": 1})
    assert counts == [7, 7]


@pytest.mark.parametrize("checkpoint", ["adapter", "witnessed"])
def test_it_finds_what_the_check_of_the_finished_files_finds(checkpoint, out, products, request):
    plan = tasks.load_checkpoint(request.getfixturevalue(checkpoint))
    with tasks.staging(out) as staged:
        staged = tasks.verify_hashes(tasks.save_serving(plan, staged, verify={}))
        products.clear()
        following = tasks.verify_behaviour(plan, staged).manifest
        assert not products
        finished = tasks.verify_behaviour(plan, staged.replace(checked_while_writing=None)).manifest
        assert products
        other = tasks.verify_behaviour(plan, staged, {"prompts": ["Other words"]}).manifest
    assert following.evidence
    assert (following.checks, following.evidence) == (finished.checks, finished.evidence)
    assert other.checks != following.checks


@pytest.mark.parametrize("checkpoint", ["adapter", "witnessed"])
@pytest.mark.parametrize(
    "name",
    ["model.norm.weight", "lm_head.weight", "model.layers.1.self_attn.q_proj.weight"],
    ids=["a precomputed vector", "an unchanged matrix", "a merged matrix"],
)
def test_a_fault_that_gets_the_right_hashes_is_stopped(name, checkpoint, out, monkeypatch, request):
    before_writing(monkeypatch, name, lambda t: ScaledSum(t.shape, t.dtype, t, t, 0.01))
    with pytest.raises(weightship.CheckFailed, match=name):
        tiny.release(request.getfixturevalue(checkpoint), out, **SHARDED)
    assert not out.exists()


@pytest.mark.parametrize(
    ("keys", "where"),
    [
        ({}, r"while writing: \d+\.\d s in save-serving, of which \d+\.\d s beside the writer"),
        ({"lora": {"merge": False}}, r"on the finished files: \d+\.\d s in verify-behaviour"),
    ],
    ids=["merged", "unmerged"],
)
def test_the_log_says_where_the_check_took_its_time(keys, where, adapter, out, caplog):
    with caplog.at_level(logging.INFO, "weightship"):
        tiny.release(adapter, out, **keys)
    (line,) = (line for line in caplog.messages if line.startswith("Checked the release's"))
    assert re.fullmatch(f"Checked the release's behaviour {where}", line)


def test_no_unchanged_tensor_of_a_deep_model_is_left_out(tmp_path, out, monkeypatch):
    base = tiny.save_base(
        tmp_path / "deep", tiny.llama(num_hidden_layers=12, initializer_range=0.02)
    )
    tiny.save_adapter(tmp_path / "lora", base, target_modules=["q_proj", "v_proj"], size=0.01)
    name = "model.layers.10.self_attn.k_proj.weight"
    writing_other_values(monkeypatch, name, torch.Tensor.zero_)
    with pytest.raises(weightship.CheckFailed, match=f"{name}: other values"):
        tiny.release(tmp_path / "lora", out)


@pytest.mark.parametrize("has_sketches", [True, False], ids=["sketched", "older"])
@pytest.mark.parametrize("fault", ["a likely token", "an unlikely token", "embeddings"])
def test_a_witness_lets_nothing_through_that_the_source_would_show(
    fault, has_sketches, tmp_path, out, monkeypatch
):
    """Each fault is in a few rows, which no slice and no sample of the weights meets."""
    model = tiny.llama(torch.bfloat16, hidden_size=128)
    base, adapter = tiny.save_base(tmp_path / "wide", model), tmp_path / "lora"
    live = tiny.adapt(type(model).from_pretrained(base, dtype=torch.bfloat16), 0.01)
    live.save_pretrained(adapter)
    weightship.record_witness(live, tiny.tokenizer(), adapter)
    if not has_sketches:
        rewrite(
            adapter / "witness.safetensors",
            lambda record: record | {"weights": [w | {"sketch": None} for w in record["weights"]]},
        )
    probe = read_witness(LocalFile(adapter / "witness.safetensors")).passes[0]
    unlikely = min(set(range(10, 250)).difference(*probe.columns))
    name, rows, factor = {
        "a likely token": ("lm_head", [101], 100),
        "an unlikely token": ("lm_head", [unlikely], -100),
        "embeddings": ("model.embed_tokens", list(probe.inputs["input_ids"].ids[0][-14:-4]), -1),
    }[fault]

    def scale(weight):
        weight[rows] *= factor

    writing_other_values(monkeypatch, f"{name}.weight", scale)
    with pytest.raises(weightship.CheckFailed, match="does not answer like its source"):
        tiny.release(adapter, out)


def test_passes_do_not_share_the_generator_that_a_model_seeds(tmp_path, out, monkeypatch):
    config = transformers.ReformerConfig(
        vocab_size=260, hidden_size=64, attention_head_size=16, num_attention_heads=4,
        feed_forward_size=32, attn_layers=["lsh"] * 4, axial_pos_embds=False, num_buckets=8,
        lsh_attn_chunk_length=8, hash_seed=1, is_decoder=True, initializer_range=0.3,
    )  # fmt: skip
    torch.manual_seed(0)
    model = tiny.save_base(tmp_path / "lsh", transformers.ReformerModelWithLMHead(config).eval())
    seed = torch.manual_seed
    monkeypatch.setattr(torch, "manual_seed", lambda value: (seed(value), time.sleep(0.05)))
    (check,) = (each for each in tiny.release(model, out).checks if "end to end" in each.name)
    assert "KL 0.0e+00" in check.detail


def test_an_interrupt_among_the_passes_starts_leaves_none_waiting(adapter, out, monkeypatch):
    class Interrupted(passes.ThreadPoolExecutor):
        def submit(self, *arguments):
            started.append(super().submit(*arguments))
            time.sleep(0.2)  # It waits for the writer by then.
            raise KeyboardInterrupt

        def __exit__(self, *error):
            ended.append(not wait(started, timeout=60).not_done)
            self.shutdown(wait=False)

    started, ended = [], []
    monkeypatch.setattr(passes, "ThreadPoolExecutor", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.release(adapter, out)
    assert ended == [True]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_writer_that_stops_leaves_no_pass_waiting(error, adapter, out, monkeypatch):
    def fail(_):
        raise error

    before, threads = set(threading.enumerate()), torch.get_num_threads()
    before_writing(monkeypatch, "model.layers.1.mlp.down_proj.weight", fail)
    with pytest.raises((weightship.Error, type(error))):
        tiny.release(adapter, out, **SHARDED)
    assert not [each for each in set(threading.enumerate()) - before if not each.daemon]
    assert (torch.get_num_threads(), out.exists()) == (threads, False)


@pytest.mark.usefixtures("no_recorded_answers")
@pytest.mark.parametrize(
    ("keys", "is_needed"),
    [
        ({}, False),
        ({"vocab": {"add_tokens": ["<new>"]}}, True),
        ({"verify": {"prompts": ["Other words"]}}, True),
        ({"verify": {"witness": "off"}}, True),
    ],
)
def test_a_witness_spares_the_pass_through_the_source(keys, is_needed, witnessed, out, products):
    names = {check.name for check in tiny.release(witnessed, out, **keys).checks}
    assert any(folder == "base" and inputs for folder, _, inputs in products) == is_needed
    assert ("behaviour end to end" in names) == is_needed
    assert "behaviour per module" in names


def test_the_passes_threads_are_not_the_writers(adapter, out, monkeypatch, request):
    """A sum that is split between threads would change the release's last bits."""

    def count(tensor):
        time.sleep(0.2)  # The passes have set their own counts by then.
        counts.append(torch.get_num_threads())
        return tensor

    counts, threads = [], torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(8)
    monkeypatch.setattr(tiles, "_LINEAR_TILE_ELEMENTS", 32)
    before_writing(monkeypatch, "model.layers.1.mlp.down_proj.weight", count)
    tiny.release(adapter, out, **SHARDED)
    assert (counts, torch.get_num_threads()) == ([1], 8)
