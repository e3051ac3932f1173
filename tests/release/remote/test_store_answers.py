"""Lost replies, collisions, stores without conditional writes, and what uploads leave behind."""

import os
import signal
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest
import tiny

import weightship
from weightship import tasks
from weightship.errors import TransientError
from weightship.release.destinations import s3 as store_destination
from weightship.release.destinations import s3_upload
from weightship.release.verify import verify_release
from weightship.storage import upload
from weightship.storage.files import MemoryFile
from weightship.storage.objects import find_object

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]

QUICK = {"verify": {"behaviour": False}}
WEIGHTS = "model.safetensors"
DAY = 24 * 60 * 60


@pytest.fixture(autouse=True)
def _retries_without_waiting(monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


@pytest.fixture(autouse=True)
def _no_upload_stays_open(s3):
    """Other tests look at the whole bucket."""
    yield
    for each in s3.list_multipart_uploads("models"):
        s3.abort_mpu("models", each["Key"], each["UploadId"])


@pytest.fixture
def in_parts(monkeypatch):
    """The tiny model's weights then go up as a multipart upload, of one part."""
    monkeypatch.setattr(upload, "PART_BYTES", 64 << 10)
    monkeypatch.setattr(upload, "_MAX_PARTS", 1)


def once(method, text, act=lambda: True):
    """A hook for the relay, which acts on the first such request."""

    def hook(found, path):
        if found != method or text not in path or hook.has_acted:
            return None
        hook.has_acted = True
        return act()

    hook.has_acted = False
    return hook


def open_uploads(s3, root):
    prefix = f"{root.removeprefix('s3://models/')}/"
    page = s3.call_s3("list_multipart_uploads", Bucket="models", Prefix=prefix)
    return sorted(each["Key"].removeprefix(prefix) for each in page.get("Uploads", ()))


def begin_upload(s3, url):
    s3.call_s3("create_multipart_upload", Bucket="models", Key=url.removeprefix("s3://models/"))


def claims(s3, root):
    return sorted(path.rpartition("/")[2] for path in s3.find(root) if "upload.json" in path)


def die_at(relay, text, model, output):
    relay.before = lambda method, path: 403 if method != "HEAD" and text in path else None
    with pytest.raises(weightship.InputError, match="does not let"):
        tiny.release(model, output, **QUICK)
    relay.reset()


def let_a_day_pass(monkeypatch):
    later = SimpleNamespace(time=lambda: time.time() + DAY + 60)
    monkeypatch.setattr("weightship.release.destinations.s3_upload.time", later)


@pytest.mark.usefixtures("in_parts")
def test_a_run_that_loses_the_first_reply_to_each_write_publishes_and_promotes(
    model, s3, root, relay
):
    lost = set()

    def loses(method, path):
        is_first = method in ("PUT", "POST", "DELETE") and (method, path) not in lost
        lost.add((method, path))
        return is_first

    relay.loses = loses
    release = tiny.release(model, f"{root}/{{id}}", latest=f"{root}/latest", **QUICK)
    assert (release.status, release.promoted) == ("published", True)
    assert verify_release(f"{root}/latest")[0] == release.manifest
    assert claims(s3, root) == open_uploads(s3, root) == []


def test_a_write_is_told_from_a_rivals_with_the_same_bytes(s3, root, relay):
    url = f"{root}/latest"
    assert upload.put(url, b"one")
    assert not upload.put(url, b"one")
    first = find_object(url).etag
    relay.loses = once("PUT", "/latest")
    assert upload.put(url, b"two", replacing=first)
    assert not upload.put(url, b"two", replacing=first)

    relay.loses = lambda method, path: method == "PUT"
    assert upload.put(url, b"three", replacing=find_object(url).etag)
    relay.reset()
    relay.before = once("PUT", "/latest", lambda: 404)  # As AWS does for a removed object.
    assert not upload.put(url, b"four", replacing=find_object(url).etag)
    assert s3.cat(url) == b"three"


def test_a_publish_that_is_tried_again_knows_its_own_release(model, s3, root, relay):
    def go_silent():
        relay.before = lambda method, path: 408
        return True

    with tasks.staging(f"{root}/tts") as staged:
        staged = tasks.verify_hashes(tasks.save_serving(tasks.load_checkpoint(model), staged))
        relay.loses = once("PUT", "/release.json", go_silent)
        with pytest.raises(TransientError):
            tasks.publish(staged)
        relay.reset()
        release = tasks.publish(staged)
    assert release.status == "published"
    assert verify_release(release.path)[0] == release.manifest
    assert claims(s3, root) == []
    assert tiny.release(model, f"{root}/tts", **QUICK).status == "up to date"


@pytest.mark.parametrize("winner", ["first", "second"])
def test_one_of_two_runs_that_write_the_same_record_has_published(
    model, tmp_path, root, relay, winner
):
    statuses = {}

    def run(machine):
        release = tiny.release(model, f"{root}/tts", staging=tmp_path / machine, **QUICK)
        statuses[machine] = release.status

    def overtake():
        run("second")
        relay.loses = once("PUT", "/release.json")

    if winner == "first":
        relay.loses = once("PUT", "/release.json", lambda: run("second") or True)
    else:
        relay.before = once("PUT", "/release.json", overtake)
    run("first")
    assert statuses == {"first": "up to date", "second": "up to date", winner: "published"}


@pytest.mark.usefixtures("in_parts")
def test_writes_that_collide_are_sent_again(model, s3, root, relay):
    collided, completions = set(), []

    def collide(method, path):
        if method == "POST" and "uploadId" in path:
            completions.append(path)
            return 409 if path == completions[0] else None  # S3 never completes that upload.
        if method == "PUT" and "uploadId" not in path and path not in collided:
            collided.add(path)
            return 409
        return None

    relay.before = collide
    release = tiny.release(model, f"{root}/tts", latest=f"{root}/latest", **QUICK)
    assert (release.status, release.promoted) == ("published", True)
    assert verify_release(f"{root}/latest")[0] == release.manifest
    assert (len(completions), open_uploads(s3, root)) == (2, [])


@pytest.mark.usefixtures("in_parts")
def test_an_upload_whose_part_got_another_etag_begins_anew(s3, root, relay):
    """As under SSE-KMS, when a rival sends the same part."""
    url, content = f"{root}/weights", bytes(100_000)
    refusal = 400, b"<Error><Code>InvalidPart</Code></Error>"
    relay.before = once("POST", "uploadId", lambda: refusal)
    upload.upload(url, MemoryFile("weights", content), lambda _: None)
    assert relay.before.has_acted
    assert (s3.cat(url), open_uploads(s3, root)) == (content, [])


def test_a_sweep_that_cannot_list_uploads_keeps_their_claims(s3, root, relay, monkeypatch):
    s3.pipe(f"{root}/.slow.upload.json", b"{}")
    begin_upload(s3, f"{root}/slow/{WEIGHTS}")
    let_a_day_pass(monkeypatch)
    relay.before = lambda method, path: "uploads" in path and 403
    s3_upload.sweep_uploads(f"{root}/{{id}}")
    assert claims(s3, root) == [".slow.upload.json"]


@pytest.mark.usefixtures("in_parts")
def test_an_upload_that_always_collides_is_a_passing_fault(s3, root, relay):
    relay.before = lambda method, path: 409 if method == "POST" and "uploadId" in path else None
    with pytest.raises(TransientError, match="Run again"):
        upload.upload(f"{root}/weights", MemoryFile("weights", bytes(100_000)), lambda _: None)
    assert open_uploads(s3, root) == []


@pytest.mark.usefixtures("in_parts")
@pytest.mark.parametrize(("refused", "text"), [("PUT", "upload.json"), ("POST", "uploadId")])
def test_a_501_is_a_refusal_and_is_not_retried(model, root, relay, refused, text):
    seen = []

    def refuse(method, path):
        if method == refused and text in path:
            seen.append(path)
            return 501
        return None

    relay.before = refuse
    with pytest.raises(weightship.InputError, match="lacks conditional writes"):
        tiny.release(model, f"{root}/tts", **QUICK)
    assert len(seen) == 1


@pytest.mark.parametrize("output", ["tts", "{id}", "v-{id}/model"])
def test_the_check_refuses_a_store_without_conditions_and_leaves_nothing(s3, root, relay, output):
    template = f"{root}/{output}"
    store_destination.STORE.probe(template)
    for header in ("If-None-Match", "If-Match"):
        relay.ignored = (header,)
        with pytest.raises(weightship.InputError, match=f"ignores {header}"):
            store_destination.STORE.probe(template)
    relay.before = lambda method, path: 501 if method == "PUT" else None
    with pytest.raises(weightship.InputError, match="lacks conditional writes"):
        store_destination.STORE.probe(template)
    assert s3.find(root) == []


def test_the_check_leaves_no_version_behind(s3):
    bucket = f"versioned-{uuid.uuid4().hex[:8]}"
    s3.mkdir(bucket)
    s3.make_bucket_versioned(bucket)
    store_destination.STORE.probe(f"s3://{bucket}/{{id}}")
    page = s3.call_s3("list_object_versions", Bucket=bucket)
    assert not page.get("Versions")
    assert not page.get("DeleteMarkers")


def test_the_check_finds_a_missing_bucket_and_missing_rights(root, relay):
    for template in ("s3://absent/tts", "s3://absent/{id}"):
        with pytest.raises(weightship.InputError, match="no such bucket"):
            store_destination.STORE.probe(template)
    keyless = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    code = f"import {store_destination.__name__} as store; store.STORE.probe('{root}/{{id}}')"
    result = subprocess.run([sys.executable, "-c", code], env=keyless, capture_output=True)
    assert b"Set AWS_ACCESS_KEY_ID" in result.stderr
    relay.before = lambda method, path: 403 if method == "PUT" else None
    with pytest.raises(weightship.InputError, match="does not let this process"):
        store_destination.STORE.probe(f"{root}/{{id}}")


@pytest.mark.parametrize("output", ["[a]/{id}", "{id}/model"])
def test_an_up_to_date_run_sweeps_what_was_left_of_its_release(model, s3, root, relay, output):
    relay.before = lambda method, path: 403 if method == "DELETE" and "probe" not in path else None
    release = tiny.release(model, f"{root}/{output}", **QUICK)
    relay.reset()
    foreign = [f"{release.path}/notes.bin", f"{root}/[a]/data/{WEIGHTS}"]
    for url in (f"{release.path}/{WEIGHTS}", *foreign):
        begin_upload(s3, url)
    assert len(claims(s3, root)) == 1

    assert tiny.release(model, f"{root}/{output}", **QUICK).status == "up to date"
    assert claims(s3, root) == []
    assert [f"{root}/{key}" for key in open_uploads(s3, root)] == sorted(foreign)


@pytest.mark.usefixtures("in_parts")
def test_an_unfinished_upload_is_swept_only_when_dead(model, s3, root, relay, monkeypatch):
    die_at(relay, "partNumber", model, f"{root}/begun")
    die_at(relay, "/claimed/", model, f"{root}/claimed")
    tiny.release(model, f"{root}/other", **QUICK)
    assert claims(s3, root) == [".begun.upload.json", ".claimed.upload.json"]
    assert open_uploads(s3, root) == [f"begun/{WEIGHTS}"]

    let_a_day_pass(monkeypatch)
    tiny.release(model, f"{root}/other", **QUICK)
    assert (claims(s3, root), open_uploads(s3, root)) == ([".begun.upload.json"], [])
    assert tiny.release(model, f"{root}/begun", **QUICK).status == "published"
    verify_release(f"{root}/begun")


@pytest.mark.usefixtures("in_parts")
def test_a_dead_upload_that_is_taken_up_again_is_not_swept(model, s3, root, relay, monkeypatch):
    tiny.release(model, f"{root}/other", **QUICK)
    die_at(relay, "partNumber", model, f"{root}/tts")
    time.sleep(2)  # The store's times are in whole seconds.
    # All that was written until now is a day old, and all that is written from now on is not.
    then = time.time() - 1
    monkeypatch.setattr(
        "weightship.release.destinations.s3_upload.time", SimpleNamespace(time=lambda: then + DAY)
    )
    kept = []

    def sweep():
        tiny.release(model, f"{root}/other", **QUICK)
        kept.extend(open_uploads(s3, root))

    relay.before = once("HEAD", f"/tts/{WEIGHTS}", sweep)
    assert tiny.release(model, f"{root}/tts", **QUICK).status == "published"
    assert kept == [f"tts/{WEIGHTS}"]


def test_an_interrupt_that_was_dropped_during_the_upload_publishes_nothing(
    model, s3, root, monkeypatch
):
    def upload_and_drop_an_interrupt(*arguments):
        upload.upload(*arguments)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(s3_upload, "upload", upload_and_drop_an_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.release(model, f"{root}/tts", **QUICK)
    assert not s3.exists(f"{root}/tts/release.json")
