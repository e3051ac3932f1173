# FORWARD
# ruff: noqa
from weightship.storage.paths import is_path_or_url as is_place
from weightship.storage.paths import local_path
from weightship.storage.paths import resolve_links as real_place
from weightship.storage.paths import link_target
from weightship.storage.paths import exists
from weightship.storage.paths import file_at
from weightship.storage.paths import glob_paths as matching
from weightship.storage.paths import list_folder as inside
from weightship.storage.paths import last_write_time as last_write
