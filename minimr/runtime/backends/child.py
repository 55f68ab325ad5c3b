"""One worker process, from outside: a fresh interpreter with a connection of its own."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Pipe

import minimr

# The package's own folder goes last, so that it hides nothing and is found even in a bare checkout.
_BOOT = "import sys; sys.path[:1] = []; sys.path.append(sys.argv[1]); from {} import main; main({}, {})"


class Child:
    def __init__(self, module: str = "minimr.runtime.worker") -> None:
        self.connection, theirs = Pipe()
        lifeline, self._lifeline = os.pipe()
        boot = _BOOT.format(module, theirs.fileno(), lifeline)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", boot, os.path.dirname(os.path.dirname(minimr.__file__))],
                pass_fds=(theirs.fileno(), lifeline),
                stdin=subprocess.DEVNULL,
                # Standard output is for records, so what C code prints goes to standard error.
                stdout=2,
                # Ctrl-C then reaches only the master, and a kill reaches whatever the worker has started.
                start_new_session=True,
            )
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            theirs.close()
            os.close(lifeline)

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # Its death shows when the connection is next read.
            self.connection.send_bytes(data)

    def stop(self) -> str:
        """Kills the process if it still lives, and says how it ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        self.connection.close()
        os.close(self._lifeline)
        if status >= 0:
            return f"its worker exited with status {status}"
        try:
            name = signal.Signals(-status).name
        except ValueError:
            name = "unnamed"
        return f"its worker was killed by signal {-status} ({name})"
