"""Reads and writes bytes on disks, in object stores and on the Hub.

Start at `files.py` and `folders.py`, which define the `File` and `Folder` that the rest of
weightship reads from, wherever the bytes lie. `locate.py` turns what a user typed into one of them.

- Reading: `paths.py` tests and lists paths and URLs, `text.py` decodes text and JSON, and `hub.py`
  reads Hub repositories.
- Object stores: `fsspec_client.py` holds the client and its errors, `objects.py` reads objects, and
  `upload.py` writes them to S3.
- Writing to a disk: `workspace.py` provides the locked folder in which a release is built,
  `disk_writes.py` makes writes atomic or durable, and `file_writer.py` hashes a file as it writes.
- Shared by several packages: `release_files.py` names a release's own files, `cache_folder.py`
  locates weightship's cache, and `parallel.py` runs transfers on threads.
"""
