# FORWARD
# ruff: noqa
from weightship.storage.fsspec_client import Absent
from weightship.storage.fsspec_client import Conflict
from weightship.storage.fsspec_client import Collision
from weightship.storage.fsspec_client import Unimplemented
from weightship.storage.fsspec_client import Outdated
from weightship.storage.fsspec_client import file_system
from weightship.storage.fsspec_client import client_for as store_of
from weightship.storage.fsspec_client import s3_request
from weightship.storage.fsspec_client import bucket_and_key
from weightship.storage.fsspec_client import join_url as joined
from weightship.storage.fsspec_client import translating_errors as explained
