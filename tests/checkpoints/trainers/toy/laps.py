"""Laps, a made-up trainer: `lap7of12/` holds `net/params.pt`, `meta/` and `laps.json`."""

from dataclasses import replace

from weightship.checkpoints.files.ignored import TRAINING_STATE
from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.checkpoints.formats.single_file import read_file
from weightship.checkpoints.trainers.trainer import Scores, Trainer
from weightship.storage.paths import file_at
from weightship.storage.text import read_json_object


def _read_weights(location, hints):
    params = location.folder.find("net/params.pt")
    if location.file or params is None:
        return None
    auxiliary_files = open_auxiliary_files(location.folder.subfolder("meta"))
    return replace(read_file(params.open()), auxiliary_files=auxiliary_files)


def _read_scores(newest, wanted):
    if (file := file_at(f"{newest}/laps.json")) is None:
        return None
    seconds = read_json_object(file)
    if wanted:
        return Scores("seconds", wanted.best_is, seconds)
    return Scores("seconds", "min", seconds, best=min(seconds, key=seconds.get))


TRAINER = Trainer(
    name="Laps",
    step_folder=r"lap(\d+)of\d+",
    last_file="laps.json",
    read_weights=_read_weights,
    read_scores=_read_scores,
    why_no_scores="has no laps.json",
    ignored_files={TRAINING_STATE: r"momentum\.pt"},
)
