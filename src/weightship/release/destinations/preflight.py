"""Refuses, before any work, an output or a `latest` that cannot work."""

import contextlib
import errno
import fcntl
import os
import tempfile
import uuid
from pathlib import Path

import psutil

from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError, listed
from weightship.recipe.publishing import Publishing
from weightship.references import is_url
from weightship.release.destinations.disk import occupant_at
from weightship.release.destinations.disk_link import check_link
from weightship.release.output import ID_PLACEHOLDER, latest_link, root_of

_PROBE = ".weightship-probe-"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EIO)


def check_latest(recipe: Publishing) -> None:
    link = latest_link(recipe)
    if link and is_url(link):
        from weightship.release.destinations.s3_pointer import open_pointer

        open_pointer(link)
    elif link:
        check_link(Path(link))
        _check_disk(Path(link).parent, "latest", needs_links=True)


def check_inputs(recipe: Publishing, inputs: Inputs) -> None:
    _check_names([inputs.origin.location, *_recorded_names(inputs)])
    for source in [found.label for found in inputs.by_role().values()] or [inputs.origin.location]:
        if source.startswith("/") != recipe.output.startswith("/"):
            continue
        output, folder = (
            Path(recipe.output).resolve(),
            Path(source).resolve(),
        )  # URLs compare alike.
        if output.is_relative_to(folder) or folder.is_relative_to(output):
            raise InputError(
                f"The output {recipe.output} overlaps the input {source}, and inputs are never "
                "written to.\nChoose an output outside it."
            )


def check_output(recipe: Publishing, template: str) -> None:
    """`template` is the output with all but `{id}` filled in."""
    link = latest_link(recipe)
    _check_names([template, link or ""])
    if link:
        check_apart(template, link)
    if is_url(template):
        return
    if ID_PLACEHOLDER not in template:
        if _is_mount_point(template):
            raise InputError(
                f"The output {template} is a mount point, and a release is renamed into place.\n"
                f"Choose a folder inside it, such as {template.rstrip('/')}/{{id}}."
            )
        occupant_at(Path(template))
    _check_disk(root_of(template), "output", needs_links=False)


def check_store(template: str) -> None:
    """Apart from `check_output`, since it writes: an up-to-date run leaves a store alone."""
    if is_url(template):
        from weightship.release.destinations import s3

        s3.check_store(template)


def _recorded_names(inputs: Inputs) -> list[str]:
    found = inputs.by_role().values()
    return [
        *(f"{each.label}/{name}" for each in found for name in each.files),
        *(file.label for each in found for file in each.weight_files),
        *(file.label for file in inputs.others),
    ]


def _check_names(names: list[str]) -> None:
    if wrong := [name for name in names if name != name.encode(errors="replace").decode()]:
        shown = (os.fsencode(name).decode(errors="backslashreplace") for name in wrong)
        raise InputError(
            f"These names are not UTF-8, so no release can record them:{listed(shown)}\n"
            "Rename them, or leave a file behind with files.ignore."
        )


def check_apart(output: str, link: str) -> None:
    pairs = [(output, link)]
    if not is_url(link):  # Not the link's own target, which is as a rule the output.
        pairs.append((os.path.realpath(output), str(Path(link).parent.resolve() / Path(link).name)))
    for folder, name in pairs:
        if f"{name}/".startswith(f"{folder}/") or folder.startswith(f"{name}/"):
            raise InputError(
                f"latest ({link}) is the output ({output}), or lies inside or above it.\n"
                "Put them side by side, as in releases/{id} and releases/latest."
            )


def _is_mount_point(path: str) -> bool:
    """`os.path.ismount` misses a bind mount within one disk, as Docker makes them."""
    mounts = (partition.mountpoint for partition in psutil.disk_partitions(all=True))
    return os.path.ismount(path) or os.path.realpath(path) in mounts


def _check_disk(folder: Path, key: str, *, needs_links: bool) -> None:
    """Tries it out, in the nearest folder that exists, and leaves nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    lacking = ""
    try:
        with tempfile.TemporaryFile(prefix=_PROBE, dir=nearest) as file:
            lacking = "file locks"
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if needs_links:
            lacking = "links"
            (nearest / f"{_PROBE}{uuid.uuid4().hex}").symlink_to("nothing")
    except FileNotFoundError:
        if os.path.lexists(nearest) and not nearest.exists():
            raise InputError(f"Cannot write to {folder}: {nearest} is a broken link.") from None
        # Otherwise a run that failed has just removed the folders that it made.
    except OSError as error:
        if lacking and error.errno in _UNSUPPORTED:
            raise InputError(
                f"The disk that holds {nearest} has no {lacking}, which {key} needs.\n"
                "Choose another disk. For a mounted bucket, name its s3:// URL."
            ) from error
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    finally:
        _remove_probes(nearest)


def _remove_probes(folder: Path) -> None:
    """A killed run's too. A run beside this one loses nothing: it only had to make its own."""
    with contextlib.suppress(OSError):
        for probe in folder.glob(f"{_PROBE}*"):
            with contextlib.suppress(OSError):  # Another user's, perhaps.
                probe.unlink()
