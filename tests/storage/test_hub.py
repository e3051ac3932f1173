"""Models on a Hub that fails now and then, through the real client."""

import os
import pickle
import re
import time

import huggingface_hub
import pytest
import tiny
import transformers

import weightship
from weightship.errors import TransientError
from weightship.storage.hub import open_repository

MODEL = "acme/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("weightship.storage.hub._RETRY_PAUSES_SECONDS", (0, 0, 0), raising=False)


@pytest.fixture
def commit(hub, base):
    return hub.add(MODEL, base)


def cache_all_but_the_tokenizer():
    for name in ("config.json", "generation_config.json", WEIGHTS):
        huggingface_hub.hf_hub_download(MODEL, name)


def assert_whole(release, base):
    tiny.assert_same_logits(release, tiny.load(base))
    assert transformers.AutoTokenizer.from_pretrained(release).chat_template == tiny.CHAT


@pytest.mark.parametrize("fault", ["GET /api/", "HEAD .*tokenizer.json", "GET .*tokenizer.json"])
def test_a_passing_fault_is_ridden_out(fault, hub, commit, base, out):
    cache_all_but_the_tokenizer()
    hub.fail(fault, times=2)
    tiny.release(MODEL, out)
    assert_whole(out, base)


def test_a_cache_that_was_never_listed_is_refused(hub, commit, out):
    cache_all_but_the_tokenizer()
    hub.fail()
    with pytest.raises(TransientError, match=f"hf download {MODEL} .*snapshots/{commit}"):
        tiny.release(MODEL, out)
    assert not out.exists()


def test_a_listed_file_that_is_not_cached_is_named(hub, commit, out):
    cache_all_but_the_tokenizer()
    open_repository(MODEL)
    hub.stop()
    with pytest.raises(TransientError, match=r"acme/tiny/\S+ is not on disk"):
        tiny.release(MODEL, out)
    assert not out.exists()


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("filled_by", ["weightship", "hf download"])
def test_a_whole_cache_serves_without_the_hub(filled_by, is_pinned, hub, commit, base, out):
    if filled_by == "weightship":
        tiny.release(MODEL, out.with_name("online"))
    else:
        huggingface_hub.snapshot_download(MODEL)
    hub.stop()
    tiny.release(f"{MODEL}@{commit}" if is_pinned else MODEL, out)
    assert_whole(out, base)


def test_offline_mode_in_another_process(hub, commit):
    online = tiny.cli("inspect", MODEL)
    offline = tiny.cli("inspect", MODEL, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (online.returncode, offline.returncode, offline.stdout) == (0, 0, online.stdout)


def test_without_the_hub_a_branch_names_the_commit_last_seen(hub, commit, base):
    open_repository(MODEL)
    for look in (huggingface_hub.snapshot_download, open_repository):
        newer = hub.add(MODEL, base)
        time.sleep(0.02)  # File times advance in ticks.
        look(MODEL)
        hub.fail()
        assert open_repository(MODEL).commit == newer
        hub.recover()


def test_transformers_reads_each_revision_of_the_fake(hub, commit, tmp_path):
    other = tiny.llama(seed=5)
    hub.add(MODEL, tiny.save_base(tmp_path / "v2", other, max_shard_size="40KB"), revision="v2")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODEL, revision="v2")
    assert tiny.logits(loaded).equal(tiny.logits(other))
    assert transformers.AutoTokenizer.from_pretrained(MODEL).chat_template == tiny.CHAT
    assert open_repository(MODEL).commit == commit != open_repository(f"{MODEL}@v2").commit


def test_reading_by_range_downloads_nothing(hub, commit, base):
    file = pickle.loads(pickle.dumps(open_repository(MODEL, download=False).open(WEIGHTS)))
    content = (base / WEIGHTS).read_bytes()
    hub.fail("GET .*safetensors", times=1)
    assert (file.read(1000, 64), file.read(len(content) - 5)) == (content[1000:1064], content[-5:])
    assert sum(stop - start for _, start, stop in hub.ranges) == 69
    assert not hub.downloaded


def test_reading_by_range_prefers_the_cache(hub, commit, base):
    cache_all_but_the_tokenizer()
    file = open_repository(MODEL, download=False).open(WEIGHTS)
    assert file.read(0, 8) == (base / WEIGHTS).read_bytes()[:8]
    assert not hub.ranges


def test_a_server_that_ignores_ranges_gives_only_whole_files(hub, commit, base):
    hub.honours_ranges = False
    folder = open_repository(MODEL, download=False)
    assert folder.open("config.json").read() == (base / "config.json").read_bytes()
    with pytest.raises(TransientError, match="only the whole"):
        folder.open(WEIGHTS).read(0, 8)


def test_a_missing_revision_is_bad_input(hub, commit):
    with pytest.raises(weightship.InputError, match="no such revision"):
        open_repository(f"{MODEL}@v9")


def test_a_download_logs_its_progress(hub, commit, caplog, monkeypatch):
    monkeypatch.setattr("weightship.progress._INTERVAL_SECONDS", 0)
    caplog.set_level("INFO", "weightship")
    open_repository(MODEL).open(WEIGHTS)
    assert re.search(rf"Downloading {MODEL}.*{WEIGHTS}: 100% at", caplog.text)
