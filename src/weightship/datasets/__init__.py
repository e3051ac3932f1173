"""Reads datasets, and measures them in tokens. Nothing here knows about releases or targets.

Start with `statistics.measure`, which gives the figures of `weightship stats`. The data passes
through the modules in this order:

- `opening` finds the file or the shards, and `records` yields their records, in any file format.
- `conversations` turns a record into a chat. `layouts` knows which fields hold the turns, and
  `messages` converts each turn, and `tools` the definitions of tools. `texts` describes a record
  that is no chat; `model_tasks.reading` tells the two apart, by the gate's own readers.
- `lengths` measures each record, with a tokenizer from `tokenizer` and the counter in `counting`.
- `statistics` sums the lengths up.

`quoting` keeps a dataset's text out of shared reports, and `audio` decodes sound files.
"""
