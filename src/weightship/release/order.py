"""Which of two checkpoints is the newer. Patterns, `latest` and `keep` all go by this."""

import os

from weightship.checkpoints.origin import Origin


def is_newer(one: Origin, other: Origin) -> bool:
    """Within one training folder the step decides; otherwise the time of writing."""
    same_training = training_folder(one.location) == training_folder(other.location)
    if same_training and one.step is not None and other.step is not None and one.step != other.step:
        return one.step > other.step
    return one.written_at > other.written_at


def training_folder(location: str) -> str:
    folder = location.rpartition("/")[0]
    # A trainer and a recipe may reach one folder through different links.
    return os.path.realpath(folder) if folder.startswith("/") else folder
