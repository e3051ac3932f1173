# FORWARD
# ruff: noqa
from weightship.checkpoints.files.usage import describe_file_usage as taken_and_left
from weightship.checkpoints.files.usage import describe_unread_files as unread_files
