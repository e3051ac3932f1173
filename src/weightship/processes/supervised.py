"""Keeps a program from outliving us, even if this process is killed."""

from collections.abc import Sequence
from pathlib import Path

# The watcher is an orphan from the start, so that a program which waits for its children can end.
_SCRIPT = 'exec 3<&0; ( (read -r _ <&3; kill -s KILL 0) & ); exec "$@" </dev/null 3<&-'


def tethered(command: Sequence[str | Path]) -> list[str | Path]:
    """The command, ended with its whole process group once our end of its input is closed.

    Start it with `stdin=PIPE` and `start_new_session=True`. No shell reads its words.
    """
    return ["/bin/sh", "-c", _SCRIPT, "sh", *command]
