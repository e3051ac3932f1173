"""A release on disk: its records, how it gets there, and how it is checked."""
