"""Child processes that cannot outlive weightship.

`supervised` starts, waits for, quotes and stops any child; start there. `isolated` uses it to call
a Python function in a process of its own.
"""
