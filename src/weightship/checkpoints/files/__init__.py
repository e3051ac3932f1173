"""Decides what each file in a checkpoint's folder is for, and whether it was written whole.

Start at `inventory.take_inventory`, or at `integrity.check_integrity`.

Modules:
    known_names: The allow-list of auxiliary files, which a release copies.
    ignored: The names of files that are known to stay behind, each with a reason.
    inventory: Sorts every file into auxiliary, ignored or extra weights, or refuses it.
    usage: Drops duplicate weights, and reports which files a release took and left.
    integrity: Refuses a checkpoint that is half-written, half-removed or damaged.
    truncation: Tells the zeros of a stalled download from a model's own, for `integrity`.
"""
