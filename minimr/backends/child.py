"""One worker process, from outside: a fresh interpreter with a connection of its own."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from minimr.backends.connection import Connection
from minimr.errors import PACKAGE_FOLDER

# The master's minimr must win over any other that is installed, and its folder must hide nothing else.
# Imports leave no garbage, so looking for it would only slow the start.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = filter(None, sys.path); import typing; "
    "sys.path.insert(0, sys.argv[1]); import minimr, minimr_plugins; sys.path.append(sys.path.pop(0)); "
    "from {} import main; gc.freeze(); gc.enable(); main({}, {})"
)

# With one seed for all workers, a task that iterates over a set writes the same bytes when it is run again.
_HASH_SEED = str(int.from_bytes(os.urandom(4), "little") or 1)
_LOOK_SECONDS, _LOOKS = 0.5, 4
_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class Interpreter(NamedTuple):
    """How to start a worker's Python, so that it behaves like the script's and hashes like all other workers'."""

    flags: list[str]  # Such as -O and -X utf8.
    hash_seed: str

    @classmethod
    def like_this_one(cls) -> "Interpreter":
        seed = os.environ.get("PYTHONHASHSEED", "")
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return cls(flags, seed if seed.isdigit() else _HASH_SEED)

    def command(self) -> tuple[list[str], dict[str, str]]:
        """The first arguments, and the environment."""
        flags, environment = self.flags, dict(os.environ)
        if "-E" in flags or "-I" in flags:
            # Under these Python would ignore the seed too, so the variables are left out instead.
            flags = ["-s" if flag == "-I" else flag for flag in flags if flag != "-E"]
            environment = {name: text for name, text in environment.items() if not name.startswith("PYTHON")}
        return [sys.executable, *flags], environment | {"PYTHONHASHSEED": self.hash_seed}


class Child:
    """It has a thread for each direction, so that a stuck process holds up nobody else.

    One of those calls `hear` with each message, and at last with None. `hear` may wait, until `is_killed`.
    """

    def __init__(
        self,
        hear: Callable[["Child", bytes | None], None],
        module: str = "minimr.backends.worker",
        interpreter: Interpreter | None = None,
    ) -> None:
        self.is_killed = False
        self.stopped_for = 0.0  # Seconds, if it was killed because a signal such as SIGSTOP held it.
        self._looked = time.monotonic()
        self._seen_stopped = 0
        self._unsent: SimpleQueue[bytes] = SimpleQueue()
        self._ending = threading.RLock()
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever `socket.setdefaulttimeout` has been given.
        self._connection = Connection(ours.detach())
        lifeline, self._lifeline = os.pipe()
        boot = _BOOT.format(module, theirs.fileno(), lifeline)
        python, environment = (interpreter or Interpreter.like_this_one()).command()
        try:
            self.process = subprocess.Popen(
                [*python, "-c", boot, os.path.dirname(PACKAGE_FOLDER)],
                pass_fds=(theirs.fileno(), lifeline),
                env=environment,
                stdin=subprocess.DEVNULL,
                # Standard output is for records, so what C code prints goes to standard error.
                stdout=2,
                # Ctrl-C then reaches only the master, and a kill reaches whatever the worker has started.
                start_new_session=True,
            )
        except BaseException:
            self._let_go()
            raise
        finally:
            theirs.close()
            os.close(lifeline)
        _children.add(self)
        self._threads = [
            threading.Thread(target=self._write, name="minimr-writer", daemon=True),
            threading.Thread(target=self._read, args=(hear,), name="minimr-reader", daemon=True),
        ]
        try:
            for thread in self._threads:
                thread.start()
        except RuntimeError as error:  # The system allows no more threads.
            self.stop()
            raise OSError(str(error)) from None

    def _write(self) -> None:
        with suppress(OSError):  # The process's death shows when the connection is read.
            while data := self._unsent.get():
                self._connection.send_bytes(data)

    def _read(self, hear: Callable[["Child", bytes | None], None]) -> None:
        with suppress(EOFError, OSError):
            while True:
                hear(self, self._connection.recv_bytes())
        hear(self, None)

    @property
    def is_ours(self) -> bool:
        """False once it is stopped, and in a fork of the process that started it."""
        return self in _children

    def _let_go(self) -> None:
        _children.discard(self)
        self._connection.close()
        os.close(self._lifeline)

    def send(self, data: bytes) -> None:
        self._unsent.put(data)

    def watch(self) -> None:
        """To be called several times a second. It ends a process whose connection would stay open for ever."""
        if not self.is_killed:
            # A fork made by C code keeps the connection open after the worker's death.
            if self.process.poll() is not None:
                self.kill()
            elif self._stays_stopped():
                self.stopped_for = _LOOK_SECONDS * (_LOOKS - 1)  # From the first look to the last.
                self.kill()

    def _stays_stopped(self) -> bool:
        """Whether a signal has held the process for two seconds in which its parent ran.

        Looks are counted, not seconds, since a job that is suspended as a whole wakes up one process at a time.
        """
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            import psutil

            self._looked, stopped = time.monotonic(), False
            with suppress(psutil.Error):
                stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
            self._seen_stopped = self._seen_stopped + 1 if stopped else 0
        return self._seen_stopped >= _LOOKS

    def kill(self) -> None:
        """Does not wait, so that several can be dying at once."""
        if not self.is_ours:  # In a fork, the lock may be held for ever.
            return
        with self._ending:
            if self.is_ours and not self.is_killed:
                self.is_killed = True
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                # This wakes both threads, even if some fork of the process still has the other end.
                ours = socket.socket(fileno=self._connection.fileno())
                with suppress(OSError):
                    ours.shutdown(socket.SHUT_RDWR)
                ours.detach()
                self._unsent.put(b"")

    def join(self) -> None:
        """After `kill`, waits until `hear` has been called for the last time."""
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def stop(self) -> None:
        """Kills the process if it still lives, and waits for its end."""
        if self.is_ours:
            self.kill()
            self.join()
            self.process.wait()
            with self._ending:
                self._let_go()

    def cause_of_death(self, called: str) -> str:
        """After `stop`. Only a process that a signal has held is named, as it is `called`."""
        if self.stopped_for:
            return f"{called} was stopped by a signal"
        if (status := self.process.returncode) is None:
            return "its worker was stopped"
        if status >= 0:
            return f"its worker exited with status {status}"
        try:
            name = signal.Signals(-status).name
        except ValueError:
            name = "unnamed"
        return f"its worker was killed by signal {-status} ({name})"


def _disown_children() -> None:
    """A fork must neither keep its parent's workers alive, nor stop them when it exits."""
    for child in list(_children):
        child._let_go()


os.register_at_fork(after_in_child=_disown_children)
