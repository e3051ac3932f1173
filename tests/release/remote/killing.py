"""A push in a process that a server kills."""

import multiprocessing
import os
import signal

import weightship


def is_killed(release, destination, arm, when):
    """`arm` installs a hook that the server calls after each request, and `when` picks one."""
    process = multiprocessing.get_context("fork").Process(
        target=weightship.push, args=(release, destination)
    )

    def hook(method, path):
        if is_due := when(method, path):
            os.kill(process.pid, signal.SIGKILL)
        return is_due

    arm(hook)
    process.start()
    process.join()
    arm(lambda method, path: False)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
