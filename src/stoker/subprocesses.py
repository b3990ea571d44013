"""Starts Stoker's own child processes: the loader's workers and the fetcher of remote data.

A child is a fresh interpreter, and neither a fork nor a `multiprocessing` process. It therefore
inherits no CUDA context or lock, does not run the user's script again, and needs no resource
tracker or named semaphore that could be left behind.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PROGRAM = """\
import sys
sys.path[:] = sys.argv[1:]
from {module} import main
main(*{arguments})
"""


def start_python(
    module: str,
    arguments: Sequence[int] = (),
    *,
    default_env: Mapping[str, str],
    stdout: int | None = None,
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Starts a process that calls `main(descriptor, *arguments)` of one of Stoker's modules.

    Args:
        module: The module's full name. The child imports it with this process's `sys.path`.
        arguments: The arguments that follow the file descriptor of the child's socket.
        default_env: Environment variables for the child, unless the user has set them.
        stdout: As for `subprocess.Popen`.

    Returns:
        The process, and a blocking socket that is connected to the child's.
    """
    parent_end, child_end = socket.socketpair()
    with child_end:
        # The program may have set a default timeout for new sockets.
        parent_end.setblocking(True)
        child_end.setblocking(True)
        program = _PROGRAM.format(module=module, arguments=[child_end.fileno(), *arguments])
        try:
            process = subprocess.Popen(
                [sys.executable, "-Puc", program, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                pass_fds=[child_end.fileno()],
                env={**default_env, **os.environ},
                # Ctrl-C must reach only the parent, which may need the child while it shuts down.
                start_new_session=True,
            )
        except BaseException:
            parent_end.close()
            raise
    return process, parent_end
