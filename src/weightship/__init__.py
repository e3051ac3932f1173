"""Turns a training checkpoint into a verified serving release.

The names in `__all__` are the stable Python interface; everything else may change.
"""

from weightship.errors import CheckFailed, Error, InputError

__version__ = "0.1.0"
__all__ = ["CheckFailed", "Error", "InputError"]
