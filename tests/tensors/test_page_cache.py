"""What a release leaves in the page cache. Dropping pages must never change a byte."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny

from weightship.inference import on_disk
from weightship.storage.files import LocalFile
from weightship.tensors import page_cache


@pytest.mark.parametrize("is_checked", [True, False], ids=["checked", "unchecked"])
@pytest.mark.parametrize("memory", [10**9, 1000], ids=["fits", "too large"])
def test_only_a_model_larger_than_memory_is_dropped(memory, is_checked, tmp_path, out, monkeypatch):
    base = tiny.save_base(tmp_path / "base", tiny.llama(num_hidden_layers=24))
    live = tiny.save_adapter(tmp_path / "adapter", base)
    dropped, uncache, product, reread = [], LocalFile.uncache, on_disk._product, []

    def note(file, start, stop):
        dropped.append((Path(file.label).parent.name, range(start, stop)))
        uncache(file, start, stop)

    def watch(flat, weight, *rest):
        own = Path(weight.file.label).parent.name
        reread.extend(own for folder, span in dropped if folder == own and weight.offset in span)
        return product(flat, weight, *rest)

    monkeypatch.setattr(LocalFile, "uncache", note)
    monkeypatch.setattr(on_disk, "_product", watch)
    monkeypatch.setattr(page_cache, "_BLOCK_BYTES", 512)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=memory))
    tiny.release(tmp_path / "adapter", out, verify={"behaviour": is_checked})
    tiny.assert_same_logits(out, live)
    size = (base / "model.safetensors").stat().st_size
    share = sum(len(span) for folder, span in dropped if folder == "base") / size
    assert share == pytest.approx(int(memory < size), rel=0.35)
    assert len(reread) < 50  # Of 676. A pass that starts late may miss the first layers.
    if is_checked:
        assert any(folder == "release" for folder, _ in dropped) == (memory < size)
