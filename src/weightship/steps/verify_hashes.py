"""verify-hashes: reads the staged files back, and checks them against what was written."""

from weightship.release.spread import Spread
from weightship.release.staged import Staged
from weightship.storage.folders import LocalFolder


def verify_hashes(staged: Staged, spread: Spread | None = None) -> Staged:
    from weightship.release.verification import check_files, open_files, scan_files

    folder = LocalFolder(staged.folder)
    files = open_files(folder)
    scans = scan_files(files, staged.manifest, spread)
    return staged.adding(checks=check_files(folder, files, staged.manifest, scans, []))
