"""What a release leaves in the page cache. Dropping pages must never change a byte."""

import contextlib
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny

from weightship import tasks
from weightship.inference import passes
from weightship.storage.files import LocalFile
from weightship.tensors import page_cache
from weightship.tensors.lazy import Stored


@pytest.mark.parametrize("checked", ["while writing", "afterwards", "never"])
@pytest.mark.parametrize("memory", [10**9, 1000], ids=["fits", "too large"])
def test_only_a_model_larger_than_memory_is_dropped(memory, checked, tmp_path, out, monkeypatch):
    base = tiny.save_base(tmp_path / "base", tiny.llama(num_hidden_layers=24))
    live = tiny.save_adapter(tmp_path / "adapter", base)
    dropped, uncache = defaultdict(set), LocalFile.uncache

    def note(file, start, stop):
        dropped[Path(file.label).parent.name].update(range(start, stop))
        uncache(file, start, stop)

    monkeypatch.setattr(LocalFile, "uncache", note)
    monkeypatch.setattr(page_cache, "_BLOCK_BYTES", 512)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=memory))
    if checked == "afterwards":  # As for a model with large stacks of experts.
        monkeypatch.setattr(passes, "_MAX_WHOLE_ELEMENTS", -1)
    size, verify = (base / "model.safetensors").stat().st_size, {"behaviour": checked != "never"}
    plan = tasks.load_checkpoint(tmp_path / "adapter")
    with tasks.staging(out) as staged:
        staged = tasks.save_serving(plan, staged, verify=verify)
        assert len(dropped["base"]) / size == pytest.approx(int(memory < size), rel=0.35)
        tasks.publish(tasks.verify_behaviour(plan, tasks.verify_hashes(staged), verify))
    tiny.assert_same_logits(out, live)
    if checked != "never":
        assert bool(dropped["release"]) == (memory < size)


@pytest.mark.parametrize("seed", range(5))
def test_a_trail_drops_only_what_every_thread_has_left_behind(seed, tmp_path, monkeypatch):
    """The threads take turns in a seeded order. Step 0 is a head, which none has reached yet."""
    (tmp_path / "shard").write_bytes(bytes(100))
    file, dropped, chance = LocalFile(tmp_path / "shard"), [], random.Random(seed)
    monkeypatch.setattr(LocalFile, "uncache", lambda _, start, stop: dropped.append(start))
    trail = page_cache.TrailingEvictor([[Stored((1,), "uint8", file, step)] for step in range(100)])
    with contextlib.ExitStack() as stack:
        steps = {stack.enter_context(ThreadPoolExecutor(1)): 1 for _ in range(3)}
        for thread in steps:
            thread.submit(trail.advance_to, 1).result()
        while unfinished := [thread for thread, step in steps.items() if step < 99]:
            (thread,) = chance.choices(unfinished, [1, 3, 9][: len(unfinished)])
            steps[thread] += 1
            thread.submit(trail.advance_to, steps[thread]).result()
            assert sorted(dropped) == list(range(1, min(steps.values()) - page_cache._STEPS_KEPT))
