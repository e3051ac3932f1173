"""Where releases and their `latest` lie: on a disk, or in S3. Start at store.py.

The rules for what may be published, promoted or removed are the same in every store, and lie
outside this package.
"""
