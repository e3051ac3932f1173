"""Loads the signing keys that a recipe or a command names.

Unlike `signature`, this module can be imported without the `sign` extra.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from weightship.errors import InputError, require_extra
from weightship.storage.files import File
from weightship.storage.locate import locate

if TYPE_CHECKING:
    from weightship.recipe.publishing import Sign
    from weightship.release.signature import PrivateKey, PublicKey


def load_private_key(sign: "Sign") -> "PrivateKey":
    """Reads the private key that a recipe's `sign` names.

    Raises InputError if the key is unusable, or the `sign` extra is not installed.
    """
    require_extra("sign", "cryptography", "sign.private_key")
    from weightship.release.signature import read_private_key

    return read_private_key(locate(sign.private_key).open())


def load_public_key(path: str) -> "PublicKey":
    """Reads the public key at a path or URL, as `--public-key` names it.

    Raises InputError if the key is unusable, or the `sign` extra is not installed.
    """
    require_extra("sign", "cryptography", "--public-key")
    from weightship.release.signature import read_public_key

    return read_public_key(locate(path).open())


def refuse_key_among(sign: "Sign", inputs: Iterable[File]) -> None:
    """Raises InputError if one of the input files has the content of the private key.

    A release carries the files that lie beside a model, and must never carry its own key.
    """
    key = locate(sign.private_key).open()
    for file in inputs:
        if file.size == key.size and file.read() == key.read():
            raise InputError(
                f"{file.label} is the private key, and would be copied into the release.\n"
                "Move it out of the model's folder."
            )
