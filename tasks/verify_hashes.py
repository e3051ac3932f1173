"""verify-hashes: reads the staged files back, and checks them against what was written."""

import logging
from collections.abc import Mapping
from typing import Any

from weightship.errors import InputError
from weightship.progress import in_units
from weightship.recipe.model import Cluster
from weightship.release.manifest import of_kind
from weightship.release.staged import Staged
from weightship.storage.folders import LocalFolder
from weightship.tasks._cluster import open_cluster
from weightship.tasks._step import step

_log = logging.getLogger(__name__)


@step("verify-hashes")
def verify_hashes(staged: Staged, *, cluster: Cluster | Mapping[str, Any] | None = None) -> Staged:
    """Proves that the folder holds what the tasks wrote, and nothing else."""
    from weightship.release.verify import check_files, scan_files

    if not staged.manifest.files:
        raise InputError("verify_hashes takes what save_serving or an export returned.")
    files = staged.open_files()
    scans = {
        name: read_back.scan
        for name, read_back in staged.read_backs.items()
        if name in files and read_back.holds_for(files[name])
    }
    if scans:
        _log.info("Read back %s while writing", in_units(sum(files[name].size for name in scans)))
    unread = {name: file for name, file in files.items() if name not in scans}
    with open_cluster(cluster) as cluster_map:
        scans |= scan_files(unread, staged.manifest, cluster_map)
    checks = check_files(LocalFolder(staged.folder), files, staged.manifest, scans, [])
    return (
        staged.replace(verified={name: file.fingerprint for name, file in files.items()})
        .recording(checks=tuple(c for c in staged.manifest.checks if c.kind != "files"))
        .adding(checks=of_kind(checks, "files"))
    )
