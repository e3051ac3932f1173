# FORWARD
# ruff: noqa
from weightship.writer.contents import index_file as index_of, split_into_shards as sharded
