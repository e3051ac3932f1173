# FORWARD: this whole module.
from contextlib import AbstractContextManager

from weightship.release.destinations.store import Destination, store_for


def open_destination(template: str, staging: str | None) -> AbstractContextManager[Destination]:
    return store_for(template).open_destination(template, staging)
