"""Signatures, against the reference implementation of the format."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest
import tiny
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import weightship
from weightship.release.keys import load_public_key
from weightship.release.manifest import format_checksums
from weightship.release.verify import Damaged, verify_release


def signed(model, output, key, **recipe):
    sign = key and {"private_key": key}
    return tiny.release(model, output, sign=sign, verify={"behaviour": False}, **recipe)


def stock_verify(folder, key):
    import model_signing

    config = model_signing.verifying.Config().use_elliptic_key_verifier(public_key=key)
    config.verify(folder, folder / "model.sig")


def faults(folder, key):
    with pytest.raises(Damaged) as caught:
        verify_release(str(folder), key and load_public_key(str(key)))
    return caught.value.faults


def flip_a_weight(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-4] ^= 1
    (folder / "model.safetensors").write_bytes(content)


def rewrite_records(folder, **changes):
    manifest = tiny.read_json(folder / "release.json") | changes
    digests = {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in manifest["files"]}
    for name, digest in digests.items():
        manifest["files"][name]["sha256"] = digest
    (folder / "release.json").write_text(json.dumps(manifest))
    digests["release.json"] = hashlib.sha256((folder / "release.json").read_bytes()).hexdigest()
    (folder / "SHA256SUMS").write_bytes(format_checksums(digests))


@pytest.mark.slow
@pytest.mark.parametrize("curve", [ec.SECP256R1, ec.SECP384R1, ec.SECP521R1])
def test_both_verifiers_accept_ours_and_reject_a_change(model, tmp_path, make_keys, curve):
    private, public = make_keys(ec.generate_private_key(curve()))
    source = shutil.copytree(model, tmp_path / "model")
    (source / "notes").mkdir()
    for name in ("notes/été 1.txt", "notes.txt"):  # The format sorts by path component.
        (source / name).write_text(name)
    out = signed(source, tmp_path / "out", private).path
    stock_verify(out, public)
    checks = verify_release(str(out), load_public_key(str(public)))[1]
    assert (checks[-1].name, checks[-1].status) == ("signature", "passed")

    flip_a_weight(out)
    assert "changed: model.safetensors" in faults(out, public)
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        stock_verify(out, public)


@pytest.mark.slow
def test_the_two_commands_check_each_other(model, tmp_path, make_keys):
    private, public = make_keys()
    out = signed(model, tmp_path / "out", private).path
    stock = [sys.executable, "-m", "model_signing"]
    where = ["key", out, "--signature", out / "model.sig"]
    subprocess.run([*stock, "verify", *where, "--public_key", public], check=True)
    subprocess.run([*stock, "sign", *where, "--private_key", private], check=True)
    assert tiny.cli("verify", out, "--public-key", public).returncode == 0
    assert tiny.cli("verify", out, "--public-key", "").returncode == 2
    assert "not run  signature" in tiny.cli("verify", out).stdout

    (out / "model.sig").unlink()
    result = tiny.cli("verify", out, "--public-key", public, "--json")
    assert (result.returncode, json.loads(result.stdout)["faults"]) == (1, ["missing: model.sig"])


def test_only_the_signature_shows_rewritten_records(model, tmp_path, make_keys):
    private, public = make_keys()
    out = signed(model, tmp_path / "out", private).path
    flip_a_weight(out)
    rewrite_records(out)
    verify_release(str(out))
    assert faults(out, public) == [
        f"not as signed: {name}" for name in ("SHA256SUMS", "model.safetensors", "release.json")
    ]
    (out / "model.sig").unlink()
    assert faults(out, None) == ["missing: model.sig"]
    rewrite_records(out, assurances=[])
    assert faults(out, public) == ["missing: model.sig"]


def test_another_key_or_a_damaged_signature_fails(model, tmp_path, make_keys):
    private, public = make_keys()
    out = signed(model, tmp_path / "out", private).path
    assert "not made with this key" in faults(out, make_keys()[1])[0]
    bundle = tiny.read_json(out / "model.sig")
    broken = [
        bundle | {"dsseEnvelope": bundle["dsseEnvelope"] | {field: value}}
        for field in ("payload", "payloadType", "signatures")
        for value in ("", "e30=", "é", [], [{}], None, 1)
    ]
    for text in ("", "[]", "{}", "[" * 10_000, *map(json.dumps, broken)):
        (out / "model.sig").write_text(text)
        assert faults(out, public)[0].startswith("bad signature")


def test_a_release_is_up_to_date_only_with_this_keys_signature(model, tmp_path, make_keys):
    (first, _), (second, _), out = make_keys(), make_keys(), tmp_path / "out"
    unsigned = signed(model, out, None)
    for key in (first, second):
        with pytest.raises(weightship.InputError, match="signature now asked for"):
            signed(model, out, key)
        release = signed(model, out, key, overwrite=True)
        assert (release.status, release.id) == ("published", unsigned.id)
        assert signed(model, out, key).status == "up to date"
    (out / "model.sig").write_text("{}")
    assert signed(model, out, None).status == "up to date"
    with pytest.raises(weightship.InputError, match="damaged"):
        signed(model, out, second)


def test_a_bad_key_is_refused_before_any_weight_moves(model, tmp_path, make_keys):
    private, public = make_keys()
    source = shutil.copytree(model, tmp_path / "model")
    cases = {
        public: "not a PEM private key",
        tmp_path / "absent": "does not exist",
        tmp_path: "is a folder",
        make_keys(ed25519.Ed25519PrivateKey.generate())[0]: "not a P-256",
        make_keys(ec.generate_private_key(ec.SECP256K1()))[0]: "not a P-256",
        make_keys(encryption=serialization.BestAvailableEncryption(b"word"))[0]: "passphrase",
        shutil.copy(private, source / "NOTICE"): "would be copied into the release",
        private.read_text(): "not the key itself",
    }

    for key, problem in cases.items():
        recipe = {"checkpoint": source, "output": tmp_path / "out", "sign": {"private_key": key}}
        with pytest.raises(weightship.InputError, match=problem) as caught:
            weightship.run(recipe, dry_run=True)
        assert private.read_text().splitlines()[1] not in str(caught.value)
    with pytest.raises(weightship.InputError, match="not a PEM public key"):
        load_public_key(str(private))


def test_a_key_saved_on_windows_works(model, tmp_path, make_keys):
    private, public = make_keys()
    for path, encoding in ((private, "utf-16"), (public, "utf-8-sig")):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    out = signed(model, tmp_path / "out", private).path
    assert verify_release(str(out), load_public_key(str(public)))[1][-1].status == "passed"
