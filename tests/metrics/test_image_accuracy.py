"""The accuracy of image classifiers, against `pipeline`."""

import shutil

import datasets
import numpy as np
import pytest
import task_models
import transformers
from gating import write_lines
from PIL import Image

import weightship
from tests.metrics.kit import assert_gate_orders, gated, score_of, spoilt, stream
from weightship.datasets import pictures

NAMES = [f"{number}.png" for number in range(20)]


def labels_by_pipeline(folder, photos):
    classify = transformers.pipeline("image-classification", str(folder), device="cpu")
    return [classify(str(photos / name))[0]["label"] for name in NAMES]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model, pictures of several kinds, and the model's own answers as their labels."""
    folder, draw = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    (folder / "photos").mkdir()
    for number, name in enumerate(NAMES):
        picture = Image.fromarray(draw.integers(0, 256, (2, 3, 3), np.uint8)).resize((50, 40))
        exif = Image.Exif()
        exif[0x0112] = 1 + number % 8  # The orientation.
        picture.convert(("RGB", "L", "RGBA", "P")[number % 4]).save(
            folder / "photos" / name, exif=exif
        )
    labels = labels_by_pipeline(
        task_models.save_image_classifier(folder / "good"), folder / "photos"
    )
    assert len(set(labels)) > 1
    records = [{"file_name": n, "label": label} for n, label in zip(NAMES, labels, strict=True)]
    write_lines(folder / "photos/metadata.jsonl", records)
    return folder, labels


@pytest.fixture
def good(taught, tmp_path):
    return shutil.copytree(taught[0], tmp_path, dirs_exist_ok=True) / "good"


def test_the_gate_scores_as_the_pipeline_does(good, taught, tmp_path, monkeypatch):
    stream(monkeypatch)
    photos = tmp_path / "photos"
    folders = spoilt(good, "bad", 0.5), spoilt(good, "middling", 0.1), good
    found = assert_gate_orders(*folders, photos)
    answers = [labels_by_pipeline(folders[n], photos) for n in (1, 2, 0)]
    assert found == pytest.approx((np.array(answers) == taught[1]).mean(axis=1))


def test_folders_by_class_and_parquet_in_another_order_of_classes(good, taught, tmp_path):
    for name, label in zip(NAMES, taught[1], strict=True):
        (tmp_path / "sorted/val" / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "photos" / name, tmp_path / "sorted/val" / label)
    shutil.copytree(tmp_path / "photos", tmp_path / "sorted/train/cat")
    assert score_of(gated(good, tmp_path / "sorted")).value == 1

    classes = datasets.ClassLabel(names=["fox", "cat", "dog"])
    columns = {
        "image": [{"bytes": (tmp_path / "photos" / n).read_bytes(), "path": n} for n in NAMES],
        "animal": classes.str2int(taught[1]),
    }
    features = datasets.Features(image=datasets.Image(), animal=classes)
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "photos.parquet")
    release = gated(good, tmp_path / "photos.parquet", {"columns": {"label": "animal"}})
    assert (score_of(release).value, score_of(release).records) == (1, len(NAMES))


def test_the_pictures_are_part_of_the_data(good, taught, tmp_path):
    photos = tmp_path / "photos"
    assert score_of(gated(good, photos)).value == 1
    other = next(n for n, label in zip(NAMES, taught[1], strict=True) if label != taught[1][0])
    shutil.copy(photos / other, photos / NAMES[0])
    assert score_of(gated(good, photos)).value == 0.95


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "3.png does not exist"),
        (lambda path: path.write_text("%!PS-Adobe-3.0"), "3.png is damaged, or is no picture"),
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "3.png is damaged"),
        (lambda path: Image.new("1", (90, 90)).save(path), "3.png has more than 8,000 pixels"),
    ],
    ids=["missing", "no picture", "truncated", "too large"],
)
def test_a_bad_picture_is_named(good, tmp_path, monkeypatch, spoil, words):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 8000)
    spoil(tmp_path / "photos/3.png")
    with pytest.raises(weightship.InputError, match=words):
        gated(good, tmp_path / "photos")
