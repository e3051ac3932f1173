"""Reads datasets, and measures them in tokens. Nothing here knows about releases or targets.

`opening.open_dataset` finds the file, `records.read_records` yields its records in any format, and
`conversations.read_conversations` turns those into chats. `statistics.measure` gives the figures of
`weightship stats`, and `audio` decodes sound files.
"""
