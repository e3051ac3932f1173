"""What is settled about URLs and extras before any store is asked."""

import subprocess
import sys

import fsspec
import pytest
import tiny

import weightship
from weightship.recipe.loading import load_recipe
from weightship.storage.fsspec_client import file_system, join_url


@pytest.mark.parametrize("key", ["checkpoint", "base", "output", "latest", "dataset"])
@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@bucket/model",
        "S3://id:a/hunter2@bucket/model",
        "s3://bucket/model?X-Amz-Signature=hunter2",
        "simplecache::s3://id:hunter2@bucket/model",
        "https://hunter2@127.0.0.1/model",
    ],
)
def test_credentials_in_a_url_are_refused_unseen(key, url):
    with pytest.raises(weightship.InputError, match="in the environment") as caught:
        load_recipe({"checkpoint": "x.pt", "output": "out", key: url})
    assert "hunter2" not in str(caught.value)


def test_credentials_never_become_a_parameter():
    with pytest.raises(weightship.InputError, match="neither used nor shown"):
        weightship.trigger("tts", "s3://id:hunter2@bucket/model")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"latest": "latest"}, "in one bucket"),
        ({"latest": "s3://other/latest"}, "in one bucket"),
        ({"latest": "s3://bucket/latest", "output": "out"}, "in one bucket"),
        ({"latest": "s3://bucket/tts/latest"}, "outside the output"),
        ({"output": "s3://bucket/"}, "BUCKET/PREFIX"),
        ({"output": "gs://bucket/tts"}, "BUCKET/PREFIX"),
        ({"output": "s3://bucket/a/../b"}, r"`\.\.` part"),
        ({"base": "https://127.0.0.1/model"}, "not in an object store"),
        ({"staging": "s3://bucket/work"}, "folder on a disk"),
        ({"cluster": {"address": "tcp://id:word@scheduler:1"}}, "tcp://HOST:PORT"),
    ],
)
def test_what_a_store_cannot_do_is_refused_in_the_recipe(settings, problem):
    with pytest.raises(weightship.InputError, match=problem):
        load_recipe({"checkpoint": "x.pt", "output": "s3://bucket/tts"} | settings)


def test_a_pointer_cannot_lead_out_of_its_bucket():
    assert join_url("s3://bucket/a", "../b/c") == "s3://bucket/b/c"
    assert join_url("s3://bucket", "c") == "s3://bucket/c"
    assert join_url("s3://bucket/a", "../../../other/c") == "s3://bucket/other/c"


def test_other_file_systems_are_read_through_fsspec(model, tmp_path):
    memory = fsspec.filesystem("memory")
    for path in model.iterdir():
        memory.pipe(f"/bucket/model/{path.name}", path.read_bytes())
    releases = [
        tiny.release(url, tmp_path / url[:4], verify={"behaviour": False})
        for url in ("memory://bucket/model/", model.as_uri())
    ]
    memory.rm("/bucket", recursive=True)
    assert releases[0].id == releases[1].id


@pytest.mark.parametrize(
    ("extra", "module", "settings"),
    [
        ("s3", "s3fs", {"output": "s3://bucket/tts"}),
        ("sign", "cryptography", {"sign": {"private_key": "release.key"}}),
    ],
)
def test_a_missing_extra_gives_its_command(model, tmp_path, monkeypatch, extra, module, settings):
    file_system.cache_clear()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(weightship.InputError, match=rf'pip install "\.\[{extra}\]"'):
        weightship.run({"checkpoint": model, "output": tmp_path / "out"} | settings)


def test_the_local_path_imports_no_extra():
    script = "import sys, weightship.flows.pipeline, weightship.release.verify\n"
    found = subprocess.check_output(
        [sys.executable, "-c", script + "print(*sys.modules)"], text=True
    )
    assert not {"fsspec", "s3fs", "cryptography", "distributed", "prefect"} & set(found.split())
