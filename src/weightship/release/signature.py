"""Writes and checks model.sig, a release's signature in the OpenSSF model-signing format.

The format is a Sigstore bundle around an in-toto statement. It is written here from digests that
are already known, because the reference library would read every file again, and takes seconds to
import. This module needs the `sign` extra, so load keys through `keys`, which checks for it.
"""

import base64
import hashlib
import json
from collections.abc import Mapping

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from weightship.errors import InputError
from weightship.storage.files import File
from weightship.storage.release_files import SIGNATURE
from weightship.storage.text import parse_json, read_json_object, read_text

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

MAX_KEY_BYTES = 64 << 10
_BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_HASHES = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}
_MAKE_PRIVATE = (
    "Make one with: openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out release.key"
)
_MAKE_PUBLIC = "Make it with: openssl pkey -in release.key -pubout -out release.pub"


def read_private_key(file: File) -> PrivateKey:
    """Reads a PEM private key. Raises InputError unless it is unencrypted, on a supported curve."""
    try:
        key = serialization.load_pem_private_key(_read_pem(file), password=None)
    except TypeError:
        raise InputError(
            f"The private key {file.label} has a passphrase, which a run cannot ask for.\n"
            "Remove it with `openssl pkey`, and keep the file in a secret store."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{file.label} is not a PEM private key.\n{_MAKE_PRIVATE}") from None
    if not isinstance(key, PrivateKey) or key.curve.name not in _HASHES:
        raise InputError(f"{file.label} is not a P-256, P-384 or P-521 key.\n{_MAKE_PRIVATE}")
    return key


def read_public_key(file: File) -> PublicKey:
    """Reads a PEM public key. Raises InputError unless it is a P-256, P-384 or P-521 key."""
    try:
        key = serialization.load_pem_public_key(_read_pem(file))
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{file.label} is not a PEM public key.\n{_MAKE_PUBLIC}") from None
    if not isinstance(key, PublicKey) or key.curve.name not in _HASHES:
        raise InputError(f"{file.label} is not a P-256, P-384 or P-521 key.")
    return key


def key_hint(key: PublicKey) -> str:
    """Returns the SHA-256 of a public key's PEM, by which model.sig identifies the key."""
    pem = key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(pem).hexdigest()


def sign(key: PrivateKey, model_name: str, digests: Mapping[str, str]) -> bytes:
    """Returns the content of model.sig, which signs these SHA-256 digests, given by file name."""
    names = sorted(digests, key=lambda name: name.split("/"))
    root = hashlib.sha256(b"".join(bytes.fromhex(digests[name]) for name in names))
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": model_name, "digest": {"sha256": root.hexdigest()}}],
        "predicateType": _PREDICATE_TYPE,
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": False,
                "ignore_paths": [SIGNATURE],
            },
            "resources": [
                {"name": name, "algorithm": "sha256", "digest": digests[name]} for name in names
            ],
        },
    }
    payload = json.dumps(statement).encode()
    signature = key.sign(_signed_bytes(payload), ec.ECDSA(_HASHES[key.curve.name]))
    bundle = {
        "mediaType": _BUNDLE_TYPE,
        "verificationMaterial": {
            "publicKey": {"hint": key_hint(key.public_key())},
            "tlogEntries": [],
        },
        "dsseEnvelope": {
            "payload": base64.b64encode(payload).decode(),
            "payloadType": _PAYLOAD_TYPE,
            "signatures": [{"sig": base64.b64encode(signature).decode(), "keyid": ""}],
        },
    }
    return json.dumps(bundle).encode() + b"\n"


def signature_faults(file: File, key: PublicKey, digests: Mapping[str, str]) -> list[str]:
    """Lists what is wrong with model.sig: nothing, if this key signed exactly these digests."""
    try:
        signed = _signed_digests(file, key)
    except InvalidSignature:
        return [f"bad signature: {SIGNATURE} was not made with this key, or was changed"]
    except (InputError, ValueError, LookupError, TypeError):
        return [f"bad signature: {SIGNATURE} is not a model signature over files' SHA-256"]
    names = sorted({*signed, *digests})
    return [f"not as signed: {name}" for name in names if signed.get(name) != digests.get(name)]


def _signed_digests(file: File, key: PublicKey) -> dict[str, str]:
    """Verifies model.sig with the key, and returns the digests that it signs, by file name.

    Raises InvalidSignature if the key did not make it, and the error of parsing if it is malformed.
    """
    envelope = read_json_object(file)["dsseEnvelope"]
    payload = base64.b64decode(envelope["payload"], validate=True)
    signature = base64.b64decode(envelope["signatures"][0]["sig"], validate=True)
    key.verify(signature, _signed_bytes(payload), ec.ECDSA(_HASHES[key.curve.name]))
    statement = parse_json(payload, file.label)
    resources = statement["predicate"]["resources"]
    if (
        envelope["payloadType"] != _PAYLOAD_TYPE
        or statement["predicateType"] != _PREDICATE_TYPE
        or any(resource["algorithm"] != "sha256" for resource in resources)
    ):
        raise ValueError("another kind of statement")
    return {resource["name"]: resource["digest"] for resource in resources}


def _signed_bytes(payload: bytes) -> bytes:
    """Returns the bytes that the key signs for a payload: DSSE's pre-authentication encoding."""
    kind = _PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _read_pem(file: File) -> bytes:
    """Reads a key file as text, refusing one that is too large to be a key."""
    return read_text(file, MAX_KEY_BYTES).encode()
