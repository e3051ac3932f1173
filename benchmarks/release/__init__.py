"""Times a release in each format, beside the unchecked route: python -m benchmarks.release."""
