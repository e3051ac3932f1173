"""Times a release against a plain copy and against other mergers: python -m benchmarks.release."""
