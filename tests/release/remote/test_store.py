"""Inputs and releases in a real S3 server."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from prefect_server import eventually

import weightship
from weightship.errors import TransientError
from weightship.recipe.loading import load_recipe
from weightship.release.destinations.s3_promotion import S3Pointer
from weightship.release.keys import load_public_key
from weightship.release.promotion.catalogue import find_release
from weightship.release.promotion.promote import promote_by_hand
from weightship.release.verify import Damaged, verify_release
from weightship.storage.locate import locate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]

QUICK = {"verify": {"behaviour": False}}
CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One file of 54 MB, which is uploaded in four parts."""
    llama = tiny.llama(hidden_size=256, intermediate_size=8192)
    return tiny.save_base(tmp_path_factory.mktemp("large") / "checkpoint-2", llama)


def send(s3, folder, url):
    s3.pipe({f"{url}/{path.name}": path.read_bytes() for path in folder.iterdir()})
    return url


def written(relay):
    return [path for method, path, status in relay.requests if method == "PUT" and status == 200]


def test_the_example_recipe_goes_from_the_store_to_the_store(
    model, tmp_path, s3, root, relay, make_keys, monkeypatch
):
    live = tiny.save_adapter(tmp_path / "adapter", model)
    send(s3, model, f"{root}/bases/llama")
    send(s3, tmp_path / "adapter", f"{root}/runs/checkpoint-500")
    private, public = make_keys()
    monkeypatch.setenv("MODEL_STORE", root)
    monkeypatch.setenv("RELEASE_KEY_FILE", str(private))

    release = weightship.run(CONFIGS / "signed-in-store.yaml")
    assert release.path == f"{root}/releases/signed-in-store/{release.id}"
    uploaded = [path for path in written(relay) if f"/{release.id}/" in path]
    assert uploaded[-1].endswith("/release.json")
    latest = f"{root}/releases/signed-in-store/latest"
    verified = tiny.cli("verify", latest, "--public-key", public, "--json")
    assert json.loads(verified.stdout)["id"] == release.id
    beside = [key for key in s3.find(f"{root}/releases") if f"/{release.id}/" not in key]
    assert beside == [latest.removeprefix("s3://")]

    s3.get(f"{release.path}/", f"{tmp_path}/copy/", recursive=True)
    tiny.assert_same_logits(tmp_path / "copy", live)
    verify_release(str(tmp_path / "copy"), load_public_key(str(public)))
    assert tiny.release(tmp_path / "adapter", tmp_path / "local", **QUICK).id == release.id
    record = (tmp_path / "copy/release.json").read_text()
    assert os.environ["AWS_ACCESS_KEY_ID"] not in record
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in record

    relay.reset()
    assert weightship.run(CONFIGS / "signed-in-store.yaml").status == "up to date"
    assert not written(relay)

    s3.pipe(f"{release.path}/config.json", b"{}")
    with pytest.raises(Damaged, match=r"changed: config\.json"):
        verify_release(latest)


def test_a_torch_file_in_the_store_is_released(model, tmp_path, s3, root):
    torch.save({"model": tiny.load(model).state_dict()}, tmp_path / "step.pt")
    url = f"{root}/essais d'été/step_7.pt"
    s3.pipe(url, (tmp_path / "step.pt").read_bytes())
    release = tiny.release(url, f"{root}/sortie d'été/{{step}}", base=model)
    assert release.path == f"{root}/sortie d'été/7"
    assert verify_release(release.path)[0] == release.manifest


def test_inspect_and_a_diff_that_headers_settle_read_only_headers(large, s3, root, relay):
    url = send(s3, large, f"{root}/model")
    s3.rm(f"{url}/generation_config.json")
    listing = json.loads(tiny.cli("inspect", url, "--json").stdout)
    difference = tiny.cli("diff", url, large, "--json")
    assert difference.returncode == 1
    assert len(json.loads(difference.stdout)["common"]) == len(listing["tensors"]) == 21
    assert relay.downloaded < 500_000


@pytest.mark.parametrize("victim", ["run", "store"])
def test_a_killed_upload_is_no_release_and_resumes(large, tmp_path, s3_server, root, relay, victim):
    s3, latest = s3_server.client, f"{root}/latest"
    recipe = {"checkpoint": str(large), "output": f"{root}/tts", "latest": latest, **QUICK}
    (tmp_path / "tts.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "weightship", "run", "--direct", tmp_path / "tts.yaml"]
    run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def strike_at_the_last_part(method, path):
        if "partNumber=4" in path:
            eventually(lambda: sum("partNumber" in done for done in written(relay)) == 3)
            (run if victim == "run" else s3_server).kill()
            return 500
        return None

    relay.before = strike_at_the_last_part
    errors = run.communicate(timeout=600)[1]
    relay.reset()
    if victim == "store":
        s3_server.start()
        assert run.returncode == 2
        assert "The store did not answer" in errors
        assert "Traceback" not in errors
    assert s3.exists(f"{root}/tts/config.json")
    assert not s3.exists(latest)
    for attempt in (verify_release, promote_by_hand):
        with pytest.raises(weightship.Error, match=r"release\.json"):
            attempt(f"{root}/tts")
    with pytest.raises(weightship.InputError, match="unfinished upload"):
        weightship.run(recipe | {"serving": {"dtype": "bfloat16"}})

    relay.reset()
    release = weightship.run(tmp_path / "tts.yaml")
    assert (release.status, verify_release(latest)[0].id) == ("published", release.id)
    assert ["partNumber=4" in path for path in written(relay) if "partNumber" in path] == [True]
    assert not any(path.endswith("/config.json") for path in written(relay))
    assert not s3.call_s3("list_multipart_uploads", Bucket="models").get("Uploads")


def test_runs_on_two_machines_agree_on_one_release(model, tmp_path, root, relay, make_keys):
    private, public = make_keys()

    def run(machine):
        settings = {"staging": tmp_path / machine, "sign": {"private_key": private}, **QUICK}
        copy = shutil.copytree(model, tmp_path / f"{machine}-copy")
        return tiny.release(copy, f"{root}/{{id}}", latest=f"{root}/latest", **settings)

    others = []

    def overtake(method, path):
        if method == "PUT" and path.endswith("/model.sig"):
            relay.before = lambda method, path: None
            others.append(run("second"))

    relay.before = overtake
    first = run("first")
    assert (first.status, others[0].status) == ("up to date", "published")
    assert verify_release(f"{root}/latest", load_public_key(str(public)))[0] == first.manifest
    assert len(set(written(relay))) == len(written(relay))


def test_an_object_that_is_stored_wrongly_stops_the_release(model, s3, root, relay):
    def spoil(method, path):
        if method == "PUT" and path.endswith("/SHA256SUMS"):
            s3.pipe(f"{root}/tts/config.json", b"{}")

    relay.before = spoil
    with pytest.raises(weightship.CheckFailed, match=r"config\.json"):
        tiny.release(model, f"{root}/tts", **QUICK)
    assert not s3.exists(f"{root}/tts/release.json")
    relay.reset()
    s3.rm_file(f"{root}/tts/config.json")
    assert tiny.release(model, f"{root}/tts", **QUICK).status == "published"


def test_nothing_is_overwritten(model, s3, root, relay):
    s3.pipe({f"{root}/notes/a.txt": b"mine", f"{root}/object": b"mine"})
    tiny.release(model, f"{root}/tts", **QUICK)
    relay.reset()
    for settings, problem in [
        ({"output": f"{root}/notes"}, "is not a release"),
        ({"output": f"{root}/object"}, "is not a release"),
        ({"serving": {"dtype": "bfloat16"}}, "nothing in a store is overwritten"),
        ({"latest": f"{root}/object"}, "not a pointer"),
        ({"latest": f"{root}/notes"}, "not a pointer"),
        ({"checkpoint": f"{root}/tts", "output": f"{root}/tts/again"}, "overlaps the input"),
        ({"output": "s3://absent/tts"}, "no such bucket"),
        ({"checkpoint": f"{root}/not"}, "does not exist"),
    ]:
        recipe = {"checkpoint": model, "output": f"{root}/tts", "overwrite": True, **QUICK}
        with pytest.raises(weightship.InputError, match=problem):
            weightship.run(recipe | settings)
    assert not written(relay)


def test_latest_follows_the_rules_of_a_disk(tmp_path, root, relay):
    latest = f"{root}/latest"
    recipe = {"output": f"{root}/all/{{id}}", "latest": latest, **QUICK}

    def release(step, **settings):
        folder = tmp_path / f"checkpoint-{step}"
        if not folder.exists():
            tiny.save_base(folder, tiny.llama(seed=step))
        return tiny.release(folder, **recipe, **settings)

    second, first = release(2), release(1)
    assert (second.promoted, first.promoted) == (True, False)
    assert not release(3, require_approval=True).promoted
    assert S3Pointer.read(latest).target == second.path

    wanted = find_release(load_recipe(recipe | {"checkpoint": "x.pt"}), "checkpoint-1")
    rollback = tiny.cli("promote", wanted, "--json")
    assert json.loads(rollback.stdout)["previous"] == second.path
    assert not release(2).promoted
    assert locate(latest).label == first.path

    def overtake(method, path):
        if method == "PUT" and path.endswith("/latest"):
            relay.before = lambda method, path: None
            release(5)

    relay.before = overtake
    assert not release(4).promoted
    assert verify_release(latest)[0].origin.step == 5


def test_passing_errors_are_retried_and_then_reported(model, s3, root, relay):
    url, seen = send(s3, model, f"{root}/model"), []

    def fail_once_in_each_kind(method, path):
        seen.append(method)
        return {1: 503, 3: 500}.get(seen.count(method))

    relay.before = fail_once_in_each_kind
    assert tiny.release(url, f"{root}/tts", **QUICK).status == "published"
    relay.before = lambda method, path: 503
    with pytest.raises(TransientError, match="did not answer"):
        locate(url)


def test_a_body_that_breaks_off_is_fetched_again(s3, root, relay):
    content = random.Random(0).randbytes(100_000)
    s3.pipe(f"{root}/weights", content)
    first, second = (locate(root).folder.open("weights") for _ in range(2))
    relay.bodies_to_cut = 2
    assert first.read() == content
    relay.bodies_to_cut = 100
    with pytest.raises(TransientError, match="only part of"):
        second.read()


def test_a_wrong_key_is_explained_and_not_shown(root):
    keys = {"AWS_ACCESS_KEY_ID": "WRONGKEY", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    result = tiny.cli("verify", root, env=os.environ | keys)
    assert result.returncode == 2
    assert "Set AWS_ACCESS_KEY_ID" in result.stderr
    assert not any(value in result.stdout + result.stderr for value in keys.values())


def test_a_listing_is_read_past_its_first_page(s3, root, relay):
    names = tuple(f"{number:04}" for number in range(1050))
    s3.pipe({f"{root}/{name}": b"" for name in names}, batch_size=16)
    s3.call_s3("put_object", Bucket="models", Key=f"{root.rpartition('/')[2]}/", Body=b"")
    assert locate(root).folder.files == names
    assert any("continuation-token" in path for _, path, _ in relay.requests)


def test_reads_are_right_anywhere_and_few_in_order(s3, root, relay):
    chance = random.Random(0)
    content = chance.randbytes(40 << 20)
    s3.pipe(f"{root}/weights", content)
    file = locate(f"{root}/weights").open()
    relay.reset()
    tiles = [file.read(offset, 512 << 10) for offset in range(0, file.size, 512 << 10)]
    assert b"".join(tiles) == content
    assert len(relay.requests) < 10
    assert relay.downloaded == file.size

    file = pickle.loads(pickle.dumps(file))
    spans = [(chance.randrange(file.size), chance.randrange(1 << 20)) for _ in range(60)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda span: file.read(*span), spans))
    assert found == [content[start : start + size] for start, size in spans]


def test_a_rewrite_in_the_middle_fails_by_name(s3, root):
    s3.pipe(f"{root}/weights", bytes(1 << 20))
    file = locate(f"{root}/weights").open()
    file.read(0, 8)
    file.check_unchanged()
    s3.pipe(f"{root}/weights", b"\1" * (1 << 20))
    for attempt in (file.check_unchanged, lambda: file.read(500_000, 8)):
        with pytest.raises(weightship.InputError, match=f"{root}/weights was rewritten"):
            attempt()
    s3.rm_file(f"{root}/weights")
    with pytest.raises(weightship.InputError, match="was removed during the run"):
        file.read(500_000, 8)
