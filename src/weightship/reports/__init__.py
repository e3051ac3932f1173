"""`list`, `show`, and what `diff` adds for two releases. Nothing here imports torch."""
