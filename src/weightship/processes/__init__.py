"""Child processes that cannot outlive weightship."""
